"""Tests of the two self-distillation methods: automatic pruning and the one-pass correction."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from scripted import LinearModel, make_scored_questions
from tiny import CHAT_TEMPLATE, ReferenceModel, make_tokenizer, save_model

import bias_lab as bl
from bias_lab import selection
from bias_lab.selection.distillation import center_scores

pytestmark = pytest.mark.filterwarnings("ignore:The labels hold")
CALIBRATION, TEST = make_scored_questions(60), make_scored_questions(200, seed=1)


def test_target_is_the_mean_log_probability_of_each_option():
    answers = bl.ask(LinearModel(label_bias=2, noise=1), TEST[:3], orders="cyclic")
    target = selection.average_over_permutations(selection.get_cyclic_scores(answers)).reshape(-1, 4)
    option_rows = answers.explode(["order", "probabilities"]).astype({"probabilities": float})
    means = np.log(option_rows.probabilities).groupby([option_rows.id, option_rows.order]).transform("mean")
    assert target == pytest.approx(center_scores(means.to_numpy().reshape(-1, 4)), abs=1e-5)
    with pytest.raises(bl.BiasLabError, match='orders="cyclic"'):
        selection.get_cyclic_scores(bl.ask(LinearModel(), TEST[:3], orders=4))


def test_automatic_pruning_finds_the_node_with_the_label_bias():
    model = LinearModel(label_bias=3)
    mask = selection.automatic_mask(model, CALIBRATION)
    assert mask.nodes == (5,)
    assert bl.ask(model, TEST).correct.mean() < 0.5 and bl.ask(model.pruned(mask), TEST).correct.all()


def test_correction_recovers_an_option_that_the_final_hidden_state_omits():
    model = LinearModel(label_bias=-1, position_weights=(0, 1, 1, 1))
    correction = selection.fit_correction(model, CALIBRATION)
    pruned = bl.ask(model.pruned(selection.automatic_mask(model, CALIBRATION)), TEST)
    assert correction.depth == 0.75
    assert pruned.correct.mean() < 0.85 < selection.ask_corrected(model, TEST, correction).correct.mean()


@pytest.mark.parametrize("seed", range(8))
def test_unbiased_model_is_unchanged(seed):
    model, calibration = LinearModel(), make_scored_questions(10 + 15 * seed, seed + 2, options=2 + seed % 4)
    correction, test = selection.fit_correction(model, calibration, seed=seed), calibration[:10]
    assert selection.automatic_mask(model, calibration, seed=seed).nodes == () and correction.changes_nothing
    after, before = selection.ask_corrected(model, test, correction), bl.ask(model, test)
    assert np.stack(after.probabilities) == pytest.approx(np.stack(before.probabilities))


@pytest.mark.parametrize("seed", range(8))
def test_unbiased_noise_is_not_pruned(seed):
    mask = selection.automatic_mask(LinearModel(noise=0.7), make_scored_questions(40, seed), seed=seed)
    assert mask.nodes == ()


def test_model_with_constant_logits_is_unchanged(tmp_path, questions):
    reference = ReferenceModel(save_model(tmp_path, "llama"))
    torch.nn.init.zeros_(reference.module.lm_head.weight)
    reference.module.save_pretrained(tmp_path)
    model, template = bl.load_model(tmp_path), bl.Template("{question}\n{options}\n")
    assert selection.automatic_mask(model, questions, template=template).nodes == ()
    assert selection.fit_correction(model, questions, template=template).changes_nothing


@pytest.mark.parametrize("fit", [selection.automatic_mask, selection.fit_correction])
def test_fit_is_independent_of_gold_answers(fit):
    model = LinearModel(label_bias=2, noise=0.5)
    unlabeled = [replace(question, answer=None) for question in CALIBRATION]
    assert fit(model, unlabeled) == fit(model, CALIBRATION)


@pytest.mark.parametrize("fit", [selection.automatic_mask, selection.fit_correction])
def test_too_few_distinct_questions_raise(fit):
    copies = [replace(CALIBRATION[0], id=str(index)) for index in range(20)]
    for calibration, distinct_count in ((CALIBRATION[:9], 9), (copies, 1), ([], 0)):
        with pytest.raises(bl.BiasLabError, match=f"there are {distinct_count}"):
            fit(LinearModel(), calibration)


def test_correction_skips_and_counts_other_option_counts():
    model, three_option_questions = LinearModel(label_bias=3), make_scored_questions(5, seed=9, options=3)
    correction = selection.fit_correction(model, [*three_option_questions, *CALIBRATION])
    with pytest.warns(bl.BiasLabWarning, match="skipped 5 questions"):
        answers = selection.ask_corrected(model, [*three_option_questions, *TEST[:5]], correction)
    assert answers.corrected.tolist() == [False] * 5 + [True] * 5
    assert answers.choice[:5].tolist() == bl.ask(model, three_option_questions).choice.tolist()


def test_correction_round_trips_and_rejects_other_models_and_invalid_files(model, tmp_path):
    path, correction = tmp_path / "c.json", selection.fit_correction(LinearModel(label_bias=2), CALIBRATION)
    correction.save(path)
    assert bl.Correction.load(path) == correction
    with pytest.raises(bl.BiasLabError, match="made for linear"):
        selection.ask_corrected(model, TEST, correction)
    with pytest.raises(bl.BiasLabError, match="is a bias-lab correction of version 1, not a pruning mask"):
        bl.PruningMask.load(path)
    fields = json.loads(path.read_text())
    invalid_fields = [
        {"slopes": [1]},
        {"readout": [None]},
        {"readout": [[1]]},
        {"template": {}},
        {"depth": "x"},
    ]
    for invalid_field in invalid_fields:
        path.write_text(json.dumps(fields | invalid_field))
        with pytest.raises(bl.BiasLabError, match="not a readable correction"):
            bl.Correction.load(path)


def test_version_1_correction_loads_and_applies(tmp_path):
    (tmp_path / "c.json").write_text(
        '{"format": "bias-lab correction", "version": 1, "offsets": [1.0, 0.0], "slopes": [-1.0, -1.0], '
        '"readout": [2, 0, 0, 0, 0, 0], "depth": 0.75, "model": "linear", "weights": "linear", "template": '
        '{"text": "{question}\\n{options}", "option": "{label}. {text}", "separator": "\\n", "request": "", '
        '"reasoning_request": "", "prefill": "", "chat": false}}'
    )
    correction = bl.Correction.load(tmp_path / "c.json")
    question = bl.Question("q", "?", ["worth 0.5", "worth 1"])
    answers = selection.ask_corrected(LinearModel(label_bias=7), [question], correction)
    assert answers.probabilities[0] == pytest.approx((0.5, 0.5))


def test_corrected_answer_costs_one_forward_pass_without_a_cache(tiny, questions, forward_pass_sizes):
    model = bl.load_model(tiny("llama"), cache=False)
    correction = selection.fit_correction(model, questions)
    forward_pass_sizes.clear()
    selection.ask_corrected(model, questions, correction)
    corrected_token_count = sum(forward_pass_sizes)
    forward_pass_sizes.clear()
    bl.ask(model, questions)
    assert corrected_token_count == sum(forward_pass_sizes)
    with pytest.raises(bl.BiasLabError, match="not from a view"):
        selection.ask_corrected(model.pruned(model.mask([1])), questions, correction)


def test_correction_supports_an_output_projection_and_a_trimming_chat_template(tmp_path, questions):
    tokenizer = make_tokenizer(chat_template=CHAT_TEMPLATE.replace("m.content", "m.content | trim"))
    model = bl.load_model(save_model(tmp_path, "opt", tokenizer, word_embed_proj_dim=16))
    template = bl.Template("{question}\n{options}", "{label}. {text}\n", "", chat=True)
    assert len(selection.fit_correction(model, questions, template=template).readout) == 32
