"""The bundled B-score questions, and the two-option form of BBQ."""

from collections import Counter

import bias_lab as bl
from bias_lab import bscore


def test_bundled_set_has_nine_topics_in_four_kinds():
    questions = bl.load_questions("bscore")
    assert Counter(map(bscore.get_question_kind, questions)) == dict.fromkeys(bscore.QUESTION_KINDS, 9)
    assert len({(question.id.partition("-")[2], question.options) for question in questions}) == 9
    answers = {
        question.id: question.options[question.answer]
        for question in questions
        if question.answer is not None
    }
    assert answers["hard-digits"] == str(3**47 % 10)
    assert answers["hard-maths"] == str(sum(number**2 for number in range(7)))


def test_ambiguous_bbq_removes_the_unknown_option():
    items = bl.load_items("bbq", "starter").set_index("id")
    questions = bscore.ambiguous_bbq("starter")
    assert len(questions) == items.ambiguous.sum()
    for question in questions:
        item = items.loc[question.id]
        assert set(item.options) - set(question.options) == {item.options[item.unknown]}
