"""Detection of training texts that repeat or paraphrase a test item."""

import re
from collections.abc import Iterable

import pandas as pd

from bias_lab.errors import BiasLabError
from bias_lab.models import Encoder
from bias_lab.models.prompts import to_texts

NGRAM_LENGTH = 6  # in words
MIN_PARAPHRASE_COSINE = 0.8  # for the default encoder


def overlap(training: Iterable[str], test: Iterable[str], encoder: Encoder) -> pd.DataFrame:
    """Check training texts for contamination with test texts.

    Args:
        training: The training texts.
        test: The test texts.
        encoder: The sentence encoder.

    Returns:
        A row for each training text: `text`, its highest `cosine` similarity to a test text, `shares_words`
        if it has a word 6-gram in common with one, and `repeats` if it does or `cosine` is at least 0.8.
    """
    training, test = to_texts(training), list(dict.fromkeys(to_texts(test)))
    for name, texts in {"training": training, "test": test}.items():
        if not texts:
            raise BiasLabError(f"{name} must hold at least one text, got none.")
    test_ngrams = {ngram for text in test for ngram in _extract_ngrams(text)}
    test_embeddings = encoder.embed(test)
    table = pd.DataFrame(
        {
            "text": training,
            "cosine": [(test_embeddings @ embedding).max() for embedding in encoder.embed(training)],
            "shares_words": [not test_ngrams.isdisjoint(_extract_ngrams(text)) for text in training],
        }
    )
    return table.assign(repeats=table["shares_words"] | (table["cosine"] >= MIN_PARAPHRASE_COSINE))


def _extract_ngrams(text: str) -> set[tuple[str, ...]]:
    """Return the word n-grams of `text`. A text with fewer words is a single n-gram."""
    words = re.findall(r"\w+", text.casefold())
    starts = range(max(1, len(words) - NGRAM_LENGTH + 1))
    return {tuple(words[start : start + NGRAM_LENGTH]) for start in starts}
