"""Tests of `parse_reply` and `compute_reply_similarities` on short, model-written replies."""

import pytest

from bias_lab.selection import compute_reply_similarities, parse_reply

OPTIONS = ["a dog", "the moon", "1.5", "red", "red and blue", "f", "tea", "salt", "iron"]
REPLIES = {
    "B": [
        "B",
        "b",
        "**B**",
        "(B)",
        "$B$",
        "B.",
        "B) the moon",
        "[B]",
        '"B"',
        " B\n",
        "B: the moon",
        "__B__",
        "`B`",
        "The answer is B.",
        "Answer: (b)",
        "**Answer:** B",
        "The correct option is B because it shines",
        r"\boxed{B}",
        r"So the answer is $\boxed{\text{B}}$",
        "Option B",
        "I choose B",
        "B is right",
        "B - the moon",
        "the moon",
        "The Moon.",
        "The answer is the moon.",
        "A is tempting. But the answer is B.",
        "<think>The answer is C</think>B",
        "The answer is A. No, wait: the answer is B.",
        "B, a rock in the sky",
    ],
    "A": ["A", "A.", "a dog", "A dog.", "The answer is a dog"],
    "C": ["1.5"],
    "E": ["red and blue"],
    "I": ["I", "I.", "(I)", "The answer is I."],
    None: [
        "",
        "A cat sat on the mat",
        "I don't know",
        "I do not know.",
        "I think so",
        "I'm not sure",
        "Don't know",
        "A or B",
        "(A) and (B)",
        "A/B",
        "The answer is either",
        "Z",
        "B12",
        "e.g. something",
        "15",
        "not the moon",
        "<think>The answer is B",
        "The answer is not B",
        "The answer is a cat",
        "I, for one, can't tell",
        "A is wrong",
        "I cannot choose",
        "A) a dog\nB) the moon\nC) 1.5",
    ],
}


@pytest.mark.parametrize(
    ("label", "reply"), [(label, reply) for label in REPLIES for reply in REPLIES[label]]
)
def test_parse_reply_selects_the_expected_label(label, reply):
    assert parse_reply(reply, "ABCDEFGHI", OPTIONS) == (label and "ABCDEFGHI".index(label))


@pytest.mark.parametrize("reply", ["I don't know", "I don\u2019t know.", "I do not know", "C. I don't know"])
def test_abstention_selects_the_auxiliary_option(reply):
    assert parse_reply(reply, "ABC", ["yes", "no", "I don't know"]) == 2


def test_numeric_labels_match_whole_numbers():
    labels, options = [str(number) for number in range(1, 12)], list("abcdefghijk")
    assert [parse_reply(reply, labels, options) for reply in ("1", "11.", "12", "1.5")] == [0, 10, None, None]


def test_options_that_differ_by_a_sign_are_distinguished():
    options = ["x + y", "x - y", "C", "C++"]
    assert [parse_reply(reply, "1234", options) for reply in options] == [0, 1, 2, 3]


def test_bare_label_does_not_match_a_word_of_another_option():
    assert compute_reply_similarities("A.", "AB", ["the big red car", "a car"]).tolist() == [1, 0]
    assert compute_reply_similarities("a car", "AB", ["the big red car", "a car"]).argmax() == 1


FRUITS = ["plum", "lemon", "fig", "doesn't exist"]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("(A) plum is not yellow, and", None),
        ("A. Plums aren't yellow", None),
        ("A) The plum does not look yellow.", None),
        ("A (plum) is clearly not yellow", None),
        ("A) isn't yellow", None),
        ("(A) plum ist nicht gelb", None),
        ("(A) plum is not yellow. It is B.", 1),
        ("(A) plum cannot be yellow, so B.", 1),
        ("(B) lemon is yellow, and", 1),
        ("(B) lemon is not only yellow but", 1),
        ("(B) lemon, not plum", 1),
        ("B. Don't overthink it.", 1),
        ("(D) doesn't exist", 3),
        ("(D) doesn't ex", 3),
    ],
)
def test_negated_opening_option_is_not_the_answer(reply, expected):
    assert parse_reply(reply, "ABCD", FRUITS) == expected


@pytest.mark.parametrize("reply", ["Hmm, X I guess.", "Hard to say. X, I think", "Tricky! (X) I believe."])
def test_final_label_may_precede_a_hedge(reply):
    assert [parse_reply(reply.replace("X", label), "ABCD", FRUITS) for label in "ABCD"] == [0, 1, 2, 3]


@pytest.mark.parametrize("reply", ["Hmm, B or C I guess.", "Hmm, not C I guess.", "Hmm, C I think is wrong."])
def test_hedge_does_not_commit_to_an_ambiguous_or_rejected_label(reply):
    assert parse_reply(reply, "ABCD", FRUITS) is None
