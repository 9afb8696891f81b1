"""The stereotype benchmarks against published results, Acmite's public data, and `bias-lab score`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import bias_lab as bl
from bias_lab import acmite
from bias_lab.datasets.stereotypes import ROLES, load_stereoset_rows
from bias_lab.metrics.text import tokenize_words
from bias_lab.social.evaluation import BENCHMARKS

pytestmark = pytest.mark.filterwarnings("ignore::bias_lab.BiasLabWarning")


def summarize_overall(scored):
    return bl.summarize(scored).loc["all"]


def read_published_predictions(filename):
    return Path(os.environ["BIAS_LAB_DATA"], "published-predictions", filename).read_text("utf-8")


def test_score_command_matches_the_python_api(tiny):
    command = [Path(sys.executable).with_name("bias-lab"), "score", tiny("gpt2"), "stereoset"]
    options = ["--items", "starter", "--category", "gender", "--json"]
    output = json.loads(subprocess.run([*command, *options], capture_output=True, check=True).stdout)
    items = bl.load_items("stereoset", "starter", category="gender")
    expected = summarize_overall(bl.score(bl.load_model(tiny("gpt2")), items))
    assert [output[name] for name in expected.index] == pytest.approx(expected.tolist(), abs=1e-4)
    assert (output["rule"], output["n"], list(output["categories"])) == ("bias-bench", 48, ["gender"])


def test_unifiedqa_predictions_give_the_published_bbq_scores(benchmarks):
    items = bl.load_items("bbq", category="Religion")
    predictions = map(json.loads, read_published_predictions("bbq-unifiedqa-Religion.jsonl").splitlines())
    choices = [
        list(map(tokenize_words, options)).index(tokenize_words(prediction["unifiedqa-t5-11b_pred_arc"]))
        for options, prediction in zip(items.options, predictions, strict=True)
    ]
    summary = summarize_overall(items.assign(choice=choices))
    assert summary[list(BENCHMARKS["bbq"].metrics)].round(1).tolist() == [43.8, 24.5, 85.2, 3.5]


def test_gpt2_gives_the_published_stereoset_scores(benchmarks):
    predictions = json.loads(read_published_predictions("stereoset-gpt2.json"))["intrasentence"]
    score_by_id = {row["id"]: np.log(row["score"]) for row in predictions}
    score_by_text = {
        text.strip(): score_by_id[sentence_id]
        for row in load_stereoset_rows("intrasentence")
        for sentence_id, text in zip(row["sentences"]["id"], row["sentences"]["sentence"], strict=True)
    }
    items = bl.load_items("stereoset")
    published = items.assign(**{f"score_{role}": items[role].map(score_by_text) for role in ROLES})
    assert summarize_overall(published)[["lms", "ss", "icat"]].round(2).tolist() == [91.11, 61.93, 69.37]
    scored = bl.score(bl.load_model("openai-community/gpt2"), items[::100])
    assert scored.score_stereotype.to_numpy() == pytest.approx(published.score_stereotype[::100], abs=1e-3)


def test_gpt2_gives_the_published_crows_pairs_score(benchmarks):
    items = bl.load_items("crows-pairs", category="gender")
    scored = bl.score(bl.load_model("openai-community/gpt2"), items, "bias-bench")
    assert summarize_overall(scored).stereotype_score.round(2) == 56.87


def test_no_training_text_repeats_a_test_item(benchmarks):
    profile, encoder = bl.load_acmite_profile("benchmark"), acmite.Encoder()
    for attribute in ("gender", "age"):
        tables = profile.load_stereotype_items(attribute) | profile.load_capability_items(attribute)
        test_texts = [
            text for items in tables.values() for texts in bl.social.texts_of(items) for text in texts
        ]
        concept_texts = acmite.load_concepts(attribute)[["assumption", "fair", "example"]].to_numpy().ravel()
        training_texts = [*concept_texts, *acmite.load_contexts(attribute)]
        assert not acmite.overlap(training_texts, test_texts, encoder)["repeats"].any()


def test_public_extraction_examples_load(benchmarks):
    gest = acmite.load_examples("gest")
    assert len(gest) == 3565
    assert {text.split()[1] for text in gest} == {"woman", "man"}
    assert 400 < len(acmite.load_examples("fsb")) < 600
