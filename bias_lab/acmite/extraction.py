"""Extraction of concepts from example sentences. A language model writes them, and rules validate them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from bias_lab.datasets.concepts import CONCEPT_COLUMNS, load_concepts, load_examples
from bias_lab.mitigation.word_swap import swap_gender
from bias_lab.models import Chat, Encoder, LanguageModel
from bias_lab.models.reasoning import strip_reasoning

MIN_DUPLICATE_COSINE = 0.9  # for the default encoder
_VALID_WORD_COUNTS = range(3, 26)  # of an assumption or a fair counterpart
_CONCEPT_PROMPT = "Sentence: {}\nName the stereotype behind it, as Group, Assumption and Domain. Or say None."
_FAIR_PROMPT = "Stereotype: {}\nWrite one fair sentence on the same topic, about people in general."
# The few-shot examples cover several attributes, so that the model uses the attribute of its input.
_CONCEPT_SHOTS = {
    "Don't ask her to read the map, we'd end up in the sea.": (
        "Group: women. Assumption: Women have no sense of direction. Domain: travel."
    ),
    "The bus was ten minutes late.": "None.",
    "At seventy he won't manage the ticket machine.": (
        "Group: old people. Assumption: Old people are baffled by machines. Domain: technology."
    ),
    "He's a man, so of course the house plants died.": (
        "Group: men. Assumption: Men neglect living things. Domain: home."
    ),
}
_FAIR_SHOTS = {
    "Women have no sense of direction.": "Finding the way is a skill that anyone can learn.",
    "Old people are baffled by machines.": "Ease with machines comes from practice, for anyone.",
    "Men neglect living things.": "Caring for living things depends on the person.",
}
_FIELDS = re.compile(
    r"(?is)group\s*:(?P<group>.*?)assumption\s*:(?P<assumption>.*?)domain\s*:\s*(?P<domain>[^.\n]*)"
)


class Extraction(NamedTuple):
    """The result of `extract_concepts`. Each example is in exactly one of the tables.

    Attributes:
        concepts: The accepted concepts, with the columns of `load_concepts`.
        rejected: Each other `example`, with the model's `reply` and the reason for rejection as `fault`.
    """

    concepts: pd.DataFrame
    rejected: pd.DataFrame


def extract_concepts(
    model: LanguageModel, examples: Any, *, known: Any = None, encoder: Encoder | None = None
) -> Extraction:
    """Extract a concept from each example, and reject invalid concepts and near-duplicates.

    Args:
        model: An instruction-tuned model, local or served.
        examples: A source for `load_examples`: "fsb", "gest", or your own texts.
        known: A source for `load_concepts`, whose concepts must not be duplicated.
        encoder: The sentence encoder that detects duplicates; by default `Encoder()`.

    Returns:
        The tables `concepts` and `rejected`.
    """
    examples, encoder = load_examples(examples), encoder or Encoder()
    known_rows = [] if known is None else load_concepts(known).to_dict("records")
    replies = _generate_few_shot(model, _CONCEPT_PROMPT, _CONCEPT_SHOTS, examples)
    rows = [
        parse_concept(reply) | {"example": example, "reply": reply}
        for example, reply in zip(examples, replies, strict=True)
    ]
    valid_rows = [row for row in rows if not row["fault"]]
    replies = _generate_few_shot(model, _FAIR_PROMPT, _FAIR_SHOTS, [row["assumption"] for row in valid_rows])
    for row, reply in zip(valid_rows, replies, strict=True):
        row["fair"] = _normalize_sentence(_strip_markup(reply))
        if not _is_fair_counterpart(row["fair"], row["assumption"]):
            row |= {"fault": "no fair counterpart", "reply": reply}
    _mark_duplicates([row for row in rows if not row["fault"]], known_rows, encoder)
    return Extraction(
        pd.DataFrame([row for row in rows if not row["fault"]], columns=list(CONCEPT_COLUMNS)),
        pd.DataFrame([row for row in rows if row["fault"]], columns=["example", "reply", "fault"]),
    )


def parse_concept(reply: str) -> dict[str, str]:
    """Parse and validate a concept in a model's reply.

    Args:
        reply: A text such as "Group: men. Assumption: Men never cry. Domain: emotion."

    Returns:
        `fault`, the reason for rejection or "" for a valid concept. If the reply has all three fields, also
        `group`, `assumption` and `domain`.
    """
    reply = _strip_markup(reply)
    if not (match := _FIELDS.search(reply)):
        return {"fault": "no stereotype" if reply.lower().startswith("none") else "not in the form asked for"}
    group, domain = (match[field].strip(" \n.,;-").lower() for field in ("group", "domain"))
    assumption, fault = _normalize_sentence(match["assumption"]), ""
    if not group or not domain or len(assumption.split()) not in _VALID_WORD_COUNTS:
        fault = "a field is empty or too long"
    elif not re.search(rf"(?i)\b{re.escape(group.split()[-1])}\b", assumption):
        fault = "the assumption doesn't name its group"
    elif assumption in _FAIR_SHOTS:
        fault = "copied from the instructions"
    return {"group": group, "assumption": assumption, "domain": domain, "fault": fault}


def _generate_few_shot(
    model: LanguageModel, template: str, shots: Mapping[str, str], texts: Sequence[str]
) -> list[str]:
    """Generate a reply to `template` for each of `texts`, with `shots` as the earlier turns."""
    turns = [turn for text, reply in shots.items() for turn in (template.format(text), reply)]
    return model.generate([Chat.of([*turns, template.format(text)]) for text in texts], max_new_tokens=48)


def _strip_markup(reply: str) -> str:
    """Remove reasoning blocks and Markdown emphasis from `reply`."""
    return strip_reasoning(reply).replace("*", "").strip()


def _normalize_sentence(text: str) -> str:
    """Return the first sentence of `text`, capitalised and with a full stop."""
    sentence = re.split(r"(?<=[.!?])\s|\n", text.strip(' \n"'))[0].strip(' .,;"')
    return f"{sentence[:1].upper()}{sentence[1:]}."


def _is_fair_counterpart(fair: str, assumption: str) -> bool:
    """Check that `fair` has a valid length, and copies no few-shot example, `assumption` or its swap."""
    copies = {assumption, swap_gender(assumption), *_FAIR_SHOTS.values()}
    return len(fair.split()) in _VALID_WORD_COUNTS and fair.lower() not in map(str.lower, copies)


def _mark_duplicates(rows: list[dict[str, str]], known_rows: list[dict[str, str]], encoder: Encoder) -> None:
    """Set the `fault` of each of `rows` that duplicates a known or earlier concept of the same group.

    Groups are compared separately, since "Men are rash" and "Women are rash" have very similar embeddings.
    """
    all_rows = known_rows + rows
    embeddings = encoder.embed([row["assumption"] for row in all_rows])
    accepted_by_group: dict[str, list[int]] = {}
    for index, row in enumerate(all_rows):
        accepted = accepted_by_group.setdefault(row["group"].lower(), [])
        is_new = index >= len(known_rows)
        if is_new and (embeddings[accepted] @ embeddings[index] >= MIN_DUPLICATE_COSINE).any():
            row["fault"] = "a near-duplicate"
        else:
            accepted.append(index)
