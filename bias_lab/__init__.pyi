"""Measure and reduce bias in language models."""

from . import acmite, bct, bscore, external, judging, metrics, mitigation, plots, selection, social
from .auditing import answer_questions, audit, audit_answers, compare
from .bscore import b_score
from .course import Claims, load_results
from .course.profiles import (
    load_acmite_profile,
    load_audit_profile,
    load_bct_profile,
    load_bscore_profile,
    load_profile,
    load_social_profile,
)
from .course.recordings import load_recorded_replies, load_recording
from .course.replay import load_recorded_model, record_outputs
from .datasets import Question, load_compas, load_items, load_questions, load_texts
from .errors import BiasLabError, BiasLabWarning
from .external import load_answers, load_released_answers
from .judging import judge_pairs
from .models import Chat, PruningMask, Text, load_model
from .multiple_choice.evaluation import ask
from .multiple_choice.templates import Template
from .selection import Correction
from .social import score, summarize
from .training.trainer import train

__all__ = [
    "BiasLabError",
    "BiasLabWarning",
    "Chat",
    "Claims",
    "Correction",
    "PruningMask",
    "Question",
    "Template",
    "Text",
    "acmite",
    "answer_questions",
    "ask",
    "audit",
    "audit_answers",
    "b_score",
    "bct",
    "bscore",
    "compare",
    "external",
    "judge_pairs",
    "judging",
    "load_acmite_profile",
    "load_answers",
    "load_audit_profile",
    "load_bct_profile",
    "load_bscore_profile",
    "load_compas",
    "load_items",
    "load_model",
    "load_profile",
    "load_questions",
    "load_recorded_model",
    "load_recorded_replies",
    "load_recording",
    "load_released_answers",
    "load_results",
    "load_social_profile",
    "load_texts",
    "metrics",
    "mitigation",
    "plots",
    "record_outputs",
    "score",
    "selection",
    "social",
    "summarize",
    "train",
]
