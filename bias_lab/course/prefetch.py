"""`bias-lab download`: fetches the public datasets and the lessons' models, for offline use."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from bias_lab.course.profiles import list_all_runs
from bias_lab.course.profiles.base import PROFILE_NAMES, resolve_profile_name
from bias_lab.datasets.catalog import download_dataset, list_public_datasets
from bias_lab.errors import BiasLabError
from bias_lab.models.checkpoint import download_model

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def plan_downloads(names: Sequence[str] = ()) -> dict[str, Callable[[], Path]]:
    """List the downloads for datasets, profiles and models, without starting any.

    Args:
        names: Dataset names, profile names and Hub ids. The default is all datasets and the current profile.

    Returns:
        For each dataset name or Hub id, a function that downloads it and returns its directory.

    Raises:
        BiasLabError: If a name is not a dataset, a profile or a Hub id.
    """
    datasets = list_public_datasets()
    targets = []
    for name in names or [*datasets, resolve_profile_name(None)]:
        if name in PROFILE_NAMES:
            if name != "starter":  # the starter datasets ship with the package
                targets += datasets
            targets += list_profile_models(name)
        elif name in datasets or _HUB_ID.fullmatch(name):
            targets.append(name)
        else:
            raise BiasLabError(
                f"{name!r} is not a profile ({', '.join(PROFILE_NAMES)}), a Hub id such as "
                f"google/flan-t5-base, or a dataset ({', '.join(datasets)})."
            )
    return {name: partial(download_dataset if name in datasets else download_model, name) for name in targets}


def list_profile_models(profile: str) -> list[str]:
    """Return the sorted Hub ids in any field of any lesson's settings under the `profile` name."""
    values: list[object] = []
    for run in list_all_runs(profile):
        for value in vars(run).values():
            values += value if isinstance(value, tuple) else [value]
    return sorted({value for value in values if isinstance(value, str) and _HUB_ID.fullmatch(value)})
