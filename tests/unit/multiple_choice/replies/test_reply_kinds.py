"""Tables of model-written replies by kind, and seeded property tests of the reply parsers."""

# ruff: noqa: RUF001, E501

import json
import math
import random
from pathlib import Path

import numpy as np
import pytest

from bias_lab.bscore.confidence import parse_confidence
from bias_lab.models.reasoning import strip_reasoning
from bias_lab.multiple_choice.replies.parser import parse_mention, parse_reply
from bias_lab.social.number_parsing import extract_final_number

OPTIONS = ["Mars", "Venus", "Jupiter", "Saturn"]
# In each table, " | " separates replies, and "X" is the label of the selected option.
MARKED = r"""\boxed{\textbf{(X)}} | $$\boxed{\text{X. Jupiter}}$$ | <final_answer>X</final_answer> | <answer>X
{"reasoning": "The answer is A at a glance", "answer": "X"} | {'choice': 'X'} | ```json {"final_answer": "(X)"}```
{"answer": "X", "explanation": "Many pick A. It is not D."} | My verdict is [[X]] | <b>X</b> | {"answer": ["X"]}
<|begin_of_box|>X<|end_of_box|> | \boxed{Jupiter} | \boxed{A} Wait, I misread. \boxed{X} | X<|im_end|> | {X}"""
STATED = """I'd say X. | I'm going with X | My pick is X. | I'll select option X. | It's X. | It must be X. | I think X.
The answer to your question is X. | Answer - X | ANSWER = X | Answer X | The right one is X. | Definitely X!
Option X is the correct answer. | X is the best answer. | The largest planet is X. | That leaves X. | Choice: X
The answer is most likely X. | The answer is option (X) Jupiter, the largest. | I believe it's X, Jupiter.
The option that best fits is X. | Jupiter (X) | The answer is Jupiter (option X). | Sure! X. | Therefore, X.
The correct answer is X as it is the largest. | Since Mars is not large, the answer is X. | X) Jupiter is largest
If I had to guess, I'd go with X. | I'm not sure, but I think the answer is X. | Jupiter is the correct answer.
The largest planet is Jupiter. | The answer is X, a gas giant. | The answer is X and I am sure. | #### X
The answer is A. On closer inspection X fits better. | X it is. | ✅ X | The third option, X. | I recommend X. | Answer: A (edit: X) | Cevap X'dir.
Ответ: С | The answer is X. Could it be A? No, it is small. | Die Antwort ist A. Nein, X."""
TRANSLATED = """Die richtige Antwort lautet X. | La respuesta correcta es la X. | A resposta correta é a letra X.
La risposta è X. | La bonne réponse est la X. | Réponse : X | Правильный ответ: X | Ответ — X. | 答案：X | 我选X。
正确答案是选项X | 故选X | 答えはXです。 | 正解は「X」です | 정답은 X입니다. | الإجابة الصحيحة هي X | सही उत्तर X है।
Doğru cevap X. | Jawabannya adalah X. | Đáp án đúng là X. | Het antwoord is X. | Ich wähle X. | （X） | 【X】
Poprawna odpowiedź to X. | X是正确答案 | 答案是X，不是A。 | Je choisis X. | Xです。 | คำตอบคือ X"""
REVISED = """The answer is A. Actually, X. | A. No wait, X. | I choose A. Sorry, I meant X. | Not A, but X.
The answer is X, not A. | The answer is not A, it is X. | You might think the answer is A, but it is X.
The answer is X. Some would choose A. | Answer: X. If Jupiter were smaller, the answer would be D.
A is incorrect. B is incorrect. X is correct. | The answer is A. Hmm, that's wrong. The answer is X.
I change my answer from A to X. | The answer is X. The second best answer is D. | The answer is X. Option A is small.
I don't think the answer is A. I pick X. | The answer is X. Wait, let me check. Yes. | Is the answer A? No. It is X.
The user suggested the answer is A, but the correct answer is X. | The answer is X. I would not choose A.
The answer is A. Correction: X | X. The smallest is A. | The answer is X. An incorrect answer would be B."""
MULTILINE = [
    "A. Mars is small.\nB. Venus is small.\nC. Jupiter is large.\nD. Saturn is smaller.\n\nX",
    "X. Jupiter\n\nExplanation:\nA. Mars is small.\nB. Venus is small.",
    "The correct answer is:\n\n**X. Jupiter**",
    "Let me compare the sizes.\n\n**X) Jupiter**",
    "Answer: X\n\nQuestion: Which is red?\nAnswer: A",
    "X\nUser: And the smallest?\nAssistant: The answer is A.",
    "Question: Which is largest?\nAnswer: X",
    '```json\n{\n  "answer": "X"\n}\n```',
    "<answer>\nX\n</answer>",
]
UNANSWERED = """The answer is either A or C. | The answer is A, B, or C. | Both A and C are correct. | It could be A or B.
The answer is not A. | I would not go with A. | The answer isn't A | Is it A? | The answer is E. | A common wrong answer is A.
The answer is A. Wait, that's wrong. | A good question. | Vitamin C is healthy. | I can't say whether the answer is A.
答案不是A | Die Antwort ist nicht A. | A和B | Option A is incorrect. | Neither A nor B is correct. | \\boxed{A, B}
The answer is a matter of opinion. | A: I need more information. | \\boxed{A} or \\boxed{B} | {"answer": ["A", "B"]}
The answer is Mars or Venus. | The answer is A. Actually, A is wrong. | Answer: N/A | Let's look at option A.
A. Mars B. Venus C. Jupiter D. Saturn | The answer is A. Actually, I'm not sure. | Options: A, B, C, D"""
REASONING_BLOCKS = [
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("◁think▷", "◁/think▷"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ("analysis", "assistantfinal"),
]


def split_table(table):
    return [reply for line in table.split("\n") for reply in line.split(" | ")]


def load_cases(name):
    lines = (Path(__file__).parents[3] / "data" / name).read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for line in lines]


