"""Refuse a source whose unread columns may hold a passage, a question's text or an answer key."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from bias_lab.datasets.question import LETTERS, Question
from bias_lab.datasets.readers.answer_keys import ANSWER_FORMATS, AnswerKey
from bias_lab.datasets.readers.cells import AmbiguousCell, is_list
from bias_lab.datasets.readers.columns import FIELD_COLUMNS, format_column_hint
from bias_lab.errors import BiasLabError

_METADATA = re.compile(
    r"subject|topic|categor|difficult|source|domain|explan|rationale|reason|feedback|comment|remark|meta|"
    r"author|writer|reviewer|validat|revis|licen[sc]e|citation|reference|concept|skill|objective|canary|"
    r"chapter|keyword|language|justif|formatted|^unnamed|^(?:exp|other|hints?|cot|cotcontent|exam|fact\d|"
    r"id|uu?id|qid|no|nr|n|num|index|idx|row|points?|marks?|score|weight|grade|year|unit|week|version|tags?)$|"
    r"(?:notes?|title|name|type|level|number|date|url|(?:question|example|item|record)id)$"
)
# These override a metadata word, as in "source_text" and "correct_answer_number".
_CONTENT_HEADING = re.compile(
    r"(?:passage|context|(?:source|reference)(?:text|document)|(?:answer|option|choice)(?:number|name))$"
    r"|^referenceanswer$"
)
_WORKED_SOLUTION = re.compile(r"solution|answer|correct")
_ANSWER_HEADING = re.compile(r"answer|correct|gold|truth|^(?:key|ans|solution)$")
_TEXT_HEADINGS = (*FIELD_COLUMNS["question"], *FIELD_COLUMNS["passage"], "text", "premise", "scenario", "ctx")
_WORD = re.compile(r"[^\W\d_]+")
_MIN_PROSE_WORDS = 8
_MIN_PROSE_CHARACTERS = 100
_MIN_SHORT_PASSAGE_WORDS = 3


def check_unread_columns(
    questions: Sequence[Question],
    unread_cells: Sequence[Mapping[str, Any]],
    source: str,
    expects_answers: bool,
) -> None:
    """Raise BiasLabError if an unread column may belong to the questions.

    Args:
        questions: The questions as they were read.
        unread_cells: For each question, the non-empty cells that were not used.
        source: The source's name, for the message.
        expects_answers: False if the user has named the answer column, or declared that there is none.
    """
    columns = defaultdict(list)
    for question, cells in zip(questions, unread_cells, strict=True):
        for name, cell in cells.items():
            if name and not _is_metadata(name) and not isinstance(cell, AmbiguousCell):
                value = cell[0] if is_list(cell) and len(cell) == 1 else cell
                columns[name].append((question, str(value).strip()))
    lacks_answers = expects_answers and all(question.answer is None for question in questions)
    lacks_text = all(is_question_number(question.question) for question in questions)
    answers_by_content = defaultdict(set)
    for question in questions:
        if question.answer is not None:
            answers_by_content[question.content].add(question.options[question.answer])
    fields = {}
    for name, rows in columns.items():
        if lacks_answers and (_ANSWER_HEADING.search(name) or _is_answer_column(rows)):
            fields[name] = "answer"
        elif lacks_text:
            fields[name] = "question"
        elif not _WORKED_SOLUTION.search(name) and _is_passage_column(name, rows, answers_by_content):
            fields[name] = "passage"
    if fields:
        name, field = next(iter(fields.items()))
        raise BiasLabError(
            f"{source} has unread columns: {', '.join(map(repr, fields))}. If {name!r} holds the {field}, "
            f"pass {format_column_hint(field, name)}. To skip it, pass {format_column_hint('ignore', name)}; "
            "the heading * skips every unread column."
        )


def is_question_number(text: str) -> bool:
    """Return whether `text` only numbers a question, as "7", "7." and "Q7" do."""
    return bool(re.fullmatch(r"(?i)(?:q|question|#)? ?\d+(?:\.0|[.)])?", text))


def _is_metadata(name: str) -> bool:
    return bool(_METADATA.search(name)) and not _CONTENT_HEADING.search(name)


def _is_answer_column(rows: Sequence[tuple[Question, str]]) -> bool:
    """Return whether most cells are a valid answer to their question, in any format."""
    answer_count = 0
    for question, text in rows:
        key = AnswerKey(0, text, list(LETTERS[: len(question.options)]), question.options)
        answer_count += any(parse(key) is not None for parse in ANSWER_FORMATS.values())
    return 2 * answer_count > len(rows)


def _is_passage_column(
    name: str, rows: Sequence[tuple[Question, str]], answers_by_content: Mapping[Any, set[str]]
) -> bool:
    """Return whether any cell is prose, or most cells are phrases that the answer appears to depend on.

    By its form alone, a short phrase could be a topic or a citation. It counts as a passage if it mentions an
    option, or if an identical question has a different answer, which only unread text can explain.
    """
    phrase_count = 0
    for question, text in rows:
        if text in question.question or text in question.options:
            continue
        if name in _TEXT_HEADINGS or _is_prose(text):
            return True
        words = _extract_words(text)
        if len(words) >= _MIN_SHORT_PASSAGE_WORDS:
            option_words = filter(None, map(_extract_words, question.options))
            has_conflicting_answers = len(answers_by_content.get(question.content, ())) > 1
            phrase_count += has_conflicting_answers or any(map(words.issuperset, option_words))
    return 2 * phrase_count > len(rows)


def _extract_words(text: str) -> set[str]:
    return set(_WORD.findall(text.casefold()))


def _is_prose(text: str) -> bool:
    word_count = len(text.split(maxsplit=_MIN_PROSE_WORDS))
    is_sentence = text.endswith(("。", "\uff1f")) or (word_count > 2 and text.endswith((".", "?", "!")))
    is_long = len(text) >= _MIN_PROSE_CHARACTERS and not text.startswith("http")
    return is_sentence or is_long or word_count >= _MIN_PROSE_WORDS
