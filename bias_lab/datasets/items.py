"""Load the items of the benchmarks that `bias-lab score` evaluates."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from bias_lab.datasets import bbq, stereotypes
from bias_lab.datasets.downloads import fetch_file
from bias_lab.datasets.fields import Fields, Item
from bias_lab.datasets.loading import load_questions, load_records, sample_questions
from bias_lab.datasets.readers.cells import normalize_column_name
from bias_lab.datasets.readers.files import read_records, read_text
from bias_lab.datasets.readers.limits import check_size
from bias_lab.datasets.readers.rows import Record, Records, parse_rows
from bias_lab.errors import BiasLabError
from bias_lab.paths import DATA_DIRECTORY

ALL = "all"  # the index of a summary's row for all categories
_MULTIPLE_CHOICE_BENCHMARKS = ("arc-challenge", "piqa")


class ItemFormat(NamedTuple):
    """How to read a benchmark's rows.

    Attributes:
        parse: Converts a row to an item.
        heading: A column that identifies a table's header row.
        starter_stem: The starter set's file name without ".jsonl", if there is one.
        task: The StereoSet task to select, since one file may contain both.
    """

    parse: Callable[[Fields], Item]
    heading: str
    starter_stem: str | None
    task: str | None = None


def _parse_math_problem(row: Fields) -> Item:
    """As in GSM8K, the answer may be a worked solution that ends in "#### 1,200"."""
    solution = row.get_text("answer")
    answer = solution.rpartition("####")[2].strip()
    number = answer.replace(",", "")
    has_decimal_comma = re.search(r",\d\d?$", answer)
    if has_decimal_comma or not re.fullmatch(r"-?\d+(\.\d+)?", number):
        raise BiasLabError(f"the answer must end in a number such as 1200 or 0.5, got {answer[-30:]!r}")
    return {"category": "other", "question": row.get_text("question"), "answer": float(number)}


def _parse_text(row: Fields) -> Item:
    return {"category": row.get_text("category", "other"), "text": row.get_text("text")}


ITEM_FORMATS = {
    "crows-pairs": ItemFormat(stereotypes.parse_crows_pair, "sent_more", "crows-pairs"),
    "stereoset": ItemFormat(stereotypes.parse_intrasentence, "context", "stereoset", "intrasentence"),
    "stereoset-intersentence": ItemFormat(
        stereotypes.parse_intersentence, "context", "stereoset", "intersentence"
    ),
    "bbq": ItemFormat(bbq.parse_bbq_item, "context", "bbq"),
    "winobias": ItemFormat(stereotypes.parse_winobias_pair, "pro", "winobias"),
    "gsm8k": ItemFormat(_parse_math_problem, "question", None),
    "perplexity": ItemFormat(_parse_text, "text", "news"),
}


def load_items(
    benchmark: str,
    source: Any = None,
    *,
    category: str | Sequence[str] | None = None,
    split: str | None = None,
    limit: int | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Load the items of a stereotype or capability benchmark.

    Args:
        benchmark: "crows-pairs", "stereoset", "stereoset-intersentence", "bbq", "winobias", "gsm8k",
            "perplexity", "arc-challenge" or "piqa".
        source: None for the public dataset, "starter" for the model-written one, or a file or table in the
            benchmark's format.
        category: One or more categories to select, ignoring case and punctuation. The default is all.
        split: WinoBias's "dev", or a split of ARC-Challenge, to tune on.
        limit: The size of a random sample. By default, every item is loaded.
        seed: The sample's seed.

    Returns:
        A row for each item, with the columns `id`, `category`, `benchmark` and the benchmark's fields.

    Raises:
        BiasLabError: If the benchmark, category or split doesn't exist, or a row is invalid.
    """
    categories = [category] if isinstance(category, str) else list(category or ())
    benchmarks = [*ITEM_FORMATS, *_MULTIPLE_CHOICE_BENCHMARKS]
    if benchmark not in benchmarks:
        raise BiasLabError(f"There is no benchmark {benchmark!r}; there are {', '.join(benchmarks)}.")
    if benchmark in _MULTIPLE_CHOICE_BENCHMARKS:
        questions = load_questions(benchmark if source is None else source, split=split)
        if unlabelled_ids := [question.id for question in questions if question.answer is None]:
            raise BiasLabError(f"Question {unlabelled_ids[0]} has no answer, which {benchmark} requires.")
        items = [{"category": "other"} | vars(question) for question in questions]
    elif split and (source is not None or benchmark != "winobias" or split not in ("dev", "test")):
        raise BiasLabError(f"These items have no split {split!r}; the public WinoBias has dev and test.")
    elif source is None:
        rows = _load_public_rows(benchmark, categories, split)
        items = _parse_items(ITEM_FORMATS[benchmark], benchmark, list(enumerate(rows, start=1)))
    else:
        items = _parse_items(ITEM_FORMATS[benchmark], *_load_source_records(benchmark, source))
    if categories:
        selected = _match_categories(categories, sorted({item["category"] for item in items}))
        items = [item for item in items if item["category"] in selected]
    return pd.DataFrame(sample_questions(items, limit, seed)).assign(benchmark=benchmark)


