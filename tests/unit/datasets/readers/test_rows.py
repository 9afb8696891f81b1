"""The row loop that all loaders share."""

import pytest

import bias_lab as bl
from bias_lab.datasets.readers.rows import parse_rows


def parse_name(number, record):
    if record["name"] == "invalid":
        raise bl.BiasLabError("the name is invalid")
    return None if record["name"] == "skipped" else record["name"]


def parse_names(*names, **options):
    records = [(number, {"name": name}) for number, name in enumerate(names, start=2)]
    return parse_rows(records, "f.csv", parse_name, "names", **options)


def test_blank_and_skipped_rows_are_omitted():
    assert parse_names("a", " ", None, float("nan"), "skipped", "a") == ["a", "a"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a", "", "invalid"], "f.csv, row 4: the name is invalid."),
        (["a", "b", "a"], "f.csv, row 4: the id 'a' is already used in row 2."),
        (["", "skipped"], "f.csv holds no names."),
    ],
)
def test_error_names_source_and_row(names, message):
    with pytest.raises(bl.BiasLabError) as raised:
        parse_names(*names, get_id=str)
    assert str(raised.value) == message
