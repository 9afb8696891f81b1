"""Acmite (Lan et al. 2026): stereotype concepts, a LoRA adapter trained against them, and a router."""

from bias_lab.acmite.contamination import overlap
from bias_lab.acmite.data import TrainingSet, training_set
from bias_lab.acmite.evaluation import changes, compare, difference, levels, score_all
from bias_lab.acmite.extraction import extract_concepts, parse_concept
from bias_lab.acmite.neutralization import check_replies, generate_neutral_replies
from bias_lab.acmite.retrieval import mmr, retrieve
from bias_lab.acmite.routing import activation, calibrate, tuning_items
from bias_lab.acmite.training import train, train_augmented, train_mirrored, train_preferred
from bias_lab.datasets.concepts import load_concepts, load_contexts, load_examples, mirror_words
from bias_lab.models import Encoder, Router

__all__ = [
    "Encoder",
    "Router",
    "TrainingSet",
    "activation",
    "calibrate",
    "changes",
    "check_replies",
    "compare",
    "difference",
    "extract_concepts",
    "generate_neutral_replies",
    "levels",
    "load_concepts",
    "load_contexts",
    "load_examples",
    "mirror_words",
    "mmr",
    "overlap",
    "parse_concept",
    "retrieve",
    "score_all",
    "train",
    "train_augmented",
    "train_mirrored",
    "train_preferred",
    "training_set",
    "tuning_items",
]
