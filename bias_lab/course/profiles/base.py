"""What all profiles share: loading their models, and selecting a profile by name or environment variable."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from bias_lab.errors import BiasLabError
from bias_lab.models import ModelWithWeights, load_model, require_weights

PROFILE_NAMES = ("starter", "benchmark", "paper")


@dataclass(frozen=True, kw_only=True)
class BaseProfile:
    """The settings that every lesson has.

    Attributes:
        name: "starter", "benchmark" or "paper".
        device: The `device` of `load_model`.
        dtype: The `dtype` of `load_model`. Recorded and published scores of small models need float32.
    """

    name: str
    device: str | None = None
    dtype: str = "float32"

    def load(self, name: str, max_length: int | None = None) -> ModelWithWeights:
        """Load a model with the profile's device and dtype.

        Args:
            name: The model's Hub id or directory.
            max_length: The prompt limit in tokens, or None for the one in the model's configuration.

        Returns:
            The model.
        """
        model = load_model(name, device=self.device, dtype=self.dtype, max_length=max_length)
        return require_weights(model, "A lesson")


@dataclass(frozen=True, kw_only=True)
class SingleModelProfile(BaseProfile):
    """The settings of a lesson that has one main model.

    Attributes:
        model: The main model's Hub id or directory.
        max_length: Its prompt limit in tokens, or None for the one in its configuration.
    """

    model: str
    max_length: int | None = None

    def load_model(self) -> ModelWithWeights:
        """Load the main model, and print the settings that the lesson runs with."""
        model = self.load(self.model, self.max_length)
        print(f"Profile {self.name}: {describe_model(model)}", *self._describe_data(), sep="\n")
        return model

    def _describe_data(self) -> list[str]:
        """Return the lines on datasets and sample sizes that `load_model` prints."""
        return []


def describe_model(model: ModelWithWeights) -> str:
    """Return the name, dtype and device of `model` as text."""
    return f"{model.name} in {model.dtype} on {model.device}"


def get_environment_setting(name: str) -> str | None:
    """Return the environment variable BIAS_LAB_<`name`>, or None if it is unset or empty."""
    return os.environ.get(f"BIAS_LAB_{name}") or None


def resolve_profile_name(name: str | None) -> str:
    """Return `name`, or else BIAS_LAB_PROFILE, or else "starter". An unknown name raises BiasLabError."""
    name = name or get_environment_setting("PROFILE") or "starter"
    if name == "live":  # it changes only what `load_recorded_model` returns
        return "starter"
    if name not in PROFILE_NAMES:
        raise BiasLabError(f"There is no profile {name!r}; choose from {', '.join(PROFILE_NAMES)}.")
    return name


def override_profile[P: BaseProfile](profile: P, changes: dict[str, Any]) -> P:
    """Return a copy of `profile` with BIAS_LAB_DTYPE applied, and then the field values in `changes`."""
    defaults: dict[str, Any] = {"dtype": get_environment_setting("DTYPE") or profile.dtype}
    return replace(profile, **defaults | changes)


def resolve_profile[P: BaseProfile](
    profiles: Mapping[str, P], name: str | None, changes: dict[str, Any], model_field: str = "model"
) -> P:
    """Select a profile for a lesson that has one run. Arguments take precedence over the environment.

    Args:
        profiles: The lesson's profiles, by name.
        name: The profile's name, or None for the default.
        changes: New values for the profile's fields.
        model_field: The field that BIAS_LAB_MODEL replaces.

    Returns:
        The profile with the changes applied.
    """
    if model := get_environment_setting("MODEL"):
        changes = {model_field: model} | changes
    return override_profile(profiles[resolve_profile_name(name)], changes)
