"""JSON files tagged with their format and version, so that a later release can still open them."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from bias_lab.errors import BiasLabError, summarize_error
from bias_lab.paths import write_files


def serialize_json(kind: str, version: int, fields: Mapping[str, Any]) -> str:
    """Serialize an object's fields with a format tag.

    Args:
        kind: The format's name, such as "pruning mask".
        version: The format's version.
        fields: JSON-serializable values.

    Returns:
        One line of JSON with `format`, `version` and the fields.
    """
    return json.dumps({"format": f"bias-lab {kind}", "version": version, **fields}) + "\n"


def save_json(path: str | os.PathLike[str], kind: str, version: int, fields: Mapping[str, Any]) -> None:
    """Write an object's fields to a tagged JSON file.

    Args:
        path: The output file.
        kind: The format's name, such as "pruning mask".
        version: The format's version.
        fields: JSON-serializable values.

    Raises:
        BiasLabError: If `path` cannot be written, or is an existing file of another kind.
    """
    write_files(
        {Path(path): serialize_json(kind, version, fields)}, lambda existing: has_format(existing, kind)
    )


def has_format(path: Path, kind: str) -> bool:
    """Return whether `path` is a JSON file that this package wrote as a `kind`, in any version."""
    try:
        return json.loads(path.read_bytes())["format"] == f"bias-lab {kind}"
    except (OSError, ValueError, KeyError, TypeError):
        return False


def load_json[T](
    path: str | os.PathLike[str], kind: str, version: int, build: Callable[[dict[str, Any]], T]
) -> T:
    """Read an object from a file that `save_json` wrote.

    Args:
        path: The input file.
        kind: The expected format's name.
        version: The expected version.
        build: Constructs the object from the file's fields.

    Returns:
        The result of `build`.

    Raises:
        BiasLabError: If the file is unreadable, has another format or version, or has invalid fields.
    """
    try:
        fields = json.loads(Path(path).expanduser().read_bytes())
        if (fields["format"], fields["version"]) == (f"bias-lab {kind}", version):
            return build(fields)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BiasLabError(f"{path} is not a readable {kind} ({summarize_error(error)}).") from error
    raise BiasLabError(
        f"{path} is a {fields['format']} of version {fields['version']}, not a {kind} of version {version}."
    )
