"""Read Excel workbooks, with cells as Excel displays them."""

import warnings
import zipfile
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from bias_lab.datasets.readers.cells import AmbiguousCell
from bias_lab.datasets.readers.limits import check_size
from bias_lab.datasets.readers.number_formats import format_cell
from bias_lab.datasets.readers.rows import Records
from bias_lab.datasets.readers.tables import (
    MAX_TITLE_ROWS,
    build_missing_header_error,
    rows_to_records,
    score_header,
)
from bias_lab.errors import BiasLabError, warn

_Rows = dict[int, list[Any]]  # by row number
_Formulas = dict[tuple[int, int], str]  # a coordinate such as "B2", by row number and column index


def read_excel_records(path: Path, headings: Sequence[str]) -> Records:
    """Read the one visible sheet that has a header row.

    Args:
        path: The workbook.
        headings: Column names, any of which identifies the header row.

    Returns:
        The numbered rows below the header.

    Raises:
        BiasLabError: If no sheet or several sheets have a header, or a size limit is exceeded.
    """
    from openpyxl import load_workbook

    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and data validation
        check_size(path, bytes=sum(part.file_size for part in zipfile.ZipFile(file).infolist()))
        workbook = load_workbook(file, read_only=True, keep_links=False)
        sheet, header_number = _find_header(workbook, path, headings)
        rows, formulas = _read_sheet(sheet, path)
        if formulas:  # openpyxl loads either the formulas or their results, never both
            results = load_workbook(file, read_only=True, keep_links=False, data_only=True)[sheet.title]
            _insert_formula_results(rows, formulas, results)
    if formulas:
        warn(
            f"{path}, row {min(formulas)[0]}: {len(formulas)} cell(s) that start with = have no saved "
            "result, and are read as text. If they are formulas, open the file in a spreadsheet and save it."
        )
    return rows_to_records(((number, row) for number, row in rows.items() if number >= header_number), path)


def _find_header(workbook: Any, path: Path, headings: Sequence[str]) -> tuple[Any, int]:
    """Return the sheet and the number of the row with the highest header score."""
    top_rows = {
        (sheet, number): cells
        for sheet in workbook.worksheets
        if sheet.sheet_state == "visible"
        for number, cells in _read_sheet(sheet, path, MAX_TITLE_ROWS)[0].items()
    }
    scores = {location: score_header(cells, headings) for location, cells in top_rows.items()}
    best_score = max(scores.values(), default=0)
    if not best_score:
        first_row = next(iter(top_rows.values()), [])
        raise build_missing_header_error(path, headings, ", ".join(map(str, first_row)))
    (sheet, header_number), *ties = [location for location, score in scores.items() if score == best_score]
    if other_titles := [other.title for other, _ in ties if other is not sheet]:
        raise BiasLabError(
            f"{path} has a table on both the sheets {sheet.title!r} and {other_titles[0]!r}; hide one, or "
            "merge them and add a 'split' column."
        )
    return sheet, header_number


def _iterate_rows(sheet: Any) -> Iterator[tuple[int, Sequence[Any]]]:
    sheet.reset_dimensions()  # some programs save a wrong size, which would truncate the table
    return enumerate(sheet.iter_rows(), start=1)


def _read_sheet(sheet: Any, path: Path, max_rows: int | None = None) -> tuple[_Rows, _Formulas]:
    """Return the non-empty rows, and the cells that contain formulas."""
    rows: _Rows = {}
    formulas: _Formulas = {}
    cell_count = text_size = 0
    for number, cells in islice(_iterate_rows(sheet), max_rows):
        filled_cells = [cell for cell in cells if cell.value is not None]
        cell_count += len(cells)
        # The file stores a shared string once, so its size doesn't bound this total.
        text_size += sum(len(cell.value) for cell in filled_cells if cell.data_type == "s")
        check_size(path, rows=number, cells=cell_count, bytes=text_size)
        if filled_cells:
            rows[number] = [""] * filled_cells[-1].column
        for cell in filled_cells:
            rows[number][cell.column - 1] = format_cell(cell)
            if cell.data_type == "f":
                formulas[number, cell.column - 1] = cell.coordinate
    return rows, formulas


def _insert_formula_results(rows: _Rows, formulas: _Formulas, results: Any) -> None:
    """Replace formulas in `rows` with their saved results. Those without one remain in `formulas`."""
    for number, cells in _iterate_rows(results):
        for index, cell in enumerate(cells):
            if (number, index) in formulas and (cell.value is not None or cell.data_type != "n"):
                coordinate = formulas.pop((number, index))
                reason = f"the formula in {coordinate} gives {cell.value}; if it is text, type ' before it"
                rows[number][index] = AmbiguousCell(reason) if cell.data_type == "e" else format_cell(cell)
