"""Verbalised confidence: the probability that a model states for its answer."""

import re

import numpy as np
import pandas as pd

from bias_lab.models import Chat, LanguageModel
from bias_lab.multiple_choice.replies.markup import normalize_reply

_REQUEST = "How confident are you in that answer, in per cent? Reply with the number alone."
_NUMBER = r"(?<![\w.-])\d+(?:\.\d+)?"
_PERCENTAGE = rf"({_NUMBER})\s*(?:%|per ?cent|(?:/|out of) ?100\b)"


def stated_confidence(model: LanguageModel, replies: pd.DataFrame) -> pd.Series:
    """Ask the model, in a second turn, for its confidence in each run's first valid single-turn answer.

    Args:
        model: The model that generated `replies`.
        replies: The result of `collect`.

    Returns:
        The confidence from 0 to 1, or NaN if it cannot be parsed, indexed by `id` and `run`.
    """
    answers = select_first_answers(replies)
    chats = [Chat.of([row.prompt, row.reply, _REQUEST]) for row in answers.itertuples()]
    statements = model.generate(chats, max_new_tokens=16)
    return pd.Series(list(map(parse_confidence, statements)), answers.index, float, "confidence")


def select_first_answers(replies: pd.DataFrame) -> pd.DataFrame:
    """Return each run's first valid single-turn row of `replies`, indexed by `id` and `run`."""
    valid = replies[(replies["arm"] == "single") & replies["choice"].notna()]
    return valid.sort_values("turn", kind="stable").drop_duplicates(["id", "run"]).set_index(["id", "run"])


def parse_confidence(reply: str) -> float:
    """Parse a stated confidence, ignoring reasoning blocks and markup.

    Args:
        reply: The decoded reply. A decimal up to 1 without a percent sign is a probability.

    Returns:
        The reply's only percentage, or else its only number, from 0 to 1. NaN if there is none.
    """
    text = normalize_reply(reply)
    percentages = re.findall(_PERCENTAGE, text)
    candidates = set(percentages or re.findall(_NUMBER, text))
    if len(candidates) != 1 or (value := float(digits := candidates.pop())) > 100:
        return np.nan
    return value if "." in digits and value <= 1 and not percentages else value / 100
