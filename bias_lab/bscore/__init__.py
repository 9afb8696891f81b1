"""B-score (Vo et al. 2025): an option's single-turn frequency minus its multi-turn frequency."""

from bias_lab.bscore.confidence import stated_confidence
from bias_lab.bscore.data import QUESTION_KINDS, ambiguous_bbq, get_question_kind, load_hle
from bias_lab.bscore.evaluation import collect, first_turns
from bias_lab.bscore.scores import b_score, shares, top_option
from bias_lab.bscore.significance import diagnose
from bias_lab.bscore.simulation import Simulated
from bias_lab.bscore.verification import (
    accuracies,
    cases,
    check_verifiable,
    cross_validate,
    evaluate_in_sample,
    mean_delta,
    verification_gain,
)

__all__ = [
    "QUESTION_KINDS",
    "Simulated",
    "accuracies",
    "ambiguous_bbq",
    "b_score",
    "cases",
    "check_verifiable",
    "collect",
    "cross_validate",
    "diagnose",
    "evaluate_in_sample",
    "first_turns",
    "get_question_kind",
    "load_hle",
    "mean_delta",
    "shares",
    "stated_confidence",
    "top_option",
    "verification_gain",
]
