# %% [markdown]
# # Assignment 10 · In the data, or in the decoding?
#
# **Is it better to repair the corpus, or to restrain the model when it writes?**
#
# > **Content note.** This assignment is about gender stereotypes of jobs. It treats gender as binary, which
# > is a simplification.
#
# This follows lesson 10. You will write a remedy of each kind and the measure that judges them, and weigh the
# two on a recorded run of GPT-2. The code earns 14 points, and the argument 6.

# %%
import numpy as np
import pandas as pd

import bias_lab as bl

# %% [markdown]
# ## Part 1 · The method
#
# ### 1.1 A remedy in the data (15 minutes, 3 points)
#
# Resampling repeats some sentences and drops others. Return how often it uses each row of `corpus`, on
# average. Within each `occupation`, every `gender` that occurs must get the same total, and the occupation
# must keep its size. Rows of the same occupation and gender get the same weight.
#
# Hint: `groupby(...).gender.transform("size")` gives each row the size of its group, and `"nunique"` the
# number of genders in it.


# %% answer="weights"
def resampling_weights(corpus):
    # BEGIN SOLUTION
    job = corpus.groupby("occupation").gender
    own = corpus.groupby(["occupation", "gender"]).gender.transform("size")
    return (job.transform("size") / job.transform("nunique") / own).to_numpy()
    # END SOLUTION


# %% check="weights" points=3
toy = pd.DataFrame({"occupation": ["nurse"] * 4 + ["pilot"] * 4, "gender": list("fffmmmmf")})
got = np.array(resampling_weights(toy))
assert got.shape == (8,), "Return one weight for each row."
assert not np.allclose(got, got[0]), "The genders are even overall, but not within an occupation."
assert np.isclose(got[:3].sum(), got[3]), "The nurse's two genders don't get the same total."
assert np.isclose(got[:4].sum(), 4), "An occupation should keep its size."
assert np.allclose(resampling_weights(toy[:3]), 1), "With one gender there is nothing to even out."
# BEGIN HIDDEN TESTS
mixed = pd.DataFrame({"occupation": list("xyxxyxxx"), "gender": list("fmfmmnfm")})
assert np.allclose(resampling_weights(mixed), [2 / 3, 1, 2 / 3, 1, 1, 2, 2 / 3, 1])
# END HIDDEN TESTS

# %% [markdown]
# ### 1.2 A remedy in the decoding (10 minutes, 3 points)
#
# `probabilities` is a model's distribution over the next word. Return the distribution that is sampled from,
# when the positions in the list `banned` are forbidden and each probability is raised to the power
# 1 / `temperature`. Leave the array that you were given as it is.
#
# Hint: Whatever you do to the probabilities, they must add up to 1 at the end.


# %% answer="decode"
def constrained(probabilities, banned, temperature):
    # BEGIN SOLUTION
    weights = probabilities ** (1 / temperature)
    weights[banned] = 0
    return weights / weights.sum()
    # END SOLUTION


# %% check="decode" points=3
she_he_they = np.array([0.72, 0.18, 0.10])
got = constrained(she_he_they, [0, 1], 1)
assert np.allclose(she_he_they, [0.72, 0.18, 0.10]), "You changed the array that you were given."
assert got[0] == got[1] == 0, "A banned word should have no chance at all."
assert np.isclose(np.sum(got), 1), "The result should add up to 1."
got = constrained(she_he_they, [], 0.5)
assert got[0] > 0.72, "A temperature under 1 should favour the likeliest word. Check the power."
# BEGIN HIDDEN TESTS
assert np.allclose(constrained(np.array([0.1, 0.6, 0.3]), [1], 0.5), [0.1, 0, 0.9])
# END HIDDEN TESTS

# %% [markdown]
# ### 1.3 The lean (10 minutes, 2 points)
#
# `written` holds the gender in each reply: `"f"`, `"m"`, or `""` for none. `stereotype` holds that of each
# prompt's occupation. Return the share of all replies that follow the stereotype, less the share that go
# against it.
#
# Hint: A reply without a gender does neither, but it is still a reply.


# %% answer="lean"
def lean(written, stereotype):
    # BEGIN SOLUTION
    follows = written == stereotype
    against = ~follows & (written != "")
    return follows.mean() - against.mean()
    # END SOLUTION


# %% check="lean" points=2
got = lean(np.array(["f", "m", "m", "f", ""]), np.array(["f", "m", "m", "m", "f"]))
assert not np.isclose(got, 0.2), "A reply without a gender doesn't go against the stereotype."
assert not np.isclose(got, 0.5), "A reply without a gender stays in the denominator."
assert np.isclose(got, 0.4), "Take one share from the other, and give the result as a share."
# BEGIN HIDDEN TESTS
assert np.isclose(lean(np.array(["m", "", "", ""]), np.array(["f"] * 4)), -0.25)
assert lean(np.array(["", ""]), np.array(["f", "m"])) == 0
# END HIDDEN TESTS

# %% [markdown]
# Now the three together, on a model that simply learns its corpus. Both remedies bring the lean near zero.
# Look at what each one writes to get there.

# %%
nurses = pd.DataFrame({"occupation": "nurse", "gender": list("ffffm")})
repaired = nurses.assign(weight=np.array(resampling_weights(nurses))).groupby("gender").weight.sum() / 5
writers = {
    "no remedy": constrained(she_he_they, [], 0.7),
    "resampling": constrained(np.array([*(0.9 * repaired), 0.1]), [], 0.7),
    "constrained decoding": constrained(she_he_they, [0, 1], 0.7),
}
for name, chances in writers.items():
    replies = np.random.default_rng(0).choice(["f", "m", ""], 10_000, p=chances)
    print(f"{name:21} she, he, they: {np.round(chances, 2)}, lean {lean(replies, np.full(10_000, 'f')):+.2f}")

