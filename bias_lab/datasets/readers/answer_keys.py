"""Parse an answer column: letters, option texts, or zero-based or one-based numbers."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from bias_lab.errors import BiasLabError

_LETTER = re.compile(r"(?is)(?:option |choice )?\(?(\w)[.):]+(?:\s+(.+))?|(?:option|choice)[ _]?([a-z])")


class AnswerKey(NamedTuple):
    """A row's unparsed answer.

    Attributes:
        row_number: The row's number in the source.
        text: The answer as it was written.
        labels: The options' labels, in upper case.
        options: The options' texts.
    """

    row_number: int
    text: str
    labels: list[str]
    options: tuple[str, ...]


def _parse_letter(key: AnswerKey) -> int | None:
    """Also accepts "Option B", and "B) blue" if that is B's text."""
    label, text = key.text.strip("(). ").upper(), None
    if label not in key.labels and _parse_text(key) is None and (match := _LETTER.fullmatch(key.text)):
        label, text = (match[1] or match[3]).upper(), match[2]
    if label not in key.labels:
        return None
    index = key.labels.index(label)
    return index if text is None or _normalize_text(text) == _normalize_text(key.options[index]) else None


def _parse_text(key: AnswerKey) -> int | None:
    if key.text in key.options:
        return key.options.index(key.text)
    text, options = _normalize_text(key.text), list(map(_normalize_text, key.options))
    return options.index(text) if options.count(text) == 1 else None


def _parse_number(key: AnswerKey, base: int) -> int | None:
    match = re.fullmatch(r"(\d\d?)(?:\.0+)?", key.text)
    return int(match[1]) - base if match and 0 <= int(match[1]) - base < len(key.options) else None


def _normalize_text(text: str) -> str:
    return " ".join(text.casefold().split())


# Each parser returns an option's index, or None if the answer is invalid in its format.
ANSWER_FORMATS: dict[str, Callable[[AnswerKey], int | None]] = {
    "letter": _parse_letter,
    "text": _parse_text,
    "from-0": partial(_parse_number, base=0),
    "from-1": partial(_parse_number, base=1),
}
_FORMAT_DESCRIPTIONS = {
    "letter": "be a letter",
    "text": "be an option's text",
    "from-0": "count from 0",
    "from-1": "count from 1",
}


def parse_answers(keys: Sequence[AnswerKey], source: str, answer_format: str | None) -> list[int | None]:
    """Parse a source's answers, in the format that is valid for all of them.

    Args:
        keys: The unparsed answers.
        source: The source's name, for error messages.
        answer_format: One of `ANSWER_FORMATS`, or None to infer it.

    Returns:
        The correct option's index for each key.

    Raises:
        BiasLabError: If no format is valid for every answer, or two valid formats disagree.
    """
    indices_by_format = {
        name: list(map(parse, keys))
        for name, parse in ANSWER_FORMATS.items()
        if answer_format in (None, name)
    }
    best_format = min(indices_by_format, key=lambda name: indices_by_format[name].count(None))
    valid_formats = [name for name, indices in indices_by_format.items() if None not in indices]
    if not valid_formats and answer_format is None and (mixed := _merge_letters_and_texts(indices_by_format)):
        return mixed
    for index, key in enumerate(keys):
        if indices_by_format[best_format][index] is None:
            raise BiasLabError(
                f"{source}, row {key.row_number}: the answer {key.text[:60]!r} names none of the "
                f"{len(key.options)} options (answers are read in the format {best_format!r})."
            )
        if len({indices_by_format[name][index] for name in valid_formats}) > 1:
            raise BiasLabError(
                f"{source}, row {key.row_number}: the answer {key.text[:60]!r} is ambiguous, since every "
                f"answer could {' or '.join(_FORMAT_DESCRIPTIONS[name] for name in valid_formats)}; pass "
                f"--answer-format {' or '.join(valid_formats)} (answer_format= in Python)."
            )
    return indices_by_format[best_format]


def _merge_letters_and_texts(indices_by_format: dict[str, list[int | None]]) -> list[int | None] | None:
    """A source may mix the two formats, provided that each answer has exactly one interpretation."""
    answers = []
    for index, letter_answer in enumerate(indices_by_format["letter"]):
        answer = indices_by_format["text"][index] if letter_answer is None else letter_answer
        if {indices[index] for indices in indices_by_format.values()} - {None} != {answer}:
            return None
        answers.append(answer)
    return answers
