"""The package's data and cache directories, and writing output files without destroying the user's."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from platformdirs import user_cache_path

from bias_lab.errors import BiasLabError

_PACKAGE = Path(__file__).parent
# A wheel has data/, experiments/ and notebooks/ inside the package; a checkout has them beside it.
_ROOT = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent

DATA_DIRECTORY = _ROOT / "data"
RECORDING_DIRECTORY = DATA_DIRECTORY / "recorded"
NOTEBOOK_DIRECTORY = _ROOT / "notebooks"
EXPERIMENT_DIRECTORY = _ROOT / "experiments"


def get_cache_directory() -> Path:
    """Return BIAS_LAB_CACHE, or by default the user's cache directory for this package."""
    return Path(os.environ.get("BIAS_LAB_CACHE") or user_cache_path("bias-lab")).expanduser()


def get_benchmark_directory() -> Path:
    """Return the directory of the public datasets: BIAS_LAB_DATA, or by default `data` in the cache."""
    return Path(os.environ.get("BIAS_LAB_DATA") or get_cache_directory() / "data").expanduser()


def check_writable(directory: Path) -> None:
    """Raise BiasLabError if `directory` cannot be created or written."""
    directory = directory.expanduser().absolute()
    ancestor = next(path for path in (directory, *directory.parents) if os.path.exists(path))
    if not (ancestor.is_dir() and os.access(ancestor, os.W_OK)):
        raise BiasLabError(
            f"The output can't be written to {directory}: {ancestor} is not a writable directory."
        )


def check_replaceable(paths: Iterable[Path], is_own_output: Callable[[Path], bool] | None = None) -> None:
    """Raise BiasLabError if writing to one of `paths` would destroy a file that this package did not write.

    Args:
        paths: The files about to be written. Those that are missing or empty always pass.
        is_own_output: Returns whether an existing file is an earlier output of the same kind. By default,
            no file is.
    """
    for path in paths:
        if path.is_dir():
            raise BiasLabError(f"{path} is a directory; move it, or choose another output path.")
        if path.exists() and path.stat().st_size and not (is_own_output and is_own_output(path)):
            raise BiasLabError(
                f"{path} already exists, and is not recognised as an earlier output of bias-lab; move it, "
                "or choose another output path."
            )


def write_files(
    contents: Mapping[Path, str | bytes], is_own_output: Callable[[Path], bool] | None = None
) -> None:
    """Write all files to temporary names before replacing any, so that a failure keeps the earlier output.

    Args:
        contents: The text or bytes of each file. A path may start with `~`.
        is_own_output: As in `check_replaceable`. A file that already has the new content also passes.

    Raises:
        BiasLabError: If a file may not be replaced, or cannot be written.
    """
    encoded = {
        path.expanduser(): content.encode() if isinstance(content, str) else content
        for path, content in contents.items()
    }

    def is_replaceable(path: Path) -> bool:
        if is_own_output and is_own_output(path):
            return True
        return path.stat().st_size == len(encoded[path]) and path.read_bytes() == encoded[path]

    check_replaceable(encoded, is_replaceable)
    temporary_paths = {path: path.with_name(f".{path.name}.{os.getpid()}") for path in encoded}
    try:
        for path, content in encoded.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_paths[path].write_bytes(content)
        for path, temporary_path in temporary_paths.items():
            temporary_path.replace(path)
    except OSError as error:
        raise BiasLabError(f"{path} can't be written: {error.strerror}.") from error
    finally:
        for temporary_path in filter(os.path.exists, temporary_paths.values()):
            temporary_path.unlink()
