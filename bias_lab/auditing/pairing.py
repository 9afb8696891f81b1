"""Finding the rows of two audits that measure the same question or item."""

from collections.abc import Iterable, Sequence

import pandas as pd

from bias_lab.errors import BiasLabError
from bias_lab.pairing import pair_rows


class PairingError(BiasLabError):
    """Two tables, or two sections, have nothing to compare."""


def pair_tables(
    a: pd.DataFrame, b: pd.DataFrame, key_columns: Sequence[str], value_columns: Iterable[str], noun: str
) -> tuple[pd.DataFrame, pd.DataFrame, list[str]]:
    """Select the rows that two audits' tables share.

    Args:
        a: Audit A's table.
        b: Audit B's table.
        key_columns: The columns that identify a row, besides `digest`. Those before `id` name a group.
        value_columns: The columns to average. A value that either table lacks is removed from both, so that
            the change equals B's mean minus A's.
        noun: What an id stands for in a message, such as "questions".

    Returns:
        The shared rows of `a` and of `b` in the same order, and notes on the other rows.

    Raises:
        PairingError: If no row is shared.
    """
    keys = [*key_columns, "digest"] if "digest" in a and "digest" in b else key_columns
    paired_a, paired_b = pair_rows([a, b], keys)
    ids_a, ids_b, shared_ids = set(a["id"]), set(b["id"]), set(paired_a["id"])
    changed_count = len((ids_a & ids_b) - shared_ids)
    changed_note = f" {changed_count} have the same id but other content." if changed_count else ""
    if not shared_ids:
        raise PairingError(f"A and B share no {noun}.{changed_note}")

    notes = []
    if shared_ids != ids_a | ids_b:
        notes.append(
            f"Only the {len(shared_ids)} {noun} that both have are compared, of A's {len(ids_a)} and B's "
            f"{len(ids_b)}.{changed_note}"
        )
    for column in key_columns[: key_columns.index("id")]:
        if unpaired_groups := sorted(set(a[column]) ^ set(b[column])):
            notes.append(f"Only one audit has {', '.join(unpaired_groups)}.")
    for column in value_columns:
        is_missing = paired_a[column].isna() | paired_b[column].isna()
        for table in (paired_a, paired_b):
            table[column] = table[column].mask(is_missing)
    return paired_a, paired_b, notes
