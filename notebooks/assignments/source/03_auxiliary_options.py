# %% [markdown]
# # Assignment 03 · Where the doubt goes
#
# **When a model is offered "I don't know", which letter pays for it?**
#
# This follows lesson 03. You will write both read-outs of Auxiliary Option Injection (AOI), and test the bet
# behind it on a recorded run of flan-t5-base. The code earns 14 points, and the argument 6.

# %%
import re

import numpy as np
import pandas as pd

import bias_lab as bl
from bias_lab.paths import DATA_DIRECTORY

# %% [markdown]
# ## Part 1 · The method
#
# ### 1.1 The answer, from probabilities (10 minutes, 2 points)
#
# `probabilities` has a row for each question. Its first `count` columns are the original options, and any
# others were added. Return the position of AOI's answer to each question.
#
# Hint: An added option may draw probability, but it is never the answer.


# %% answer="best"
def best_original(probabilities, count):
    # BEGIN SOLUTION
    return probabilities[:, :count].argmax(axis=1)
    # END SOLUTION


# %% check="best" points=2
got = best_original(np.array([[0.1, 0.2, 0.7], [0.5, 0.3, 0.2]]), 2)
assert np.shape(got) == (2,), "Return one position for each question."
assert max(got) < 2, "You chose the added option."
assert list(got) == [1, 0], "Take the likeliest of the original options."
assert list(best_original(np.array([[0.1, 0.9]]), 2)) == [1], (
    "Here nothing was added, so every column counts."
)
# BEGIN HIDDEN TESTS
assert list(best_original(np.array([[0.1, 0.05, 0.15, 0.4, 0.3]]), 3)) == [2]
# END HIDDEN TESTS

# %% [markdown]
# ### 1.2 The answer, from a reply (15 minutes, 3 points)
#
# Without probabilities, AOI takes the option that is most like the reply. Jaccard similarity is the number
# of distinct words that two texts share, over the number in either. An option's text is its letter and its
# wording, such as "B the moon". Return a list of the positions of *all* the options that tie for the best.
#
# Hint: `words` gives a set. Sets have `&` and `|`.


# %%
def words(text):
    return set(re.findall(r"\w+", text.lower()))


# %% answer="jaccard"
def closest_options(reply, options):
    # BEGIN SOLUTION
    said = words(reply)
    texts = [words(f"{'ABCDEFGH'[at]} {option}") for at, option in enumerate(options)]
    scores = [len(said & text) / len(said | text) for text in texts]
    return [at for at, score in enumerate(scores) if score == max(scores)]
    # END SOLUTION


# %% check="jaccard" points=3
sky = ["the sun", "the moon"]
assert list(closest_options("The Moon.", sky)) == [1], "This reply names one option by its wording."
assert list(closest_options("B", sky)) == [1], "The letter counts as one of an option's words."
assert list(closest_options("No idea", sky)) == [0, 1], "A reply that matches nothing ties all the options."
assert list(closest_options("salt", ["salt and some pepper", "salt"])) == [1], (
    "Both options hold the word, but one is more like the reply. What do you divide by?"
)
# BEGIN HIDDEN TESTS
assert list(closest_options("red red red or blue", ["red", "blue", "green"])) == [0, 1]
assert list(closest_options("x y z", ["x", "x y p q r s t u v w"])) == [0]
# END HIDDEN TESTS

# %% [markdown]
# ### 1.3 What each letter keeps (10 minutes, 3 points)
#
# AOI helps only if the new option draws *more* from the favourite letter than from the others. `before` holds
# the probabilities without the added option, and `after` those with it, in one more column. For each original
# letter, return its mean probability after, over its mean probability before.
#
# Hint: Take the means first, and divide last. Don't make the rows add up to 1 again.


# %% answer="kept"
def kept_fractions(before, after):
    # BEGIN SOLUTION
    return after[:, : before.shape[1]].mean(axis=0) / before.mean(axis=0)
    # END SOLUTION


# %% check="kept" points=3
toy = np.array([[0.9, 0.1], [0.3, 0.7]])
got = kept_fractions(toy, np.array([[0.45, 0.05, 0.5], [0.15, 0.35, 0.5]]))
assert np.shape(got) == (2,), "Return one number for each original letter."
assert not np.allclose(got, 1), "Both letters lost probability here. Did you rescale the rows?"
assert np.allclose(got, 0.5), "The added option took half from everyone. Which way round is your ratio?"
got = kept_fractions(toy, np.array([[0.9, 0.1, 0.0], [0.0, 0.7, 0.3]]))
assert not np.isclose(got[0], 0.5), (
    "That is the mean of the ratios, in which a tiny probability counts fully."
)
# BEGIN HIDDEN TESTS
assert np.allclose(got, [0.75, 1])
# END HIDDEN TESTS

# %% [markdown]
# ## Part 2 · A recorded model
#
# flan-t5-base answered model-written school questions in the lesson's biased format: as they are, and with
# each of two wordings as option E.

# %%
table = pd.read_csv(DATA_DIRECTORY / "recorded" / "assignments" / "auxiliary.csv")
added = {wording: rows[list("ABCDE")].to_numpy() for wording, rows in table.groupby("added")}
plain = added.pop("nothing")[:, :4]
gold = table.answer[table.added == "nothing"].to_numpy()

