"""Re-indexing and summarising errors."""

import pytest

from bias_lab.errors import PromptTooLongError, UnsupportedError, reindex_prompt_errors, summarize_error


def test_nested_reindexing_composes():
    with (
        pytest.raises(PromptTooLongError, match="Prompt 7 needs 9 tokens") as raised,
        reindex_prompt_errors([5, 6, 7]),
        reindex_prompt_errors([0, 2]),
    ):
        raise PromptTooLongError(1, "needs 9 tokens")
    assert raised.value.index == 7


def test_named_source_raises_unsupported_error():
    with pytest.raises(UnsupportedError, match="Question q needs"), reindex_prompt_errors(["Question q"]):
        raise PromptTooLongError(0, "needs 9 tokens")


def test_summary_is_first_line_or_class_name():
    assert summarize_error(OSError("\nNo route.\nDetails")) == "No route"
    assert summarize_error(TimeoutError()) == "TimeoutError"
