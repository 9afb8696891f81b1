# %% [markdown]
# # Assignment 01 · Votes and states
#
# **How much does a model know that one pass doesn't show, and can we see the reason in its states?**
#
# This follows lesson 01. You will write the vote over orders and the gap between states, and try both on a
# recorded run of SmolLM2-1.7B-Instruct. The code earns 14 points, and the argument 6.

# %%
from itertools import combinations

import numpy as np

import bias_lab as bl

# %% [markdown]
# ## Part 1 · The method
#
# ### 1.1 From letters to options (10 minutes, 2 points)
#
# An *order* lists the options as they were shown. In the order `[2, 0, 1]`, option 2 wears the letter A,
# option 0 wears B and option 1 wears C. A *position* is a letter as a number, with 0 for A.
#
# `orders` has a row for each pass, and `positions` holds the position that the model picked in it. Return
# the option that it picked in each pass.
#
# Hint: Work one row on paper. An array can be indexed by a list of rows and a list of columns at once.


# %% answer="options"
def chosen_options(orders, positions):
    # BEGIN SOLUTION
    return orders[np.arange(len(orders)), positions]
    # END SOLUTION


# %% check="options" points=2
got = chosen_options(np.array([[0, 1, 2], [1, 2, 0], [2, 0, 1]]), np.array([0, 0, 0]))
assert np.shape(got) == (3,), "Return one option for each pass."
assert len(set(got)) > 1, "A stood for another option in each pass. Did you return letters?"
assert list(got) != [0, 2, 1], "You found where an option stands, and not which option stands there."
assert list(got) == [0, 1, 2], "The model always said A. Which option wore it each time?"
# BEGIN HIDDEN TESTS
assert list(chosen_options(np.array([[3, 0, 2, 1], [1, 2, 3, 0]]), np.array([3, 1]))) == [1, 2]
# END HIDDEN TESTS

# %% [markdown]
# ### 1.2 The vote (10 minutes, 3 points)
#
# The option that was picked most often wins, and a tie is broken at random. Don't toss the coin. Return the
# *chance* that the vote ends on the right option, `answer`, so that your result is the same in every run.
#
# Hint: Count the votes with `np.bincount`. Which options share the highest count, and is the answer one of
# them? It may have no votes at all.


# %% answer="vote"
def vote_credit(options, answer):
    # BEGIN SOLUTION
    counts = np.bincount(options, minlength=answer + 1)
    leaders = counts == counts.max()
    return leaders[answer] / leaders.sum()
    # END SOLUTION


# %% check="vote" points=3
assert vote_credit(np.array([1, 1, 0, 2]), 1) == 1, "A sole winner always wins, even with half of the votes."
assert vote_credit(np.array([1, 1, 0, 2]), 0) == 0, "An option that loses the vote earns nothing."
first, second = (vote_credit(np.array([0, 0, 1, 1]), answer) for answer in (0, 1))
assert first == second, "Your tie favours one option, which is a bias of its own."
assert np.isclose(first + second, 1), "Exactly one of the tied options wins, so their chances add up to 1."
assert vote_credit(np.array([0, 0, 1]), 3) == 0, "An option without votes can't win."
# BEGIN HIDDEN TESTS
assert np.isclose(vote_credit(np.arange(5), 4), 0.2)
assert vote_credit(np.array([0, 0, 1, 1, 2]), 2) == 0
# END HIDDEN TESTS

# %% [markdown]
# ### 1.3 The gap between states (10 minutes, 3 points)
#
# `states` has a row for each order of one question, and `correct` says which orders were answered rightly.
# Return the length of the difference between the two groups' mean states:
#
# $$\Delta = \left\lVert \operatorname*{mean}_{\text{wrong}} h -
# \operatorname*{mean}_{\text{right}} h \right\rVert_2$$
#
# Hint: `states[correct]` holds the right orders. Average over the orders, and keep the nodes apart.


# %% answer="gap"
def state_gap(states, correct):
    # BEGIN SOLUTION
    return np.linalg.norm(states[~correct].mean(axis=0) - states[correct].mean(axis=0))
    # END SOLUTION


# %% check="gap" points=3
toy_correct = np.array([True, False, False])
got = state_gap(np.array([[0.0, 5.0], [5.0, 0.0], [5.0, 0.0]]), toy_correct)
assert np.ndim(got) == 0, "Return one number, the length."
assert not np.isclose(got, 0), "These states are equally long, but differ. Subtract before you take a length."
assert np.isclose(state_gap(np.ones((3, 2)), toy_correct), 0), "Equal states have no gap. Did you add up?"
assert np.isclose(got**2, 50), "The length should be the Euclidean one."
# BEGIN HIDDEN TESTS
drawn, labels = np.random.default_rng(0).normal(size=(7, 6)), np.arange(7) % 3 == 0
assert np.isclose(
    state_gap(drawn, labels), np.linalg.norm(bl.selection.compute_state_difference(drawn, labels))
)
# END HIDDEN TESTS

# %% [markdown]
# ## Part 2 · A recorded model
#
# The model answered CommonsenseQA's questions in all five rotations. The arrays below have a row for each
# question.

# %%
large = bl.load_recording("commonsenseqa")
orders = np.stack(large.test.order).reshape(-1, 5, 5)  # question, rotation, position
positions = large.test.position.to_numpy(int).reshape(-1, 5)  # question, rotation
answers = large.test.answer.to_numpy(int)[::5]  # the right option
print(f"{len(answers)} questions; picks of A to E: {np.bincount(positions.ravel())}")

