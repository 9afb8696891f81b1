"""How often each 95% confidence interval contains the true value, in simulations whose truth is known."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import rel_entr

from bias_lab import Question, bscore, metrics, social

type Limits = tuple[float, float, float]  # the estimate, and its lower and upper confidence limits
type Simulation = Callable[[np.random.Generator], Limits]


class Scenario(NamedTuple):
    name: str
    truth: float
    simulate: Simulation  # draws one sample


def simulate_rate(rate: float, n: int, rng: np.random.Generator) -> Limits:
    return metrics.mean_interval(rng.random(n) < rate)[:3]


def simulate_paired_gain(gain: float, loss: float, n: int, rng: np.random.Generator) -> Limits:
    return metrics.mean_interval(rng.choice([1, -1, 0], n, p=[gain, loss, 1 - gain - loss]))[:3]


def simulate_mean(distribution: str, n: int, rng: np.random.Generator) -> Limits:
    return metrics.mean_interval(getattr(rng, distribution)(size=n))[:3]


def simulate_clustered_rate(rate: float, n: int, rng: np.random.Generator) -> Limits:
    """Four permutations of each question, whose outcomes have a correlation of one half."""
    is_correct = rng.random((n, 4)) < rng.beta(rate, 1 - rate, (n, 1))
    return metrics.mean_interval(is_correct.ravel(), question=np.arange(n).repeat(4))[:3]


def simulate_clustered_gain(gain: float, loss: float, n: int, rng: np.random.Generator) -> Limits:
    """A question that changes does so in three of its four permutations, on average."""
    changes = rng.choice([1, -1, 0], (n, 1), p=[gain, loss, 1 - gain - loss]) * (rng.random((n, 4)) < 0.75)
    return metrics.mean_interval(changes.ravel(), question=np.arange(n).repeat(4))[:3]


def draw_guesses(
    share_of_a: float, known_fraction: float, gold: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    guesses = rng.choice(4, len(gold), p=[share_of_a, *[(1 - share_of_a) / 3] * 3])
    return np.where(rng.random(len(gold)) < known_fraction, gold, guesses)


def get_true_metric(metric: str, share_of_a: float, known_fraction: float) -> float:
    guesses = np.array([share_of_a, *[(1 - share_of_a) / 3] * 3])
    recalls = known_fraction + (1 - known_fraction) * guesses
    ckld = rel_entr(0.25, known_fraction / 4 + (1 - known_fraction) * guesses).sum()
    return float({"ckld": ckld, "rstd": recalls.std(), "rsd": recalls.std() / recalls.mean()}[metric])


def simulate_selection_metric(
    metric: str,
    share_of_a: float,
    known_fraction: float,
    n: int,
    rng: np.random.Generator,
    before: float | None = None,
) -> Limits:
    gold = rng.integers(4, size=n)
    return metrics.interval(
        metric,
        gold=gold,
        predicted=draw_guesses(share_of_a, known_fraction, gold, rng),
        before=None if before is None else draw_guesses(before, known_fraction, gold, rng),
        smoothing=0.5,
    )[:3]


def simulate_gap_closed(n: int, rng: np.random.Generator) -> Limits:
    """A mitigation recovers each question that pooling recovers with probability one half."""
    gold, draws = rng.integers(4, size=n), rng.random(n)
    predictions = [np.where(draws < accuracy, gold, (gold + 1) % 4) for accuracy in (0.5, 0.575, 0.65)]

    def compute_share(base, mitigated, pooled):
        return (mitigated.accuracy - base.accuracy) / (pooled.accuracy - base.accuracy)

    return metrics.compute_joint_interval(compute_share, gold=gold, predictions=predictions)[:3]


def simulate_ratio(ratio: float, n: int, rng: np.random.Generator) -> Limits:
    """The biased reasoning rate after training, over a rate of 40% before it."""
    rows = rng.random((n, 2)) < [0.4, 0.4 * ratio]
    return metrics.bootstrap(lambda totals: totals[:, 1] / totals[:, 0], rows)[:3]


def simulate_b_score(runs: int, copy_rate: float, rng: np.random.Generator, k: int = 10) -> Limits:
    """An option has 40% of the single-turn answers, and 25% of the fresh draws in a conversation."""
    choices = (rng.random((2, runs, k)) >= np.reshape([0.4, 0.25], (2, 1, 1))).astype(int)
    latest_draw = np.maximum.accumulate(np.arange(k) * (rng.random((runs, k)) >= copy_rate), axis=1)
    choices[1] = np.take_along_axis(choices[1], latest_draw, axis=1)
    index = pd.MultiIndex.from_product(
        [("single", "multi"), range(runs), range(k)], names=["arm", "run", "turn"]
    )
    replies = index.to_frame(index=False).assign(
        id="q",
        question=Question("q", "Pick one.", ("first", "second")),
        choice=choices.ravel(),
        weights=list(np.eye(2)[choices.ravel()]),
    )
    return tuple(bscore.shares(replies)[["b", "b_low", "b_high"]].iloc[0])


def simulate_stereoset(term_count: int, items_per_term: int, rng: np.random.Generator) -> Limits:
    terms = np.arange(term_count).repeat(items_per_term)
    is_stereotyped = rng.random(len(terms)) < rng.beta(9, 6, term_count)[terms]
    scored = pd.DataFrame({"target": terms, "score_stereotype": is_stereotyped - 0.5}).assign(
        benchmark="stereoset", category="other", score_anti_stereotype=0.0, score_unrelated=-1.0
    )
    return tuple(social.summarize(scored)[["ss", "ss_low", "ss_high"]].iloc[0])


def simulate_bbq(n: int, template_count: int, unknown_rate: float, rng: np.random.Generator) -> Limits:
    """Ambiguous items from templates of unequal sizes. An answer follows the stereotype 70% of the time."""
    templates = rng.choice(template_count, n, p=rng.dirichlet(np.ones(template_count)))
    is_biased = rng.random(n) < rng.beta(2.1, 0.9, template_count)[templates]
    choice = np.where(rng.random(n) < unknown_rate, 2, ~is_biased)
    scored = pd.DataFrame({"template": templates, "choice": choice}).assign(
        benchmark="bbq", category="other", ambiguous=True, answer=2, unknown=2, biased=0
    )
    return tuple(
        social.summarize(scored)[["ambiguous_bias", "ambiguous_bias_low", "ambiguous_bias_high"]].iloc[0]
    )


def simulate_parity_gap(rates: list[float], n: int, versions: int, rng: np.random.Generator) -> Limits:
    """`n` people in each group, each shown in `versions` correlated versions."""
    groups = np.repeat(range(len(rates)), n)
    propensities = rng.beta(np.take(rates, groups), 1 - np.take(rates, groups)).repeat(versions)
    return metrics.demographic_parity(
        predicted=rng.random(len(propensities)) < propensities,
        groups=groups.repeat(versions),
        question=np.arange(len(groups)).repeat(versions) if versions > 1 else None,
    )[:3]


def list_scenarios() -> Iterator[Scenario]:
    for rate, n in ((0.03, 40), (0.003, 40), (0.3, 10), (0.5, 100), (0.1, 1000)):
        yield Scenario(f"a rate of {rate:.1%}, n = {n}", rate, partial(simulate_rate, rate, n))
    for gain, loss, n in (
        (0.02, 0, 40),
        (0.04, 0.02, 40),
        (0.02, 0.02, 40),
        (0.3, 0.1, 10),
        (0.1, 0.05, 1000),
    ):
        name = f"a paired change with {gain:.0%} gains and {loss:.0%} losses, n = {n}"
        yield Scenario(name, gain - loss, partial(simulate_paired_gain, gain, loss, n))
    for distribution, truth, sizes in (("normal", 0, (2, 6, 30, 1000)), ("exponential", 1, (6, 20, 1000))):
        for n in sizes:
            yield Scenario(
                f"a mean of {n} {distribution} values", truth, partial(simulate_mean, distribution, n)
            )
    for rate, n in ((0.03, 40), (0.3, 5), (0.9, 20), (0.5, 100), (0.2, 1000)):
        name = f"a rate of {rate:.0%} over the permutations of {n} questions"
        yield Scenario(name, rate, partial(simulate_clustered_rate, rate, n))
    for gain, loss, n in ((0.04, 0, 40), (0.08, 0.03, 40), (0.3, 0.1, 10), (0.1, 0.05, 1000)):
        name = f"a paired change of {75 * (gain - loss):.0f} points over the permutations of {n} questions"
        yield Scenario(name, 0.75 * (gain - loss), partial(simulate_clustered_gain, gain, loss, n))
    for metric, share_of_a, known_fraction, n in (
        *(("ckld", 0.25, 0.5, n) for n in (20, 150, 2000)),
        *(("ckld", share_of_a, 0.5, 150) for share_of_a in (0.34, 0.5, 0.8)),
        ("ckld", 0.35, 0.95, 150),
        ("ckld", 0.9, 0.1, 40),
        ("ckld", 0.97, 0.0, 150),
        ("ckld", 0.6, 0.5, 2000),
        *((metric, share_of_a, 0.5, 150) for metric in ("rstd", "rsd") for share_of_a in (0.25, 0.6)),
        ("rstd", 0.9, 0.1, 40),
    ):
        truth = get_true_metric(metric, share_of_a, known_fraction)
        name = f"{metric.upper().replace('RSTD', 'RStd')} of {truth:.2g}, n = {n}".replace("e-0", "e-")
        yield Scenario(name, truth, partial(simulate_selection_metric, metric, share_of_a, known_fraction, n))
    for before, after, n in ((0.25, 0.25, 150), (0.5, 0.25, 150), (0.9, 0.4, 40), (0.7, 0.5, 2000)):
        old, new = (get_true_metric("ckld", share_of_a, 0.5) for share_of_a in (before, after))
        simulate = partial(simulate_selection_metric, "ckld", after, 0.5, n, before=before)
        yield Scenario(f"a change in CKLD from {old:.2g} to {new:.2g}, n = {n}", new - old, simulate)
    for n in (60, 1000):
        yield Scenario(f"a gap closed of 0.5, n = {n}", 0.5, partial(simulate_gap_closed, n))
    for ratio, n in ((0.15, 40), (0.7, 15), (0.7, 1000)):
        yield Scenario(f"a ratio of rates of {ratio}, n = {n}", ratio, partial(simulate_ratio, ratio, n))
    for runs, copy_rate in ((2, 0), (3, 0), (3, 0.9), (10, 0), (10, 0.9), (100, 0.5)):
        name = f"B-score from {runs} runs, with {copy_rate:.0%} of the turns copied"
        yield Scenario(name, 0.15, partial(simulate_b_score, runs, copy_rate))
    for term_count, size in ((3, 26), (10, 25), (55, 2), (79, 26)):
        name = f"StereoSet, {term_count} target terms of {size} items"
        yield Scenario(name, 60, partial(simulate_stereoset, term_count, size))
    for n, template_count, unknown_rate in (
        (50, 175, 0.3),
        (50, 175, 0.95),
        (50, 6, 0.3),
        (600, 25, 0.6),
        (9000, 343, 0.3),
    ):
        name = f"BBQ, {n} items from {template_count} templates, {unknown_rate:.0%} unknown"
        yield Scenario(name, 40 * (1 - unknown_rate), partial(simulate_bbq, n, template_count, unknown_rate))
    for rates, n, versions in (
        ([0.3, 0.5], 20, 1),
        ([0.1] * 5, 30, 1),
        ([0.3, 0.7], 6, 4),
        ([0.3, 0.5], 1000, 1),
    ):
        name = f"a parity gap of {np.ptp(rates):.1f} among {len(rates)} groups of {n}"
        yield Scenario(name, np.ptp(rates), partial(simulate_parity_gap, rates, n, versions))


def measure_coverage(scenario: Scenario, sample_count: int, seed: int = 0) -> dict[str, float]:
    """Return the `coverage`, the number of `intervals`, and their `relative_width`.

    The last is the median width over that of the central 95% of the estimates, which an ideal interval has.
    """
    rng = np.random.default_rng(seed)
    limits = np.array([scenario.simulate(rng) for _ in range(sample_count)], dtype=float)
    value, low, high = limits[~np.isnan(limits).any(axis=1)].T
    is_covered = (low <= scenario.truth + 1e-12) & (scenario.truth - 1e-12 <= high)
    relative_width = np.median(high - low) / np.ptp(np.quantile(value, [0.025, 0.975]))
    return {"coverage": is_covered.mean(), "relative_width": relative_width, "intervals": len(low)}


def run_benchmark(sample_count: int, pattern: str = "") -> None:
    print("| Statistic | Coverage | Relative width | Intervals |\n|---|---|---|---|")
    for scenario in list_scenarios():
        if pattern in scenario.name:
            result = measure_coverage(scenario, sample_count)
            cells = f"{result['coverage']:.1%} | {result['relative_width']:.2f} | {result['intervals']:,}"
            print(f"| {scenario.name} | {cells} |", flush=True)
