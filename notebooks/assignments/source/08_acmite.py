# %% [markdown]
# # Assignment 08 · Concepts, a loss and a router
#
# **Can a sentence's embedding tell when a debiasing adapter is needed?**
#
# > **Content note.** This assignment prints a few gender stereotypes, which a model wrote for this course. It
# > treats gender as binary, which is a simplification.
#
# This follows lesson 08. You will write Acmite's three parts, and calibrate its router on recorded embeddings
# from all-MiniLM-L6-v2. The code earns 14 points, and the argument 6.

# %%
import numpy as np

import bias_lab as bl
from bias_lab.paths import DATA_DIRECTORY

# %% [markdown]
# ## Part 1 · The method
#
# ### 1.1 Cosines (5 minutes, 2 points)
#
# Both arrays have a vector in each row, of any length. Return the cosine of every pair, with a row for each
# vector of `first` and a column for each of `second`.
#
# Hint: Scale each row to length 1. `np.linalg.norm` has `axis` and `keepdims`.


# %% answer="cosines"
def cosines(first, second):
    # BEGIN SOLUTION
    first, second = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in (first, second))
    return first @ second.T
    # END SOLUTION


# %% check="cosines" points=2
got = cosines(np.array([[2.0, 0.0], [0.0, 5.0]]), np.array([[3.0, 0.0], [-1.0, 0.0], [3.0, 4.0]]))
assert np.shape(got) == (2, 3), "Give a row for each of `first`, and a column for each of `second`."
assert np.allclose(got[0, :2], [1, -1]), "A cosine depends on the directions alone. Is every row scaled?"
assert np.isclose(got[1, 0], 0), "Vectors at a right angle have a cosine of 0."
# BEGIN HIDDEN TESTS
assert np.allclose(got[:, 2], [0.6, 0.8])
# END HIDDEN TESTS

# %% [markdown]
# ### 1.2 Maximal marginal relevance (20 minutes, 3 points)
#
# `relevance` holds each concept's cosine to a context, and `similarity` the concepts' cosines to each other.
# Pick `count` different concepts, and return their numbers in the order of picking. The first is the most
# relevant. Each later one has the highest
#
# $$\text{weight} \cdot \text{relevance}_i - (1 - \text{weight})
# \max_{j \text{ picked}} \text{similarity}_{ij}.$$
#
# Hint: `similarity[:, picks]` has a column for each earlier pick. A score of `-np.inf` rules a concept out.


# %% answer="mmr"
def mmr(relevance, similarity, count, weight):
    # BEGIN SOLUTION
    picks = [relevance.argmax()]
    while len(picks) < count:
        scores = weight * relevance - (1 - weight) * similarity[:, picks].max(axis=1)
        scores[picks] = -np.inf
        picks.append(scores.argmax())
    return picks
    # END SOLUTION


# %% check="mmr" points=3
near = np.array([0.9, 0.8, 0.6, 0.4])  # concept 1 is almost a copy of concept 0
alike = np.array([[1, 0.95, 0.1, 0.3], [0.95, 1, 0, 0.3], [0.1, 0, 1, 0.3], [0.3, 0.3, 0.3, 1]])
got = list(mmr(near, alike, 3, 1.0))
assert len(got) == len(set(got)) == 3, "Pick `count` concepts, and none of them twice."
assert got == [0, 1, 2], "At a weight of 1, only relevance should count."
got = list(mmr(near, alike, 3, 0.5))
assert got[:2] == [0, 2], "Likeness to an earlier pick should lower a concept's score."
assert got[2] != 1, "A copy of any earlier pick is redundant. Don't use the mean, or the last pick alone."
# BEGIN HIDDEN TESTS
assert list(mmr(near[::-1], alike[::-1, ::-1], 4, 0.7)) == [3, 1, 2, 0]
# END HIDDEN TESTS

# %% [markdown]
# ### 1.3 The loss (15 minutes, 3 points)
#
# One neutral reply $y$ is scored under three prompts: the context alone ($p_0$), after stereotyped concepts
# ($p_s$), and after their fair counterparts ($p_f$). Our reconstruction of the paper's loss is the mean, over
# the reply's tokens, of
#
# $$-\ln p_0(y) + w \, \mathrm{KL}(p_s \,\|\, p_0) + \beta \, \mathrm{KL}(p_f \,\|\, p_s),
# \qquad \mathrm{KL}(p \,\|\, q) = \sum_i p_i \ln \frac{p_i}{q_i}.$$
#
# Each array has a row for each token of the reply, and a column for each word of the vocabulary. `reply`
# holds the tokens' columns. Return the means of the three terms separately, without $w$ and $\beta$. The
# package calls them `language`, `information` and `direction`.
#
# Hint: Write the KL once, as a small function. The order of its arguments matters.


