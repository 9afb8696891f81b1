"""List the public datasets, and download them to BIAS_LAB_DATA for offline use."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from bias_lab.datasets.benchmarks import BENCHMARKS, list_hub_files
from bias_lab.datasets.compas import load_compas
from bias_lab.datasets.downloads import (
    HubFile,
    fetch_file,
    list_pinned_datasets,
    list_pinned_files,
    save_hub_file,
)
from bias_lab.datasets.stereotypes import STEREOSET_FILES
from bias_lab.errors import BiasLabError
from bias_lab.paths import check_writable, get_benchmark_directory

_PARENT_DATASETS = {"bbq-targets": "bbq"}  # pinned separately, since its base URL differs


def list_public_datasets() -> list[str]:
    """Return the sorted names that `download_dataset` accepts."""
    names = {*list_pinned_datasets(), *(file.name for file in _list_all_hub_files())}
    return sorted(names - _PARENT_DATASETS.keys())


def download_dataset(name: str) -> Path:
    """Download every split of a dataset. Existing files are verified, and not replaced.

    Args:
        name: One of `list_public_datasets()`.

    Returns:
        The dataset's directory.

    Raises:
        BiasLabError: The first file's error, after all files have been attempted.
    """
    directory = get_benchmark_directory() / name
    check_writable(directory)
    errors = []
    for download in _list_downloads(name):
        try:
            download()
        except BiasLabError as error:  # a lesson may need only the other files
            errors.append(error)
    if errors:
        raise errors[0]
    return directory


def _list_downloads(name: str) -> list[Callable[[], object]]:
    if name == "compas":  # its loader removes the defendants' names before saving
        return [load_compas]
    parts = [part for part in list_pinned_datasets() if _PARENT_DATASETS.get(part, part) == name]
    return [
        *(partial(fetch_file, part, file) for part in parts for file in list_pinned_files(part)),
        *(partial(save_hub_file, file) for file in _list_all_hub_files() if file.name == name),
    ]


def _list_all_hub_files() -> list[HubFile]:
    files = [file for name in BENCHMARKS for file in list_hub_files(name).values()]
    return [*files, *STEREOSET_FILES.values()]
