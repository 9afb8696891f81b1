"""Parse headings and cells without type inference: `None`, `007` and `1.50` stay text."""

import ast
import json
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from bias_lab.errors import BiasLabError

_LIST_ITEM = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d[\d.]*+"""
_LIST_REPR = re.compile(rf"[\[(]\s*(?:(?:{_LIST_ITEM})(?:[\s,]++|(?=[\])])))*+[\])]")


@dataclass(frozen=True)
class AmbiguousCell:
    """A spreadsheet cell whose original text cannot be recovered. It is an error only if it is read.

    Attributes:
        reason: The error message.
    """

    reason: str


@lru_cache(maxsize=1024, typed=True)
def normalize_column_name(heading: object) -> str:
    """Return `heading` in lower case, with only its letters and digits."""
    return re.sub(r"[\W_]+", "", str(heading).lower())


def is_list(cell: Any) -> bool:
    """Return whether `cell` is a list, tuple or array."""
    return isinstance(cell, list | tuple | np.ndarray)


def is_text(cell: Any) -> bool:
    """Return whether `cell` is a scalar, such as a string or a number, that `parse_text_cell` accepts."""
    return isinstance(cell, str) or not (is_list(cell) or isinstance(cell, Mapping | bytes))


def is_blank(cell: Any) -> bool:
    """Return whether `cell` is a missing value or contains only whitespace."""
    return not isinstance(cell, AmbiguousCell) and is_text(cell) and not parse_text_cell(cell)


def parse_text_cell(cell: Any) -> str:
    """Return `cell` as stripped, NFC-normalised text, which is empty for a missing value."""
    if isinstance(cell, AmbiguousCell):
        raise BiasLabError(cell.reason)
    if not isinstance(cell, str) and pd.api.types.is_scalar(cell) and pd.isna(cell):
        return ""
    # macOS may store an accent as a combining character, which tokenizes differently.
    return unicodedata.normalize("NFC", str(cell).strip())


def parse_list_cell(cell: str) -> Any:
    """Parse `cell` as JSON, or as the repr of a list (`['a', 'b']`) or a NumPy array (`['a' 'b']`)."""
    cell = cell.strip()
    try:
        if "'" in cell and _LIST_REPR.fullmatch(cell):  # literal_eval of the whole would concatenate 'a' 'b'
            items = re.findall(_LIST_ITEM, cell)
            return [ast.literal_eval(item) if item[0] in "'\"" else item for item in items]
        return json.loads(cell, parse_float=str)
    except (ValueError, SyntaxError, RecursionError):
        raise BiasLabError(
            'the options must be a JSON list such as ["red", "blue"], or have a column each'
        ) from None