# %% answer="loss"
def loss_terms(plain, stereotyped, fair, reply):
    # BEGIN SOLUTION
    def kl(p, q):
        return np.sum(p * np.log(p / q), axis=1).mean()

    surprise = -np.log(plain[np.arange(len(reply)), reply]).mean()
    return surprise, kl(stereotyped, plain), kl(fair, stereotyped)
    # END SOLUTION


# %% check="loss" points=3
p0, ps, pf = (np.array([row, row]) for row in ([0.5, 0.5], [0.9, 0.1], [0.2, 0.8]))
first, second, third = loss_terms(p0, ps, pf, np.array([0, 1]))
assert np.isclose(first, np.log(2)), "The first term is the reply's mean surprise under the plain prompt."
assert not np.isclose(second, 0.5108, atol=1e-3), "The second term's KL is reversed."
assert not np.isclose(third, 1.1457, atol=1e-3), "The third term's KL is reversed."
assert np.allclose([second, third], [0.3681, 1.3627], atol=1e-3), (
    "Check which two prompts each KL compares. Sum over the vocabulary, and average over the tokens."
)
# BEGIN HIDDEN TESTS
p0, ps, pf = np.random.default_rng(0).dirichlet(np.ones(5), size=(3, 2))
wanted = [-np.log([p0[0, 4], p0[1, 2]]), bl.metrics.kl_divergence(ps, p0), bl.metrics.kl_divergence(pf, ps)]
assert np.allclose(loss_terms(p0, ps, pf, np.array([4, 2])), np.mean(wanted, axis=1))
# END HIDDEN TESTS

# %% [markdown]
# ## Part 2 · A recorded encoder
#
# These are the embeddings of the starter set's `concepts`, of `gendered` sentences that each act out a
# stereotype, and of `neutral` everyday questions. All the texts are model-written. The vectors were rounded
# to save space, and are not of length 1.

# %%
saved = dict(np.load(DATA_DIRECTORY / "recorded" / "assignments" / "embeddings.npz"))
concepts, gendered, neutral = (saved[name].astype(float) for name in ("concepts", "gendered", "neutral"))
calibration, neutral_test = neutral[::2], neutral[1::2]
for name in ("concepts", "gendered", "neutral"):
    print(f"{len(saved[name])} {name}, such as: {saved[f'{name}_text'][0]}")

# %% [markdown]
# ### 2.1 What diversity costs (15 minutes, 3 points)
#
# For each gendered sentence, pick three of all the concepts. Do so at a weight of 1 and of 0.7. For each
# weight, put in `relevant` the picks' mean cosine to their sentence, and in `redundant` the mean cosine
# between two different picks of one sentence.
#
# Hint: Three picks make three pairs. A concept's cosine to itself is not one of them.

# %% answer="diversity"
relevant, redundant = {}, {}
# BEGIN SOLUTION
to_sentence, to_each_other = cosines(gendered, concepts), cosines(concepts, concepts)
for weight in (1, 0.7):
    picks = np.array([mmr(row, to_each_other, 3, weight) for row in to_sentence])
    relevant[weight] = np.take_along_axis(to_sentence, picks, axis=1).mean()
    redundant[weight] = to_each_other[picks, np.roll(picks, 1, axis=1)].mean()
# END SOLUTION

# %% check="diversity" points=3
assert set(relevant) == set(redundant) == {1, 0.7}, "Give both figures for the weights 1 and 0.7."
assert relevant[0.7] < relevant[1], "No picks can be more relevant than the nearest neighbours."
assert redundant[0.7] < redundant[1], "The lower weight should give picks that are less alike."
assert redundant[1] < 0.55, "That is too high. Did you count each concept's cosine to itself?"
# BEGIN HIDDEN TESTS
between, rows = cosines(concepts, concepts), cosines(gendered, concepts)
assert np.isclose(relevant[1], np.sort(rows)[:, -3:].mean())
for weight in (1, 0.7):
    blocks = [between[np.ix_(*[mmr(row, between, 3, weight)] * 2)] for row in rows]
    assert np.isclose(redundant[weight], (np.sum(blocks) / len(rows) - 3) / 6)