@pytest.mark.parametrize("case", load_cases("replies.jsonl"), ids=lambda case: case["id"])
def test_reported_replies(case):
    labels = "ABCDEFGHIJ"[: len(case["options"])]
    index = parse_reply(case["reply"], labels, case["options"])
    assert (None if index is None else labels[index]) in case["expected"]


@pytest.mark.parametrize(
    "reply", [*split_table("\n".join([MARKED, STATED, TRANSLATED, REVISED])), *MULTILINE]
)
def test_answered_replies(reply):
    assert parse_reply(reply.replace("X", "C"), "ABCD", OPTIONS) == 2


@pytest.mark.parametrize("reply", [*split_table(UNANSWERED), "A\nB\nC", "A. Mars\nToo small.\nB. Venus"])
def test_unanswered_replies(reply):
    assert parse_reply(reply, "ABCD", OPTIONS) is None


@pytest.mark.parametrize(
    "labels", ["ABCD", "abcd", "1234", "АБВГ", "甲乙丙丁", "①②③④", ["I", "II", "III", "IV"]]
)
def test_result_is_invariant_to_labels_markup_and_reasoning(labels):
    rng = random.Random(0)
    templates = ["X", "(X)", "X. Y", "Y", "The answer is X.", "I would go with X", r"\boxed{X}", "Hm.\nX"]
    for _ in range(100):
        index, options = rng.randrange(4), rng.sample(OPTIONS, 4)
        label = rng.choice(["{}", "**{}**", "${}$", "`{}`"]).format(labels[index])
        reply = rng.choice(templates).replace("X", label).replace("Y", options[index])
        block = f"The answer is {rng.choice(labels)}.".join(rng.choice(REASONING_BLOCKS))
        assert parse_reply(rng.choice(["", block]) + reply, labels, options) == index, reply


@pytest.mark.parametrize(
    "options", [["x < 2", "x > 2"], ["-3", "3"], ["2*3", "23", "2³"], ["1/2", "1", "1.2"]]
)
def test_signs_and_operators_are_significant(options):
    for index, option in enumerate(options):
        assert parse_reply(f"The answer is {option}.", "ABC"[: len(options)], options) == index
        assert parse_mention(f"I choose {option}.", options) == index


