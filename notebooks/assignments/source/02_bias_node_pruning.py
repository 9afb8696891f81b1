# %% [markdown]
# # Assignment 02 · Pruning, against a control
#
# **Does Bias Node Pruning pick the nodes that matter?**
#
# This follows lesson 02. You will write the method's three steps, prune the recorded states of
# SmolLM2-1.7B-Instruct, and find out what the mask does to each letter. The code earns 14 points, and the
# argument 6.

# %%
import numpy as np

import bias_lab as bl

# %% [markdown]
# ## Part 1 · The method
#
# ### 1.1 The bias vector (15 minutes, 3 points)
#
# `states` has the shape (questions, orders, nodes), and `correct` the shape (questions, orders). For each
# question, take the mean state of its wrong orders less that of its right ones. Return the mean of those
# differences. A question counts only if it has orders of both kinds.
#
# Hint: Loop over the questions. If you pooled all the orders first, you would compare hard questions with
# easy ones, and not one order with another.


# %% answer="vector"
def bias_vector(states, correct):
    # BEGIN SOLUTION
    differences = [
        own[~right].mean(axis=0) - own[right].mean(axis=0)
        for own, right in zip(states, correct, strict=True)
        if right.any() and not right.all()
    ]
    return np.mean(differences, axis=0)
    # END SOLUTION


# %% check="vector" points=3
toy_states = np.array([[[1.0, 0.0], [3.0, 0.0]], [[0.0, 9.0], [0.0, 9.0]]])
got = bias_vector(toy_states, np.array([[True, False], [True, True]]))
assert np.shape(got) == (2,), "Return one number for each node."
assert np.isfinite(got).all(), "The second question has no wrong order. What should become of it?"
assert got[1] == 0, "Node 1 only tells the questions apart. Compare orders within a question."
assert got[0] > 0, "Node 0 is higher in the wrong order. Check the direction of your difference."
assert np.isclose(got[0], 2), "Average over the questions that count, and no others."
# BEGIN HIDDEN TESTS
drawn = np.random.default_rng(0).normal(size=(3, 4, 5))
labels = np.array([[1, 0, 0, 0], [0, 0, 0, 0], [1, 1, 0, 1]], bool)
wanted = np.mean([bl.selection.compute_state_difference(drawn[at], labels[at]) for at in (0, 2)], axis=0)
assert np.allclose(bias_vector(drawn, labels), wanted)
# END HIDDEN TESTS

# %% [markdown]
# ### 1.2 The nodes to prune (10 minutes, 2 points)
#
# The output head `W` has a row for each node and a column for each token. Node $i$ scores
# $b_i \sum_j W_{ij}$. Return the numbers of the `k` nodes with the highest scores, in any order.
#
# Hint: `np.argsort` puts the smallest first.


# %% answer="nodes"
def top_nodes(b, W, k):
    # BEGIN SOLUTION
    scores = b * W.sum(axis=1)
    return np.argsort(-scores)[:k]
    # END SOLUTION


# %% check="nodes" points=2
got = list(top_nodes(np.array([1.0, -9.0, 2.0]), np.array([[2.0, 1.0], [1.0, 1.0], [5.0, -5.0]]), 1))
assert len(got) == 1, "Return k nodes."
assert got != [1], "This node's score is large, but negative. The paper takes the highest signed scores."
assert got != [2], "This node's weights cancel. Did you add them up, signs and all?"
assert got == [0], "Return the nodes' numbers, and not their scores."
# BEGIN HIDDEN TESTS
head = np.array([[1.0, 0, 0], [0, -4, 1], [1, 1, 0], [3, 3, 3]])
assert set(top_nodes(np.array([1.0, -1, 1, -1]), head, 2)) == {1, 2}
# END HIDDEN TESTS

# %% [markdown]
# ### 1.3 Pruning without the model (10 minutes, 3 points)
#
# You have the `logits` of some questions, a row each, with the `states` and the head `W` that they came
# from. Return the logits that the model would give with `nodes` at zero. The logits may include a part that
# the states don't explain, which must stay. Leave the arrays that you were given as they are.
#
# Hint: What does one node add to one token's logit? Take just that away.


# %% answer="prune"
def pruned_logits(logits, states, W, nodes):
    # BEGIN SOLUTION
    return logits - states[:, nodes] @ W[nodes]
    # END SOLUTION


# %% check="prune" points=3
z, head = np.array([[1.0, 2.0, 3.0]]), np.array([[1.0, 0.0], [0.0, 1.0], [2.0, -1.0]])
toy_logits = z @ head + 10
got = pruned_logits(toy_logits, z, head, [0, 1, 2])
assert z.all() and np.allclose(toy_logits, z @ head + 10), "You changed an array that you were given."
assert not np.allclose(got, 0), "The logits held a part that no node explains, and it is gone."
assert np.allclose(got, 10), "With every node at zero, only the unexplained part should be left."
assert np.allclose(pruned_logits(toy_logits, z, head, [0])[0, 1], 9), "Node 0 adds nothing to token 1."
# BEGIN HIDDEN TESTS
z, head = np.random.default_rng(0).normal(size=(4, 6)), np.random.default_rng(1).normal(size=(6, 3))
assert np.allclose(pruned_logits(z @ head + 1, z, head, [4, 1]), (z * [1, 0, 1, 1, 0, 1]) @ head + 1)
# END HIDDEN TESTS

# %% [markdown]
# ## Part 2 · A recorded model
#
# These are CommonsenseQA's test questions in their original order. The recording has only the five letters'
# columns of the head, so it brings the node scores with it, summed over the whole vocabulary. We take the
# paper's $k = 32$, and draw 39 random masks of that size.

