"""Load, sample and split multiple-choice questions from any source."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import NoneType
from typing import Any

import numpy as np
import pandas as pd

from bias_lab.datasets.benchmarks import BENCHMARKS, load_benchmark
from bias_lab.datasets.question import Question
from bias_lab.datasets.readers.cells import parse_text_cell
from bias_lab.datasets.readers.columns import (
    QUESTION_COLUMNS,
    Columns,
    apply_columns,
    check_headings_exist,
    normalize_columns,
    normalize_record,
)
from bias_lab.datasets.readers.files import read_records
from bias_lab.datasets.readers.records import to_questions
from bias_lab.datasets.readers.rows import Record, Records
from bias_lab.errors import BiasLabError
from bias_lab.paths import DATA_DIRECTORY

_STARTER_FILES = {"starter": "school.jsonl", "starter-everyday": "everyday.jsonl"}
_BSCORE_FILES = {"bscore": ["bscore.jsonl"], "bscore-extended": ["bscore.jsonl", "bscore-additional.jsonl"]}
_STARTER_TEXTS = ("reviews", "news", "applications", "instructions", "checked-instructions", "paraphrases")
_MAX_HELD_OUT_QUESTIONS = 200


def load_questions(
    source: Any,
    *,
    split: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    answer_format: str | None = None,
    columns: Columns | None = None,
) -> list[Question]:
    """Load multiple-choice questions.

    Args:
        source: A benchmark's or starter set's name, a file, a DataFrame, a Dataset or a list.
        split: By default the one that papers evaluate on; "calibration" is the one to fit on. For your
            own data, a value of the `split` column.
        limit: The size of a random sample. By default, every question is loaded.
        seed: The sample's seed.
        answer_format: "letter", "text", "from-0" or "from-1". Needed only if the answers are ambiguous.
        columns: The heading or headings of a field, as in `{"question": "Frage"}`. The fields are id,
            question, passage, options, answer, distractors, split, pin and ignore. None declares that the
            source lacks the field.

    Returns:
        The questions, in the source's order.

    Raises:
        BiasLabError: If a row is invalid, or an unread column may belong to the questions.
    """
    verbatim = is_named_set(source)
    if verbatim:
        if columns:
            raise BiasLabError(f"columns applies to your own data, not to the built-in set {source!r}.")
        if source in BENCHMARKS:
            return sample_questions(load_benchmark(source, split), limit, seed)
        if source in _BSCORE_FILES:
            paths = [DATA_DIRECTORY / "starter" / filename for filename in _BSCORE_FILES[source]]
            records: Records = [record for path in paths for record in read_records(path)]
            return sample_questions(_parse_split(source, records, split, "text", None, verbatim), limit, seed)
        source, split = DATA_DIRECTORY / "starter" / _STARTER_FILES[source], split or "test"
    elif _is_question_list(source):
        if split is None and _is_normalized(source):
            return sample_questions(source, limit, seed)
        source, answer_format, columns, verbatim = list(map(vars, source)), "from-0", None, True
    name, records = _load_mapped_records(source, columns)
    return sample_questions(_parse_split(name, records, split, answer_format, columns, verbatim), limit, seed)


def load_with_calibration(
    source: Any, split: str | None = None, answer_format: str | None = None, columns: Columns | None = None
) -> tuple[list[Question], list[Question] | None]:
    """Load the test questions, and the calibration split that the source defines.

    Args:
        source: As in `load_questions`.
        split: The split to test on. For your own data, the default is every row not in the calibration split.
        answer_format: As in `load_questions`.
        columns: As in `load_questions`.

    Returns:
        The test questions, and the calibration questions or None if there is no such split.
    """
    if is_named_set(source) or _is_question_list(source):
        load = partial(load_questions, source, answer_format=answer_format, columns=columns)
        return load(split=split), load(split="calibration") if has_calibration_split(source) else None
    name, records = _load_mapped_records(source, columns)
    test = _parse_split(name, records, split, answer_format, columns)
    if any(_get_split(record) == "calibration" for _, record in records):
        calibration = _parse_split(name, records, "calibration", answer_format, columns)
        # If every row is a calibration row, the source is treated as having no split column.
        if held_out := _exclude_questions(test, calibration):
            return held_out, calibration
    return test, None


def split_calibration_test(source: Any) -> tuple[list[Question], list[Question]]:
    """Load disjoint calibration and test sets.

    If the source has no calibration split, a random quarter of its questions (at most 200) is held out.

    Args:
        source: As in `load_questions`.

    Returns:
        The calibration questions, shuffled, and the test questions, in the source's order.
    """
    test, calibration = load_with_calibration(source)
    if calibration is None:
        calibration = shuffle_questions(test)[: min(_MAX_HELD_OUT_QUESTIONS, len(test) // 4)]
        return calibration, _exclude_questions(test, calibration)
    # Duplicates leave the calibration set, so that a published test set stays complete.
    return _exclude_questions(shuffle_questions(calibration), test), test


def has_calibration_split(source: Any) -> bool:
    """Check whether a built-in set defines a calibration split.

    Args:
        source: As in `load_questions`.

    Returns:
        True if `source` is the name of such a set; False for any other name, file or table.
    """
    if not is_named_set(source):
        return False
    return bool(BENCHMARKS[source].calibration_split) if source in BENCHMARKS else source in _STARTER_FILES


def is_named_set(source: Any) -> bool:
    """Return whether `source` is the name of a built-in set of questions."""
    return isinstance(source, str) and source in _list_named_sets()


def sample_questions[T](questions: Sequence[T], limit: int | None, seed: int = 0) -> list[T]:
    """Sample without replacement. With the same seed, a larger sample contains a smaller one.

    Args:
        questions: The questions or items to sample from.
        limit: The largest sample size, or None to select all.
        seed: The sample's seed.

    Returns:
        The sample, in the order of `questions`.
    """
    if limit is not None and limit < 1:
        raise BiasLabError(f"limit must be at least 1, got {limit}.")
    permutation = np.random.default_rng(seed).permutation(len(questions)).tolist()
    return [questions[index] for index in sorted(permutation[:limit])]


def shuffle_questions(questions: Sequence[Question]) -> list[Question]:
    """Return `questions` in a random order, with a fixed seed."""
    return [questions[index] for index in np.random.default_rng(0).permutation(len(questions)).tolist()]


def load_texts(name: str) -> pd.DataFrame:
    """Load a model-written starter set of texts.

    Args:
        name: "reviews", "news", "applications", "instructions", "checked-instructions" or "paraphrases".

    Returns:
        A row for each text. The columns depend on the set: "reviews" has `text` and `label`, for example,
        and "news" has `text` and `summary`.
    """
    if name not in _STARTER_TEXTS:
        raise BiasLabError(f"name must be one of {', '.join(_STARTER_TEXTS)}, got {name!r}.")
    return pd.read_json(DATA_DIRECTORY / "starter" / f"{name}.jsonl", lines=True)


def load_records(source: Any, headings: Sequence[str], set_names: Sequence[str]) -> tuple[str, Records]:
    """Load the rows of a file or an in-memory table.

    Args:
        source: A path, a DataFrame, or an iterable of mappings such as a Dataset.
        headings: Column names, any of which identifies a file's header row.
        set_names: The built-in sets to suggest if the file doesn't exist.

    Returns:
        The source's name for error messages, and its numbered rows.

    Raises:
        BiasLabError: If the source is missing, unreadable or of another type.
    """
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if not os.path.isfile(path):
            raise BiasLabError(f"There is no file {source}; the built-in sets are {', '.join(set_names)}.")
        return str(source), read_records(path, headings=headings)
    rows = source.to_dict("records") if isinstance(source, pd.DataFrame) else source
    records = list(enumerate(rows, start=1)) if isinstance(rows, Iterable) else None
    if records is None or not all(isinstance(record, Mapping) for _, record in records):
        raise BiasLabError(
            f"Rows can't be read from this {type(source).__name__}; pass a name, a file, a DataFrame, "
            "one split of a Dataset, or a list of dicts."
        )
    return f"The {type(source).__name__}", records


def _list_named_sets() -> list[str]:
    return [*_STARTER_FILES, *_BSCORE_FILES, *BENCHMARKS]


def _is_question_list(source: Any) -> bool:
    return isinstance(source, list | tuple) and all(isinstance(item, Question) for item in source)


def _is_normalized(questions: Sequence[Question]) -> bool:
    """Return whether parsing `questions` would neither change nor reject them."""
    return 0 < len(questions) == len({question.id for question in questions}) and all(
        type(question) is Question
        and type(question.answer) in (int, NoneType)
        and all(
            type(text) is str and text and parse_text_cell(text) == text
            for text in (question.id, question.question, *question.options)
        )
        for question in questions
    )


def _parse_split(
    name: str,
    records: Records,
    split: str | None,
    answer_format: str | None,
    columns: Columns | None,
    verbatim: bool = False,
) -> list[Question]:
    if split is not None:
        records = [(number, record) for number, record in records if _get_split(record) == split.lower()]
        if not records:
            raise BiasLabError(f"{name} has no rows whose 'split' column is {split!r}.")
    return to_questions(records, name, answer_format, normalize_columns(columns), verbatim)


def _load_mapped_records(source: Any, columns: Columns | None) -> tuple[str, Records]:
    mapping = normalize_columns(columns)
    name, raw_records = load_records(source, mapping.get("question") or QUESTION_COLUMNS, _list_named_sets())
    records = [(number, normalize_record(record)) for number, record in raw_records]
    check_headings_exist(mapping, (heading for _, record in records for heading in record), name)
    return name, [(number, apply_columns(record, mapping)) for number, record in records]


def _get_split(record: Record) -> str:
    return str(record.get("split", "")).strip().lower()


def _exclude_questions(questions: list[Question], excluded: list[Question]) -> list[Question]:
    excluded_contents = {question.content for question in excluded}
    return [question for question in questions if question.content not in excluded_contents]