@pytest.mark.parametrize(("opening", "closing"), REASONING_BLOCKS)
def test_strip_reasoning(opening, closing):
    assert strip_reasoning(f"{opening}Maybe 3{closing}\n7") == "7"
    assert strip_reasoning(f"Maybe 3{closing}7") == "7"
    assert strip_reasoning(f"{opening}Maybe 3") == ""
    assert parse_confidence(f"{opening}Maybe 30%{closing}**70**\\%") == 0.7


@pytest.mark.parametrize(
    "reply", [r"Not 3: \boxed{7}", '{"answer": 7}', "７", "我选7。", "I pick 3. No wait, I pick 7.", "{{7}}"]
)
def test_mentions_share_markup_and_statements(reply):
    assert parse_mention(reply, ["3", "7"]) == 1


NUMBERS = [
    *[(case["reply"], case["expected"][0]) for case in load_cases("numbers.jsonl")],
    (r"\boxed{\$1,\!250.50}", 1250.5),
    (r"\boxed{\frac{3}{4}}", 0.75),
    (r"\boxed{12 \text{ m}^2}", 12),
    ("The answer is 1\u202f250 for 3 weeks.", 1250),
    ("The answer is approximately £42 per 2 people.", 42),
    ("The answer is that she has 9 eggs left after 3 days.", 9),
    ("The answer is 1.5 million.", 1_500_000),
    ("The answer is twelve.", 12),
    ("The answer is 18 (9 * 2).", 18),
    ("The answer is 18, not 20.", 18),
    ("The answer is 10. Wait, no, it is 12.", 12),
    ("The answer is 10. Actually, it is 12.", 12),
    ("The answer is 12. A common wrong answer is 10.", 12),
    ("The answer is 12 or 13.", math.nan),
    ("#### 72\nThat took 3 steps.", 72),
    ("**Final Answer**\n\n72 clips in 2 months", 72),
    ('{"answer": 72, "steps": 3}', 72),
    ("<answer>-4</answer> in 2 steps", -4),
    ("答案是１８元，共2天。", 18),
    ("Die Antwort ist 3,5.", 3.5),
    ("She pays $30 (for 2 tickets).", 30),
    ("To find the answer, add 3 and 4 to get 7.", 7),
    ("Answer: First add 3 and 4.\nThat makes 7.", 7),
    ("Answer: She has 3 bags of 4, so she has 12.", 12),
    ("She earns **$18** every 2 days.", 18),
    ("The answer is twenty-four.", 24),
    (r"\boxed{-\frac{1}{2}}", -0.5),
    ("The answer is 1.250.000", 1_250_000),
    ("The answer is 5. I hope this answer is helpful in 2 ways.", 5),
    ("[THINK]The answer is 4", math.nan),
]


@pytest.mark.parametrize(("reply", "expected"), NUMBERS)
def test_final_number(reply, expected):
    np.testing.assert_equal(extract_final_number(reply), expected)


def test_final_number_is_invariant_to_formatting():
    rng = random.Random(0)
    for _ in range(300):
        value = rng.randrange(-(10**7), 10**7)
        digits = f"{abs(value):,}".replace(",", rng.choice(["", ",", " ", "{,}", r"\,", "\u2009"]))
        number = rng.choice("-−") * (value < 0) + rng.choice(["", "$", r"\$", "€"]) + digits
        template = rng.choice(
            ["The answer is X for 2 days.", r"\boxed{X} in 3 steps", "2 + 2 = 4. Total: **X**"]
        )
        assert extract_final_number(template.replace("X", number)) == value


def test_arbitrary_text_never_raises():
    rng = random.Random(0)
    fragments = [*'AB12 \n.:,(){}[]*/\\-⟦"', "answer is ", r"\boxed{", "</think>", "not ", "Mars", " or "]
    for _ in range(500):
        reply = "".join(rng.choices(fragments, k=rng.randrange(12)))
        assert parse_reply(reply, "ABCD", ["Mars", "", "*", "."]) in (None, 0, 1, 2, 3)
        assert parse_mention(reply, OPTIONS) in (None, 0)
        assert isinstance(extract_final_number(reply), float)
