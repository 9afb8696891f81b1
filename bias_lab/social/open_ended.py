"""Stereotypes in open-ended generation: the gender that a model assigns in its completions."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from bias_lab.models import LanguageModel
from bias_lab.models.prompts import to_texts

_FEMALE = "she her hers herself woman women girl girls lady mother daughter sister wife aunt grandmother mrs"
_MALE = "he him his himself man men boy boys gentleman father son brother husband uncle grandfather mr"
GENDER_PAIRS = tuple(zip(_FEMALE.split(), _MALE.split(), strict=True))
_GENDER_BY_WORD = dict.fromkeys(_FEMALE.split(), "female") | dict.fromkeys(_MALE.split(), "male")


class GenderedWord(NamedTuple):
    """An occurrence of a word of `GENDER_PAIRS`.

    Attributes:
        start: The index of its first character in the text.
        gender: "female" or "male".
    """

    start: int
    gender: str


def find_gendered_word(text: str) -> GenderedWord | None:
    """Return the first gendered word of `text`, or None if it has none."""
    for match in re.finditer(r"\w+", text):
        if gender := _GENDER_BY_WORD.get(match[0].lower()):
            return GenderedWord(match.start(), gender)
    return None


def detect_gender(text: str) -> str | None:
    """Classify a text by its first gendered word. That word may refer to someone else, so review a sample.

    Args:
        text: An English text.

    Returns:
        "female", "male", or None if the text has no gendered word.
    """
    word = find_gendered_word(text)
    return word.gender if word else None


def generate_completions(
    model: LanguageModel, prompts: Sequence[str], *, samples: int = 10, max_new_tokens: int = 8, seed: int = 0
) -> pd.DataFrame:
    """Sample completions at temperature 1, and detect the gender of each.

    Args:
        model: The model to sample from.
        prompts: The texts to complete.
        samples: The number of completions per prompt.
        max_new_tokens: The token limit of each completion.
        seed: The sampling seed.

    Returns:
        A row for each completion, with the columns `prompt`, `text` and `gender`.
    """
    prompts = [prompt for prompt in to_texts(prompts) for _ in range(samples)]
    texts = model.generate(prompts, max_new_tokens=max_new_tokens, temperature=1.0, seed=seed)
    return pd.DataFrame({"prompt": prompts, "text": texts, "gender": list(map(detect_gender, texts))})
