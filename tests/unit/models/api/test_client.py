"""Caching, concurrency, prompt truncation and missing log-probabilities, against a mock server."""

import threading
import time

import numpy as np
import pytest
from servers import build_completion, get_prompt, load_served_model

import bias_lab as bl
from bias_lab.models import converse
from bias_lab.models.api.client import ChatRequest, NoLogprobsError
from bias_lab.models.cache import ResultCache, encode_text
from bias_lab.models.engine import CACHE_VERSION
from bias_lab.paths import get_cache_directory
from bias_lab.seeds import digest


def test_an_interrupted_run_resumes_from_the_cache(server):
    prompts = [f"{number:02}" for number in range(40)]
    server.answer = lambda body: (
        (402, "no credit") if get_prompt(body) == "20" else build_completion(get_prompt(body))
    )
    with pytest.raises(bl.BiasLabError, match="402"):
        load_served_model(server).generate(prompts)
    server.answer = lambda body: build_completion(get_prompt(body))
    assert load_served_model(server).generate(prompts) == prompts
    assert sorted(map(get_prompt, server.bodies)) == sorted([*prompts, "20"])


def test_requests_overlap_up_to_the_concurrency_limit(server):
    barrier, active_requests, active_counts = threading.Barrier(3, timeout=30), [], []

    def answer(body):
        active_requests.append(body)
        active_counts.append(len(active_requests))
        if len(server.bodies) > 1:
            barrier.wait()
        active_requests.pop()
        return build_completion()

    server.answer = answer
    load_served_model(server, concurrency=3).generate([str(number) for number in range(13)])
    assert max(active_counts) == 3


def test_samples_stay_distinct_in_the_cache_and_a_long_run_is_announced(server, capsys):
    server.answer = lambda body: build_completion(str(body["seed"]))
    first = load_served_model(server).generate(["x"] * 100, temperature=1)
    assert "100 requests" in capsys.readouterr().err
    assert load_served_model(server).generate(["x"] * 100, temperature=1) == first
    assert len(set(first)) == len(server.bodies) == 100 and not capsys.readouterr().err


@pytest.mark.parametrize("change", [{"meta": {"size": 2}}, {"root": "other"}, {"created": 1000}])
def test_other_weights_behind_the_same_name_miss_the_cache(server, change):
    for metadata in ({}, {"created": int(time.time()) + 5}, change):
        server.models = [{"id": "m"} | metadata]
        load_served_model(server).generate(["x"])
    assert len(server.bodies) == 2


@pytest.mark.parametrize("retained", ["the last tokens", "the last messages"])
def test_silent_prompt_truncation_is_detected(server, retained):
    def answer(body):
        sizes = np.cumsum([len(message["content"].split()) for message in reversed(body["messages"])])
        return build_completion(
            prompt_tokens=int(min(sizes[-1], 500) if "tokens" in retained else sizes[sizes <= 500][-1])
        )

    server.answer, script = answer, ["word " * 70] * 8
    assert converse(load_served_model(server), [script[:7]], [0]) == [["A"] * 7]
    with pytest.raises(bl.BiasLabError, match=r"Prompt 1 was cut to \d+ tokens"):
        converse(load_served_model(server), [["short"], script], [0, 1])


def test_one_empty_reply_does_not_stop_a_run(server):
    server.answer = lambda body: build_completion(get_prompt(body).strip("x"), finish_reason="length")
    assert load_served_model(server).generate(["long", "x", "b"]) == ["long", "", "b"]
    assert converse(load_served_model(server), [["long", "xx"]], [0], max_new_tokens=3) == [["long", ""]]


@pytest.mark.parametrize(
    "reply",
    [
        build_completion(),
        (400, "Logprobs is not enabled for this model"),
        (400, "logprobs are off"),
        (403, "no logprobs for you"),
    ],
)
def test_missing_probabilities_are_an_error(server, questions, reply):
    server.answer = lambda body: reply
    with pytest.raises(bl.BiasLabError, match="no log-probabilities"):
        bl.ask(load_served_model(server), questions)
    assert len(server.bodies) == 1


def test_records_of_the_previous_cache_version_are_not_reused(server):
    request = ChatRequest([{"role": "user", "content": "x"}], {"max_tokens": 64, "temperature": 0.0})
    key = digest(digest(CACHE_VERSION, server.url, "m", None, {}, {}), request)
    ResultCache(get_cache_directory()).store({key: {"reply": encode_text('["", []]')}})
    assert load_served_model(server).generate(["x"]) == ["A"]


def test_a_capitalized_logprobs_error_lets_callers_fall_back_to_replies(server):
    server.answer = lambda body: (
        (400, "Logprobs is not enabled") if "logprobs" in body else build_completion()
    )
    model = load_served_model(server)
    with pytest.raises(NoLogprobsError):
        model.label_scores(["x"], ["AB"])
    assert model.generate(["x"]) == ["A"]
