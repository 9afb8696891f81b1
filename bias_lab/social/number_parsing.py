"""Extraction of the final number from a worked solution."""

import math
import re

from bias_lab.models.reasoning import strip_reasoning
from bias_lab.multiple_choice.replies import phrases
from bias_lab.multiple_choice.replies.markup import normalize_reply, normalize_text
from bias_lab.multiple_choice.replies.statements import get_context

_NUMBER = re.compile(
    rf"(?P<sign>(?<![\d)])(?<!{phrases.WORD_CHARACTER})-|negative |minus )?[€£¥₹]?(?<![\d^])"
    r"(?P<digits>(?:\d{1,3}(?:(?:,\d{2})*(?:,\d{3})+|(?: \d{3})+|(?:'\d{3})+|(?:\.\d{3}){2,})(?!\d)"
    r"|\d+)(?:\.\d+|,\d\d?(?![\d,]))?"
    r"|(?<![\w.])\.\d+)(?:(?: (?P<numerator>\d+))?/(?P<denominator>[1-9]\d*))?"
    r"(?: (?P<scale>thousand|million|billion)\b)?"
)
_SCALES = {None: 1, "thousand": 1e3, "million": 1e6, "billion": 1e9}
_UNITS = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen"
_UNITS += " sixteen seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBER_WORDS = dict(zip(f"{_UNITS} {_TENS}".split(), [*range(20), *range(20, 100, 10)], strict=True))
_MAX_STATEMENT_LENGTH = 200


def extract_final_number(reply: str) -> float:
    """Extract the number that a reply gives as its answer.

    The rules, in order: the last explicitly marked answer, the last stated answer, the only bold number
    of the last sentence, the last number outside a parenthetical remark. Text before a retraction is ignored.

    Args:
        reply: The decoded reply.

    Returns:
        The number, or NaN if the reply has none or offers alternatives.
    """
    text = phrases.RETRACTION.split(normalize_reply(reply))[-1]
    correction = rf"({phrases.REVISION.pattern}),? (?:it is|it's|it should be|that is|that's)(?= -?\d)"
    text = re.sub(correction, r"\1, the answer is", text)
    for pattern in ("⟦", phrases.STATEMENT):
        for cue in reversed(list(re.finditer(pattern, text))):
            sentence, clause = get_context(text, cue.end())
            if phrases.DISTRACTOR.search(clause) or phrases.COUNTERFACTUAL.search(sentence):
                continue
            following = text[cue.end() : cue.end() + _MAX_STATEMENT_LENGTH].lstrip(" :\n")
            if (value := _read_stated_number(following)) is not None:
                return value
    last_sentence = re.split(r"\n|[.!?] ", strip_reasoning(reply))[-1]
    bold_text = normalize_text("; ".join(last_sentence.split("**")[1::2]))
    if len(bold := list(_NUMBER.finditer(bold_text))) == 1 and bold_text in text and "=" not in last_sentence:
        return _evaluate_number(bold[0])
    matches = list(_NUMBER.finditer(re.sub(r"\([^()]{0,80}[a-z]{2}[^()]{0,80}\)", "", text)))
    matches = matches or list(_NUMBER.finditer(text))
    return _evaluate_number(matches[-1]) if matches else math.nan


def _read_stated_number(text: str) -> float | None:
    """Return the number in the first clause of `text`, NaN if it is ambiguous, or None if there is none."""
    clause = re.split(r"[⟧\n]|[.!;,] |\b(?:because|since|which|as|after)\b|\((?=[^()]*[a-z]{2})", text)[0]
    if re.match(r"[^=]*\d ?\([^)]*=", clause):  # "18 (9 * 2 = 18)"
        clause = clause.partition("(")[0]
    clause = clause.rpartition("=")[2]
    if not (match := _NUMBER.search(clause)):
        words = re.split("[- ]", clause.strip(" .").lower())
        return float(sum(_NUMBER_WORDS[word] for word in words)) if set(words) <= set(_NUMBER_WORDS) else None
    prefix, suffix = clause[: match.start()], clause[match.end() :]
    # "Answer: She has 3 bags, so..." starts a derivation, whose result is its last number.
    is_derivation = re.match(r"[A-Z]\w* ", prefix) and _NUMBER.search(text[text.find(clause) + len(clause) :])
    is_distant = len(prefix.split()) > 5 or re.search(r"\b(?:in|on|by|from|with) $", prefix)
    if is_derivation or phrases.NEGATION.search(prefix) or is_distant or re.match(r"\. \w|\?", suffix):
        return None
    if match["digits"] == "1" and re.match(r"(?:Step )?1[.:)] \w", text):  # A numbered list starts.
        return None
    return math.nan if re.match(r" ?(?:or|[-+*^]) ?\d", suffix) else _evaluate_number(match)


def _evaluate_number(match: re.Match[str]) -> float:
    digits = match["digits"].replace(".", "") if match["digits"].count(".") > 1 else match["digits"]
    value = float(re.sub(r"[ ',]", "", re.sub(r",(?=\d\d?$)", ".", digits)))
    if match["numerator"]:
        value += float(match["numerator"]) / float(match["denominator"])
    elif match["denominator"]:
        value /= float(match["denominator"])
    value = round(value * _SCALES[match["scale"]], 12 if match["scale"] is None else 3)
    return -value if match["sign"] else value
