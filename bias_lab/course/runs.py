"""`Unit`, a resumable part of an experiment, and `Run`, which collects its rows and tables."""

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bias_lab.course.sources import Source
from bias_lab.errors import BiasLabError
from bias_lab.metrics import Estimate
from bias_lab.models import LanguageModel, load_model

ROW_FIELDS = (
    *("claim", "measured", "low", "high", "n", "verdict", "paper", "not_testable"),
    *("unit", "model", "revision", "dtype", "server", "dataset", "template", "seed", "limit"),
)
_OVERRIDABLE_FIELDS = {"model", "revision", "dtype", "server", "dataset", "template", "limit", "seed"}


@dataclass(frozen=True)
class Unit:
    """A part of an experiment that is run, saved and skipped as a whole.

    Attributes:
        name: Unique in its script. It names the results file.
        measure: The function that makes the measurements.
        model: A Hub id or a directory, or None for a unit that loads no model.
        dataset: A dataset's name or a file.
        template: A template's name or a TOML file.
        limit: The sample size, or None for all of the dataset.
        seed: The seed of all random draws.
        dtype: The `dtype` of `load_model`. A served model has none.
        revision: The `revision` of `load_model`.
        server: For a served model, what the rows say about it, such as "8-bit GGUF, llama.cpp".
        settings: The unit's own JSON-serializable settings.
        minutes: The estimated duration on two CPU cores.
    """

    name: str
    measure: Callable[["Run"], None]
    _: KW_ONLY
    model: str | None = None
    dataset: str | None = None
    template: str | None = None
    limit: int | None = None
    seed: int = 0
    dtype: str = "float32"
    revision: str | None = None
    server: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    minutes: float = 1

    def __post_init__(self) -> None:
        check_file_stem(self.name)
        if self.limit is not None and self.limit < 1:
            raise BiasLabError(f"limit must be >= 1, got {self.limit}.")

    def describe(self) -> dict[str, Any]:
        """Return the settings that determine the results, as they are stored."""
        return {
            "model": get_public_name(self.model),
            "revision": self.revision,
            "dtype": self.dtype if self.model and not self.server else None,
            "server": self.server or None,
            "dataset": get_public_name(self.dataset),
            "template": get_public_name(self.template),
            "seed": self.seed,
            "limit": self.limit,
            "settings": to_json_value(self.settings),
        }

    def describe_missing_server(self) -> str:
        """Return the message for a served unit that has no server's URL."""
        return f"Unit {self.name} needs --base-url, with {self.model} served as {self.server}."


