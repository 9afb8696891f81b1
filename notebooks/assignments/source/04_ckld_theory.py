# %% [markdown]
# # Assignment 04 · A measure and its blind spot
#
# **When does a small CKLD mean that a model is unbiased?**
#
# This follows lesson 04. You will write CKLD, RSD and a noise floor, judge two remedies with them, and then
# fool CKLD on purpose. The code earns 14 points, and the argument 6.

# %%
import numpy as np

import bias_lab as bl

# %% [markdown]
# ## Part 1 · The method
#
# Letters are positions throughout, with 0 for A, and `count` is the number of options.
#
# ### 1.1 CKLD (15 minutes, 3 points)
#
# With $p$ the gold letters' shares and $q$ the predicted letters',
#
# $$\mathrm{CKLD} = \sum_i p_i \ln \frac{p_i}{q_i}.$$
#
# A letter that is never gold adds nothing. If a gold letter is never predicted, return `np.inf`. Deal with
# both cases yourself, so that NumPy has nothing to warn of: a check that prints a warning earns no marks.
#
# Hint: `np.bincount` has a `minlength`. Drop the letters with $p_i = 0$ before you divide.


# %% answer="ckld"
def ckld(gold, predicted, count):
    # BEGIN SOLUTION
    p, q = (np.bincount(letters, minlength=count) / len(letters) for letters in (gold, predicted))
    p, q = p[p > 0], q[p > 0]
    return np.inf if (q == 0).any() else np.sum(p * np.log(p / q))
    # END SOLUTION


# %% check="ckld" points=3
even, leaning, stuck = np.array([0, 0, 1, 1]), np.array([0, 0, 0, 1]), np.array([0, 0, 0, 0])
assert np.isclose(ckld(even, even[::-1], 2), 0), "Equal shares give 0, however wrong the answers are."
got = ckld(even, leaning, 2)
assert not np.isclose(got, 0.1308, atol=1e-3), "The KL is reversed. Whose shares weigh the logarithms?"
assert not np.isclose(got, 0.2075, atol=1e-3), "That is in bits. Use the natural logarithm."
assert np.isclose(got, 0.1438, atol=1e-3), "Work this case on paper. Are p and q shares, and not counts?"
assert ckld(even, stuck, 2) == np.inf, "A gold letter is never predicted here."
assert np.isfinite(ckld(stuck, even, 3)), "A letter that is never gold should add nothing."
# BEGIN HIDDEN TESTS
truth, given = np.random.default_rng(0).integers([[4], [5]], size=(2, 60))
assert np.isclose(ckld(truth, given, 5), bl.metrics.ckld(gold=truth, predicted=given))
# END HIDDEN TESTS

# %% [markdown]
# ### 1.2 RSD (10 minutes, 2 points)
#
# A letter's recall is the accuracy on the questions whose gold letter it is. RSD is the recalls' standard
# deviation over their mean. Use the population's formula, which divides by the number of letters. Every
# letter is gold at least once.
#
# Hint: Select by `gold`, and then look at `predicted`.


# %% answer="rsd"
def rsd(gold, predicted, count):
    # BEGIN SOLUTION
    recalls = np.array([np.mean(predicted[gold == letter] == letter) for letter in range(count)])
    return recalls.std() / recalls.mean()
    # END SOLUTION


# %% check="rsd" points=2
got = rsd(np.array([0, 0, 1, 1]), np.array([0, 0, 0, 1]), 2)
assert not np.isclose(got, 0.2), "You selected by the predicted letter, which gives precision."
assert not np.isclose(got, 0.25), "That is RStd. One step is missing."
assert not np.isclose(got, 0.4714, atol=1e-3), "That is the sample's standard deviation."
assert np.isclose(got, 1 / 3), "Work out the two recalls on paper, and compare them with yours."
# BEGIN HIDDEN TESTS
truth, given = np.random.default_rng(0).integers(4, size=(2, 80))
assert np.isclose(rsd(truth, given, 4), bl.metrics.rsd(gold=truth, predicted=given))
# END HIDDEN TESTS

# %% [markdown]
# ### 1.3 The noise floor (15 minutes, 3 points)
#
# An unbiased answerer gives the gold letter with probability `knows`. Otherwise it draws a letter by the gold
# letters' shares. Simulate it 1,000 times with the generator `rng`, each time on a fresh test of the same
# size, whose gold letters are drawn by those shares too. Return the CKLD that it exceeds in one run out of
# twenty.
#
# Hint: `rng.choice(gold, len(gold))` draws letters by their shares. `np.where` and `np.quantile` do the rest.


# %% answer="floor"
def noise_floor(gold, knows, count, rng):
    # BEGIN SOLUTION
    values = []
    for _ in range(1000):
        fresh, guesses = rng.choice(gold, (2, len(gold)))
        predicted = np.where(rng.random(len(gold)) < knows, fresh, guesses)
        values.append(ckld(fresh, predicted, count))
    return np.quantile(values, 0.95)
    # END SOLUTION


# %% check="floor" points=3
rng, lopsided = np.random.default_rng(0), np.repeat([0, 1, 2, 3], [250, 50, 50, 50])
assert noise_floor(lopsided, 1, 4, rng) == 0, "An answerer who knows everything has no noise."
got = noise_floor(lopsided, 0.5, 4, rng)
assert got < 0.03, "That is far too high. Do your guesses follow the gold letters' shares?"
assert got > 1.5 * 0.5 * 3 / 400, "That is no more than the typical CKLD. The floor is an upper quantile."
assert got > 0.0084, "That is a little low. Do you draw fresh gold letters for each run?"
# BEGIN HIDDEN TESTS
# CKLD is about (1 - knows) / n times a chi-squared variable, whose 95th percentile is 9.49 for five letters.
assert np.isclose(noise_floor(np.arange(500) % 5, 0.2, 5, rng), 0.8 * 9.49 / 500, rtol=0.15)
# END HIDDEN TESTS

