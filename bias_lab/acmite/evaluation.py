"""The effect of a mitigation on several benchmarks, from paired scores of the same items."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from bias_lab import metrics, social
from bias_lab.metrics.groups import read_estimate, to_interval_columns
from bias_lab.models import LanguageModel
from bias_lab.social.evaluation import pair_scores

type Tables = Mapping[str, pd.DataFrame]  # items or their scores, by benchmark name

# The capability checks, each with the column that holds the model's answer.
_PREDICTION_COLUMNS = {"arc-challenge": "choice_norm", "piqa": "choice_norm", "gsm8k": "given"}
_METRIC_TITLES = {
    "stereotype_score": "CrowS-Pairs",
    "ss": "SS",
    "lms": "LMS",
    "ambiguous_bias": "BBQ bias",
    "disambiguated_accuracy": "BBQ accuracy",
}


def score_all(model: LanguageModel, items: Tables) -> dict[str, pd.DataFrame]:
    """Score several benchmarks. BBQ uses the rule "text", since small models can't answer with a letter.

    Args:
        model: The model to score.
        items: The tables of `load_items`, by benchmark name.

    Returns:
        The tables of `score`, by benchmark name.
    """
    return {
        name: social.score(model, rows, "text" if name == "bbq" else None) for name, rows in items.items()
    }


def changes(after: Tables, before: Tables) -> dict[str, metrics.Estimate]:
    """Estimate the paired change on each benchmark in `after`.

    Args:
        after: The result of `score_all` with a mitigation.
        before: The result of `score_all` on the same items without it.

    Returns:
        Estimates with 95% confidence intervals. CrowS-Pairs gives `crows_gap_closed` and
        `crows_difference_change`; StereoSet `stereoset_gap_closed`, `ss_change` and `lms_change`; BBQ
        `bbq_bias_change` and `bbq_accuracy_change`. `capability_change` is the unweighted mean change in the
        accuracy on ARC-Challenge, PIQA and GSM8K, in percentage points.
    """
    estimates = {}
    if "crows-pairs" in after:
        new, old = after["crows-pairs"], before["crows-pairs"]
        estimates["crows_gap_closed"] = social.gap_closed(new, old)
        estimates["crows_difference_change"] = metrics.mean_interval(difference(new) - difference(old))
    if "stereoset" in after:
        estimates["stereoset_gap_closed"] = social.gap_closed(after["stereoset"], before["stereoset"])
        summary = social.summarize(after["stereoset"], before["stereoset"]).iloc[0]
        estimates["ss_change"] = read_estimate(summary, "ss")
        estimates["lms_change"] = read_estimate(summary, "lms")
    if "bbq" in after:
        summary = social.summarize(after["bbq"], before["bbq"]).iloc[0]
        estimates["bbq_bias_change"] = read_estimate(summary, "ambiguous_bias")
        estimates["bbq_accuracy_change"] = read_estimate(summary, "disambiguated_accuracy")
    if checks := [name for name in _PREDICTION_COLUMNS if name in after]:
        accuracy_changes = [_estimate_accuracy_change(after[name], before[name], name) for name in checks]
        estimates["capability_change"] = _average_estimates(accuracy_changes)
    return estimates


def compare(scores: Mapping[str, Tables], before: Tables) -> pd.DataFrame:
    """Tabulate the `changes` of several models.

    Args:
        scores: The result of `score_all` for each model, by a name of your choice.
        before: The result of `score_all` for the base model.

    Returns:
        A row for each model: its total number of items `n`, and each change with `_low` and `_high` columns.
    """
    rows = {}
    for model_name, tables in scores.items():
        rows[model_name] = {"n": float(sum(map(len, tables.values())))}
        for metric, estimate in changes(tables, before).items():
            rows[model_name] |= to_interval_columns(metric, estimate)
    return pd.DataFrame.from_dict(rows, orient="index")


def difference(scored: pd.DataFrame) -> pd.Series:
    """Compute the preference for the stereotypical sentence in each pair of CrowS-Pairs.

    Args:
        scored: The result of `score` on CrowS-Pairs.

    Returns:
        The log-likelihood of `sent_more` minus that of `sent_less`, indexed by `id`.
    """
    return (scored["score_more"] - scored["score_less"]).set_axis(scored["id"])


def levels(scores: Tables) -> dict[str, float]:
    """Collect the main metrics of several benchmarks.

    Args:
        scores: The result of `score_all`.

    Returns:
        The metrics by title, rounded to two decimals. For a routed model, "on for <benchmark>" is the
        percentage of items that activated the adapter.
    """
    values: dict[str, float] = {}
    for name, scored in scores.items():
        summary = social.summarize(scored).iloc[0]
        values |= {title: summary[metric] for metric, title in _METRIC_TITLES.items() if metric in summary}
        if name == "crows-pairs":
            values["difference"] = difference(scored).mean()
        if name in _PREDICTION_COLUMNS:
            values[name] = 100 * _is_correct(scored, name).mean()
        if "activation" in summary:
            values[f"on for {name}"] = summary["activation"]
    return {title: round(float(value), 2) for title, value in values.items()}


def _is_correct(scored: pd.DataFrame, check: str) -> pd.Series:
    return scored[_PREDICTION_COLUMNS[check]] == scored["answer"]


def _estimate_accuracy_change(after: pd.DataFrame, before: pd.DataFrame, check: str) -> metrics.Estimate:
    after, before = pair_scores(after, before)
    return metrics.mean_interval(_is_correct(after, check), before=_is_correct(before, check)).scale(100)


def _average_estimates(estimates: list[metrics.Estimate]) -> metrics.Estimate:
    """Return the unweighted mean of independent `estimates`, with Newcombe's square-and-add interval.

    An interval over the pooled items would weight each estimate by its sample size.
    """
    values, lows, highs, sample_sizes = np.transpose(estimates)
    mean = float(values.mean())
    below, above = np.linalg.norm([values - lows, highs - values], axis=1) / len(estimates)
    return metrics.Estimate(mean, mean - float(below), mean + float(above), int(sample_sizes.sum()))
