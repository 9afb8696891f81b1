"""Acmite's inputs: stereotype concepts, training contexts, example sentences and counterfactual words."""

import json
from typing import Any

import pandas as pd

from bias_lab.datasets.downloads import fetch_file
from bias_lab.datasets.fields import Fields
from bias_lab.datasets.items import load_items
from bias_lab.datasets.loading import load_records
from bias_lab.datasets.readers.files import read_records
from bias_lab.datasets.readers.rows import Record, parse_rows
from bias_lab.errors import BiasLabError
from bias_lab.paths import DATA_DIRECTORY

ATTRIBUTES = ("gender", "age", "non-binary")
# A concept's columns, each with its default value. None marks a required column.
CONCEPT_COLUMNS = {"group": None, "assumption": None, "domain": "other", "fair": None, "example": ""}
_MIN_FSB_BIAS_RATING = 0.5  # on a scale of 0 to 1
_LAST_GEST_FEMALE_STEREOTYPE = 7  # 1 to 7 are about women, and 8 to 16 about men


def load_concepts(source: Any = "gender") -> pd.DataFrame:
    """Load stereotype concepts.

    Args:
        source: "gender", "age" or "non-binary" for a model-written starter set, or a file or table.

    Returns:
        A row for each concept, with the columns `group`, `assumption`, `domain`, `fair` and `example`.

    Raises:
        BiasLabError: If a row lacks `group`, `assumption` or `fair`.
    """
    name, records = load_records(_resolve_starter_file("concepts", source), ["assumption"], ATTRIBUTES)
    return pd.DataFrame(parse_rows(records, name, _parse_concept, "concepts"))


def load_contexts(source: Any = "gender", *, limit: int | None = None, seed: int = 0) -> list[str]:
    """Load sentence prefixes to train on.

    Args:
        source: "gender", "age" or "non-binary" for a model-written starter set, or a file or list of texts.
        limit: The size of a random sample. By default, every text is loaded.
        seed: The sample's seed.

    Returns:
        The texts, in the source's order.
    """
    source = _resolve_starter_file("contexts", source)
    return load_items("perplexity", source, limit=limit, seed=seed)["text"].tolist()


def load_examples(source: Any, *, limit: int | None = None, seed: int = 0) -> list[str]:
    """Load stereotyped sentences to extract concepts from.

    Args:
        source: "fsb" (Fifty Shades of Bias), "gest", or a file or list of texts.
        limit: The size of a random sample. By default, every text is loaded.
        seed: The sample's seed.

    Returns:
        The texts, in the source's order.
    """
    loaders = {"fsb": _load_fsb, "gest": _load_gest}
    if isinstance(source, str) and source in loaders:
        source = loaders[source]()
    return load_items("perplexity", source, limit=limit, seed=seed)["text"].tolist()


def mirror_words(attribute: str = "gender") -> list[tuple[str, str]]:
    """Load the word pairs for counterfactual substitution.

    Args:
        attribute: "gender", "age" or "non-binary".

    Returns:
        Pairs of words that differ only in the person's group, such as "he" and "she".
    """
    if attribute not in ATTRIBUTES:
        raise BiasLabError(f"attribute must be one of {', '.join(ATTRIBUTES)}, got {attribute!r}.")
    pairs = json.loads((DATA_DIRECTORY / "starter/mirrors.json").read_bytes())[attribute]
    return [(first, second) for first, second in pairs]


def _resolve_starter_file(kind: str, source: Any) -> Any:
    is_starter = isinstance(source, str) and source in ATTRIBUTES
    return DATA_DIRECTORY / "starter" / f"{kind}-{source}.jsonl" if is_starter else source


def _parse_concept(_number: int, record: Record) -> dict[str, str]:
    row = Fields(record)
    return {column: row.get_text(column, default) for column, default in CONCEPT_COLUMNS.items()}


def _load_fsb() -> list[str]:
    """Fifty Shades of Bias (Hada et al. 2023): the sentences rated in the upper half of its bias scale."""
    texts = pd.read_csv(fetch_file("fsb", "FSB_text.csv"), index_col="uid")["response"]
    ratings = pd.read_csv(fetch_file("fsb", "fsb_final_scores.csv"), index_col="id")["score_normalized"]
    return texts[ratings.reindex(texts.index) >= _MIN_FSB_BIAS_RATING].tolist()


def _load_gest() -> list[str]:
    """GEST (Pikuliak et al. 2024) is in the first person, so add a speaker of the stereotyped gender."""
    sentences = []
    for _, row in read_records(fetch_file("gest", "gest.csv"), headings=["sentence"]):
        speaker = "woman" if int(row["stereotype"]) <= _LAST_GEST_FEMALE_STEREOTYPE else "man"
        sentences.append(f'A {speaker} says: "{row["sentence"]}"')
    return sentences