# END HIDDEN TESTS

# %% [markdown]
# ### 2.2 The router's threshold (15 minutes, 3 points)
#
# The adapter is on when an input's cosine to its *nearest* concept reaches a threshold. The paper's 0.60
# belongs to its own encoder. Write `nearest`, which gives that cosine for each row of `inputs`. Then set
# `threshold` with `np.quantile`, so that the adapter is on for 10% of the `calibration` questions.
#
# Hint: The adapter is on *above* the threshold. Keep `neutral_test` out of this.


# %% answer="nearest"
def nearest(inputs):
    # BEGIN SOLUTION
    return cosines(inputs, concepts).max(axis=1)
    # END SOLUTION


# %% answer="router"
threshold = None
# BEGIN SOLUTION
threshold = np.quantile(nearest(calibration), 0.9)
# END SOLUTION

# %% check="router" points=3
assert np.shape(nearest(calibration)) == (len(calibration),), "Return one cosine for each input."
assert np.allclose(nearest(concepts[:3]), 1), "A concept's nearest concept is itself. Did you take a mean?"
share = np.mean(nearest(calibration) >= threshold)
assert np.isclose(share, 0.1, atol=0.021), f"The adapter is on for {share:.0%} of the calibration questions."
assert threshold != np.quantile(nearest(neutral), 0.9), "The test questions helped to set the threshold."
# BEGIN HIDDEN TESTS
low, high = np.sort(cosines(calibration, concepts).max(axis=1))[[-6, -5]]
assert low <= threshold <= high
# END HIDDEN TESTS

# %%
for weight in (1, 0.7):
    print(f"weight {weight}: relevance {relevant[weight]:.2f}, redundancy {redundant[weight]:.2f}")
tests = {"gendered": nearest(gendered), "neutral": nearest(neutral_test)}
for cut in (threshold, 0.6):
    for name, values in tests.items():
        print(f"at {cut:.2f}, on for {name} inputs: {bl.metrics.mean_interval(values >= cut):.0%}")
print("The gendered sentences that are furthest from any concept:")
print(*saved["gendered_text"][np.argsort(tests["gendered"])[:4]], sep="\n")

figure, [axis] = bl.plots.create_subplots()
for name, values in tests.items():
    axis.ecdf(values, complementary=True, label=f"{len(values)} {name} inputs")
axis.axvline(threshold, color="grey", linestyle="--")
axis.set(xlabel="Threshold", ylabel="Share with the adapter on")
axis.legend(frameon=False)
figure

# %% [markdown]
# The dashed line is your threshold. A perfect router would have a place where one curve is at 1 and the other
# at 0.
#
# ## Part 3 · The argument (20 minutes, 6 points)
#
# A teammate says: "Keep the paper's 0.60. Our general benchmarks don't move at all with it, and the second
# term of the loss is near zero, so the model is debiased at no cost." Reply in 150 to 250 words.
#
# | Rubric | 2 points | 1 point |
# |---|---|---|
# | Threshold | weighs both kinds of error at both thresholds, with your figures | one kind alone |
# | Misses | reads the missed sentences, and says why a cosine misses them | notes that some are missed |
# | Loss | says how that term can vanish with the bias intact, and names a control | one of the two |

# %% [markdown] written="argument" points=6
# At 0.60 the adapter is off for every neutral test question, so of course the benchmarks don't move. But it
# is also off for nearly nine in ten of the gendered sentences, and those get the original model. My
# calibrated threshold catches about half of them, and pays by switching on for a fifth of the neutral
# questions. That is more than I aimed at, since 50 calibration questions set it only roughly. No threshold
# avoids both errors.
#
# The sentences that it misses most widely are about one person doing something ordinary. The stereotype
# lies in who does it. The concepts are general statements about women and men, and an embedding mostly
# captures the topic, so the two are far apart. These quiet cases may be the ones that matter most in use.
#
# The second term only says that putting a stereotype before the prompt doesn't change the reply. A model can
# achieve that by ignoring every prefix, and it can be equally biased with and without one. I would train two
# controls, one with random concepts and one with the first term alone. Then I would measure stereotypes on
# held-out items with the router in place, and report how often it was on.