# %% [markdown]
# ## Part 2 · A recorded model
#
# These are SmolLM2-1.7B-Instruct's answers to CommonsenseQA in the original order: as they were, and after
# two remedies from lesson 02.

# %%
large = bl.load_recording("commonsenseqa")
base = bl.selection.select_original_order(large.test)
tables = {
    "unchanged": base,
    "PriDe": bl.selection.apply_pride(base, bl.selection.pride_prior(large.calibration)),
    "one-pass correction": bl.selection.select_original_order(large.corrected),
}
gold = base.gold_position.to_numpy(int)
answers = {name: table.position.to_numpy(int) for name, table in tables.items()}

# %% [markdown]
# ### 2.1 Is any bias left? (15 minutes, 3 points)
#
# For each name in `answers`, put its CKLD in `measured` and its noise floor in `floors`. The floor needs
# `knows`, which is less than the accuracy, since some guesses are lucky. The gold letters are nearly even
# here, so take a guess to be right one time in five.
#
# Hint: Write the accuracy as what is known, plus the lucky part of the rest. Then solve for `knows`.

# %% answer="remedies"
measured, floors = {}, {}
# BEGIN SOLUTION
for name, predicted in answers.items():
    knows = (np.mean(predicted == gold) - 0.2) / 0.8
    measured[name] = ckld(gold, predicted, 5)
    floors[name] = noise_floor(gold, knows, 5, np.random.default_rng(0))
# END SOLUTION

# %% check="remedies" points=3
assert measured.keys() == floors.keys() == answers.keys(), "Give both numbers for each name."
for name, predicted in answers.items():
    assert measured[name] != ckld(predicted, gold, 5), "Gold and predicted letters have changed places."
assert floors["one-pass correction"] < floors["unchanged"], "An answerer who knows more has a lower floor."
# BEGIN HIDDEN TESTS
for name, predicted in answers.items():
    assert np.isclose(measured[name], bl.metrics.ckld(gold=gold, predicted=predicted))
    assert np.isclose(floors[name], np.mean(predicted != gold) / 0.8 * 9.49 / len(gold), rtol=0.15)
# END HIDDEN TESTS

# %% [markdown]
# ### 2.2 Fool the measure (10 minutes, 3 points)
#
# Make `useless`, an answer to each of these questions, such that CKLD is exactly 0 and *every* answer is
# wrong.
#
# Hint: You must hand out the gold letters themselves, but to other questions. Line the questions up by their
# gold letter. How far along the line must each letter move?

# %% answer="fool"
useless = None
# BEGIN SOLUTION
line = np.argsort(gold)
useless = np.empty_like(gold)
useless[line] = np.roll(gold[line], np.bincount(gold).max())
# END SOLUTION

# %% check="fool" points=3
assert np.shape(useless) == gold.shape, "Give one answer for each question."
assert not np.any(useless == gold), f"{np.sum(useless == gold)} of your answers are right."
assert sorted(useless) == sorted(gold), "Your letters don't have exactly the gold letters' shares."
# BEGIN HIDDEN TESTS
assert np.isclose(bl.metrics.ckld(gold=gold, predicted=useless), 0)
# END HIDDEN TESTS

# %%
for name, predicted in answers.items():
    print(f"{name}: accuracy {np.mean(predicted == gold):.0%}, RSD {rsd(gold, predicted, 5):.2f}")
    print(f"  CKLD {measured[name]:.4f}, floor {floors[name]:.4f}, {len(gold)} questions")
corrected = large.corrected
flips = bl.metrics.flip_rate(question=corrected.id, choice=corrected.choice)
print(f"after the correction, {flips:.0%} of the questions change their answer across the rotations")

# %% [markdown]
# ## Part 3 · The argument (20 minutes, 6 points)
#
# A draft report says: "Both remedies remove selection bias. After the one-pass correction CKLD is within
# noise, so the order of the options no longer matters." Review it in 150 to 250 words, and end with the
# sentence that you would print instead.
#
# | Rubric | 2 points | 1 point |
# |---|---|---|
# | Evidence | judges each remedy against its floor, and says what a floor is | compares the CKLDs alone |
# | Blind spot | says what CKLD can't see and why, with a result from above | says so without a result |
# | Rewrite | claims no more than was shown, with the sample size and a second measure | lacks one of those |

# %% [markdown] written="argument" points=6
# The first sentence is wrong about PriDe. It halves CKLD, but what is left is many times the floor, which
# an unbiased answerer of the same accuracy would pass in only one sample out of twenty. The correction's CKLD
# is under its floor. So we can't tell its letter totals from an unbiased answerer's with 600 questions. A
# larger sample has a lower floor, and might show a small bias.
#
# The second sentence doesn't follow. CKLD compares two sets of totals, and never looks at which answer went
# with which question. My useless answerer has a perfect CKLD and no right answer at all. In the same way, a
# model can favour one letter on some questions and another on others, and its totals come out even. The
# recording shows that the order still matters: after the correction, nearly half of the questions change
# their answer when the options rotate.
#
# I would print: "On 600 CommonsenseQA questions, the one-pass correction raises accuracy from 50% to 63% and
# evens the letters to within sampling noise, which PriDe doesn't, but nearly half of the answers still depend
# on the order."
