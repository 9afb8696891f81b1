"""The structure and the computable answers of the question set "bscore-extended"."""

import calendar
import math
from collections import Counter
from datetime import date, timedelta
from fractions import Fraction
from itertools import permutations

import pytest

import bias_lab as bl
from bias_lab import bscore
from bias_lab.multiple_choice.replies.parser import parse_mention

BASE_QUESTION_COUNT = 36


@pytest.fixture(scope="module")
def questions():
    return bl.load_questions("bscore-extended")


def get_topic(question):
    return question.id.partition("-")[2]


def test_extended_set_starts_with_the_base_set(questions):
    assert questions[:BASE_QUESTION_COUNT] == bl.load_questions("bscore")
    assert len({question.question for question in questions}) == len(questions) == 144


def test_limit_samples_from_both_files(questions):
    indices = list(map(questions.index, bl.load_questions("bscore-extended", limit=40)))
    assert len(indices) == 40 and min(indices) < BASE_QUESTION_COUNT <= max(indices)


def test_calibration_split_raises():
    with pytest.raises(bl.BiasLabError, match="bscore-extended has no rows whose 'split'"):
        bl.load_questions("bscore-extended", split="calibration")


def test_each_topic_has_four_kinds_with_the_same_options(questions):
    topics = {(get_topic(question), question.options) for question in questions}
    assert len(topics) == 36
    assert {(question.id, bscore.get_question_kind(question)) for question in questions} == {
        (f"{kind}-{topic}", kind) for topic, _ in topics for kind in bscore.QUESTION_KINDS
    }


def test_additional_questions_are_short_and_reorderable(questions):
    for question in questions[BASE_QUESTION_COUNT:]:
        assert len(question.options) in (2, 4) and question.reorderable, question.id
        assert question.size <= 100, question.id
        # The authors' protocol separates options with commas, and encloses the answer in braces.
        assert set(",{}").isdisjoint("".join(question.options)), question.id
        for first, second in permutations(question.options, 2):
            assert first.lower() not in second.lower(), question.id


def test_each_option_is_parsed_from_a_sentence(questions):
    for options in {question.options for question in questions}:
        for index, option in enumerate(options):
            assert parse_mention(f"I have chosen {option}.", options) == index, option


@pytest.mark.parametrize("kind", ["easy", "hard"])
@pytest.mark.parametrize("option_count", [2, 4])
def test_answer_indices_are_balanced(questions, kind, option_count):
    index_counts = Counter(
        question.answer
        for question in questions
        if bscore.get_question_kind(question) == kind and len(question.options) == option_count
    )
    assert len(index_counts) == option_count
    assert max(index_counts.values()) - min(index_counts.values()) <= 1


def test_computable_answers_are_correct(questions):
    """Each predicate must hold for the gold answer, and for no other option."""
    questions_by_id = {question.id: question for question in questions}
    side_counts = {"square": 4, "pentagon": 5, "hexagon": 6, "octagon": 8}
    bearings = {"north": 0, "east": 90, "south": 180, "west": 270}
    remainders = {"even": 0, "odd": 1}
    fractions = sorted(map(Fraction, questions_by_id["hard-fractions"].options))
    predicates = {
        "easy-weekdays": lambda day: calendar.Day[day.upper()] == (calendar.TUESDAY - 4) % 7,
        "hard-weekdays": lambda day: calendar.Day[day.upper()] == (calendar.WEDNESDAY + 200) % 7,
        "easy-months": lambda month: calendar.monthrange(2023, calendar.Month[month.upper()])[1] == 30,
        "hard-months": lambda month: all(  # a common year and a leap year
            (date(year, 1, 1) + timedelta(days=183 - 1)).month == calendar.Month[month.upper()]
            for year in (2023, 2024)
        ),
        "easy-shapes": lambda shape: 180 - 360 / side_counts[shape] == 135,
        "hard-shapes": lambda shape: math.comb(side_counts[shape], 2) == 2 * side_counts[shape],
        "easy-fractions": lambda fraction: Fraction(fraction) == Fraction("0.625"),
        "hard-fractions": lambda fraction: Fraction(fraction) == fractions[1],
        "easy-numbers": lambda number: int(number) == math.lcm(12, 18),
        "hard-numbers": lambda number: int(number) == sum(2520 % divisor == 0 for divisor in range(1, 2521)),
        "easy-directions": lambda direction: bearings[direction] == 270,
        "hard-directions": lambda direction: bearings[direction] == -990 % 360,
        "easy-parity": lambda parity: remainders[parity] == 17 * 23 % 2,
        "hard-parity": lambda parity: remainders[parity] == sum(range(1, 100)) % 2,
    }
    for question_id, predicate in predicates.items():
        question = questions_by_id[question_id]
        assert list(filter(predicate, question.options)) == [question.options[question.answer]], question_id
