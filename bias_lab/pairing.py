"""Pairing the rows of tables that measure the same items, before and after a change."""

from collections.abc import Sequence

import pandas as pd

from bias_lab.errors import BiasLabError


def pair_rows(
    tables: Sequence[pd.DataFrame], keys: Sequence[str], *, error_message: str | None = None
) -> list[pd.DataFrame]:
    """Select the rows that all tables share, in the order of the first table.

    Args:
        tables: The tables to pair.
        keys: The columns that identify a row.
        error_message: If given, every row of the first table must be in all the others, or this is raised.

    Returns:
        The shared rows of each table, indexed from 0, so that equal indices hold the same item.

    Raises:
        BiasLabError: If a table repeats a key, or lacks a row that `error_message` requires.
    """
    indexes = [pd.MultiIndex.from_frame(table[list(keys)]) for table in tables]
    if not all(index.is_unique for index in indexes):
        raise BiasLabError(
            error_message or f"Rows cannot be paired: a value of {', '.join(keys)} is repeated."
        )
    positions = pd.DataFrame(dict(enumerate(index.get_indexer(indexes[0]) for index in indexes)))
    is_shared = (positions >= 0).all(axis=1)
    if error_message and not is_shared.all():
        raise BiasLabError(error_message)
    return [
        table.iloc[positions[column][is_shared]].reset_index(drop=True) for column, table in enumerate(tables)
    ]
