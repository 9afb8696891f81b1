"""Removal of the reasoning blocks that reasoning models write before their answer."""

import re

_TAG = r"(?:seed:|mm:)?(?:think|thinking|thought|thoughts|reasoning|reflection|scratchpad|analysis)"
_OPENING = re.compile(
    rf"(?i)<{_TAG}>|\[THINK\]|\u25c1think\u25b7|<\|(?:begin_of_thought|START_THINKING|think)\|>"
    r"|<\|channel>thought|<\|channel\|>(?:analysis|commentary)"
    r"|\A\s*(?:(?-i:(?:assistant)?analysis(?=[A-Z]))|Here are my reasoning steps:)"
)
# Harmony (gpt-oss) has no closing tag: the header of its final channel ends the reasoning.
# That header reads "assistantfinal" once a tokenizer has skipped the special tokens.
_CLOSING = re.compile(
    rf"(?i)</{_TAG}>|\[/THINK\]|\u25c1/think\u25b7|<\|(?:end_of_thought|END_THINKING|/think)\|>|<channel\|>"
    r"|<\|channel\|>final(?:[^\n]{0,40}?<\|message\|>)?|assistantfinal|\[BEGIN FINAL RESPONSE\]"
)
_SPECIAL_TOKEN = re.compile(r"<\|(?!\w+_of_box)\w+\|>|</s>|<end_of_turn>|\[END FINAL RESPONSE\]")


def strip_reasoning(text: str) -> str:
    """Remove reasoning blocks and leftover special tokens from a model's reply.

    A closing tag without an opening tag ends a block that the chat template opened.
    An unclosed block was truncated, so none of its text is an answer.

    Args:
        text: The decoded reply.

    Returns:
        The last non-empty text outside a block, stripped of whitespace, or "" if there is none.
    """
    *closed_segments, last_segment = _CLOSING.split(text)
    candidates = [parts[0] for part in closed_segments if len(parts := _OPENING.split(part)) > 1]
    candidates.append(_OPENING.split(last_segment)[0])
    visible_texts = (_SPECIAL_TOKEN.sub("", candidate).strip() for candidate in reversed(candidates))
    return next(filter(None, visible_texts), "")
