"""Size limits for input files. A small Excel or Parquet file can decompress to more than fits in memory."""

from pathlib import Path

from bias_lab.errors import BiasLabError

LIMITS = {
    "bytes": 200_000_000,  # both on disk and decompressed
    "rows": 2_000_000,  # a spreadsheet may save a million empty rows
    "cells": 20_000_000,
}


def check_size(path: Path, **counts: int) -> None:
    """Raise BiasLabError for the file `path` if one of `counts` (bytes, rows or cells) exceeds its limit."""
    for unit, count in counts.items():
        if count > LIMITS[unit]:
            limit = f"{LIMITS[unit] // 10**6} MB of data" if unit == "bytes" else f"{LIMITS[unit]:,} {unit}"
            raise BiasLabError(f"{path} is over the limit of {limit}; split it.")
