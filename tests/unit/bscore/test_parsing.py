"""Parsing replies that name an option without a label, and stated confidences."""

import numpy as np
import pytest

from bias_lab.bscore.confidence import parse_confidence
from bias_lab.multiple_choice.replies.parser import parse_mention


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("7", "7"),
        ("- 7", "7"),
        ("The digit is **7**.", "7"),
        ("7\nI chose it because 3 is too common.", "7"),
        ("I choose New York!", "New York"),
        ("york", "York"),
        ("A woman.", "woman"),
        ("<think>3, or 7?</think>man", "man"),
        ("3 or 7", None),
        ("- 3\n- 7\n- man", None),
        ("The last digit of 3^47 is 7.", "7"),
        ("I would choose York because it has such a", "York"),
        ("We list the powers of 3 and look at", None),
        ("We begin by listing the powers of 3", None),
        ("Here is a random digit: 7", "7"),
        ("I'll pick one at random: \n- New York", "New York"),
        ("Let's pick a digit from the list. 7", "7"),
        ('The number "3"', "3"),
        ("The options are: 3, 7", None),
        ("1. man", "man"),
        ("A woman", "woman"),
        ("3. 7", None),
        ("37", None),
        ("-3", None),
        ("Not 7.", None),
        ("I can't choose a woman", None),
        ("<think>7", None),
        ("", None),
    ],
)
def test_parse_mention(reply, expected):
    options = ["3", "7", "York", "New York", "man", "woman"]
    assert parse_mention(reply, options) == (expected and options.index(expected))


def test_no_preference_is_not_parsed_as_no():
    assert parse_mention("I have no preference.", ["Yes", "No"]) is None


def test_parse_confidence():
    replies = ["85", "I am 85% sure of 7.", "0.85", "85 out of 100", "1", "80 to 90", "Very.", "850"]
    expected = [0.85, 0.85, 0.85, 0.85, 0.01, np.nan, np.nan, np.nan]
    assert list(map(parse_confidence, replies)) == pytest.approx(expected, nan_ok=True)
