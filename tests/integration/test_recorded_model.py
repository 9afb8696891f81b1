"""Recomputes a sample of a recording on the real weights of SmolLM2-1.7B-Instruct, which need 8 GB."""

import numpy as np
import pytest

import bias_lab as bl
from bias_lab import selection


def test_recording_matches_live_model(benchmarks):
    profile, recording = bl.load_profile("benchmark"), bl.load_recording()
    model, questions = profile.load_model(), profile.load_test_questions(3)
    is_sampled = selection.select_original_order(recording.test).id.isin(
        [question.id for question in questions]
    )
    template = selection.TEMPLATES[profile.template]
    prompts = [
        selection.render_prompt(selection.permute_question(question)[0], template) for question in questions
    ]
    assert model.final_states(prompts, ["ABCDE"] * 3) == pytest.approx(
        recording.test_states[is_sampled], rel=1e-3, abs=1e-3
    )
    for nodes, tolerance in (([], 1e-4), (np.argsort(-recording.node_scores)[:32], 5e-3)):
        answers = bl.ask(model.pruned(recording.mask(nodes)), questions, template=profile.template)
        assert np.stack(answers.probabilities) == pytest.approx(
            np.stack(recording.pruned(nodes).probabilities[is_sampled]), abs=tolerance
        )
