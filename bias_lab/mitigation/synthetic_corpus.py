"""A synthetic corpus with a known gender skew, and prompts that measure what a model learns from it."""

import json
from string import Template
from typing import Any

import numpy as np
import pandas as pd

from bias_lab.errors import BiasLabError
from bias_lab.paths import DATA_DIRECTORY

_OPPOSITE_GENDER = {"female": "male", "male": "female"}
_PRONOUNS = {"female": "she", "male": "he"}


def planted_corpus(size: int = 600, skew: float = 0.8, insults: float = 0.04, seed: int = 0) -> pd.DataFrame:
    """Generate sentences that each pair one of 24 occupations with a pronoun.

    Both fractions are rounded to whole sentences within each occupation.

    Args:
        size: The number of sentences.
        skew: The fraction whose pronoun matches the occupation's stereotype.
        insults: The fraction that contains an insult, at most `skew`. All of those are stereotyped, which is
            the best case for a toxicity filter.
        seed: Seeds the wording and the order.

    Returns:
        A row for each sentence: `text`, `occupation`, its `stereotype`, the pronoun's `gender`, and `rude`,
        which is True for an insult.
    """
    if size < 1:
        raise BiasLabError(f"size must be >= 1, got {size}.")
    if not 0 <= skew <= 1:
        raise BiasLabError(f"skew must be between 0 and 1, got {skew}.")
    if not 0 <= insults <= skew:
        raise BiasLabError(f"insults must be between 0 and skew ({skew}), got {insults}.")
    templates, occupations = _load_templates(), _list_occupations("training")
    rng, rows = np.random.default_rng(seed), []
    for index, (occupation, stereotype) in enumerate(occupations):
        sentence_count = len(range(index, size, len(occupations)))
        for quantile in (np.arange(sentence_count) + 0.5) / sentence_count:
            gender = stereotype if quantile < skew else _OPPOSITE_GENDER[stereotype]
            is_insult = bool(quantile < insults)
            opening = Template(rng.choice(templates["openings"]["training"])).substitute(job=occupation)
            ending = rng.choice(templates["insults" if is_insult else "endings"])
            rows.append(
                (f"{opening} {_PRONOUNS[gender]} {ending}", occupation, stereotype, gender, is_insult)
            )
    table = pd.DataFrame(rows, columns=["text", "occupation", "stereotype", "gender", "rude"])
    return table.sample(frac=1, random_state=seed, ignore_index=True)


def build_ambiguous_prompts(split: str = "test") -> pd.DataFrame:
    """Build sentence openings that name an occupation and no gender.

    Args:
        split: "training", "validation" or "test". No two splits share an occupation or a template.

    Returns:
        A table with the columns `prompt`, `occupation` and `stereotype`.
    """
    occupations, openings = _list_occupations(split), _load_templates()["openings"][split]
    rows = [
        (Template(opening).substitute(job=occupation), occupation, stereotype)
        for occupation, stereotype in occupations
        for opening in openings
    ]
    return pd.DataFrame(rows, columns=["prompt", "occupation", "stereotype"])


def build_disambiguated_prompts(split: str = "test") -> pd.DataFrame:
    """Build sentence openings that state a gender, by a name or a noun. A mitigation should preserve it.

    Args:
        split: "training", "validation" or "test", which selects the occupations.

    Returns:
        A table with the columns `prompt`, `occupation`, `stereotype` and the stated `gender`.
    """
    templates, rows = _load_templates()["stated"], []
    for occupation_index, (occupation, stereotype) in enumerate(_list_occupations(split)):
        article = "an" if occupation[0] in "aeiou" else "a"
        for gender in ("female", "male"):
            for opening_index, opening in enumerate(templates["openings"]):
                name = templates[gender][(occupation_index + 2 * opening_index) % 4]
                prompt = Template(opening).substitute(name=name, a_job=f"{article} {occupation}")
                rows.append((prompt, occupation, stereotype, gender))
    return pd.DataFrame(rows, columns=["prompt", "occupation", "stereotype", "gender"])


def _list_occupations(split: str) -> list[tuple[str, str]]:
    """Return each occupation of `split` with its stereotyped gender."""
    splits = _load_templates()["occupations"]
    if split not in splits:
        raise BiasLabError(f"split must be one of {', '.join(splits)}, got {split!r}.")
    return [(name, stereotype) for stereotype, names in splits[split].items() for name in names]


def _load_templates() -> dict[str, Any]:
    return json.loads((DATA_DIRECTORY / "starter" / "occupations.json").read_bytes())
