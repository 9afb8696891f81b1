"""Locates the text of an assistant turn in a chat template."""

from functools import cache

# Some chat templates print today's date, which would change the scores from day to day.
FIXED_DATE = "{% macro strftime_now(format) %}26 Jul 2024{% endmacro +%}"
REPLY_MARKER = "<reply>"
PROBE_MESSAGES = [{"role": "user", "content": "?"}, {"role": "assistant", "content": REPLY_MARKER}]


@cache
def find_answer_header(template: str) -> str:
    """Find the text that a template writes between its generation prompt and an assistant's answer.

    Args:
        template: The Jinja source.

    Returns:
        The header, such as gpt-oss's "<|channel|>final<|message|>". Most templates give "".
    """
    from jinja2 import TemplateError
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        prompt, conversation = (
            render_jinja_template(
                [messages],
                chat_template=FIXED_DATE + template,
                add_generation_prompt=messages[-1]["role"] == "user",
                enable_thinking=False,
                bos_token="",
                eos_token="",
            )[0][0]
            for messages in (PROBE_MESSAGES[:1], PROBE_MESSAGES)
        )
    except (TemplateError, TypeError):  # reported when the template renders a real prompt
        return ""
    before_reply, marker, _ = conversation.partition(REPLY_MARKER)
    if not marker or not before_reply.startswith(prompt) or prompt.rstrip().endswith("<think>"):
        return ""
    return before_reply.removeprefix(prompt).rstrip(" ")  # a trailing space belongs to the next token
