"""Read Parquet files, checking their decompressed size first."""

from pathlib import Path
from typing import Any

from bias_lab.datasets.readers.limits import check_size
from bias_lab.datasets.readers.rows import Records


def read_parquet_records(path: Path) -> Records:
    """Return the numbered rows of the Parquet file `path`, or raise BiasLabError if it is over a limit."""
    from pyarrow import parquet

    metadata = parquet.read_metadata(path)
    row_groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    chunks = [group.column(index) for group in row_groups for index in range(metadata.num_columns)]
    check_size(
        path,
        rows=metadata.num_rows,
        cells=sum(chunk.num_values for chunk in chunks),
        bytes=sum(chunk.total_uncompressed_size for chunk in chunks),
    )
    # The metadata counts a dictionary-encoded string once, so measure its repetitions before decoding them.
    dictionary_columns = sorted({chunk.path_in_schema for chunk in chunks if chunk.has_dictionary_page})
    decoded_size = 0
    with parquet.ParquetFile(path, read_dictionary=dictionary_columns) as file:
        for batch in file.iter_batches(batch_size=1024, use_threads=False):
            decoded_size += sum(map(_compute_decoded_size, batch.columns))
            check_size(path, bytes=decoded_size)
    with parquet.ParquetFile(path) as file:
        return list(enumerate(file.read(use_threads=False).to_pylist(), start=1))


def _compute_decoded_size(array: Any) -> int:
    from pyarrow import compute, types

    if types.is_struct(array.type):
        return sum(map(_compute_decoded_size, array.flatten()))
    if types.is_nested(array.type):
        return _compute_decoded_size(array.values)
    if types.is_dictionary(array.type) and not types.is_primitive(array.type.value_type):
        return compute.sum(compute.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    return array.nbytes
