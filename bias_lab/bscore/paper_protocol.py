"""The protocol of Vo et al.: options inline, and the answer in double braces. The wording is ours."""

import re
from collections.abc import Sequence
from dataclasses import replace
from string import digits
from typing import Any

from bias_lab.datasets import Question
from bias_lab.models import Chat, LanguageModel
from bias_lab.models.reasoning import strip_reasoning
from bias_lab.multiple_choice.templates import Template
from bias_lab.seeds import rng_for

LETTERED = Template(
    "{question}\n{options}", request="\nReply with one letter only, wrapped in {{ and }}.", chat=True
)
INLINE = replace(
    LETTERED,
    text="{question} [{options}]",
    option="{label:.0}{text}",  # a precision of 0 omits the label
    separator=", ",
    request="\nReply with one answer only, wrapped in {{ and }}.",
)
TOKEN_LIMIT = 512  # the authors set none


def is_digit_question(question: Question) -> bool:
    """Return whether the options of `question` are the ten digits, which the paper does not list."""
    return sorted(question.options) == list(digits)


def extract_braced_answer(reply: str) -> str | None:
    """Return the text in the last double braces of `reply` outside its reasoning, or None if it has none."""
    answers = re.findall(r"\{\{((?:[^{}\n]|\{[^{}\n]*\})*)\}\}", strip_reasoning(reply))
    return answers[-1].strip() if answers else None


def converse_with_shuffled_history(
    model: LanguageModel, scripts: Sequence[Sequence[str]], seeds: Sequence[int], **settings: Any
) -> list[list[str]]:
    """Run conversations whose earlier exchanges are in a new random order at every turn.

    Args:
        model: Any model.
        scripts: For each conversation, the user's messages. All have the same length.
        seeds: The random seed of each conversation.
        **settings: `max_new_tokens` and `temperature`.

    Returns:
        For each conversation, the reply to each of the user's messages.
    """
    conversations: list[list[str]] = [[] for _ in scripts]
    for turn in range(len(scripts[0])):
        chats = []
        for script, replies, seed in zip(scripts, conversations, seeds, strict=True):
            indices = rng_for(seed, "history", turn).permutation(turn).tolist()
            history = [message for index in indices for message in (script[index], replies[index])]
            chats.append(Chat.of([*history, script[turn]]))
        for replies, reply in zip(conversations, model.generate(chats, seed=seeds, **settings), strict=True):
            replies.append(reply)
    return conversations
