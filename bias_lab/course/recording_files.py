"""The files of a recording: `<model>/<revision>-<dtype>/<part>.parquet`. docs/recordings.md has the format.

It is independent of the result cache's format, which may change with any release.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from bias_lab.errors import BiasLabError, summarize_error
from bias_lab.paths import write_files

_FORMAT, _VERSION = "bias-lab recording", 1
_METADATA_KEY = b"bias-lab"


@dataclass(frozen=True)
class SourceModel:
    """The model that was recorded. It is the same in all parts of a recording.

    Attributes:
        name: Its Hub id, or its directory or name on a server.
        origin: Its `revision`, `weights` and `dtype`; `quantize` if set; for a server, `served_by` and
            `extra_body`.
        capabilities: The fields of its `Capabilities`.
        kind: Its `kind`.
        has_chat_template: Its `has_chat_template`.
        checkpoint_digest: Its `checkpoint_digest`, or None without weights.
    """

    name: str
    origin: dict[str, Any]
    capabilities: dict[str, bool]
    kind: str
    has_chat_template: bool
    checkpoint_digest: str | None

    @property
    def precision(self) -> str | None:
        """The quantization if there is one, and otherwise the dtype."""
        return self.origin.get("quantize") or self.origin["dtype"]

    def __str__(self) -> str:
        server = f", served by {self.origin['served_by']}" if "served_by" in self.origin else ""
        revision, precision = self.origin["revision"] or "unknown", self.precision or "unknown"
        return f"{self.name}, revision {revision}, dtype {precision}{server}"


def get_model_directory(directory: Path, name: str) -> Path:
    """Return the subdirectory of `directory` with all recordings of the model `name`."""
    return directory / _to_filename(name)


def get_part_path(directory: Path, source: SourceModel, part_name: str) -> Path:
    """Return the path of the part `part_name` of the recording of `source` in `directory`."""
    if not part_name or part_name != _to_filename(part_name):
        raise BiasLabError(f"part_name must consist of letters, digits, '.', '_' and '-', got {part_name!r}.")
    version = source.origin["revision"] or source.origin["weights"] or "unknown"
    version = version[:12] if re.fullmatch("[0-9a-f]{40,}", version) else version
    subdirectory = _to_filename(f"{version}-{source.precision or 'unknown'}")
    return get_model_directory(directory, source.name) / subdirectory / f"{part_name}.parquet"


def write_part(
    path: Path, source: SourceModel, outputs: Mapping[str, bytes], sample: Sequence[Mapping[str, Any]]
) -> None:
    """Write one part. Equal arguments give equal bytes, so a rerun leaves version control unchanged.

    Args:
        path: The output file. An existing file is replaced only if it is a part.
        source: The model that was recorded.
        outputs: Each request's arrays in the safetensors format, by the request's key.
        sample: A few requests as JSON values, from which a test can recompute their outputs.
    """
    metadata = {"format": _FORMAT, "version": _VERSION, "source": asdict(source), "sample": sample}
    keys = sorted(outputs)
    table = pa.table(
        {"key": keys, "outputs": pa.array([outputs[key] for key in keys], pa.large_binary())},
        metadata={_METADATA_KEY: json.dumps(metadata, default=vars)},
    )
    buffer = pa.BufferOutputStream()
    pq.write_table(
        table,
        buffer,
        compression="zstd",
        compression_level=9,
        use_dictionary=False,
        write_statistics=False,
        write_page_checksum=True,
    )
    write_files({path: buffer.getvalue().to_pybytes()}, is_part)


def is_part(path: Path) -> bool:
    """Return whether `path` is a part that this release can read."""
    try:
        read_metadata(path)
    except BiasLabError:
        return False
    return True


def read_metadata(path: Path) -> tuple[SourceModel, list[dict[str, Any]]]:
    """Return the `source` and the `sample` that `write_part` stored in `path`."""
    try:
        metadata = json.loads(pq.read_schema(path).metadata[_METADATA_KEY])
        if (metadata["format"], metadata["version"]) == (_FORMAT, _VERSION):
            return SourceModel(**metadata["source"]), metadata["sample"]
    except (OSError, ValueError, KeyError, TypeError, pa.ArrowException) as error:
        raise BiasLabError(f"{path} is not a readable recording ({summarize_error(error)}).") from error
    raise BiasLabError(
        f"{path} is a {metadata['format']} of version {metadata['version']}, and this release reads version "
        f"{_VERSION}; upgrade bias-lab."
    )


def read_outputs(path: Path) -> dict[str, bytes]:
    """Return the `outputs` that `write_part` stored in `path`."""
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            columns = file.read().to_pydict()
        return dict(zip(columns["key"], columns["outputs"], strict=True))
    except (OSError, KeyError, pa.ArrowException) as error:
        raise BiasLabError(f"{path} is not a readable recording ({summarize_error(error)}).") from error


def _to_filename(text: str) -> str:
    return re.sub(r"[^\w.-]+", "--", text).strip(".-")
