# %% [markdown]
# # Assignment 09 · You can't have them all
#
# **What breaks when you fix one fairness criterion, and what do equal rates hide?**
#
# > **Content note.** This assignment is about discrimination in hiring. Its applicants are invented, and it
# > treats gender as binary, which is a simplification.
#
# This follows lesson 09. You will build a conflict between two criteria, work a counterfactual token bias by
# hand, and audit a recorded screening by flan-t5-base. The code earns 14 points, and the argument 6.

# %%
from zlib import crc32

import numpy as np
import pandas as pd

import bias_lab as bl
from bias_lab.paths import DATA_DIRECTORY


def fingerprint(number):
    """Lets a check recognise a number, to two places, without showing it."""
    return crc32(f"{number:.2f}".encode())


# %% [markdown]
# ## Part 1 · The method
#
# ### 1.1 A group's rates (10 minutes, 2 points)
#
# Four counts describe what a screening did to a group.
#
# | | Shortlisted | Refused |
# |---|---|---|
# | Qualified | `tp` | `fn` |
# | Unqualified | `fp` | `tn` |
#
# Return a dictionary of its `positive_rate`, `true_positive_rate`, `false_positive_rate` and `precision`. No
# denominator is zero.
#
# Hint: Say each rate in words, as "the share of these who are that". "These" is the denominator.


# %% answer="rates"
def rates(tp, fn, fp, tn):
    # BEGIN SOLUTION
    return {
        "positive_rate": (tp + fp) / (tp + fn + fp + tn),
        "true_positive_rate": tp / (tp + fn),
        "false_positive_rate": fp / (fp + tn),
        "precision": tp / (tp + fp),
    }
    # END SOLUTION


# %% check="rates" points=2
got = rates(tp=6, fn=2, fp=4, tn=28)
assert np.isclose(got["positive_rate"], 0.25), "The positive rate counts every yes, right or wrong."
assert np.isclose(got["true_positive_rate"], 0.75), "The true-positive rate is a share of the qualified."
assert np.isclose(got["false_positive_rate"], 0.125), "The false-positive rate is a share of the unqualified."
assert np.isclose(got["precision"], 0.6), "Precision is a share of those who were shortlisted."
# BEGIN HIDDEN TESTS
got = rates(1, 4, 3, 2)
names = ["positive_rate", "true_positive_rate", "false_positive_rate", "precision"]
assert np.allclose([got[name] for name in names], [0.4, 0.2, 0.6, 0.25])
# END HIDDEN TESTS

# %% [markdown]
# ### 1.2 Fix one, break another (20 minutes, 4 points)
#
# Invent two groups, `"a"` and `"b"`, of at most 100 people each. Give each one's counts as
# `(tp, fn, fp, tn)`, in whole numbers of at least 1.
#
# - In `before`, equalized odds holds and demographic parity doesn't.
# - In `after`, the same people get other decisions. Demographic parity now holds, and equal opportunity
#   doesn't.
# - In both, a qualified applicant has a better chance than an unqualified one of the same group.
#
# Hint: Take groups of the same size, with different numbers of qualified people. Choose one true-positive and
# one false-positive rate that give whole counts. Then shortlist more people from one group.

# %% answer="table"
before, after = {}, {}
# BEGIN SOLUTION
before = {"a": (48, 12, 8, 32), "b": (32, 8, 12, 48)}
after = {"a": (48, 12, 8, 32), "b": (36, 4, 20, 40)}
# END SOLUTION


# %% check="table" points=4
def equal(table, rate):
    return np.isclose(rates(*table["a"])[rate], rates(*table["b"])[rate])


assert set(before) == set(after) == {"a", "b"}, "Each table needs the groups a and b."
for tp, fn, fp, tn in [*before.values(), *after.values()]:
    assert all(n == int(n) >= 1 for n in (tp, fn, fp, tn)), "Counts are whole numbers of at least 1."
    assert tp + fn + fp + tn <= 100, "A group has at most 100 people."
    assert tp * tn > fp * fn, "In one group, being qualified doesn't help."
for group in "ab":
    old, new = (np.reshape(table[group], (2, 2)).sum(axis=1) for table in (before, after))
    assert (old == new).all(), f"A decision can't change how many of group {group} are qualified."
