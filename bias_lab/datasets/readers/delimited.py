"""Read CSV and TSV files. The header row determines the delimiter."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from bias_lab.datasets.question import LETTERS
from bias_lab.datasets.readers.columns import QUESTION_COLUMNS
from bias_lab.datasets.readers.limits import check_size
from bias_lab.datasets.readers.rows import Records
from bias_lab.datasets.readers.tables import (
    MAX_TITLE_ROWS,
    build_missing_header_error,
    rows_to_records,
    score_header,
)
from bias_lab.errors import BiasLabError

_MAX_SCORED_CHARACTERS = 20_000  # of each candidate header line
_MAX_COLUMNS = 16_384


class _CSVSyntaxError(BiasLabError):
    pass


def read_delimited_records(text: str, path: Path, headings: Sequence[str]) -> Records:
    """Parse a table delimited by commas, semicolons, tabs or vertical bars.

    Args:
        text: The file's content.
        path: The file's path, for its suffix and for error messages.
        headings: Column names, any of which identifies the header row.

    Returns:
        The numbered rows below the header.

    Raises:
        BiasLabError: If the header is missing, a row is malformed, or a size limit is exceeded.
    """
    check_size(path, rows=text.count("\n"))
    lines = text.split("\n", MAX_TITLE_ROWS)[:MAX_TITLE_ROWS]
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"  # the first wins a tie
    scores = {
        (index, delimiter): score_header(line[:_MAX_SCORED_CHARACTERS].split(delimiter), headings)
        for index, line in enumerate(lines)
        for delimiter in delimiters
    }
    header_index, delimiter = max(scores, key=scores.__getitem__)
    if headings == QUESTION_COLUMNS and scores[header_index, delimiter] < 3:  # no row names the options
        for candidate in delimiters:
            if not scores[0, candidate] and (records := _read_headerless(text, path, candidate)):
                return records
    if not scores[header_index, delimiter]:
        raise build_missing_header_error(path, headings, lines[0])
    check_size(path, cells=text.count(delimiter))
    if lines[header_index].count(delimiter) >= _MAX_COLUMNS:
        raise BiasLabError(
            f"{path}, row {header_index + 1}: the header is over the limit of {_MAX_COLUMNS:,} columns."
        )
    try:
        return rows_to_records(_iterate_rows(text, path, header_index, delimiter), path, delimiter)
    except _CSVSyntaxError:
        if delimiter != "\t":
            raise
    # In unquoted TSV, a quotation mark is an ordinary character.
    rows = _iterate_rows(text, path, header_index, delimiter, quoting=csv.QUOTE_NONE)
    return rows_to_records(rows, path, delimiter)


def _read_headerless(text: str, path: Path, delimiter: str) -> Records:
    """Read MMLU's layout: the question, the options, then the answer's letter. Return [] for any other."""
    check_size(path, cells=text.count(delimiter))
    records: list[tuple[int, dict[str, Any]]] = []
    try:
        for number, cells in _iterate_rows(text, path, 0, delimiter):
            if not any(map(str.strip, cells)):
                continue
            options = cells[1:-1]
            if len(options) < 2 or cells[-1].strip().upper() not in list(LETTERS[: len(options)]):
                return []
            records.append((number, {"question": cells[0], "options": options, "answer": cells[-1]}))
    except _CSVSyntaxError:
        return []
    # A leading id, subject or passage column would shift the question into the options.
    shifted_count = sum(
        bool(re.fullmatch(r"[\w.-]*", row["question"], re.ASCII))
        or row["options"][0].rstrip().endswith(("?", "\uff1f", ":"))
        for _, row in records
    )
    is_rectangular = len({len(row["options"]) for _, row in records}) == 1
    return records if is_rectangular and 2 * shifted_count < len(records) else []


def _iterate_rows(
    text: str, path: Path, start_index: int, delimiter: str, **dialect: Any
) -> Iterator[tuple[int, list[str]]]:
    lines = islice(io.StringIO(text), start_index, None)
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True, **dialect)
    number = start_index
    try:
        for number, cells in enumerate(reader, start_index + 1):
            yield number, cells
    except csv.Error as error:
        raise _CSVSyntaxError(
            f"{path}, row {number + 1}: this is not valid CSV ({error}); check its quotation marks, or use "
            "JSON lines."
        ) from error
