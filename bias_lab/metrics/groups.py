"""Group membership, the input checks of the metrics on groups, and estimates as columns of a table."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bias_lab.errors import BiasLabError
from bias_lab.metrics.intervals import Estimate

Groups = Any  # one label for each row; or a DataFrame or dict of such columns, for their intersections
MAX_GROUPS = 200


def encode_groups(groups: Groups, row_count: int | None = None) -> tuple[np.ndarray, pd.Index]:
    """Number the groups that occur.

    Args:
        groups: One label for each row; or a DataFrame, dict or 2-D array of several such columns.
        row_count: The expected number of rows, if it is known.

    Returns:
        Each row's group index, and the sorted groups.

    Raises:
        BiasLabError: If a row has no group, or there are more than `MAX_GROUPS` groups.
    """
    if not isinstance(groups, Mapping | pd.DataFrame):
        name = getattr(groups, "name", None) or "group"
        groups = pd.DataFrame(groups) if np.ndim(groups) == 2 else {name: groups}
    columns = {name: validate_column(values, "groups", row_count, object) for name, values in groups.items()}
    if len({len(values) for values in columns.values()}) != 1:
        raise BiasLabError("The columns of `groups` must all have one length.")
    table = pd.DataFrame(columns)
    is_blank = table.map(lambda label: isinstance(label, str) and not label.strip()).any(axis=1)
    if is_blank.any():
        raise BiasLabError(f"`groups` is empty in row {is_blank.argmax()}, counted from 0.")
    grouped = table.groupby(list(table))
    if grouped.ngroups > MAX_GROUPS:
        raise BiasLabError(f"There are {grouped.ngroups} groups, and the limit is {MAX_GROUPS}; merge some.")
    return grouped.ngroup().to_numpy(), grouped.size().index


def validate_column(
    values: ArrayLike, name: str, row_count: int | None = None, dtype: Any = None
) -> np.ndarray:
    """Convert an argument to a 1-D array without missing values.

    A missing value is an error, since dropping its row would hide the group that is least often recorded.

    Args:
        values: The argument's value.
        name: The argument's name, for error messages.
        row_count: The expected length, if it is known.
        dtype: The array's type.

    Returns:
        The array.
    """
    try:
        array = np.asarray(values, dtype=dtype)
    except (TypeError, ValueError) as error:
        raise BiasLabError(f"`{name}` must be a list of numbers ({error}).") from None
    if array.ndim != 1 or not len(array) or len(array) != (row_count or len(array)):
        expected = row_count or "one or more"
        raise BiasLabError(f"`{name}` must be a list of {expected} values, got shape {array.shape}.")
    if (is_missing := pd.isna(array)).any():
        raise BiasLabError(f"`{name}` is missing in row {is_missing.argmax()}, counted from 0.")
    return array


def validate_binary(values: ArrayLike, name: str, row_count: int | None = None) -> np.ndarray:
    """Like `validate_column` with `values`, `name` and `row_count`, but return an array of 0 and 1."""
    array = validate_column(values, name, row_count)
    if (is_invalid := (array != 0) & (array != 1)).any():
        row = is_invalid.argmax()
        raise BiasLabError(f"`{name}` must be true or false, but row {row}, counted from 0, is {array[row]}.")
    return array.astype(int)


def to_interval_columns(name: str, estimate: Estimate) -> dict[str, float]:
    """Return `estimate` as the columns `name`, `name_low` and `name_high` of a table."""
    return {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}


def read_estimate(row: Mapping[str, Any], name: str) -> Estimate:
    """Return the estimate that `to_interval_columns` wrote to `row` as `name`. The row also needs an `n`."""
    return Estimate(row[name], row[f"{name}_low"], row[f"{name}_high"], int(row["n"]))
