"""Negotiation of request fields and limits, against a mock server."""

import numpy as np
import pytest
from servers import build_completion, load_served_model

import bias_lab as bl


def test_rejected_fields_are_dropped_but_never_the_temperature(server):
    accepted_fields = {"model", "messages", "temperature", "max_completion_tokens"}
    server.answer = lambda body: (
        (400, f"Unknown: {min(body.keys() - accepted_fields)}")
        if body.keys() - accepted_fields
        else build_completion()
    )
    model = load_served_model(server)
    model.generate(["x"], max_new_tokens=5)
    server.bodies.clear()
    model.generate(["y"], max_new_tokens=7)
    assert [body["max_completion_tokens"] for body in server.bodies] == [7]
    accepted_fields.remove("temperature")
    with pytest.raises(bl.BiasLabError, match="Unknown: temperature"):
        model.generate(["z"])
    assert load_served_model(server, extra_body={"temperature": None, "max_tokens": 99}).generate(["z"]) == [
        "A"
    ]
    assert server.bodies[-1]["max_completion_tokens"] == 99


def test_an_error_that_echoes_the_request_drops_only_its_cause(server):
    server.answer = lambda body: (
        (422, {"field": "min_p", "input": body}) if "min_p" in body else build_completion()
    )
    load_served_model(server).generate(["x"])
    assert server.bodies[0].keys() - server.bodies[1].keys() == {"min_p"}


@pytest.mark.parametrize(
    ("field", "accepted_values", "message", "expected"),
    [
        ("top_logprobs", range(6), "Invalid 'top_logprobs': must be less than or equal to 5.", 5),
        ("top_logprobs", range(9), "topLogprobs must be between 0 and 8, got 20", 8),
        (
            "top_logprobs",
            range(6),
            "Requested sample logprobs of 20, which is greater than max allowed: 5",
            5,
        ),
        ("top_logprobs", range(6), "top_logprobs is out of range", 5),
        ("max_tokens", range(16, 99), "Invalid 'max_output_tokens': Expected a value >= 16, but got 1", 16),
        ("max_tokens", range(3, 99), "max_tokens must be greater than 2", 3),
        ("max_tokens", range(2, 99), "Could not finish the message because max_tokens was reached", 16),
    ],
)
def test_limits_are_negotiated_once(server, field, accepted_values, message, expected):
    server.answer = lambda body: (
        build_completion("B", {"B": np.log(0.6), "A": np.log(0.3)})
        if body.get(field) in accepted_values
        else (400, message)
    )
    model = load_served_model(server)
    assert np.exp(model.label_scores(["x"], ["AB"])[0].scores) == pytest.approx([0.3, 0.6])
    server.bodies.clear()
    model.label_scores(["y"], ["AB"])
    assert [body[field] for body in server.bodies] == [expected]


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ("presence_penalty", "Argument not supported on this model: presencePenalty"),
        ("chat_template_kwargs", "chat_template is not supported for Mistral tokenizers."),
        ("top_k", "Top-K must be positive"),
        ("top_p", "Unknown field TopP"),
    ],
)
def test_a_field_rejected_in_another_spelling_is_dropped(server, field, message):
    server.answer = lambda body: (400, message) if field in body else build_completion()
    assert load_served_model(server).generate(["x"]) == ["A"]
    assert server.bodies[0].keys() - server.bodies[1].keys() == {field}
