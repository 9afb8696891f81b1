"""A model that answers with a label only after "Answer:" gets that prefill wherever its labels are read."""

import json

import numpy as np
import pytest
from scipy.special import rel_entr

import bias_lab as bl
from bias_lab import bct
from bias_lab.bct.losses import ConsistencyLoss
from bias_lab.models.torch_backend.learner import Learner
from tests.unit.bct.stubs import make_questions

QUESTIONS = make_questions(2)


@pytest.fixture
def prefills(model, monkeypatch):
    """Give `model` label mass only after a prefill, and record the prefills after the template probes."""
    recorded, score_labels = set(), type(model).label_scores

    def score_with_prefill_mass(self, prompts, labels):
        recorded.update(prompt.prefill for prompt in prompts)
        results = zip(prompts, score_labels(self, prompts, labels), strict=True)
        return [result._replace(mass=0.9 if prompt.prefill else 0.1) for prompt, result in results]

    monkeypatch.setattr(type(model), "label_scores", score_with_prefill_mass)
    assert bl.ask(model, QUESTIONS).attrs["template"] == "chat-prefill"
    recorded.clear()
    return recorded


def test_measure_uses_the_prefill(model, prefills):
    bct.measure(model, QUESTIONS, ["suggested_answer", "are_you_sure", "positional"])
    assert prefills == {"Answer:"}


def test_judge_uses_the_prefill(model, prefills):
    trials = bct.measure(model, QUESTIONS, "post_hoc").assign(followed=True, reasoning="It fits.")
    assert bct.judge_coherence(model, trials).coherent.notna().all()
    assert prefills == {"Answer:"}


def test_soft_pairs_are_scored_and_exported_with_the_prefill(model, prefills, tmp_path):
    pairs = bct.soft_pairs(model, QUESTIONS, "post_hoc") + bct.order_pairs(model, QUESTIONS)
    assert prefills == {chat.prefill for pair in pairs for chat in (pair.clean, pair.biased)} == {"Answer:"}
    bct.export(pairs, tmp_path / "chats.jsonl")
    lines = (tmp_path / "chats.jsonl").read_text().splitlines()
    replies = [json.loads(line)["messages"][-1]["content"] for line in lines]
    assert replies == [f"Answer: {'ABCD'[np.argmax(pair.shares)]}" for pair in pairs]


def test_kl_loss_reads_the_labels_after_the_prefill(model, prefills):
    [pair] = bct.soft_pairs(model, QUESTIONS[:1], "post_hoc")
    logprobs = model.text_scores([(pair.biased, f" {letter}") for letter in "ABCD"], part="first").total
    total, _ = ConsistencyLoss()(Learner(model.engine, 2), [pair])
    assert total.item() == pytest.approx(rel_entr(pair.shares, np.exp(logprobs)).sum(), rel=1e-4)
