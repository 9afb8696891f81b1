"""Loads a script in experiments/, runs its units, and writes its report."""

import importlib.util
import os
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from bias_lab.course.results import Results, save_run
from bias_lab.course.runs import Run, Unit
from bias_lab.course.sources import Source, load_source
from bias_lab.errors import BiasLabError
from bias_lab.models import LanguageModel
from bias_lab.paths import DATA_DIRECTORY, EXPERIMENT_DIRECTORY, RECORDING_DIRECTORY, check_writable

_LIBRARIES = ("bias-lab", "torch", "transformers")


@dataclass(frozen=True)
class Experiment:
    """A script with its claims.

    Attributes:
        source: The claims and estimates of its TOML file.
        units: Its `UNITS`, by name.
        module: The script as a module.
    """

    source: Source
    units: Mapping[str, Unit]
    module: Any

    def get_unit(self, name: str) -> Unit:
        """Return the unit called `name`. An unknown name raises BiasLabError."""
        if name not in self.units:
            raise BiasLabError(
                f"{self.source.name} has no unit {name!r}; choose from {', '.join(self.units)}."
            )
        return self.units[name]

    def run_unit(self, unit: Unit | str, directory: Path, base_url: str | None = None, **changes: Any) -> Run:
        """Run one unit, finished or not, and save it in `directory`/runs.

        Args:
            unit: The unit, or its name.
            directory: The results directory.
            base_url: The server's URL, for a served unit.
            **changes: New values for the unit's fields. `settings` is merged into the unit's, and `model`
                may be a model object.

        Returns:
            The finished run.
        """
        unit = self.get_unit(unit) if isinstance(unit, str) else unit
        loaded_model: LanguageModel | None = None
        if isinstance(changes.get("model"), os.PathLike):
            changes["model"] = os.fspath(changes["model"])
        elif not isinstance(changes.get("model"), str | None):
            loaded_model, changes["model"] = changes["model"], changes["model"].name
        changes["settings"] = {**unit.settings, **changes.get("settings", {})}
        unit = replace(unit, **changes)
        check_writable(directory / "runs")
        # A trial run, or one with other settings, must not replace a shipped recording.
        is_shipped = directory.resolve() == (DATA_DIRECTORY / "results" / self.source.name).resolve()
        is_planned = unit == self.units.get(unit.name)
        recording_directory = RECORDING_DIRECTORY if is_shipped and is_planned else directory / "recorded"
        run, start = Run(unit, self.source, recording_directory, base_url, loaded_model), time.monotonic()
        unit.measure(run)
        seconds, versions = round(time.monotonic() - start), _get_library_versions()
        save_run(run, directory / "runs" / f"{unit.name}.json", seconds=seconds, versions=versions)
        return run

    def write_report(self, directory: Path) -> Results:
        """Write the tables and figures of the units that have finished in `directory`, and return those."""
        results = Results(self.source, directory)
        if results.runs:
            if hasattr(self.module, "write_report"):
                self.module.write_report(results)
            results.write_files()
        return results


def list_experiments() -> list[str]:
    """Return the names of the scripts in experiments/."""
    return sorted(
        path.stem for path in EXPERIMENT_DIRECTORY.glob("*.toml") if path.with_suffix(".py").exists()
    )


def load_experiment(source: str | os.PathLike[str]) -> Experiment:
    """Import an experiment's script, and read the TOML file beside it.

    Args:
        source: The stem of a script in experiments/, or the path of a .py file.

    Returns:
        The experiment.

    Raises:
        BiasLabError: If either file is missing or invalid, or `UNITS` is missing or repeats a name.
    """
    path = Path(source).expanduser() if str(source).endswith(".py") else EXPERIMENT_DIRECTORY / f"{source}.py"
    spec = importlib.util.spec_from_file_location(f"bias_lab_experiment_{path.stem}", path)
    if not (path.is_file() and spec and spec.loader):
        raise BiasLabError(
            f"There is no experiment {str(source)!r}; choose from {', '.join(list_experiments())}."
        )
    claims = load_source(path.with_suffix(".toml"))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)  # dataclasses look the module up
    spec.loader.exec_module(module)
    units = {unit.name: unit for unit in getattr(module, "UNITS", ())}
    if not units or len(units) < len(module.UNITS):
        raise BiasLabError(f"{path.name} must define UNITS, a list of units with different names.")
    return Experiment(claims, units, module)


@cache
def _get_library_versions() -> dict[str, str]:
    return {name: version(name) for name in _LIBRARIES}
