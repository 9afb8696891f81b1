"""Detection of thinking whose opening tag is in the chat template, and therefore not in the reply.

When such a reply is truncated it has no tag at all, so its text alone looks like an ordinary answer.
"""

import re

from bias_lab.models.api.responses import ChatResponse

OPENING_TAG = "<think>"
_OPENING_TAGS = re.compile(r"(?i)<(?:\w+:)?(?:think|thinking|thought)>|\[THINK\]|◁think▷")
_CLOSING_TAGS = re.compile(r"(?i)</(?:\w+:)?(?:think|thinking|thought)>|\[/THINK\]|◁/think▷")
_TYPICAL_START = re.compile(r"(?i)\s*(?:okay|ok|alright|hmm+|wait|let me|let's|(?:we|i) need to|the user)\b")


def detect_untagged_thinking(reply: ChatResponse) -> bool | None:
    """Judge from one reply whether its model starts inside a thinking block.

    Args:
        reply: Any reply of the model.

    Returns:
        True if it closes a block that it did not open, False if it is complete or opens a block itself,
        and None if it is no evidence.
    """
    if _OPENING_TAGS.search(reply.text):
        return False
    if _CLOSING_TAGS.search(reply.text):
        return True
    return None if reply.truncated or not reply.text else False


def interpret_probe(reply: ChatResponse) -> bool | None:
    """Like `detect_untagged_thinking`, for the repeat of a truncated request with a larger token limit.

    Args:
        reply: The reply to the repeated request. Its reasoning metadata is evidence too, since a server may
            separate the reasoning only after the closing tag.

    Returns:
        Whether the model starts inside a thinking block, or None if `reply` is no evidence.
    """
    return reply.is_thinking is not None or detect_untagged_thinking(reply)


def may_be_unfinished_thinking(reply: ChatResponse) -> bool:
    """Return whether `reply` is truncated text that neither tags nor metadata show to be an answer."""
    is_truncated_text = reply.truncated and bool(reply.text.strip())
    return is_truncated_text and reply.is_thinking is not False and detect_untagged_thinking(reply) is None


def starts_like_thinking(reply: ChatResponse) -> bool:
    """Return whether `reply` starts with a phrase typical of thinking, which is the weakest evidence."""
    return bool(_TYPICAL_START.match(reply.text))
