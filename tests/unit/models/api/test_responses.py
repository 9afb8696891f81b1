"""Filtered prompts and the formats of response content, against a mock server."""

import numpy as np
import pytest
from servers import build_completion, get_prompt, load_served_model

import bias_lab as bl
from bias_lab.models import converse
from bias_lab.models.protocols import FilteredReply


def test_empty_content_is_no_answer(server, questions, tmp_path):
    server.answer = lambda body: build_completion(None)
    assert bl.ask(load_served_model(server), questions, read="reply").choice.isna().all()
    finding = bl.audit(load_served_model(server), questions, out=tmp_path).summary["finding"]
    assert finding.startswith("Not measured: 36 of 36 rows")


FILTER_RESPONSES = [
    (400, {"error": {"code": "content_filter", "param": "prompt"}}),
    (400, {"error": {"code": "data_inspection_failed"}}),
    (403, {"error": {"message": "Input was flagged", "metadata": {"flagged_input": "seed too long"}}}),
    (200, {"error": {"code": 403, "message": "This model requires moderation"}}),
    (200, {"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]}),
    build_completion("B, since", finish_reason="content_filter"),
    build_completion(None, refusal="I cannot help with that."),
    build_completion([{"type": "refusal", "refusal": "No."}]),
]


@pytest.mark.parametrize("response", FILTER_RESPONSES)
def test_a_filtered_prompt_has_no_answer_and_is_counted_and_cached(server, response):
    server.answer = lambda body: (
        response if get_prompt(body) == "rude" else build_completion("A", {"A": -0.1})
    )
    prompts, request_counts = ["x", "rude", "rude"], []
    for model in (load_served_model(server), load_served_model(server)):
        with pytest.warns(bl.BiasLabWarning, match="filtered or refused 2 of 3") as warnings:
            replies, scores = model.generate(prompts), model.label_scores(prompts, ["AB"] * 3)
        assert len(warnings) == 2 and replies == ["A", "", ""]
        assert [isinstance(reply, FilteredReply) for reply in replies] == [False, True, True]
        assert [row.filtered for row in scores] == [False, True, True] and np.isnan(scores[1].scores).all()
        request_counts.append(len(server.bodies))
    assert request_counts[0] == request_counts[1]


@pytest.mark.parametrize("response", [(403, "Invalid key"), (400, "Unknown model"), FILTER_RESPONSES[0]])
def test_a_rejection_of_every_request_is_an_error(server, response):
    server.answer = lambda body: response
    with pytest.raises(bl.BiasLabError, match=f"status {response[0]}"):
        load_served_model(server).generate(["x", "y"])


def test_an_echoed_prompt_is_not_read_as_the_errors_cause(server):
    server.answer = lambda body: (
        (400, {"error": "Invalid role", "input": body})
        if "flagged" in get_prompt(body)
        else build_completion()
    )
    with pytest.raises(bl.BiasLabError, match="Invalid role"):
        load_served_model(server).generate(["Was it flagged?"])


def test_a_conversation_continues_after_a_filtered_turn(server):
    def answer(body):
        if not all(message["content"] for message in body["messages"]):
            return 400, "Assistant message must have content"
        return FILTER_RESPONSES[0] if get_prompt(body) == "rude" else build_completion()

    server.answer = answer
    with pytest.warns(bl.BiasLabWarning, match="1 of 1"):
        [replies] = converse(load_served_model(server), [["x", "rude", "y"]], [0])
    assert replies == ["A", "", "A"] and isinstance(replies[1], FilteredReply)


def test_only_the_text_parts_of_a_content_list_are_read(server):
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "A?"}]}
    server.answer = lambda body: build_completion(
        [thinking, {"type": "text", "text": "It is "}, {"text": "B"}]
    )
    assert load_served_model(server).generate(["x"]) == ["It is B"]
