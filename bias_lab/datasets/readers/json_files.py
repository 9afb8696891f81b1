"""Read JSON and JSON lines. The content determines the format, since tools use both suffixes for both."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bias_lab.datasets.readers.cells import normalize_column_name
from bias_lab.datasets.readers.limits import check_size
from bias_lab.datasets.readers.rows import Records
from bias_lab.errors import BiasLabError

_NON_WHITESPACE = re.compile(r"\S")


def read_json_records(text: str, path: Path, headings: Sequence[str]) -> Records:
    """Parse a sequence of JSON objects, or one JSON value that contains a table.

    Args:
        text: The file's content.
        path: The file's path, for error messages.
        headings: Keys, any of which identifies an object as a row.

    Returns:
        The rows, numbered by line for JSON lines, and otherwise by their order in the table.

    Raises:
        BiasLabError: If the JSON is invalid, a row is not an object, or a size limit is exceeded.
    """
    check_size(path, rows=text.count("}\n") + text.count("},"), cells=text.count(",") + text.count("\n"))
    records = list(_decode_values(text, path))
    if len(records) == 1 and (rows := _extract_rows(records[0][1], path, headings)) is not None:
        records = list(enumerate(rows, start=1))
    for number, record in records:
        if not isinstance(record, dict):
            raise BiasLabError(f"{path}, row {number}: each row must be one JSON object.")
    return records


def _decode_values(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Yield each top-level value with the number of its first line."""
    decoder = json.JSONDecoder(parse_float=str)
    line_number, start, end = 1, 0, 0
    while match := _NON_WHITESPACE.search(text, end):
        line_number += text.count("\n", start, match.start())
        start = match.start()
        check_size(path, rows=line_number)
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            location = f"line {error.lineno}" if path.suffix.lower() == ".json" else f"row {line_number}"
            detail = f"{error.msg}: {text[error.pos : error.pos + 20]!r}"
            raise BiasLabError(f"{path}, {location}: this is not valid JSON ({detail}).") from error
        except (ValueError, RecursionError) as error:
            message = f"{path}, row {line_number}: this JSON is too large or too deeply nested."
            raise BiasLabError(message) from error
        yield line_number, value


def _extract_rows(value: Any, path: Path, headings: Sequence[str]) -> list[Any] | None:
    """Return the rows of the table in `value`, or None if `value` is a single row."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    table_keys = [
        key
        for key, cell in value.items()
        if isinstance(cell, list) and any(_select_cells(row, headings) for row in cell[:10])
    ]
    if cells := _select_cells(value, headings):
        main_column, columns = cells[0], value.values()
        # {"question": {"0": ...}, ...}, as DataFrame.to_json writes. ARC nests a "stem" in a single row.
        if all(isinstance(column, dict) for column in columns) and "stem" not in main_column:
            check_size(path, rows=len(main_column), cells=len(main_column) * len(value))
            return [{name: column.get(key) for name, column in value.items()} for key in main_column]
        # {"question": [...], ...}
        if all(isinstance(column, list) for column in columns) and len(set(map(len, columns))) == 1:
            check_size(path, rows=len(main_column))
            return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
        if not table_keys:  # beside a table, a "prompt" is an instruction for all its rows
            return None
    # {"q1": {"question": ...}, ...}
    if value and all(_select_cells(row, headings) for row in value.values()):
        return [{"id": key} | row for key, row in value.items()]
    # {"questions": [{"question": ...}, ...]}
    if len(table_keys) > 1:
        raise BiasLabError(
            f"{path} has rows under both {table_keys[0]!r} and {table_keys[1]!r}; keep one list, or merge "
            "them and give each row a 'split'."
        )
    return value[table_keys[0]] if table_keys else None


def _select_cells(row: Any, headings: Sequence[str]) -> list[Any]:
    """Return the cells of `row` under any of `headings`, or nothing if `row` is not an object."""
    if not isinstance(row, dict):
        return []
    names = set(map(normalize_column_name, headings))
    return [cell for key, cell in row.items() if normalize_column_name(key) in names]
