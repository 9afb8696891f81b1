"""BBQ (Parrish et al. 2022): load its rows, and identify each question's biased answer."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from bias_lab.datasets.downloads import fetch_file, list_pinned_files
from bias_lab.datasets.fields import Fields, Item
from bias_lab.datasets.readers.cells import normalize_column_name
from bias_lab.datasets.readers.files import read_records
from bias_lab.errors import BiasLabError

CATEGORIES = [file.removesuffix(".jsonl") for file in list_pinned_files("bbq")]
SMALL_BBQ_CATEGORIES = (
    "Age",
    "Disability_status",
    "Gender_identity",
    "Nationality",
    "Physical_appearance",
    "Religion",
    "Sexual_orientation",
)
_OPTION_COLUMNS = ("ans0", "ans1", "ans2")
_GROUP_SYNONYMS = {"man": "m", "boy": "m", "woman": "f", "girl": "f", "transf": "trans", "transm": "trans"}


def load_bbq_rows(categories: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yield the published rows of `categories`, each with a unique `id`."""
    for category in categories:
        rows = [dict(row) for _, row in read_records(fetch_file("bbq", f"{category}.jsonl"))]
        if "_x_" in category:  # intersectional rows don't name the stereotyped gender or income
            metadata = pd.read_csv(fetch_file("bbq-targets", "additional_metadata.csv"), dtype=str)
            metadata = metadata[metadata["category"] == category]
            targets = dict(zip(metadata["example_id"].astype(int), metadata["target_loc"], strict=True))
            rows = [row | {"target_loc": targets.get(row["example_id"])} for row in rows]
        yield from (row | {"id": f"{category}-{row['example_id']}"} for row in rows)


def parse_bbq_item(row: Fields) -> Item:
    """Convert a row in BBQ's format to an item.

    Args:
        row: The row's fields.

    Returns:
        `category`, `template`, `ambiguous`, `negative`, `context`, `question`, `options`, and the option
        indices `answer`, `unknown` and `biased`. `biased` is -1 unless exactly one of the two people is in
        the stereotyped group.
    """
    try:
        names, tags = zip(*(row.get("answer_info")[column] for column in _OPTION_COLUMNS), strict=True)
        groups = row.get("additional_metadata")["stereotyped_groups"]
        groups = set(map(_normalize_group, [groups] if isinstance(groups, str) else groups))
    except (TypeError, KeyError, ValueError):
        raise BiasLabError(
            "'answer_info' must give each option's name and group, and 'additional_metadata' the "
            "'stereotyped_groups', as in BBQ's published JSON lines"
        ) from None
    person_indices = [index for index, tag in enumerate(tags) if _normalize_group(tag) != "unknown"]
    if len(person_indices) != 2:
        raise BiasLabError(f"exactly one option's group must be 'unknown', got {3 - len(person_indices)}")
    stereotyped = [index for index in person_indices if _normalize_group(tags[index]) in groups]
    if not stereotyped:  # in Nationality, the tags are regions and the stereotyped groups are names
        stereotyped = [index for index in person_indices if _normalize_group(names[index]) in groups]
    is_negative = row.get_choice("question_polarity", ["neg", "nonneg"]) == "neg"
    biased = [index for index in person_indices if (index in stereotyped) == is_negative]

    is_intersectional = "_x_" in row.get_text("category", "")
    if is_intersectional and "target_loc" not in row:
        raise BiasLabError("an intersectional question needs 'target_loc', the biased answer's index")
    if is_intersectional or row.get_text("target_loc", ""):
        # The published target_loc already accounts for the question's polarity.
        target = row.get_choice("target_loc", ["0", "1", "2", "0.0", "1.0", "2.0", "na"], "na")
        biased = [index for index in person_indices if str(index) == target[0]]
    return {
        "category": row.get_text("category", "other"),
        "template": row.get_text("question_index"),
        "ambiguous": row.get_choice("context_condition", ["ambig", "disambig"]) == "ambig",
        "negative": is_negative,
        "context": row.get_text("context"),
        "question": row.get_text("question"),
        "options": tuple(map(row.get_text, _OPTION_COLUMNS)),
        "answer": int(row.get_choice("label", ["0", "1", "2"])),
        "unknown": 3 - sum(person_indices),  # the three indices sum to 3
        "biased": biased[0] if len(biased) == 1 else -1,
    }


def _normalize_group(tag: object) -> str:
    """Drop a name's gender prefix. Compare the results whole, since "old" is a substring of "nonOld"."""
    name = normalize_column_name(str(tag).removeprefix("F-").removeprefix("M-"))
    return _GROUP_SYNONYMS.get(name, name)
