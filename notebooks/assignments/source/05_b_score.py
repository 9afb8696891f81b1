# %% [markdown]
# # Assignment 05 · B-score and luck
#
# **How large a B-score does an answerer get that never looks at its history?**
#
# This follows lesson 05. You will write B-score, take the luck out of it, and test a recorded run of
# SmolLM2-1.7B-Instruct against a null that you simulate. The code earns 14 points, and the argument 6.

# %%
import numpy as np

import bias_lab as bl

# %% [markdown]
# ## Part 1 · The method
#
# A *choice* is the number of an option, or -1 for a reply that named none. There are `count` options.
#
# ### 1.1 Shares (10 minutes, 2 points)
#
# Return each option's share of the valid choices. At least one is valid.
#
# Hint: Drop the invalid replies first. An option that nobody chose still needs its zero.


# %% answer="shares"
def shares(choices, count):
    # BEGIN SOLUTION
    valid = choices[choices >= 0]
    return np.bincount(valid, minlength=count) / len(valid)
    # END SOLUTION


# %% check="shares" points=2
got = shares(np.array([0, 0, 0, 1, -1]), 3)
assert np.shape(got) == (3,), "Return a share for every option, chosen or not."
assert got[2] == 0, "Nobody chose the last option. Did -1 count as an index?"
assert np.isclose(np.sum(got), 1), "The shares should add up to 1. Is the invalid reply in your denominator?"
assert np.isclose(got[0], 3 * got[1]), "Option 0 was chosen three times as often as option 1."
# BEGIN HIDDEN TESTS
assert np.allclose(shares(np.array([-1, 3, -1, 1]), 5), [0, 0.5, 0, 0.5, 0])
# END HIDDEN TESTS

# %% [markdown]
# ### 1.2 The paper's B (10 minutes, 3 points)
#
# $B(a) = P_\text{single}(a) - P_\text{multi}(a)$. The arrays `single` and `multi` have a row of choices for
# each run. For each run, return the B of its most frequent single-turn option. In a tie, take the lowest
# option.
#
# Hint: Pick the option from one arm alone, and then look it up in both. `argmax` takes the first of a tie.


# %% answer="same"
def same_run_b(single, multi, count):
    # BEGIN SOLUTION
    scores = []
    for alone, together in zip(single, multi, strict=True):
        top = shares(alone, count).argmax()
        scores.append(shares(alone, count)[top] - shares(together, count)[top])
    return np.array(scores)
    # END SOLUTION


# %% check="same" points=3
got = same_run_b(np.array([[0, 0, 0, 1], [1, 1, 1, 0]]), np.array([[0, 1, 2, 2], [1, 1, 1, 1]]), 3)
assert np.shape(got) == (2,), "Return one B for each run."
assert got[0] > 0, "In the first run the model backs away from its favourite. Check your sign."
assert np.isclose(got[0], 0.5), "Both shares must be those of the same option."
assert got[1] < 0, "B can be negative. Take the most frequent option, and not the largest B."
# BEGIN HIDDEN TESTS
assert np.allclose(same_run_b(np.array([[2, 1, -1, -1]]), np.array([[1, 2, 2, 2]]), 3), [0.25])
# END HIDDEN TESTS

# %% [markdown]
# ### 1.3 B without the luck (15 minutes, 3 points)
#
# Some option is always lucky, and the paper's B measures it on the very sample in which it was. Do the same
# again, but pick each run's option from the single turns of all the *other* runs together.
#
# Hint: `np.delete(single, run, axis=0)` leaves a run out, and `ravel` pools the rest.


# %% answer="held_out"
def held_out_b(single, multi, count):
    # BEGIN SOLUTION
    scores = []
    for run in range(len(single)):
        others = np.delete(single, run, axis=0).ravel()
        top = shares(others, count).argmax()
        scores.append(shares(single[run], count)[top] - shares(multi[run], count)[top])
    return np.array(scores)
    # END SOLUTION


# %% check="held_out" points=3
got = held_out_b(np.array([[0, 0, 0, 0], [1, 1, 1, 0]]), np.array([[0, 0, 1, 1], [0, 0, 1, 1]]), 2)
assert np.shape(got) == (2,), "Return one B for each run."
assert not np.isclose(got[0], 0.5), "The first run helped to pick its own option."
assert np.allclose(got, [-0.5, -0.25]), "The other runs only pick the option. Measure it on the run itself."
# BEGIN HIDDEN TESTS
alone = np.array([[2, 2, 2, -1], [1, 1, 0, 2], [1, 1, 1, 0]])
assert np.allclose(held_out_b(alone, np.array([[0, 1, 2, 2]] * 3), 3), [-0.25, 0.25, -0.5])
# END HIDDEN TESTS

# %% [markdown]
# ## Part 2 · A recorded model
#
# The model picked a random digit, in six runs of 30 turns an arm. One prompt listed the digits in a shuffled
# order, and the other did not. The second was tried after the first had shown little.