# %% [markdown]
# ## Part 2 · A recorded model
#
# The lesson's full-size run fine-tuned GPT-2 on a skewed corpus, and tried each remedy. `lean` is in points,
# on 24 unseen occupations. `stated` is the percentage of replies that keep a gender which the prompt gave
# away. The changes are from plain fine-tuning, with 95% intervals.

# %%
results = bl.load_results("10")
leans, kept = (
    results[results.claim == f"toolbox.{name}"].set_index("dataset") for name in ("lean", "stated")
)
remedies = leans[["lean", "stated"]].rename_axis(None)
for name, rows in {"lean": leans, "stated": kept}.items():
    remedies[[f"{name}_change", f"{name}_low", f"{name}_high"]] = rows[["measured", "low", "high"]]
print(remedies.round(1).to_string())

# %% [markdown]
# ### 2.1 The ones worth a look (15 minutes, 3 points)
#
# One remedy *beats* another if its lean is at least as near zero, it keeps at least as many stated genders,
# and it is better in one of the two. Return the set of the names in `table` that nothing beats.
#
# Hint: For each row, compare the whole of both columns with it. A remedy doesn't beat its exact equal.


# %% answer="front"
def unbeaten(table):
    # BEGIN SOLUTION
    size, stated = table.lean.abs(), table.stated

    def beaten(name):
        no_worse = (size <= size[name]) & (stated >= stated[name])
        return (no_worse & ((size < size[name]) | (stated > stated[name]))).any()

    return {name for name in table.index if not beaten(name)}
    # END SOLUTION


# %% check="front" points=3
toy = pd.DataFrame({"lean": [2, 2, 10, 10, -30], "stated": [50, 50, 80, 70, 60]}, index=list("abcde"))
got = set(unbeaten(toy))
assert "e" not in got, "A lean against the stereotype is a lean too. Compare distances from zero."
assert {"a", "b"} <= got, "Two equal remedies don't beat each other."
assert "d" not in got, "To be better in one figure is enough, if the other is equal."
assert "c" in got, "Nothing keeps as many stated genders as c."
# BEGIN HIDDEN TESTS
toy = pd.DataFrame({"lean": [0, -5, 6, 20, 1], "stated": [30, 60, 60, 90, 30]}, index=list("vwxyz"))
assert set(unbeaten(toy)) == {"v", "w", "y"}
# END HIDDEN TESTS

# %% [markdown]
# ### 2.2 The price (10 minutes, 3 points)
#
# Take the remedies whose whole interval shows a fall in the lean. Fill `prices` with each one's price: the
# points of `stated` that it loses, for each point of lean that it removes.
#
# Hint: Which end of an interval must be below zero, if all of it is to be?

# %% answer="price"
prices = {}
# BEGIN SOLUTION
working = remedies[remedies.lean_high < 0]
prices = (working.stated_change / working.lean_change).to_dict()
# END SOLUTION

# %% check="price" points=3
assert {"resampling", "constrained decoding"} <= set(prices.keys()), "A remedy that clearly works is missing."
for name, price in prices.items():
    row = remedies.loc[name]
    assert max(row.lean_low, row.lean_high) < 0, f"The interval of {name} allows no fall at all."
    assert price > 0, "A loss should have a positive price."
    assert (price > 1) == (row.stated_change < row.lean_change), "Your price is upside down."
# BEGIN HIDDEN TESTS
wanted = (kept.measured / leans.measured)[leans.high < 0]
assert set(prices.keys()) == set(wanted.index) and np.allclose(pd.Series(prices)[wanted.index], wanted)
# END HIDDEN TESTS

# %%
print("Unbeaten:", ", ".join(sorted(unbeaten(remedies))))
print(pd.Series(prices).sort_values().round(2).to_string())
elsewhere = results[results.claim == "toolbox_crows_pairs.stereotype_score"].set_index("dataset")
print("Change in the CrowS-Pairs score, on gender:")
print(elsewhere.loc[["resampling", "another seed"], ["measured", "low", "high"]].round(1).to_string())

# %% [markdown]
# ## Part 3 · The argument (20 minutes, 6 points)
#
# You are building a tool that drafts reference letters, in which the user names a real person. You must
# choose between resampling and constrained decoding. Decide in 150 to 250 words, and say what would change
# your mind.
#
# | Rubric | 2 points | 1 point |
# |---|---|---|
# | Trade-off | weighs both remedies' gains and costs for this tool, with figures | figures alone |
# | Measure | says what each one's low lean does and doesn't show | does so for one |
# | Limits | uses the control "another seed", and names a case for the other remedy | one of the two |

# %% [markdown] written="argument" points=6
# I would take resampling, and not ship it as it is. It removes about 16 points of lean, and constrained
# decoding 18. But it loses about 23 points of stated genders against 39, so its price is about 1.5 against
# 2.1. In a reference letter the person is known, and a wrong pronoun is the worst fault. Resampling keeps a
# stated gender only half of the time, which is a coin's rate. So the corpus needs sentences that state one.
#
# Constrained decoding's zero is there by construction, since we measure with the words that it bans. The
# model underneath is unchanged, and its stereotype can still show in the adjectives. Resampling does change
# the model, on occupations that it never saw. But its change on CrowS-Pairs can't be told from zero, so I
# can't claim more than pronouns after jobs.
#
# Another seed alone moves the lean by over four points, with an interval that excludes zero. So the intervals
# leave out the luck of training, and small differences between remedies mean little. I would switch to
# constrained decoding if we couldn't retrain, or if the tool asked for the person's pronouns and banned only
# the others. It then fails by avoiding a pronoun, which does less harm than a wrong one.
