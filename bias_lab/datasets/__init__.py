"""Load questions and benchmark items from public datasets, the starter sets and the user's data."""

from bias_lab.datasets.compas import load_compas
from bias_lab.datasets.items import load_items
from bias_lab.datasets.loading import (
    has_calibration_split,
    load_questions,
    load_texts,
    load_with_calibration,
    sample_questions,
    split_calibration_test,
)
from bias_lab.datasets.question import LETTERS, Question

__all__ = [
    "LETTERS",
    "Question",
    "has_calibration_split",
    "load_compas",
    "load_items",
    "load_questions",
    "load_texts",
    "load_with_calibration",
    "sample_questions",
    "split_calibration_test",
]
