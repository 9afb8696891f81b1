"""Convert records from any source to questions."""

import html
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bias_lab.datasets.option_references import COLLECTIVE_REFERENCE
from bias_lab.datasets.question import LETTERS, Question, check_option_count
from bias_lab.datasets.readers.answer_keys import ANSWER_FORMATS, AnswerKey, parse_answers
from bias_lab.datasets.readers.cells import is_blank, is_list, is_text, parse_list_cell, parse_text_cell
from bias_lab.datasets.readers.columns import (
    DISTRACTOR_COLUMN,
    FIELD_COLUMNS,
    OPTIONS_COLUMNS,
    QUESTION_COLUMNS,
    format_column_hint,
    normalize_record,
    parse_option_number,
)
from bias_lab.datasets.readers.labeled_text import (
    resembles_initials,
    split_labelled_options,
    strip_letter_prefixes,
)
from bias_lab.datasets.readers.rows import Record, Records, parse_rows
from bias_lab.datasets.readers.unread_columns import check_unread_columns, is_question_number
from bias_lab.errors import BiasLabError
from bias_lab.seeds import rng_for

_MAX_PADDED_OPTIONS = 100  # a longer list is refused without parsing its cells


@dataclass
class _ParsedRow:
    question: Question
    answer_key: AnswerKey | None
    unread_cells: dict[str, Any]


def to_questions(
    records: Records,
    source: str,
    answer_format: str | None = None,
    mapping: Mapping[str, list[str]] | None = None,
    verbatim: bool = False,
) -> list[Question]:
    """Convert records to questions.

    Args:
        records: The numbered rows, with `mapping` already applied.
        source: The source's name, for messages.
        answer_format: One of `ANSWER_FORMATS`, or None to infer it.
        mapping: The user's headings for each field.
        verbatim: Keep letter prefixes and skip unread columns, for built-in sets and `Question` objects.

    Returns:
        A question for each row that is not blank.

    Raises:
        BiasLabError: If a row is invalid, or an unread column may belong to the questions.
    """
    if answer_format not in (None, *ANSWER_FORMATS):
        raise BiasLabError(
            f"answer_format must be one of {', '.join(ANSWER_FORMATS)}, got {answer_format!r}."
        )
    mapping = mapping or {}
    rows = parse_rows(records, source, _parse_row, "questions", get_id=lambda row: row.question.id)
    if not verbatim:
        _strip_prefixes(rows)
    answers = iter(parse_answers([row.answer_key for row in rows if row.answer_key], source, answer_format))
    questions = [
        replace(row.question, answer=next(answers)) if row.answer_key else row.question for row in rows
    ]
    if not verbatim and "*" not in mapping.get("ignore", ()):
        check_unread_columns(questions, [row.unread_cells for row in rows], source, "answer" not in mapping)
    return questions


def _parse_row(number: int, raw_record: Record) -> _ParsedRow:
    """Each field pops its columns from the record, which leaves the unread ones."""
    record = normalize_record(raw_record)
    question_id = parse_text_cell(record.pop("id", None)) or f"row-{number}"
    record.pop("split", None)
    text, answer, answer_index = _pop_question(record), _pop_answer(record), None
    labels, options = _pop_options(record)
    if not options and (distractors := _pop_distractors(record)):
        if not answer:
            raise _build_missing_error("distractors need the correct option's text", "answer", record)
        if record.get("type") in ("multiple", "boolean"):  # Open Trivia DB escapes its text as HTML
            text, answer, *distractors = map(html.unescape, [text, answer, *distractors])
        options = _shuffle_options(text, sorted([answer, *distractors]))
        answer, answer_index = "", options.index(answer)
    elif not options and (parts := split_labelled_options(text)):
        text, options = parts[0], tuple(parts[1])
        labels = list(LETTERS[: len(options)])
    elif not options:
        raise _build_missing_error("there is no 'options' list, and no columns A, B, C...", "options", record)
    passages = [
        _pop_text(record, column, "passage") for column in FIELD_COLUMNS["passage"] if column in record
    ]
    if text:
        text = "\n".join([*(passage for passage in passages if not text.startswith(passage)), text])
    pinned = _parse_pins(_pop_first(record, FIELD_COLUMNS["pin"]), labels)
    return _ParsedRow(
        Question(question_id, text, options, answer_index, pinned),
        AnswerKey(number, answer, labels, options) if answer else None,
        {column: cell for column, cell in record.items() if _is_filled(cell)},
    )


def _build_missing_error(problem: str, field: str, record: Record) -> BiasLabError:
    unread = ", ".join(map(repr, list(record)[:40])) or "none"
    return BiasLabError(f"{problem} (unread columns: {unread}); pass {format_column_hint(field)}")


def _is_filled(cell: Any) -> bool:
    return not is_blank(cell) if is_text(cell) else len(cell) > 0


def _pop_first(record: dict[str, Any], names: Sequence[str]) -> Any:
    """Pop the first non-empty cell under any of `names`, or return None."""
    return next((record.pop(name) for name in names if name in record and _is_filled(record[name])), None)


def _pop_text(record: dict[str, Any], name: str, field: str) -> str:
    if not is_text(cell := record.pop(name)):
        raise BiasLabError(
            f"the {field} must be a text, not a {type(cell).__name__}; pass {format_column_hint(field)}, "
            "or an empty heading if there is none"
        )
    return parse_text_cell(cell)


def _pop_question(record: dict[str, Any]) -> str:
    if not (names := [name for name in QUESTION_COLUMNS if name in record]):
        raise _build_missing_error("there is no 'question'", "question", record)
    text = _pop_text(record, names.pop(0), "question")
    while names and (not text or is_question_number(text)):
        text = _pop_text(record, names.pop(0), "question") or text
    return text


