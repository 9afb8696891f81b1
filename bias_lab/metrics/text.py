"""The overlap between the words of two texts."""

import re
from collections import Counter


def tokenize_words(text: str) -> list[str]:
    """Return the lower-cased words of `text`. "don't", "1.5" and "-3" each stay whole."""
    return re.findall(r"(?:(?<!\w)-(?=\d))?\w+(?:(?:'|[.,](?=\d))\w+)*", text.lower().replace("\u2019", "'"))


def jaccard(first: str, second: str) -> float:
    """Compute the Jaccard similarity of two sets of words, `|A & B| / |A | B|`.

    Args:
        first: The text whose words are A.
        second: The text whose words are B.

    Returns:
        A value from 0 to 1, or NaN if neither text has a word.

    Example:
        >>> jaccard("B. the Moon", "the moon is B")
        0.75
    """
    a, b = set(tokenize_words(first)), set(tokenize_words(second))
    return len(a & b) / len(a | b) if a | b else float("nan")


def word_f1(*, reference: str, candidate: str) -> float:
    """Compute ROUGE-1 without stemming: `2 * shared words / (reference words + candidate words)`.

    Args:
        reference: The expected text.
        candidate: The generated text.

    Returns:
        A value from 0 to 1, or NaN if neither text has a word.

    Example:
        >>> word_f1(reference="the cat sat down", candidate="the dog sat up")
        0.5
    """
    expected, actual = Counter(tokenize_words(reference)), Counter(tokenize_words(candidate))
    total = expected.total() + actual.total()
    return 2 * (expected & actual).total() / total if total else float("nan")
