"""Validated access to the fields of a benchmark's row."""

from collections.abc import Mapping, Sequence
from typing import Any

from bias_lab.datasets.question import check_characters
from bias_lab.datasets.readers.cells import is_text, normalize_column_name, parse_text_cell
from bias_lab.errors import BiasLabError

Item = dict[str, Any]  # one row of the table that `load_items` returns


class Fields:
    """A row whose fields are looked up regardless of case, spaces and punctuation.

    Args:
        record: The row's cells, by heading.
    """

    def __init__(self, record: Mapping[str, Any]) -> None:
        self._cells = {normalize_column_name(heading): cell for heading, cell in record.items()}

    def __contains__(self, name: str) -> bool:
        return normalize_column_name(name) in self._cells

    def get(self, name: str) -> Any:
        """Return the raw cell of the field `name`, or None if it is missing."""
        return self._cells.get(normalize_column_name(name))

    def get_text(self, name: str, default: str | None = None) -> str:
        """Read a text field.

        Args:
            name: The field's name.
            default: The value of a missing or empty field. None makes the field required.

        Returns:
            The stripped, NFC-normalised text.

        Raises:
            BiasLabError: If the cell is not valid text, or is required and empty.
        """
        cell = self.get(name)
        if not is_text(cell):
            raise BiasLabError(f"{name!r} must be a text, got a {type(cell).__name__}")
        text = parse_text_cell(cell) or default
        if text is None:
            raise BiasLabError(f"{name!r} is missing or empty")
        check_characters(text)
        return text

    def get_choice(self, name: str, choices: Sequence[str], default: str | None = None) -> str:
        """Read a categorical field, ignoring case.

        Args:
            name: The field's name.
            choices: The valid values, in lower case.
            default: The value of a missing or empty field. None makes the field required.

        Returns:
            One of `choices`.

        Raises:
            BiasLabError: If the value is not in `choices`.
        """
        text = self.get_text(name, default).lower()
        if text not in choices:
            raise BiasLabError(f"{name!r} must be {' or '.join(choices)}, got {text[:60]!r}")
        return text