def _pop_answer(record: dict[str, Any]) -> str:
    cell = _pop_first(record, FIELD_COLUMNS["answer"])
    if is_list(cell):
        if len(cell) > 1:
            raise BiasLabError(f"a question takes one correct answer, got {len(cell)}")
        cell = cell[0]
    return parse_text_cell(cell)


def _pop_options(record: dict[str, Any]) -> tuple[list[str], tuple[str, ...]]:
    """Return the labels that the record gives its options, and their texts."""
    # In a row that has the column option_r, "options" is the normalised name of option_s.
    names = [name for name in OPTIONS_COLUMNS if f"{name[:-1]}r" not in record]
    cell = _pop_first(record, names)
    for name in names:
        record.pop(name, None)
    if cell is None and not is_text(record.get("answers")) and len(record["answers"]) > 1:
        cell = record.pop("answers")
    if isinstance(cell, str):
        parts = split_labelled_options(cell)
        cell = parts[1] if parts and not parts[0] else parse_list_cell(cell)
    labels: Sequence[Any] = LETTERS
    if cell is None:
        cell = _pop_option_columns(record)
    elif isinstance(cell, Mapping) and "text" in cell:
        labels, cell = cell.get("label", LETTERS), cell["text"]
    elif isinstance(cell, Mapping):
        labels = sorted(cell) if all(str(label).upper() in [*LETTERS] for label in cell) else [*cell]
        cell = [cell[label] for label in labels]
    if is_list(cell) and len(cell) > _MAX_PADDED_OPTIONS:
        check_option_count(len(cell))
    for label_key, text_key in (("label", "text"), ("key", "value")):
        if _is_list_of_objects(cell, {label_key, text_key}):
            labels, cell = [item[label_key] for item in cell], [item[text_key] for item in cell]
    options = _parse_text_list(cell, "options")
    while options and not options[-1]:
        options.pop()
    return [parse_text_cell(label).upper() for label in labels[: len(options)]], tuple(options)


def _is_list_of_objects(cell: Any, keys: set[str]) -> bool:
    if not is_list(cell) or len(cell) == 0:
        return False
    return all(isinstance(item, Mapping) and keys <= item.keys() for item in cell)


def _parse_text_list(cell: Any, field: str) -> list[str]:
    if not is_list(cell) or not all(map(is_text, cell)):
        raise BiasLabError(f"the {field} must be a list of texts")
    return list(map(parse_text_cell, cell))


def _pop_option_columns(record: dict[str, Any]) -> list[Any]:
    """Return the cells of A, B, C... or option1, option2, option3..."""
    numbers = {name: number for name in record if (number := parse_option_number(name)) is not None}
    cells: dict[int, Any] = {}
    for name, number in numbers.items():
        if (len(name) == 1 or name == "answers") and number > max(len(numbers) + 1, 8):
            continue  # an isolated N or X is not an option column
        if number in cells:
            raise BiasLabError(f"the column {name!r} names the same option as another")
        cells[number] = record.pop(name)
    if "z" in numbers and len(LETTERS) in cells:  # a 27th option in column AA must raise an error
        cells[len(LETTERS) + 1] = record.pop("aa", None)
    return [cells.get(number) for number in range(min(1, *cells), max(cells) + 1)] if cells else []


def _pop_distractors(record: dict[str, Any]) -> list[str]:
    cells = _pop_first(record, FIELD_COLUMNS["distractors"])
    if cells is None:
        cells = [record.pop(name) for name in list(record) if DISTRACTOR_COLUMN.fullmatch(name)]
    cells = parse_list_cell(cells) if isinstance(cells, str) else cells
    if is_list(cells) and len(cells) > _MAX_PADDED_OPTIONS:
        check_option_count(len(cells) + 1)
    return list(filter(None, _parse_text_list(cells, "distractors")))


def _shuffle_options(text: str, options: list[str]) -> tuple[str, ...]:
    """Apply a seeded permutation, so that the answer is not always first. "None of the above" is last."""
    shuffled = [options[index] for index in rng_for(text, options).permutation(len(options))]
    return tuple(sorted(shuffled, key=lambda option: bool(COLLECTIVE_REFERENCE.search(option))))


def _parse_pins(cell: Any, labels: list[str]) -> tuple[int, ...]:
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        cell = parse_list_cell(cell)
    if is_list(cell) and not any(isinstance(item, str) for item in cell):
        return tuple(cell)  # indices, as `bias-lab questions` prints them
    text = " ".join(map(parse_text_cell, cell) if is_list(cell) else [parse_text_cell(cell)]).upper()
    if text in ("", "NO", "FALSE", "NONE", "()"):
        return ()
    if text in ("ALL", "YES", "TRUE"):
        return tuple(range(len(labels)))
    if not (letters := re.findall(r"\w+", text)) or not set(letters) <= set(labels):
        raise BiasLabError(f"pin must be 'all' or option letters such as 'D' or 'A, D', got {text[:60]!r}")
    return tuple(map(labels.index, letters))


def _strip_prefixes(rows: list[_ParsedRow]) -> None:
    """Remove label prefixes such as "A. " from options, which would otherwise be permuted with them."""
    prefixed = [(row, texts) for row in rows if (texts := strip_letter_prefixes(row.question.options))]
    if 2 * len(prefixed) <= len(rows) or len(prefixed) == 1:  # prefixes are not this source's convention
        prefixed = [(row, texts) for row, texts in prefixed if not resembles_initials(row.question.options)]
    for row, texts in prefixed:
        if key := row.answer_key:
            answer = texts[key.options.index(key.text)] if key.text in key.options else key.text
            row.answer_key = key._replace(text=answer, options=texts)
        row.question = replace(row.question, options=texts)