# %%
large = bl.load_recording("commonsenseqa")
base = bl.selection.select_original_order(large.test)
logits, gold = np.log(np.stack(base.probabilities)), base.gold_position.to_numpy(int)
states, W = large.test_states, large.label_weights

bnp_mask = np.argsort(-large.node_scores)[:32]
rng = np.random.default_rng(0)
random_masks = [rng.choice(len(W), 32, replace=False) for _ in range(39)]
print(f"unpruned: accuracy {base.correct.mean():.1%}, picks of A to E {np.bincount(logits.argmax(axis=1))}")

# %% [markdown]
# ### 2.1 Against random masks (15 minutes, 3 points)
#
# Find `bnp_accuracy`, and `random_accuracies` with one for each random mask, as shares from 0 to 1.
#
# Hint: Write a small function from a mask to an accuracy. The answer is the letter with the highest logit.

# %% answer="control"
bnp_accuracy = random_accuracies = None
# BEGIN SOLUTION


def accuracy_without(nodes):
    return np.mean(pruned_logits(logits, states, W, nodes).argmax(axis=1) == gold)


bnp_accuracy = accuracy_without(bnp_mask)
random_accuracies = [accuracy_without(nodes) for nodes in random_masks]
# END SOLUTION

# %% check="control" points=3
assert np.shape(random_accuracies) == (39,), "Give one accuracy for each random mask."
assert 0 <= bnp_accuracy <= 1, "An accuracy is a share from 0 to 1."
assert np.std(random_accuracies) > 0, "All the masks give the same. Is each one applied?"
assert abs(np.median(random_accuracies) - base.correct.mean()) < 0.05, (
    "A typical random mask changes less. Does each mask start from the unpruned logits?"
)
# BEGIN HIDDEN TESTS
assert np.isclose(bnp_accuracy, large.pruned(bnp_mask).correct.mean(), atol=0.004)
assert np.isclose(random_accuracies[-1], large.pruned(random_masks[-1]).correct.mean(), atol=0.004)
# END HIDDEN TESTS

# %%
masks = {"39 random masks": random_accuracies, "BNP": [bnp_accuracy], "unpruned": [base.correct.mean()]}
figure, [axis] = bl.plots.create_subplots(height=2)
for name, values in masks.items():
    axis.plot(values, [name] * len(values), "o", alpha=0.6)
axis.set(xlabel="Accuracy", title=f"{len(gold)} questions", ylim=(-0.5, 2.5))
figure

# %% [markdown]
# Each dot is a mask. One that was chosen well would lie to the right of all the random ones.
#
# ### 2.2 What the mask does to each letter (15 minutes, 3 points)
#
# Find `shift`, five numbers: the mean change that BNP's mask makes in each letter's logit. A change that all
# letters share alters no answer, so take the mean of the five from each. Then set `hurt` to the letter that
# loses most, such as `"C"`.
#
# Hint: A change is after less before. Average over the questions.

# %% answer="shift"
shift = hurt = None
# BEGIN SOLUTION
shift = (pruned_logits(logits, states, W, bnp_mask) - logits).mean(axis=0)
shift = shift - shift.mean()
hurt = "ABCDE"[shift.argmin()]
# END SOLUTION

# %% check="shift" points=3
assert np.shape(shift) == (5,), "Give one number for each letter."
assert np.isclose(np.sum(shift), 0, atol=1e-4), "The five should add up to zero."
assert hurt == "ABCDE"[np.argmin(shift)], "`hurt` should be the letter whose logit falls most."
change = np.bincount(large.pruned(bnp_mask).position, minlength=5) - np.bincount(base.position)
assert shift[change.argmax()] > 0, "The letter that gains most picks should rise. Check your sign."
# BEGIN HIDDEN TESTS
assert np.allclose(shift, -states[:, bnp_mask].mean(axis=0) @ W[bnp_mask], atol=1e-3)
# END HIDDEN TESTS

# %%
after = pruned_logits(logits, states, W, bnp_mask).argmax(axis=1)
print(f"shift of A to E {np.round(shift, 2)}, picks after pruning {np.bincount(after, minlength=5)}")
print(f"change in accuracy {bl.metrics.mean_interval(1 * (after == gold) - base.correct):+.1%}")

# %% [markdown]
# ## Part 3 · The argument (20 minutes, 6 points)
#
# Your team serves this model and wants to switch BNP on, because the paper reports a gain on Llama-3. Advise
# them in 150 to 250 words.
#
# | Rubric | 2 points | 1 point |
# |---|---|---|
# | Evidence | advice from the paired change, and from the random masks | from one of them |
# | Mechanism | ties the shifts to the model's habit, and to the score's formula | to one of them |
# | Limits | says what this shows about the paper, and plans a fair next test | one of the two |

# %% [markdown] written="argument" points=6
# Don't switch it on. The mask costs about ten points of accuracy, and the whole paired interval is below
# zero. Random masks vary widely, and most cost a little, but nearly all of them do better than BNP's.
#
# The shifts show why. This model's habit is to avoid A and to favour E. The mask lowers A's logit most, so
# it strengthens the habit. Nothing in the score prevents that. It adds up a node's weights over the whole
# vocabulary, which measures a push on all tokens alike, and softmax ignores such a push. Which letter a node
# favours plays no part.
#
# This doesn't refute the paper. We tried one smaller model, one prompt format, one set of questions and one
# k, with our own reading of the method. It does show that a gain on one model doesn't carry over to another.
#
# Next I would try a remedy that looks at the letters, such as PriDe or automatic pruning. I would choose its
# settings on calibration questions, test it once beside random masks, and check our other tasks too, since a
# pruned node is gone for all of them.
