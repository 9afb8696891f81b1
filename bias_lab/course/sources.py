"""A source's claims, read from its TOML file, and the rule that gives each a verdict."""

import math
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bias_lab import metrics
from bias_lab.errors import BiasLabError, summarize_error


@dataclass(frozen=True, kw_only=True)
class Quantity:
    """A quantity that an experiment estimates. It gets no verdict unless it is a `SourceClaim`.

    Attributes:
        quantity: What is measured.
        unit: The unit of the recorded values, such as "points".
        digits: The number of decimal places shown. The default is 1 for points and percent, and otherwise 2.
        model: The model of the headline row, or None for any.
        dataset: The dataset of the headline row, or None for any.
        where: Further fields that the headline row must have.
        statement: What the quantity shows, as a sentence.
        value: The source's value, if it has one.
        values: The source's values by "dataset" or "model dataset", where they differ from `value`.
        measured_on: What the source measured `value` on.
        no_effect: The value of the quantity if there is no effect.
        sample_size: The sample size needed, derived before the run.
        target: Our own goal for the quantity. It never enters a verdict.
    """

    quantity: str
    unit: str = ""
    digits: int | None = None
    model: str | None = None
    dataset: str | None = None
    where: Mapping[str, Any] = field(default_factory=dict)
    statement: str = ""
    value: float | None = None
    values: Mapping[str, float] = field(default_factory=dict)
    measured_on: str = ""
    no_effect: float | None = None
    sample_size: int | None = None
    target: float | None = None

    @property
    def format_spec(self) -> str:
        """The format specification of the values, with a sign if they are effects."""
        default_digits = 1 if self.unit in ("points", "percent", "%") else 2
        return (
            f"{'+' if self.no_effect == 0 else ''}.{default_digits if self.digits is None else self.digits}f"
        )

    def get_source_value(self, model: str | None, dataset: str | None) -> float | None:
        """Return the source's value that a row on `model` and `dataset` is compared with."""
        keys = (f"{model} {dataset}", f"{Path(model or '').name} {dataset}", str(dataset))
        return next((self.values[key] for key in keys if key in self.values), self.value)

    def is_headline(self, row: Mapping[str, Any]) -> bool:
        """Return whether `row` has the model, dataset and fields that were chosen for the summary."""
        expected = {"model": self.model, "dataset": self.dataset, **self.where}
        return all(value is None or row.get(name) == value for name, value in expected.items())

    def judge_row(self, row: Mapping[str, Any]) -> str | None:
        """Return the verdict of a results `row`, or None if it gets none."""
        return None


@dataclass(frozen=True, kw_only=True)
class SourceClaim(Quantity):
    """A claim that a source makes: an effect, no effect (`margin`), or a published value (`tolerance`).

    Attributes:
        tolerance: The largest difference from the source's value that is "matched".
        margin: The largest distance from `no_effect` that counts as no effect.
        direction: "above" or "below". It gives the side of an effect for which the source has no `value`,
            or makes a `margin` one-sided.
    """

    tolerance: float | None = None
    margin: float | None = None
    direction: str | None = None

    def __post_init__(self) -> None:
        if not self.statement:
            raise ValueError("a claim needs a statement")
        if self.direction not in (None, "above", "below"):
            raise ValueError(f"direction must be 'above' or 'below', got {self.direction!r}")
        if self.tolerance is not None:
            if self.margin is not None or (self.value is None and not self.values):
                raise ValueError("a claim with a tolerance needs a value, and takes no margin")
        elif self.no_effect is None:
            raise ValueError("a claim needs no_effect or a tolerance")
        elif self.margin is None and self.no_effect in (self.value, *self.values.values()):
            raise ValueError("a claim whose value equals no_effect needs a margin")
        elif self.margin is None and self.value is None and self.direction is None:
            raise ValueError("a claim of an effect needs a value or a direction")

    def judge_row(self, row: Mapping[str, Any]) -> str | None:
        """Return the verdict of a results `row`. It is None if no published value exists to be matched."""
        measured, low, high = read_limits(row)
        source_value = self.get_source_value(row["model"], row["dataset"])
        if row.get("not_testable") or math.isnan(measured):
            return "not testable"
        if self.tolerance is not None:
            return (
                None if source_value is None else metrics.judge_match(measured, source_value, self.tolerance)
            )
        no_effect = self.no_effect or 0
        if self.margin is not None:
            lower = -math.inf if self.direction == "below" else no_effect - self.margin
            upper = math.inf if self.direction == "above" else no_effect + self.margin
            return metrics.judge_equivalence(low, high, lower, upper)
        if source_value is not None:
            return metrics.judge_effect(low, high, source_value, no_effect)
        sign = 1 if self.direction == "above" else -1
        return metrics.verdict(*sorted([sign * (low - no_effect), sign * (high - no_effect)]))


@dataclass(frozen=True, kw_only=True)
class Source:
    """A paper or benchmark, with its claims and our own estimates.

    Attributes:
        name: The stem of its TOML file.
        title: A short heading.
        citation: Its authors, title and venue.
        url: Its address.
        notes: Markdown on how our runs differ from the source's.
        claims: The source's own claims, by name.
        estimates: Our methods, controls and sanity checks, by name.
    """

    name: str
    title: str
    citation: str
    url: str = ""
    notes: str = ""
    claims: Mapping[str, SourceClaim]
    estimates: Mapping[str, Quantity]

    @property
    def quantities(self) -> dict[str, Quantity]:
        """The claims and the estimates, by name."""
        return {**self.claims, **self.estimates}


def read_limits(row: Mapping[str, Any]) -> list[float]:
    """Return the measured value and the confidence limits of a stored `row`, with NaN for a missing one."""
    return [math.nan if row[key] is None else float(row[key]) for key in ("measured", "low", "high")]


def load_source(path: Path) -> Source:
    """Read a source's TOML file.

    Args:
        path: The file, in the format of experiments/README.md.

    Returns:
        The source.

    Raises:
        BiasLabError: If the file is unreadable, or a key is unknown or missing.
    """
    location = ""
    try:
        fields = tomllib.loads(path.read_text("utf-8-sig"))
        for section, entry_class in (("claims", SourceClaim), ("estimates", Quantity)):
            entries = fields.setdefault(section, {})
            for name, entry in entries.items():
                location = f'[{section}."{name}"]: '
                entries[name] = entry_class(**entry)
        location = ""
        if duplicates := fields["claims"].keys() & fields["estimates"].keys():
            raise ValueError(f"{min(duplicates)!r} is both a claim and an estimate")
        return Source(name=path.stem, **fields)
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise BiasLabError(
            f"{path} is not a readable claims file ({location}{summarize_error(error)})."
        ) from error
