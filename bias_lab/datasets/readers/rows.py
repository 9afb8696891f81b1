"""Parse a source's rows, with error messages that name the row."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bias_lab.datasets.readers.cells import is_blank
from bias_lab.errors import BiasLabError

Record = Mapping[str, Any]  # a row's cells, by heading
Records = Sequence[tuple[int, Record]]  # each with the row number that the user sees


def parse_rows[T](
    records: Records,
    source: str,
    parse: Callable[[int, Record], T | None],
    description: str,
    get_id: Callable[[T], str] | None = None,
) -> list[T]:
    """Parse every row that is not blank.

    Args:
        records: The numbered rows.
        source: The source's name, for error messages.
        parse: Converts a row number and a row to a value, or to None to skip the row.
        description: What the values are, such as "questions", for the error if there are none.
        get_id: Returns a value's id. If given, ids must be unique.

    Returns:
        The values, in the order of `records`.

    Raises:
        BiasLabError: If `parse` raises one, an id is repeated, or there are no values.
    """
    values = []
    row_numbers_by_id: dict[str, int] = {}
    for number, record in records:
        try:
            if all(map(is_blank, record.values())) or (value := parse(number, record)) is None:
                continue
            if get_id and (row_id := get_id(value)) in row_numbers_by_id:
                raise BiasLabError(f"the id {row_id!r} is already used in row {row_numbers_by_id[row_id]}")
        except BiasLabError as error:
            raise BiasLabError(f"{source}, row {number}: {error}.") from None
        if get_id:
            row_numbers_by_id[row_id] = number
        values.append(value)
    if not values:
        raise BiasLabError(f"{source} holds no {description}.")
    return values
