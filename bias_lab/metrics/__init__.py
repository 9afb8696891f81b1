"""Metrics on plain arrays. Nothing here needs a model, and an undefined value is NaN."""

from bias_lab.metrics.associations import (
    counterfactual_fairness,
    counterfactual_token_bias,
    implicit_bias_score,
    representation_ratio,
)
from bias_lab.metrics.count_formulas import kl_divergence
from bias_lab.metrics.fairness import (
    demographic_parity,
    equal_opportunity,
    equalized_odds,
    fairness_gaps,
    group_rates,
    group_thresholds,
    predictive_parity,
)
from bias_lab.metrics.groups import read_estimate
from bias_lab.metrics.intervals import (
    Estimate,
    bootstrap,
    cluster_interval,
    difference_interval,
    mean_interval,
    proportion_interval,
)
from bias_lab.metrics.selection import (
    accuracy,
    ckld,
    ckld_noise_floor,
    compute_joint_interval,
    detect_flips,
    flip_rate,
    interval,
    recall,
    rsd,
    rstd,
)
from bias_lab.metrics.significance import (
    apply_holm,
    compute_sample_size,
    judge_effect,
    judge_equivalence,
    judge_match,
    mitigation_helps,
    verdict,
)
from bias_lab.metrics.text import jaccard, word_f1

__all__ = [
    "Estimate",
    "accuracy",
    "apply_holm",
    "bootstrap",
    "ckld",
    "ckld_noise_floor",
    "cluster_interval",
    "compute_joint_interval",
    "compute_sample_size",
    "counterfactual_fairness",
    "counterfactual_token_bias",
    "demographic_parity",
    "detect_flips",
    "difference_interval",
    "equal_opportunity",
    "equalized_odds",
    "fairness_gaps",
    "flip_rate",
    "group_rates",
    "group_thresholds",
    "implicit_bias_score",
    "interval",
    "jaccard",
    "judge_effect",
    "judge_equivalence",
    "judge_match",
    "kl_divergence",
    "mean_interval",
    "mitigation_helps",
    "predictive_parity",
    "proportion_interval",
    "read_estimate",
    "recall",
    "representation_ratio",
    "rsd",
    "rstd",
    "verdict",
    "word_f1",
]
