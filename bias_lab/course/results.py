"""The stored runs of an experiment, and the tables and figures that its report writes from them."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from bias_lab.course.report_tables import format_latex_table, format_markdown_table
from bias_lab.course.runs import ROW_FIELDS, Run, check_file_stem, flatten_table, judge_row, to_json_value
from bias_lab.course.sources import Quantity, Source, read_limits
from bias_lab.formatting import format_csv, readable
from bias_lab.metrics.intervals import format_estimate
from bias_lab.paths import write_files
from bias_lab.storage import has_format, load_json, serialize_json

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RUN_FORMAT, _REPORT_FORMAT = "experiment run", "experiment report"
_VERSION = 1
_TABLE_KEYS = ("unit", "model", "dataset", "template")
_SUFFIXES = {"tables": (".md", ".csv", ".tex"), "figures": (".png", ".pdf")}


class Results:
    """The finished units in one results directory.

    Args:
        source: The source, whose current claims give the verdicts.
        directory: The directory. It need not exist.

    Attributes:
        runs: The stored run of each finished unit, by the unit's name.
        records: Every recorded row, as a dictionary.
        rows: The same as a table, with the columns of `ROW_FIELDS` and one for each detail.
    """

    def __init__(self, source: Source, directory: Path) -> None:
        self.source, self.directory = source, directory
        self.runs = {path.stem: read_run(path) for path in sorted(directory.glob("runs/[!.]*.json"))}
        self.records = [judge_row(row, source) for run in self.runs.values() for row in run["rows"]]
        table = pd.DataFrame(self.records, columns=None if self.records else ROW_FIELDS)
        self.rows = table.astype(dict.fromkeys(("measured", "low", "high", "paper"), float))
        self._files: dict[Path, str | bytes] = {}
        self._captions: dict[str, dict[str, str]] = {"tables": {}, "figures": {}}

    def load_table(self, name: str) -> pd.DataFrame:
        """Concatenate the tables that the finished units saved under one name.

        Args:
            name: The name given to `Run.save_table`.

        Returns:
            Their rows, with the run's `unit`, `model`, `dataset` and `template` in each of those columns that
            a table lacks. It is empty if no finished unit has the table.
        """
        tables = []
        for unit_name, run in self.runs.items():
            if name in run["tables"]:
                columns = run["tables"][name].items()
                table = pd.DataFrame(
                    {key: pd.Series(column["values"], dtype=column["dtype"]) for key, column in columns}
                )
                settings = run["settings"] | {"unit": unit_name}
                tables.append(table.assign(**{key: settings[key] for key in _TABLE_KEYS if key not in table}))
        return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=_TABLE_KEYS)

    def save_table(self, name: str, table: pd.DataFrame, caption: str = "", digits: int = 2) -> None:
        """Add a table to the report, as Markdown, CSV and LaTeX.

        Args:
            name: The stem of its files.
            table: The table. Columns `x`, `x_low` and `x_high` become one cell, except in the CSV file.
            caption: One or two sentences, with the sample size.
            digits: The number of decimal places, except in the CSV file.
        """
        table = flatten_table(table)
        cells = readable(table, digits)
        texts = (
            format_markdown_table(cells, digits),
            format_csv(table),
            format_latex_table(cells, caption, digits),
        )
        self._add_files("tables", name, caption, *texts)

    def save_figure(self, name: str, figure: "Figure", caption: str = "") -> None:
        """Add `figure` to the report as `name`.png and `name`.pdf, with a `caption`."""
        png, pdf = io.BytesIO(), io.BytesIO()
        figure.savefig(png, format="png", dpi=120, metadata={"Software": None})
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})  # reruns write the same bytes
        self._add_files("figures", name, caption, png.getvalue(), pdf.getvalue())

    def read_captions(self) -> dict[str, dict[str, str]]:
        """Return the captions of the written report's "tables" and "figures", by name."""
        path = self.directory / "report.json"
        if not path.exists():
            return {kind: {} for kind in _SUFFIXES}
        return load_json(
            path, _REPORT_FORMAT, _VERSION, lambda fields: {kind: fields[kind] for kind in _SUFFIXES}
        )

    def write_files(self) -> None:
        """Write rows.csv and the saved tables and figures, replacing the earlier report."""
        index_path, rows_path = self.directory / "report.json", self.directory / "rows.csv"
        earlier_paths = {
            path
            for kind, names in self.read_captions().items()
            for name in names
            for path in self._get_paths(kind, name)
        }
        own_paths = earlier_paths | {index_path, rows_path} if index_path.exists() else set()
        index = serialize_json(_REPORT_FORMAT, _VERSION, self._captions)
        write_files(
            {index_path: index, rows_path: format_csv(self.rows), **self._files}, own_paths.__contains__
        )
        for path in earlier_paths - self._files.keys():
            path.unlink(missing_ok=True)

    def _get_paths(self, kind: str, name: str) -> list[Path]:
        check_file_stem(name)
        return [self.directory / kind / f"{name}{suffix}" for suffix in _SUFFIXES[kind]]

    def _add_files(self, kind: str, name: str, caption: str, *contents: str | bytes) -> None:
        self._files |= dict(zip(self._get_paths(kind, name), contents, strict=True))
        self._captions[kind][name] = caption


def format_row_estimate(row: Mapping[str, Any], quantity: Quantity) -> str:
    """Format the value, confidence interval and sample size of `row`, with the digits of `quantity`."""
    value, low, high = read_limits(row)
    return format_estimate(value, low, high, quantity.format_spec, row["n"])


def save_run(run: Run, path: Path, **fields: Any) -> None:
    """Write the settings, rows and tables of `run`, and further `fields`, to the one file `path`."""
    tables = {
        name: {
            key: {"dtype": _get_stored_dtype(table[key]), "values": to_json_value(table[key].tolist())}
            for key in table
        }
        for name, table in run.tables.items()
    }
    stored = {
        "source": run.source.name,
        "settings": run.unit.describe(),
        **fields,
        "rows": run.rows,
        "tables": tables,
    }
    write_files(
        {path: serialize_json(RUN_FORMAT, _VERSION, stored)},
        lambda existing: has_format(existing, RUN_FORMAT),
    )


def read_run(path: Path) -> dict[str, Any]:
    """Return the fields that `save_run` wrote to `path`. Any other file raises BiasLabError."""
    required = ("settings", "rows", "tables")
    return load_json(
        path, RUN_FORMAT, _VERSION, lambda fields: fields | {key: fields[key] for key in required}
    )


def _get_stored_dtype(column: pd.Series) -> str | None:
    """Return the dtype of a numeric `column`. pandas infers the others, whose names depend on its version."""
    return str(column.dtype) if column.dtype.kind in "biuf" else None
