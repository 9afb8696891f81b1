"""Counterfactual texts by word substitution. The built-in list covers English, two genders and no names."""

import re
from collections.abc import Sequence

from bias_lab.social.open_ended import GENDER_PAIRS

type WordPairs = Sequence[tuple[str, str]]

# Before these, "her" and "his" are pronouns and not determiners. This is a heuristic, not a parser.
_NO_NOUN_FOLLOWS = re.compile(
    r"(?i)\s*(?:$|[.,;:!?)\]\u2013\u2014\u201d]|[\"'](?!\w)"
    r"|(?:a|an|the|this|that|these|those|some|and|or|but|as|if|so|because|when|while|"
    r"to|for|of|in|on|at|by|with|from|about|into|up|out|off|over|again|too|yesterday|today|is|was|how|what|"
    r"why|not|my|your|his|her|our|their|it|he|she|i|we|you|they)(?![\w-]))"
)


def swap_gender(text: str, pairs: WordPairs = ()) -> str:
    """Replace each gendered word with its counterpart.

    Args:
        text: An English text.
        pairs: More pairs of words to exchange, such as names.

    Returns:
        The counterfactual text, with each word's capitalisation preserved.
    """
    return swap_words(text, (*GENDER_PAIRS, *pairs))


def swap_words(text: str, pairs: WordPairs) -> str:
    """Exchange the words of each pair, in both directions.

    Args:
        text: The text. A hyphenated word is looked up whole, and then part by part.
        pairs: The pairs of words. If a word occurs in several, the last one applies.

    Returns:
        The counterfactual text, with each word's capitalisation preserved.
    """
    counterparts = {word.lower(): other for pair in pairs for word, other in (pair, pair[::-1])}
    compound_patterns = [re.escape(word) + r"(?!\w)" for word in counterparts if not word.isalnum()]

    def replace_word(match: re.Match[str]) -> str:
        word = match[0]
        replacement = counterparts.get(word.lower())
        if replacement is None:
            return word
        is_pronoun = _NO_NOUN_FOLLOWS.match(text, match.end())
        if word.lower() == "her" and replacement in ("him", "his"):
            replacement = "him" if is_pronoun else "his"
        elif word.lower() == "his" and replacement in ("her", "hers"):
            replacement = "hers" if is_pronoun else "her"
        if word.isupper():
            return replacement.upper()
        return replacement.capitalize() if word[0].isupper() else replacement.lower()

    return re.sub("(?i)" + "|".join([*compound_patterns, r"\w+"]), replace_word, text)