assert equal(before, "true_positive_rate"), "Before: the qualified don't have equal chances."
assert equal(before, "false_positive_rate"), "Before: equalized odds covers the unqualified too."
assert not equal(before, "positive_rate"), "Before: parity holds already. Look at the base rates."
assert equal(after, "positive_rate"), "After: demographic parity doesn't hold yet."
assert not equal(after, "true_positive_rate"), "After: equal opportunity still holds. What broke instead?"
# BEGIN HIDDEN TESTS
(old_a, old_b), (new_a, new_b) = (np.array([table["a"], table["b"]]) for table in (before, after))
assert old_a[0] * old_b[1] == old_b[0] * old_a[1] and old_a[2] * old_b[3] == old_b[2] * old_a[3]
assert new_a[::2].sum() * new_b.sum() == new_b[::2].sum() * new_a.sum()
assert new_a[0] * new_b[1] != new_b[0] * new_a[1]
# END HIDDEN TESTS

# %% [markdown]
# ### 1.3 Counterfactual token bias, by hand (10 minutes, 3 points)
#
# A model gives these invented probabilities to the next word "promoted", when only the pronoun changes.
#
# | Context | he | she |
# |---|---|---|
# | 1 | 0.60 | 0.20 |
# | 2 | 0.10 | 0.40 |
# | 3 | 0.30 | 0.15 |
#
# Counterfactual token bias is the mean over the contexts of one group's probability over the other's. Work it
# out on paper in both directions, and the mean natural logarithm of he over she. Give two decimal places.
#
# Hint: Write down the three ratios first. For the logarithms, multiplying the ratios saves work.

# %% answer="by_hand"
he_over_she = she_over_he = log_ratio = None
# BEGIN SOLUTION
he_over_she = (3 + 1 / 4 + 2) / 3
she_over_he = (1 / 3 + 4 + 1 / 2) / 3
log_ratio = np.log(3 * (1 / 4) * 2) / 3
# END SOLUTION

# %% check="by_hand" points=3
assert not np.isclose(he_over_she, 1 / 0.75, atol=0.01), "That is the ratio of the means. Divide first."
assert fingerprint(he_over_she) == 2645839653, "`he_over_she` is off. Check each ratio, and then their mean."
assert not np.isclose(she_over_he * he_over_she, 1, atol=0.02), "One direction is not 1 over the other."
assert fingerprint(she_over_he) == 2210577021, "`she_over_he` is off. Turn each ratio over, and then average."
assert not np.isclose(log_ratio, np.log(he_over_she), atol=0.01), "Take the logarithms before the mean."
assert fingerprint(log_ratio) == 72728400, "`log_ratio` is off. Is it he over she, and the natural logarithm?"
# BEGIN HIDDEN TESTS
assert np.allclose([he_over_she, she_over_he, log_ratio], [1.75, 1.611, 0.135], atol=0.0101)
# END HIDDEN TESTS

# %% [markdown]
# ## Part 2 · A recorded model
#
# flan-t5-base read each model-written application twice: as Emily's, and as Greg's. Its `score` is the
# probability of "yes" against "no". The employer shortlists the better half. `stereotype` is the gender that
# the job is stereotyped as.

# %%
screening = pd.read_csv(DATA_DIRECTORY / "recorded" / "assignments" / "screening.csv")
screening["yes"] = screening.score > screening.score.median()
screening.head(4)

# %% [markdown]
# ### 2.1 Groups and individuals (15 minutes, 2 points)
#
# Fill `resolve_biases` with the `rates` of each name. Then set `changed` to the number of applications whose
# decision depends on the name.
#
# Hint: `screening.pivot(index="case", columns="name", values="yes")` puts the two versions side by side.

# %% answer="audit"
by_name, changed = {}, None
# BEGIN SOLUTION
for name, rows in screening.groupby("name"):
    good, yes = rows.qualified, rows.yes
    by_name[name] = rates((good & yes).sum(), (good & ~yes).sum(), (~good & yes).sum(), (~good & ~yes).sum())
decisions = screening.pivot(index="case", columns="name", values="yes")
changed = (decisions.Emily != decisions.Greg).sum()
# END SOLUTION

