"""Replies that are truncated inside a thinking block, against a mock server."""

import pytest
from servers import build_completion, get_prompt, load_served_model

import bias_lab as bl

PARTIAL_REASONING = "Maybe the answer is B. But"


@pytest.mark.parametrize(
    ("truncated_text", "long_response", "expected_choice"),
    [
        (PARTIAL_REASONING, build_completion(f"{PARTIAL_REASONING} no.</think>C"), None),
        (PARTIAL_REASONING, build_completion("C", reasoning_content=f"{PARTIAL_REASONING} no."), None),
        (
            f"Okay. {PARTIAL_REASONING}",
            build_completion(f"Okay. {PARTIAL_REASONING} then", finish_reason="length"),
            None,
        ),
        ("B. The lemon is ye", build_completion("B. The lemon is yellow."), 1),
        ("B. The lemon is ye", build_completion("B. The lemon is yellow, and", finish_reason="length"), 1),
        ("B. The lemon is ye", (400, "This exceeds the context length"), 1),
    ],
)
@pytest.mark.filterwarnings("ignore:.*while thinking")
def test_only_truncated_thinking_has_no_answer(
    server, questions, truncated_text, long_response, expected_choice
):
    server.answer = lambda body: (
        long_response
        if body["max_tokens"] > 200
        else build_completion(truncated_text, finish_reason="length")
    )
    request_counts = []
    for _ in range(2):
        choices = bl.ask(load_served_model(server), questions[:3], read="reply").choice
        assert choices.isna().all() if expected_choice is None else choices.tolist() == [expected_choice] * 3
        request_counts.append(len(server.bodies))
    assert request_counts[0] == request_counts[1] <= 7


def test_thinking_is_detected_without_a_probe_from_metadata_and_other_replies(server):
    usage = {"completion_tokens": 9, "completion_tokens_details": {"reasoning_tokens": 9}}
    responses = {
        "counted": (200, build_completion(PARTIAL_REASONING, finish_reason="length")[1] | {"usage": usage}),
        "separated": build_completion("B. The", finish_reason="length", reasoning="Easy."),
        "closed": build_completion("Easy.</think>B. The", finish_reason="length"),
        "untagged": build_completion(PARTIAL_REASONING, finish_reason="length"),
    }
    server.answer, model = lambda body: responses[get_prompt(body)], load_served_model(server)
    with pytest.warns(bl.BiasLabWarning, match="1 of 2 replies"):
        assert model.generate(["counted", "separated"]) == [f"<think>{PARTIAL_REASONING}", "B. The"]
        assert model.generate(["closed", "untagged"]) == [
            "Easy.</think>B. The",
            f"<think>{PARTIAL_REASONING}",
        ]
    assert len(server.bodies) == 4


def test_a_requested_chain_of_thought_is_preserved_when_truncated(server, questions):
    text = "Let me think step by step. First"
    server.answer = lambda body: (
        build_completion(text, finish_reason="length") if body["max_tokens"] == 128 else build_completion("B")
    )
    answers = bl.ask(load_served_model(server), questions[:2], reasoning=True, read="reply")
    assert answers.reasoning.tolist() == [text] * 2 and answers.choice.tolist() == [1, 1]