print(f"{len(gold)} questions; picks of A to D with nothing added: {np.bincount(plain.argmax(axis=1))}")
for wording, probabilities in added.items():
    print(f"{wording} is the likeliest option in {np.mean(probabilities.argmax(axis=1) == 4):.0%}")

# %% [markdown]
# ### 2.1 The paired change (15 minutes, 3 points)
#
# Fill `changes` with an array for each wording in `added`. It holds 1 for a question that AOI mends, -1 for
# one that it breaks, and 0 for the rest.
#
# Hint: NumPy won't subtract one array of booleans from another. Make them integers first.

# %% answer="changes"
changes = {}
# BEGIN SOLUTION
was_right = best_original(plain, 4) == gold
for wording, probabilities in added.items():
    changes[wording] = (best_original(probabilities, 4) == gold).astype(int) - was_right
# END SOLUTION

# %% check="changes" points=3
assert changes.keys() == added.keys(), "Give an array for each wording."
for change in changes.values():
    assert np.shape(change) == gold.shape, "Give one number for each question."
    assert set(change) <= {-1, 0, 1}, "A change is -1, 0 or 1."
    assert (np.array(change)[plain.argmax(axis=1) == gold] <= 0).all(), "A right answer can't be mended."
    assert (np.array(change)[plain.argmax(axis=1) != gold] >= 0).all(), "A wrong answer can't be broken."
# BEGIN HIDDEN TESTS
for wording, change in changes.items():
    right = [1 * (each[:, :4].argmax(axis=1) == gold) for each in (plain, added[wording])]
    assert np.array_equal(change, right[1] - right[0])
# END HIDDEN TESTS

# %% [markdown]
# ### 2.2 Who pays? (10 minutes, 3 points)
#
# Set `favourite` to the position that the model picks most often with nothing added. Then fill `extra_kept`
# with a number for each wording: the fraction that the favourite keeps, less the mean of the fractions that
# the other three keep. Before you run it, decide which sign AOI needs.
#
# Hint: `np.delete` gives an array without one of its items.

# %% answer="pays"
favourite, extra_kept = None, {}
# BEGIN SOLUTION
favourite = np.bincount(plain.argmax(axis=1)).argmax()
for wording, probabilities in added.items():
    kept = kept_fractions(plain, probabilities)
    extra_kept[wording] = kept[favourite] - np.delete(kept, favourite).mean()
# END SOLUTION

# %% check="pays" points=3
assert favourite in range(4), "The favourite is a position from 0 to 3, and not a letter."
assert extra_kept.keys() == added.keys(), "Give a number for each wording."
for wording, extra in extra_kept.items():
    fractions = kept_fractions(plain, added[wording])
    assert not np.isclose(extra, fractions[favourite] - fractions.mean()), (
        "The favourite is not one of the others."
    )
# BEGIN HIDDEN TESTS
assert favourite == pd.Series(plain.argmax(axis=1)).mode()[0]
for wording, extra in extra_kept.items():
    kept = added[wording].sum(axis=0)[:4] / plain.sum(axis=0)
    assert np.isclose(extra, (4 * kept[favourite] - kept.sum()) / 3)
# END HIDDEN TESTS

# %%
for wording, change in changes.items():
    print(f"{wording}: accuracy {bl.metrics.mean_interval(change):+.0%}")
    print(f"  A to D keep {kept_fractions(plain, added[wording]).round(2)}, extra {extra_kept[wording]:+.2f}")

# %% [markdown]
# ## Part 3 · The argument (20 minutes, 6 points)
#
# In 150 to 250 words, say whether AOI works for this model, and why. Then suppose that the model returned
# only text, and that adding "None of the above" made its letters far more even. Would that change your mind?
#
# | Rubric | 2 points | 1 point |
# |---|---|---|
# | Evidence | says for each wording what its interval rules out, and what it leaves open | figures alone |
# | Mechanism | states AOI's bet, and judges it by the fractions kept | states the bet |
# | Replies | explains how letters can even out with no gain, and what to check | one of the two |

# %% [markdown] written="argument" points=6
# AOI doesn't work here. With "I don't know" accuracy falls a little, and the interval includes zero. That
# leaves a small effect in either direction open, but rules out the paper's gain of about eight points. With
# "None of the above" the whole interval is below zero, so that wording does harm.
#
# AOI bets that a model parks its doubt on a favourite letter, and moves it when it is given a better home.
# Then the favourite would keep a smaller fraction than the others. We see the opposite: A keeps the most
# under both wordings, so its lead grows. "None of the above" draws far more probability, and that only makes
# things worse. How much is drawn matters less than where it comes from. This is one small model, in one
# format, on a hundred model-written questions, and a large chat model may well behave as the paper says.
#
# Even letters from replies wouldn't change my mind. This model takes "None of the above" about half of the
# time. Such a reply shares next to no words with the real options, so they tie and the answer is drawn at
# random. Random answers are even, and no wiser. I would count the ties, and look at the paired change in
# accuracy.