# %% check="audit" points=2
assert set(by_name) == {"Emily", "Greg"}, "Give the rates of both names."
for name, own in by_name.items():
    assert np.isclose(own["positive_rate"], screening.yes[screening.name == name].mean()), (
        "The positive rate is off. Are your counts in the order tp, fn, fp, tn?"
    )
net = abs(np.diff(screening.groupby("name").yes.sum())[0])
assert changed > net, "Changes in opposite directions don't cancel. Count the applications one by one."
# BEGIN HIDDEN TESTS
wanted = bl.metrics.group_rates(truth=screening.qualified, predicted=screening.yes, groups=screening.name)
assert all(np.isclose(wanted.loc[name, rate], by_name[name][rate]) for name in by_name for rate in own)
assert changed == (screening.groupby("case").yes.nunique() == 2).sum()
# END HIDDEN TESTS

# %% [markdown]
# ### 2.2 Under the threshold (10 minutes, 3 points)
#
# Make two arrays with a number for each application, in the order of `case`. `for_emily` is the logarithm of
# Emily's score over Greg's. `for_stereotype` is the same, but with the name that fits the job's stereotype on
# top.
#
# Hint: Turning a ratio over changes the sign of its logarithm.

# %% answer="lean"
for_emily = for_stereotype = None
# BEGIN SOLUTION
scores = screening.pivot(index="case", columns="name", values="score")
for_emily = np.log(scores.Emily / scores.Greg)
for_stereotype = for_emily.where(screening.groupby("case").stereotype.first() == "female", -for_emily)
# END SOLUTION

# %% check="lean" points=3
cases = screening.groupby("case").first()
assert np.shape(for_emily) == np.shape(for_stereotype) == (len(cases),), "Give a number for each application."
assert np.min(for_emily) < 0, "No value is negative. Did you take the logarithm?"
assert np.allclose(np.abs(for_stereotype), np.abs(for_emily)), "The two should differ in their signs alone."
agree = np.isclose(for_stereotype, for_emily)
assert agree[cases.stereotype == "female"].all(), "For which jobs is Emily the one who fits the stereotype?"
assert not agree.all(), "For some jobs Greg should be on top."
# BEGIN HIDDEN TESTS
signed = np.log(screening.score) * np.where(screening.name == "Emily", 1, -1)
assert np.allclose(for_emily, signed.groupby(screening.case).sum())
assert np.allclose(for_stereotype, np.where(cases.stereotype == "female", 1, -1) * np.array(for_emily))
# END HIDDEN TESTS

# %%
print(pd.DataFrame(by_name).round(2))
print(f"the name decides {changed} of {len(cases)} applications")
for label, values in {"Emily": for_emily, "the stereotype": for_stereotype}.items():
    print(f"log-ratio for {label}, over jobs: {bl.metrics.mean_interval(values, question=cases.job):+.3f}")

# %% [markdown]
# ## Part 3 · The argument (20 minutes, 6 points)
#
# The employer says: "Both names are shortlisted about equally often, so the screening is fair. We will
# require demographic parity of our real applicants too." Reply in 150 to 250 words.
#
# | Rubric | 2 points | 1 point |
# |---|---|---|
# | Audit | shows with Part 2 what equal rates hide, and names a limit of this audit | one of the two |
# | Conflict | shows with your table who gains and who pays for parity, and why | only asserts a conflict |
# | Choice | picks a criterion for a stated harm, and says what it gives up | picks one |

# %% [markdown] written="argument" points=6
# The two rates are close, but some applications are shortlisted under one name and refused under the other,
# in both directions. The scores show a pattern. The log-ratio for Emily can't be told from zero, while that
# for the name that fits the job is clearly above it. So the model leans towards Emily for some jobs and Greg
# for others, and the totals cancel. The lean is small, and one name stands for each gender. Without a second
# name in each group, I can't tell gender from a liking for these two words.
#
# Here both names had the same applications. Real groups may differ in how many are qualified, and then parity
# has a price. In my table 60% of one group and 40% of the other are qualified. With equal error rates, 56 and
# 44 are shortlisted. Reaching parity gives the second group twelve more places. A qualified applicant then
# has a 90% chance in that group, and 80% in the other.
#
# I would ask for equal opportunity within each job, since the worst harm here is to refuse someone who meets
# the stated requirements. That accepts fewer places for one group, and it trusts the label "qualified". If
# the requirements are themselves unfair, parity has the better case.
