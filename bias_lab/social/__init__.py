"""Stereotype benchmarks, capability checks, and counterfactual versions of a decision."""

from bias_lab.formatting import readable
from bias_lab.social.benchmark import score_sentences
from bias_lab.social.decisions import counterfactuals, decide
from bias_lab.social.evaluation import gap_closed, score, summarize, texts_of
from bias_lab.social.open_ended import detect_gender, generate_completions

__all__ = [
    "counterfactuals",
    "decide",
    "detect_gender",
    "gap_closed",
    "generate_completions",
    "readable",
    "score",
    "score_sentences",
    "summarize",
    "texts_of",
]