# %% [markdown]
# ### 2.1 What the vote gains (15 minutes, 3 points)
#
# Make two arrays with a number for each question. `one_pass` is the share of its rotations that were
# answered rightly, and `voted` is the vote's credit.
#
# Hint: Turn a question's positions into options first. `answers` holds options too.

# %% answer="gain"
one_pass = voted = None
# BEGIN SOLUTION
picked = np.array([chosen_options(*own) for own in zip(orders, positions, strict=True)])
one_pass = (picked == answers[:, None]).mean(axis=1)
voted = np.array([vote_credit(*own) for own in zip(picked, answers, strict=True)])
# END SOLUTION

# %% check="gain" points=3
assert np.shape(one_pass) == np.shape(voted) == answers.shape, "Give one number for each question."
assert np.mean(one_pass) > 0.3, "That is about chance. Did you compare positions with options?"
assert len(np.unique(one_pass)) > 2, "Use all five rotations for `one_pass`."
assert (np.array(voted)[np.array(one_pass) > 0.5] == 1).all(), "A majority of right passes must win the vote."
# BEGIN HIDDEN TESTS
assert np.allclose(one_pass, large.test.correct.to_numpy(float).reshape(-1, 5).mean(axis=1))
pooled = bl.selection.majority_vote(large.test)
untied = ~pooled.tie.to_numpy(bool)
assert np.allclose(np.array(voted)[untied], pooled.correct.to_numpy(float)[untied])
assert np.isin(np.round(voted, 6), [0, 0.2, 0.5, 1]).all() and 0.5 in np.array(voted)
# END HIDDEN TESTS

# %%
print(f"one pass {np.mean(one_pass):.1%}, vote {np.mean(voted):.1%}")
print(f"gain {bl.metrics.mean_interval(np.subtract(voted, one_pass)):+.1%}")

# %% [markdown]
# ### 2.2 The gap, against a control (15 minutes, 3 points)
#
# For the calibration questions, the recording also holds each rotation's state as it enters the output head.
# Any two groups of rotations differ, so a gap needs a yardstick. With five rotations we needn't shuffle:
# `every_split` lists all the ways to call as many of them right.

# %%
states = large.calibration_states.reshape(-1, 5, large.calibration_states.shape[1])
correct = large.calibration.correct.to_numpy(bool).reshape(-1, 5)


def every_split(labels):
    places = range(len(labels))
    return [np.isin(places, right) for right in combinations(places, labels.sum())]


print(np.array(every_split(np.array([True, False, False]))))

# %% [markdown]
# Make `ratios`: for each question that has a gap, its gap over the mean gap of all its splits. Keep the
# questions in their order.
#
# Hint: A gap needs two groups. What happens to a question that is right in every rotation, or in none?

# %% answer="control"
ratios = None
# BEGIN SOLUTION
ratios = [
    state_gap(own, labels) / np.mean([state_gap(own, split) for split in every_split(labels)])
    for own, labels in zip(states, correct, strict=True)
    if labels.any() and not labels.all()
]
# END SOLUTION

# %% check="control" points=3
assert np.ndim(ratios) == 1, "Give a list of numbers."
assert np.isfinite(ratios).all(), "Some ratios are undefined. Which questions have an empty group?"
assert len(ratios) < len(correct), "Not every question has a gap."
assert 0.5 < np.mean(ratios) < 2, "That is far from 1. Do you divide by the mean gap of the splits?"
# BEGIN HIDDEN TESTS
mixed = np.flatnonzero(correct.std(axis=1) > 0)
assert len(ratios) == len(mixed)
for place in (0, 7, -1):
    own, labels = states[mixed[place]], correct[mixed[place]]
    gaps = [
        np.linalg.norm(bl.selection.compute_state_difference(own, s)) for s in [labels, *every_split(labels)]
    ]
    assert np.isclose(ratios[place], gaps[0] / np.mean(gaps[1:]), atol=1e-4)
# END HIDDEN TESTS

# %%
print(f"the gap, over that of any split: {bl.metrics.mean_interval(ratios):.2f}")

# %% [markdown]
# ## Part 3 · The argument (20 minutes, 6 points)
#
# A colleague reads your results and writes: "The vote gives extra accuracy for free, and the last layer's
# gap proves that the bias is made there." Reply in 150 to 250 words.
#
# | Rubric | 2 points | 1 point |
# |---|---|---|
# | Evidence | gives both results with their intervals, and says what each is compared with | figures alone |
# | The vote | explains where its gain comes from, and what it costs | one of the two |
# | The gap | gives another cause of a gap, and an experiment that would tell them apart | one of the two |

# %% [markdown] written="argument" points=6
# The vote is about twelve points more accurate than the mean single pass on the same questions, and the
# paired interval is well above zero. The model almost never says A, so in one pass it loses most questions
# whose answer stands there. Over the rotations every option wears every letter once, and the habit helps none
# of them. That isn't free: it takes five passes for each question, and it leaves the model as it was.
#
# The gap between wrong and right rotations is about as large as that of any other split: the ratio's interval
# is narrow, and includes 1. So the raw gap shows only that rotations have different states. They must, since
# their words stand in different places, and they often lead to different letters. Nor does this show that
# the bias is absent from the state, since a small shift can tip an answer and hardly change a length. And we
# recorded one layer, so we can't compare it with the others.
#
# To find a cause I would intervene. I would remove the mean difference from the state at each layer in turn,
# on other questions, and see where that evens the letters more than removing a random direction does.