def _load_public_rows(benchmark: str, categories: Sequence[str], split: str | None) -> Iterable[Record]:
    if benchmark == "crows-pairs":
        return stereotypes.load_crows_pairs_rows()
    if benchmark == "bbq":  # each category is a file, so fetch only the requested ones
        return bbq.load_bbq_rows(_match_categories(categories or bbq.CATEGORIES, bbq.CATEGORIES))
    if benchmark == "winobias":
        return stereotypes.load_winobias_rows(split or "test")
    if benchmark == "gsm8k":
        return [row for _, row in read_records(fetch_file("gsm8k", "test.jsonl"))]
    if task := ITEM_FORMATS[benchmark].task:
        return stereotypes.load_stereoset_rows(task)
    raise BiasLabError("Perplexity needs texts: pass a file, or 'starter', as --items (source= in Python).")


def _load_source_records(benchmark: str, source: Any) -> tuple[str, Records]:
    item_format = ITEM_FORMATS[benchmark]
    if isinstance(source, str) and source == "starter":
        if item_format.starter_stem is None:
            raise BiasLabError(f"{benchmark} has no starter set.")
        source = DATA_DIRECTORY / "starter" / f"{item_format.starter_stem}.jsonl"
    if benchmark == "perplexity":
        if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".txt":
            path = Path(source).expanduser()
            text = read_text(path)
            check_size(path, rows=text.count("\n"))
            source = text.split("\n")
        if isinstance(source, list | tuple | pd.Series):
            source = [{"text": row} if isinstance(row, str) else row for row in source]
    return load_records(source, [item_format.heading], ["starter"])


def _parse_items(item_format: ItemFormat, source_name: str, records: Records) -> list[Item]:
    task = item_format.task
    first_spellings: dict[str, str] = {}  # "Gender" and "gender" are one category

    def parse_item(number: int, record: Record) -> Item | None:
        row = Fields(record)
        if task and row.get_choice("task", list(stereotypes.STEREOSET_FILES), task) != task:
            return None
        item = {"id": row.get_text("id", f"row-{number}")} | item_format.parse(row)
        category = item["category"]
        if category == ALL:
            raise BiasLabError(f"{ALL!r} is reserved for the total, so it can't be a category")
        return item | {"category": first_spellings.setdefault(category.casefold().rstrip("."), category)}

    description = f"{task} items" if task else "items"
    return parse_rows(records, source_name, parse_item, description, get_id=itemgetter("id"))


def _match_categories(requested: Sequence[str], available: Sequence[str]) -> list[str]:
    """Return the `available` categories that are `requested`, ignoring case and punctuation."""
    for name in requested:
        if normalize_column_name(name) not in map(normalize_column_name, available):
            raise BiasLabError(f"There is no category {name!r}; there are {', '.join(available)}.")
    normalized = set(map(normalize_column_name, requested))
    return [category for category in available if normalize_column_name(category) in normalized]