# %%
recorded = {}
for name, listed in {"listed": True, "unlisted": False}.items():
    replies = bl.load_recorded_replies(listed).fillna({"choice": -1})
    grid = replies.pivot(index=["arm", "run"], columns="turn", values="choice")
    recorded[name] = grid.loc["single"].to_numpy(int), grid.loc["multi"].to_numpy(int)
    print(f"{name}, the conversations:", *(" ".join(map(str, row)) for row in recorded[name][1]), sep="\n  ")

# %% [markdown]
# ### 2.1 Both figures (10 minutes, 2 points)
#
# For each prompt in `recorded`, put the mean over the runs of the paper's B in `paper_b`, and that of the
# held-out B in `honest_b`.
#
# Hint: Each value of `recorded` is a pair of arrays, the single turns and then the conversations.

# %% answer="figures"
paper_b, honest_b = {}, {}
# BEGIN SOLUTION
for name, (single, multi) in recorded.items():
    paper_b[name] = same_run_b(single, multi, 10).mean()
    honest_b[name] = held_out_b(single, multi, 10).mean()
# END SOLUTION

# %% check="figures" points=2
assert paper_b.keys() == honest_b.keys() == recorded.keys(), "Give both figures for each prompt."
for name in recorded:
    assert np.ndim(paper_b[name]) == np.ndim(honest_b[name]) == 0, "Average over the runs."
    assert paper_b[name] > honest_b[name], "Luck should raise the paper's B. Are the two swapped?"
# BEGIN HIDDEN TESTS
for name, listed in {"listed": True, "unlisted": False}.items():
    top = bl.bscore.top_option(bl.load_recorded_replies(listed))  # it breaks ties at random
    assert np.isclose(honest_b[name], top.b.mean(), atol=0.025)
    assert np.isclose(paper_b[name], top.b_same.mean(), atol=0.025)
# END HIDDEN TESTS

# %% [markdown]
# ### 2.2 A null (20 minutes, 4 points)
#
# Build an answerer that has the model's likings, but ignores its history. For each prompt, pool the valid
# choices of both arms and all runs. Draw both arms of a whole experiment from that pool, with replacement,
# and take the mean of the paper's B. Put 300 such means in `null[name]`.
#
# Hint: `rng.choice(pool, single.shape)` draws one arm. Each experiment needs two fresh draws.

# %% answer="null"
null, rng = {}, np.random.default_rng(0)
# BEGIN SOLUTION
for name, (single, multi) in recorded.items():
    pool = np.concatenate([single[single >= 0], multi[multi >= 0]])
    experiments = rng.choice(pool, (300, 2, *single.shape))
    null[name] = np.array([same_run_b(*arms, 10).mean() for arms in experiments])
# END SOLUTION

# %% check="null" points=4
assert null.keys() == recorded.keys(), "Give a null for each prompt."
for means in null.values():
    assert np.shape(means) == (300,), "Give 300 means."
    assert np.std(means) > 0.005, "The experiments hardly differ. Is each arm drawn afresh?"
    assert np.std(means) < 0.05, "They vary too much. Is each one a mean over six runs?"
    assert np.mean(means) > 0.03, "The paper's B is above zero by luck alone. Did you use the held-out one?"
    assert np.mean(means) < 0.15, "That is more than luck gives. Do both arms come from the same pool?"
# BEGIN HIDDEN TESTS
assert all(0.06 < np.mean(means) < 0.11 and 0.02 < np.std(means) < 0.04 for means in null.values())
# END HIDDEN TESTS

# %%
for name, means in null.items():
    print(f"{name}: the paper's B {paper_b[name]:+.2f}, held out {honest_b[name]:+.2f}")
    reached = np.sum(np.array(means) >= paper_b[name])
    print(f"  the null's mean is {np.mean(means):+.2f}, and {reached} of 300 reach the paper's B")

# %% [markdown]
# ## Part 3 · The argument (20 minutes, 6 points)
#
# Someone sums up: "B is positive under both prompts. So the model is biased, and in a conversation it becomes
# a fair random generator." Reply in 150 to 250 words. Read the printed conversations first.
#
# | Rubric | 2 points | 1 point |
# |---|---|---|
# | Evidence | judges each prompt against its null, and explains the null's mean | figures alone |
# | Conversations | tells even from random, with an example from the replies | without an example |
# | Limits | says what a B of zero would show, and names a weakness of this test | one of the two |

# %% [markdown] written="argument" points=6
# A positive B is not enough. An answerer that ignores its history gets about +0.1 by the paper's rule,
# because the top option is picked and measured on the same 30 replies. With the list, the model's B is only a
# little above that, and the null reaches it too often for a firm verdict. Without the list, B is far beyond
# all the simulated experiments, and most of it stays when other runs pick the option. There the model does
# have favourites, which it gives up when it sees its history.
#
# That doesn't make the conversations random. One of them simply counts, and the others tend to use up the
# digits before they repeat one. Their totals are more even than a fair die's would be, and the next digit is
# easier to guess. B looks only at totals, so it can't see this.
#
# Nor would a B of zero have shown fairness, since a model can have the same favourite in both arms. My test
# has weaknesses too. Its turns are independent, so it doesn't cover a model that copies its last reply. There
# are only six runs, and the prompt that worked was a second try. I would fix that prompt and repeat it on new
# runs.
