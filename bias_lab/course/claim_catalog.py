"""The claims that the lessons test, read from claim_catalog.toml."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files

from bias_lab import metrics


@dataclass(frozen=True)
class Claim:
    """A statement that a quantity lies above or below a bound.

    Attributes:
        title: The title of the claim's subject, which may have several claims.
        quantity: What is measured. It ends in "points" if the unit is percentage points.
        bound: The bound, in the unit of the quantity.
        is_above: Whether the quantity is claimed to be above the bound.
        paper: The published values, by "dataset" or by "model dataset".
    """

    title: str
    quantity: str
    bound: float
    is_above: bool
    paper: Mapping[str, float]

    @property
    def in_points(self) -> bool:
        """Whether the unit is percentage points."""
        return self.quantity.endswith("points")

    @property
    def format_spec(self) -> str:
        """The format specification of the claim's values, such as "+.1f"."""
        sign = "+" if self.bound <= 0 else ""
        if self.in_points:
            return f"{sign}.1f"
        return f"{sign}.3f" if "CKLD" in self.quantity else f"{sign}.2f"

    def judge_interval(self, low: float, high: float) -> str:
        """Compare a confidence interval with the bound.

        Args:
            low: The lower confidence limit.
            high: The upper confidence limit.

        Returns:
            "reproduced", "not reproduced" or "inconclusive".
        """
        if self.is_above:
            return metrics.verdict(low - self.bound, high - self.bound)
        return metrics.verdict(self.bound - high, self.bound - low)


def _read_catalog() -> dict[str, Claim]:
    subjects = tomllib.loads(files(__package__).joinpath("claim_catalog.toml").read_text("utf-8"))
    mitigation_measures = subjects.pop("mitigation_measures")
    claims = {}
    for subject, measures in subjects.items():
        title = measures.pop("title")
        defaults = mitigation_measures if measures.pop("is_mitigation", False) else {}
        for measure in defaults | measures:
            entry = defaults.get(measure, {}) | measures.get(measure, {})
            bound = entry.get("above", entry.get("below"))
            claims[f"{subject}.{measure}"] = Claim(
                title, entry["quantity"], bound, "above" in entry, entry.get("paper", {})
            )
    return claims


CLAIMS = _read_catalog()  # by "subject.measure"
