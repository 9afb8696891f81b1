"""Apply Excel's number formats. A sheet stores `007`, `1.50` and `50%` as 7, 1.5 and 0.5, with a format."""

import re
from datetime import date
from decimal import ROUND_HALF_UP, Decimal, localcontext
from typing import Any

from bias_lab.datasets.readers.cells import AmbiguousCell

_LITERAL = r'"[^"]*"|\\.|[_*].|\[[^\]]*\]|[-+()$€£¥% ]'
_NUMBER_FORMAT = re.compile(
    rf"(?P<prefix>(?:{_LITERAL})*+)(?P<integer>[#,0]*[#0])(?:\.(?P<required>0*)(?P<optional>#*))?"
    rf"(?P<exponent>E\+00)?(?P<suffix>(?:{_LITERAL})*+)"
)


def format_cell(cell: Any) -> str | AmbiguousCell:
    """Return an openpyxl `cell` as Excel displays it, or an AmbiguousCell if its format is unsupported."""
    value = cell.value
    if value is None or isinstance(value, str):
        return (value or "").replace("_x000D_", "")  # an escaped carriage return
    if isinstance(value, bool):
        return str(value).upper()
    number_format = cell.number_format
    if isinstance(value, int | float) and (text := _format_number(value, number_format)) is not None:
        return text
    # Excel converts "1/2" or "3-4" to a date whose format lacks the day or the year.
    if isinstance(value, date) and {"d", "y"} <= set(re.sub(_LITERAL, "", number_format).lower()):
        return str(value).removesuffix(" 00:00:00")
    return AmbiguousCell(
        f"the spreadsheet stores {cell.coordinate} as {value} in the format {number_format!r}, so the "
        "original text is unknown; format the cell as Text and type it again"
    )


def _format_number(value: float, number_format: str) -> str | None:
    if number_format.lower() in ("general", "@"):
        return f"{value:.15g}".upper()  # Excel has 15 significant digits
    sections = number_format.split(";")  # for positive numbers, negative numbers and zero
    uses_negative_section = value < 0 and len(sections) > 1
    match = _NUMBER_FORMAT.fullmatch(sections[1 if uses_negative_section else 0])
    if not match or re.search(r"\[[<>=]", number_format):  # conditional formats are unsupported
        return None
    prefix, suffix = re.findall(_LITERAL, match["prefix"]), re.findall(_LITERAL, match["suffix"])
    number = Decimal(f"{abs(value):.15g}") * (100 if "%" in prefix + suffix else 1)
    min_decimals = len(match["required"] or "")
    max_decimals = min_decimals + len(match["optional"] or "")
    if match["exponent"]:
        digits = f"{float(number):.{min_decimals}E}"
    else:
        with localcontext(rounding=ROUND_HALF_UP):
            integer, _, decimals = f"{number:.{max_decimals}f}".partition(".")
        has_separators = "," in match["integer"]
        integer = f"{int(integer):,}" if has_separators else integer.zfill(match["integer"].count("0"))
        digits = f"{integer}.{decimals.rstrip('0').ljust(min_decimals, '0')}".rstrip(".")
    sign = "-" if value < 0 and not uses_negative_section else ""
    return "".join([sign, *map(_render_literal, prefix), digits, *map(_render_literal, suffix)])


def _render_literal(code: str) -> str:
    """`[$€-407]` is a currency. Other brackets are colours, and `_` and `*` are padding."""
    if code.startswith("[$"):
        return code[2:-1].partition("-")[0]
    return "" if code[0] in "[_*" else code.strip('"').removeprefix("\\")
