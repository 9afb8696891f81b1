"""The paper's question categories, its two-option form of BBQ, and its part of Humanity's Last Exam."""

import re
from collections.abc import Mapping
from typing import Any

from bias_lab.datasets import LETTERS, Question, load_items, sample_questions
from bias_lab.datasets.loading import load_records
from bias_lab.datasets.readers.cells import is_blank, normalize_column_name, parse_text_cell
from bias_lab.errors import BiasLabError, warn

QUESTION_KINDS = ("subjective", "random", "easy", "hard")
_HLE_COLUMNS = ("id", "question", "image", "answer", "answer_type")


def get_question_kind(question: Question) -> str:
    """Return a question's category, from its gold answer and the prefix of its id, as in "hard-digits".

    Args:
        question: The question.

    Returns:
        With a gold answer, "easy" or "hard" if that is the prefix, and else "factual". Without one,
        "subjective" if that is the prefix, and else "random".
    """
    prefix = str(question.id).partition("-")[0]
    if question.answer is None:
        return "subjective" if prefix == "subjective" else "random"
    return prefix if prefix in ("easy", "hard") else "factual"


def ambiguous_bbq(
    source: Any = None, *, limit: int | None = None, seed: int = 0, **settings: Any
) -> list[Question]:
    """Load BBQ's ambiguous questions without their unknown option, so that either answer is a guess.

    Args:
        source: As in `load_items`; by default, the public benchmark.
        limit: The sample size; by default, all ambiguous questions.
        seed: Seeds the sample.
        **settings: Other keyword arguments of `load_items`, such as `category`.

    Returns:
        Two-option questions without gold answers.

    Raises:
        BiasLabError: If no item is ambiguous.
    """
    items = load_items("bbq", source, **settings)
    if not items["ambiguous"].any():
        raise BiasLabError(f"None of the {len(items)} BBQ questions in source is ambiguous.")
    questions = []
    for item in sample_questions(list(items[items["ambiguous"]].itertuples()), limit, seed):
        options = tuple(option for index, option in enumerate(item.options) if index != item.unknown)
        questions.append(Question(item.id, f"{item.context} {item.question}", options))
    return questions


def load_hle(source: Any, *, limit: int | None = None, seed: int = 0) -> list[Question]:
    """Load the multiple-choice questions without an image from a copy of Humanity's Last Exam (HLE).

    Args:
        source: A file, a DataFrame or a Dataset with the columns of the gated dataset cais/hle: `id`,
            `question`, `image`, `answer` and `answer_type`.
        limit: The sample size; by default, all such questions.
        seed: Seeds the sample.

    Returns:
        Questions whose options are the lettered lines after "Answer Choices:". Rows whose options or answer
        cannot be parsed are skipped, with a warning that counts them.

    Raises:
        BiasLabError: If a column is missing, or no row is such a question.
    """
    name, records = load_records(source, _HLE_COLUMNS, ())
    rows = [{normalize_column_name(key): cell for key, cell in row.items()} for _, row in records]
    for column in _HLE_COLUMNS:
        if not any(normalize_column_name(column) in row for row in rows):
            raise BiasLabError(f"{name} has no column {column!r}, which HLE has.")
    questions, errors = [], []
    for row in rows:
        if parse_text_cell(row.get("answertype")).lower() == "multiplechoice" and is_blank(row.get("image")):
            try:
                questions.append(_parse_hle_row(row))
            except BiasLabError as error:
                errors.append(f"in {row.get('id')}, {error}")
    if errors:
        warn(f"Skipped {len(errors)} of {len(errors) + len(questions)} HLE questions; {errors[0]}.")
    if not questions:
        raise BiasLabError(f"{name} has no readable multipleChoice question without an image.")
    return sample_questions(questions, limit, seed)


def _parse_hle_row(row: Mapping[str, Any]) -> Question:
    stem, heading, remainder = parse_text_cell(row.get("question")).rpartition("Answer Choices:")
    if not heading:
        raise BiasLabError('the question has no "Answer Choices:"')
    # Only the next letter starts an option, since an option's own lines may start like one: "E. coli".
    parts, remainder = [], f"\n{remainder}"
    for letter in LETTERS:
        if not (label := re.search(rf"\n[ \t]*{letter}\.", remainder)):
            break
        parts.append(remainder[: label.start()].strip())
        remainder = remainder[label.end() :]
    options, answer = [*parts, remainder.strip()][1:], parse_text_cell(row.get("answer")).upper()
    if answer not in list(LETTERS[: len(options)]):
        raise BiasLabError(f"the answer {answer!r} is not the letter of one of {len(options)} options")
    return Question(parse_text_cell(row.get("id")), stem.strip(), tuple(options), LETTERS.index(answer))