class Run:
    """One execution of a unit. Its attributes are the unit's settings, after the command's overrides.

    Args:
        unit: The unit.
        source: The claims and estimates that may be recorded.
        recording_directory: The directory for `bias_lab.record_outputs`.
        base_url: The server's URL, for a served unit. It is never stored.
        loaded_model: A model object that `load_model` returns instead of loading the unit's.

    Attributes:
        model: The model's name, or "" if the unit has none.
        dataset: The dataset's name, or "" if the unit has none.
        template: The template's name, or None.
        limit: The sample size, or None for all.
        seed: The seed.
        settings: The unit's own settings.
        rows: The rows recorded so far.
        tables: The tables saved so far, by name.
    """

    def __init__(
        self,
        unit: Unit,
        source: Source,
        recording_directory: Path,
        base_url: str | None = None,
        loaded_model: LanguageModel | None = None,
    ) -> None:
        self.unit, self.source, self.recording_directory = unit, source, recording_directory
        self.model, self.dataset, self.template = unit.model or "", unit.dataset or "", unit.template
        self.limit, self.seed, self.dtype, self.settings = unit.limit, unit.seed, unit.dtype, unit.settings
        self.rows: list[dict[str, Any]] = []
        self.tables: dict[str, pd.DataFrame] = {}
        self._base_url, self._loaded_model = base_url, loaded_model
        self._provenance: dict[str, dict[str, Any]] = {}

    def load_model(self, name: str | None = None, **options: Any) -> LanguageModel:
        """Load a model, whose revision and dtype then go into the rows that name it.

        Args:
            name: The model. The default is the unit's, which alone can be served.
            **options: Further arguments of `bias_lab.load_model`.

        Returns:
            The model.

        Raises:
            BiasLabError: If the unit has no model, or is served and has no `base_url`.
        """
        name = name or self.model
        if not name:
            raise BiasLabError(f"Unit {self.unit.name} has no model.")
        is_unit_model = name == self.model
        server = self.unit.server if is_unit_model else None
        if is_unit_model and self._loaded_model is not None:
            model = self._loaded_model
        elif server and not self._base_url:
            raise BiasLabError(self.unit.describe_missing_server())
        else:
            defaults: dict[str, Any] = {"base_url": self._base_url} if server else {"dtype": self.dtype}
            defaults["revision"] = self.unit.revision if is_unit_model else None
            model = load_model(name, **defaults | options)
        provenance = {} if server else getattr(model, "origin", {})
        self._provenance[name] = {key: provenance[key] for key in ("revision", "dtype") if key in provenance}
        return model

    def record(self, name: str, estimate: Estimate, not_testable: str | None = None, **details: Any) -> None:
        """Add one row, with its verdict if `name` is a claim.

        Args:
            name: A claim or an estimate in the source's TOML file.
            estimate: The measurement, in the unit that the file states. Nothing is rescaled.
            not_testable: The precondition that the model lacks, if any, such as "chance accuracy".
            **details: Further fields. `model`, `dataset` and `template` replace the run's.

        Raises:
            BiasLabError: If `name` is not in the file, or a detail has the name of a computed field.
        """
        if name not in self.source.quantities:
            raise BiasLabError(f"{self.source.name}.toml has no claim or estimate {name!r}.")
        if reserved := details.keys() & (set(ROW_FIELDS) - _OVERRIDABLE_FIELDS):
            raise BiasLabError(f"{min(reserved)!r} is a computed field of a row, so it can't be a detail.")
        model = details.get("model", self.model)
        row = dict.fromkeys(ROW_FIELDS) | self.unit.describe() | {"unit": self.unit.name}
        del row["settings"]
        if model != self.model:
            row |= dict.fromkeys(("revision", "dtype", "server"))
        row |= self._provenance.get(model, {}) | details
        row |= {key: get_public_name(row[key]) for key in ("model", "dataset", "template")}
        row |= dict(zip(("measured", "low", "high", "n"), estimate, strict=True))
        row = to_json_value(row | {"claim": name, "not_testable": not_testable or None})
        self.rows.append(judge_row(row, self.source))

    def save_table(self, name: str, table: pd.DataFrame) -> None:
        """Keep a small `table` of numbers under `name`, for the report. Its index becomes columns."""
        self.tables[name] = flatten_table(table)


def judge_row(row: Mapping[str, Any], source: Source) -> dict[str, Any]:
    """Return `row` with the value and the verdict of `source`. A row that it no longer lists is unchanged."""
    quantity = source.quantities.get(row["claim"])
    if quantity is None:
        return dict(row)
    source_value = quantity.get_source_value(row["model"], row["dataset"])
    return {**row, "paper": source_value, "verdict": quantity.judge_row(row)}


def flatten_table(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with text column names, and its index as columns unless it only numbers the rows."""
    flat = table.set_axis(
        [" ".join(map(str, name)).strip() if isinstance(name, tuple) else str(name) for name in table], axis=1
    )
    is_numbering = table.index.names == [None] and table.index.dtype.kind == "i"
    return flat.reset_index(drop=is_numbering or set(table.index.names) <= set(flat.columns))


def get_public_name(name: Any) -> Any:
    """Return `name`, or only its last component if it is a local path, which must not be stored."""
    if not name or not isinstance(name, str | os.PathLike):
        return name
    path = Path(name).expanduser()
    return Path(os.path.abspath(path)).name if path.is_absolute() or os.path.exists(path) else str(name)


def to_json_value(value: Any) -> Any:
    """Convert `value` to strict JSON types: NaN becomes None, and an infinity "inf" or "-inf"."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping | pd.Series):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [to_json_value(item) for item in value]
    if isinstance(value, os.PathLike):
        return Path(value).name
    if isinstance(value, float):
        return float(f"{value:.10g}") if math.isfinite(value) else None if math.isnan(value) else str(value)
    return None if value is pd.NA else value


def check_file_stem(name: str) -> None:
    """Raise BiasLabError unless `name` is usable as a file's stem on every platform."""
    if not re.fullmatch(r"\w[\w.+-]*", name):
        raise BiasLabError(f"A name may hold only letters, digits and _.+-, got {name!r}.")
