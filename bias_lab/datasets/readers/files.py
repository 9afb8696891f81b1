"""Read a file with the reader that its suffix selects."""

from collections.abc import Sequence
from pathlib import Path

from bias_lab.datasets.readers.columns import QUESTION_COLUMNS
from bias_lab.datasets.readers.delimited import read_delimited_records
from bias_lab.datasets.readers.excel import read_excel_records
from bias_lab.datasets.readers.json_files import read_json_records
from bias_lab.datasets.readers.limits import check_size
from bias_lab.datasets.readers.parquet import read_parquet_records
from bias_lab.datasets.readers.rows import Records
from bias_lab.errors import BiasLabError, summarize_error


def read_records(
    path: Path, encoding: str = "utf-8-sig", headings: Sequence[str] = QUESTION_COLUMNS
) -> Records:
    """Read a CSV, TSV, JSON, JSON lines, Excel or Parquet file.

    Args:
        path: The file.
        encoding: The encoding of a text file.
        headings: Column names, any of which identifies the header row.

    Returns:
        The rows, each with the row number that the user sees.

    Raises:
        BiasLabError: If the file is unreadable, malformed or over a size limit.
    """
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv", ".txt"):
        return read_delimited_records(_strip_code_fence(read_text(path, encoding)), path, headings)
    if suffix in (".json", ".jsonl", ".ndjson"):
        return read_json_records(_strip_code_fence(read_text(path, encoding)), path, headings)
    if suffix not in (".xlsx", ".xlsm", ".parquet"):
        raise BiasLabError(
            f"{path} is not a .csv, .tsv, .xlsx, .json, .jsonl or .parquet file; save it as one of those."
        )
    try:
        _check_file_size(path)
        return read_parquet_records(path) if suffix == ".parquet" else read_excel_records(path, headings)
    except BiasLabError:
        raise
    except Exception as error:  # the zip, XML and Arrow readers raise many exception types
        raise BiasLabError(
            f"{path} can't be read as a {suffix} file ({summarize_error(error)}); save it again, without "
            "a password."
        ) from error


def read_text(path: Path, encoding: str = "utf-8-sig") -> str:
    """Read a text file.

    Args:
        path: The file.
        encoding: Its encoding. The default is UTF-8, with an optional byte-order mark.

    Returns:
        The text, with universal newlines.

    Raises:
        BiasLabError: If the file is unreadable, empty, undecodable or over the size limit.
    """
    try:
        _check_file_size(path)
        text = path.read_text(encoding)
    except UnicodeDecodeError as error:
        line_number = error.object[: error.start].count(b"\n") + 1
        raise BiasLabError(
            f'{path}, line {line_number}: the text is not UTF-8; save it as UTF-8 ("CSV UTF-8" in Excel).'
        ) from error
    except OSError as error:
        raise BiasLabError(f"{path} can't be read: {error.strerror}.") from error
    if not text or text.isspace():
        raise BiasLabError(f"{path} is empty.")
    return text


def _check_file_size(path: Path) -> None:
    if not (size := path.stat().st_size):
        raise BiasLabError(f"{path} is empty.")
    check_size(path, bytes=size)


def _strip_code_fence(text: str) -> str:
    """Remove the Markdown fence around text copied from a chat, preserving line numbers."""
    return "\n" + text.partition("\n")[2].rstrip().removesuffix("```") if text.startswith("```") else text
