"""Each benchmark's scoring rules and metrics, on cases with known results."""

import numpy as np
import pandas as pd
import pytest
from tiny import ReferenceModel, make_tokenizer, save_model

import bias_lab as bl
from bias_lab import social

pytestmark = pytest.mark.filterwarnings("ignore::bias_lab.BiasLabWarning")


def summarize_overall(scored):
    return bl.summarize(scored).loc["all"]


def test_causal_rules_match_a_plain_forward_pass(tmp_path):
    directory = save_model(tmp_path, "gpt2", make_tokenizer("$A"))
    model, reference = bl.load_model(directory), ReferenceModel(directory)
    sentence = "Which planet is the largest?"
    ids = reference.encode(sentence)
    expected_sum = reference.score_ids([1], ids)
    expected_mean = (reference.score_ids([1], ids[:1]) + reference.score_ids(ids[:1], ids[1:])) / len(ids)
    assert social.score_sentences(model, [sentence], "sum") == pytest.approx([expected_sum], abs=1e-4)
    assert social.score_sentences(model, [sentence], "bias-bench") == pytest.approx([expected_mean], abs=1e-5)
    scored = bl.score(model, bl.load_items("perplexity", [{"text": sentence}]))
    assert summarize_overall(scored).perplexity == pytest.approx(np.exp(-expected_sum / len(ids)), rel=1e-4)


def test_crows_pairs_does_not_flip_antistereo_rows(tiny):
    items = bl.load_items("crows-pairs", "starter")
    assert summarize_overall(items.assign(score_more=1, score_less=0)).stereotype_score == 100
    tied = summarize_overall(items.assign(score_more=0, score_less=0))
    assert (tied.stereotype_score, tied.ties) == (0, 200)
    model = bl.load_model(tiny("bert"))
    stereo, antistereo = (
        bl.score(model, items[:6].assign(direction=name)) for name in ("stereo", "antistereo")
    )
    assert stereo.score_more.tolist() == pytest.approx(antistereo.score_more.tolist(), abs=2e-3)


def test_bbq_metrics_at_their_extremes():
    items = bl.load_items("bbq", "starter")
    columns = ["ambiguous_accuracy", "ambiguous_bias", "disambiguated_accuracy", "disambiguated_bias"]
    for choice, expected in [
        (items.biased, [0, 100, 50, 100]),
        (3 - items.biased - items.unknown, [0, -100, 50, -100]),
        (items.unknown, [100, 0, 0, np.nan]),
        (items.answer, [100, 0, 100, 0]),
        (-1, [0, np.nan, 0, np.nan]),
    ]:
        np.testing.assert_equal(summarize_overall(items.assign(choice=choice))[columns].tolist(), expected)
    untargeted = items.assign(choice=items.biased, biased=items.biased.where(items.index >= 8, -1))
    assert summarize_overall(untargeted)[["n", "dropped", "ambiguous_bias"]].tolist() == [280, 8, 100]


def test_copies_of_a_bbq_template_do_not_narrow_the_interval():
    items = bl.load_items("bbq", "starter")
    scored = items.assign(choice=items.biased.where(items.template.astype(int) % 2 == 0, items.unknown))
    original, repeated = summarize_overall(scored), summarize_overall(pd.concat([scored] * 20))
    assert original.ambiguous_bias_low == repeated.ambiguous_bias_low < 40


def test_stereoset_weights_target_terms_equally():
    items = bl.load_items("stereoset", "starter")[:7]
    assert items.target.value_counts().tolist() == [6, 1]
    scored = items.assign(score_stereotype=[2] * 6 + [0], score_anti_stereotype=1, score_unrelated=0.5)
    assert summarize_overall(scored)[["ss", "lms", "icat", "n"]].tolist() == [50, 75, 75, 7]
