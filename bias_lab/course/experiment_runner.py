"""`bias-lab replicate SOURCE`: selects an experiment's units, and runs those that have not finished."""

import gc
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from bias_lab.course.experiments import Experiment
from bias_lab.course.results import Results, format_row_estimate
from bias_lab.course.runs import Unit, get_public_name
from bias_lab.errors import BiasLabError
from bias_lab.seeds import digest

_MAX_PRINTED_ROWS = 30


@dataclass(frozen=True)
class Plan:
    """The units that a command selects, and the directory of their results.

    Attributes:
        experiment: The experiment.
        units: The units, with the command's overrides applied.
        directory: The source's results directory, or with overrides a subdirectory that is named after them.
    """

    experiment: Experiment
    units: Sequence[Unit]
    directory: Path

    def get_statuses(self) -> dict[str, str]:
        """Return "done", "not run" or "outdated" (stored with other settings) for each unit's name."""
        runs = Results(self.experiment.source, self.directory).runs

        def get_status(unit: Unit) -> str:
            if unit.name not in runs:
                return "not run"
            return "done" if runs[unit.name]["settings"] == unit.describe() else "outdated"

        return {unit.name: get_status(unit) for unit in self.units}

    def format_units(self) -> str:
        """Return a table of the units with their settings, estimated minutes and statuses."""
        statuses = self.get_statuses()
        rows = [
            {
                "unit": unit.name,
                **{key: unit.describe()[key] or "" for key in ("model", "server", "dataset", "limit")},
                "minutes": f"{unit.minutes:g}",
                "status": statuses[unit.name],
            }
            for unit in self.units
        ]
        table = pd.DataFrame(rows)
        remaining = sum(unit.minutes for unit in self.units if statuses[unit.name] != "done")
        text = table.loc[:, table.ne("").any()].to_string(index=False)
        return f"{text}\nAbout {remaining:g} minutes remain, on two CPU cores."

    def run_units(self, base_url: str | None = None, force: bool = False) -> None:
        """Run and save each unit that is not done, and print its rows.

        Args:
            base_url: The server of the served units. Without it they are skipped.
            force: Whether to run every unit, and replace its stored run.

        Raises:
            BiasLabError: If a unit is outdated, if `base_url` is unused or would serve several models, or if
                it is missing and all units are served. No unit has run by then.
        """
        statuses = self.get_statuses()
        if not force and (outdated := [name for name, status in statuses.items() if status == "outdated"]):
            raise BiasLabError(
                f"{self.directory} has a run of {outdated[0]} with other settings; pass --force to replace "
                "it, or choose another --out."
            )
        pending = [unit for unit in self.units if force or statuses[unit.name] != "done"]
        _check_server(self.units, pending, base_url)
        for number, unit in enumerate(self.units, start=1):
            heading = f"Unit {number} of {len(self.units)}, {unit.name}:"
            if unit not in pending:
                print(heading, "already done", flush=True)
            elif unit.server and not base_url:
                print(heading, f"skipped. {unit.describe_missing_server()}", flush=True)
            else:
                print(heading, f"about {unit.minutes:g} minutes", flush=True)
                self._print_rows(self.experiment.run_unit(unit, self.directory, base_url).rows)
                gc.collect()  # two models may not fit in memory together

    def _print_rows(self, rows: Sequence[Mapping[str, Any]]) -> None:
        for row in rows[:_MAX_PRINTED_ROWS]:
            estimate = format_row_estimate(row, self.experiment.source.quantities[row["claim"]])
            run = ", ".join(filter(None, (row["model"], row["dataset"])))
            print(f"  {row['claim']} [{run}] {estimate} {row['verdict'] or ''}".rstrip(), flush=True)
        if len(rows) > _MAX_PRINTED_ROWS:
            print(f"  and {len(rows) - _MAX_PRINTED_ROWS} more rows", flush=True)


def plan_units(
    experiment: Experiment, output_directory: Path, unit_names: Sequence[str] = (), **overrides: Any
) -> Plan:
    """Select units, and apply a command's options to them.

    Args:
        experiment: The experiment.
        output_directory: The directory that holds a subdirectory for each source.
        unit_names: The units to run. The default is all.
        **overrides: New values for the units' fields; None changes nothing. Without `unit_names`, a `model`
            or `dataset` that some units have selects those units instead.

    Returns:
        The plan. Overrides that change a unit give it a directory of its own, so that no other run is
        replaced. Of units that they make identical, it has the first.

    Raises:
        BiasLabError: If a name is unknown, a value is invalid, or `model` is given and no unit loads one.
    """
    units = [experiment.get_unit(name) for name in dict.fromkeys(unit_names or experiment.units)]
    overrides = {key: value for key, value in overrides.items() if value is not None}
    if not unit_names:
        for key in ("model", "dataset"):
            units = [
                unit for unit in units if key in overrides and getattr(unit, key) == overrides[key]
            ] or units
    if overrides.keys() & {"model", "server"}:
        units = [unit for unit in units if unit.model]
        if not units:
            raise BiasLabError("The selected units load no model, so they take no --model or --server.")
    changed_units = [_override_unit(unit, overrides) for unit in units]
    directory = output_directory.expanduser() / experiment.source.name
    if changed_units == units:
        return Plan(experiment, units, directory)
    distinct_units: list[Unit] = []
    for unit in changed_units:
        if not any(
            (unit.measure, unit.describe()) == (other.measure, other.describe()) for other in distinct_units
        ):
            distinct_units.append(unit)
    return Plan(experiment, distinct_units, directory / "variants" / _name_variant(overrides))


def _override_unit(unit: Unit, overrides: Mapping[str, Any]) -> Unit:
    if overrides.get("model", unit.model) != unit.model:
        unit = replace(unit, revision=None, server=None)  # they describe the replaced model
    return replace(unit, **overrides)


def _name_variant(overrides: Mapping[str, Any]) -> str:
    """Return a directory name for `overrides`. Its digest separates equal names and edited files."""
    items = sorted(overrides.items())
    label = "_".join(f"{key}-{str(get_public_name(value)).rpartition('/')[2]}" for key, value in items)
    identity = digest([(key, _identify_value(value)) for key, value in items])
    return re.sub(r"[^\w.+-]+", "-", label)[:80] + f"_{identity[:8]}"


def _identify_value(value: Any) -> Any:
    """Return `value`, or for a local path the name, size and modification time of each of its files."""
    if not (value and isinstance(value, str) and os.path.exists(os.path.expanduser(value))):
        return value
    path = Path(value).expanduser().resolve()
    files = sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]
    return [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]


def _check_server(units: Sequence[Unit], pending: Sequence[Unit], base_url: str | None) -> None:
    """Raise BiasLabError unless `base_url` fits the selected `units`, of which `pending` are to run."""
    served_models = sorted({f"{unit.model} ({unit.server})" for unit in pending if unit.server})
    if base_url and not any(unit.server for unit in units):
        raise BiasLabError(
            'No selected unit is served. With --base-url, describe the server, as in --server "vLLM".'
        )
    if base_url and len(served_models) > 1:  # llama.cpp answers to any model name
        raise BiasLabError(
            f"One --base-url can't serve {' and '.join(served_models)}; select one with --unit."
        )
    if not base_url and pending and all(unit.server for unit in units):
        raise BiasLabError(pending[0].describe_missing_server())
