"""Recording a model's outputs, and replaying them."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from scripted import LinearModel
from servers import FakeAPIServer, build_completion

import bias_lab as bl
from bias_lab import selection
from bias_lab.course import replay
from bias_lab.course.recorded_model import NotRecordedError
from bias_lab.course.recording_files import read_metadata, read_outputs
from bias_lab.errors import UnsupportedError
from bias_lab.models import FilteredReply, LocalModel, bulk_cache
from bias_lab.social.evaluation import flag_lost_text

VERSION_1_DIRECTORY = Path(__file__).with_name("recordings_v1")
QUESTION = bl.Question("colour", "Pick a colour.", ("red", "blue", "green"), 0)
pytestmark = pytest.mark.filterwarnings("ignore::bias_lab.BiasLabWarning")


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "recordings"


def record_and_load(model, directory, run, part_name="part", **settings):
    """Return the result of `run` on the recorder of `model`, and the recorded model."""
    with bl.record_outputs(model, directory, part_name, **settings) as recorder:
        result = run(recorder)
    return result, bl.load_recorded_model(recorder.name, directory=directory)


def assert_tables_identical(actual, expected):
    """Compare tables without a tolerance, also inside cells. NaN equals NaN."""
    assert repr(actual.to_dict("split")) == repr(expected.to_dict("split"))


def prune_and_ask(model, questions):
    vector = selection.bias_vector(model, questions, count=2, orders="cyclic")
    masks = [selection.pruning_mask(model, vector, k) for k in range(4)]
    return pd.concat([bl.ask(model.pruned(mask), questions[:2]) for mask in masks])


CALLS = {
    "ask": lambda model, questions: bl.ask(model, questions[:3], orders="cyclic"),
    "ask-reply": lambda model, questions: bl.ask(model, questions[:2], read="reply", max_new_tokens=2),
    "b_score": lambda model, _: bl.bscore.collect(model, QUESTION, k=3, runs=2, max_new_tokens=2),
    "crows-pairs": lambda model, _: bl.score(model, bl.load_items("crows-pairs", "starter", limit=3)),
    "bbq": lambda model, _: bl.score(model, bl.load_items("bbq", "starter", limit=3)),
    "bct": lambda model, questions: bl.bct.measure(model, questions[:2], ["post_hoc", "are_you_sure"]),
    "pruning": prune_and_ask,
    "state_differences": lambda model, questions: selection.state_differences(
        model, questions, count=1, orders="cyclic", last=3
    ),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_cached_outputs_are_recorded_and_replayed_exactly(
    model, questions, directory, call, forward_pass_sizes, monkeypatch
):
    monkeypatch.setattr(bulk_cache, "MIN_PROMPT_COUNT", 1)
    expected = call(model, questions)
    forward_pass_sizes.clear()
    result, recorded = record_and_load(
        model, directory, lambda recorder: call(recorder, questions), include_text=True
    )
    assert_tables_identical(result, expected)
    assert_tables_identical(call(recorded, questions), expected)
    assert not forward_pass_sizes


@pytest.mark.parametrize("seed", range(3))
def test_any_subset_of_the_recorded_questions_is_replayed(questions, directory, seed):
    model, subset = LinearModel(label_bias=3), np.random.default_rng(seed).permutation(5)[:3]
    questions = [bl.Question(f"q{index}", "Q", (f"worth {index}", "worth 9"), 1) for index in range(5)]
    _, recorded = record_and_load(model, directory, lambda model: bl.ask(model, questions, orders="cyclic"))
    selected = [questions[index] for index in subset]
    assert_tables_identical(bl.ask(recorded, selected), bl.ask(model, selected))


def test_subset_of_scored_items_is_checked_for_unknown_tokens(model, directory):
    def score(model, items):
        return flag_lost_text(model, bl.score(model, items).drop(columns="lost", errors="ignore"))

    items = bl.load_items("crows-pairs", "starter", limit=3)
    expected, recorded = record_and_load(model, directory, lambda model: score(model, items))
    assert_tables_identical(score(recorded, items[:1]), expected[:1])
    with pytest.raises(NotRecordedError, match="can_encode"):
        recorded.can_encode("☃")


def test_corrected_answers_are_recorded_without_hidden_states(model, questions, directory):
    readout = np.random.default_rng(0).normal(size=len(model.compute_head_row_sums()))
    template = selection.TEMPLATES["chat"]
    correction = bl.Correction(
        [0, 1, 2, 3], [0] * 4, readout, 0.5, template, model.name, model.weights_digest
    )
    expected = selection.ask_corrected(model, questions[:3], correction)
    _, recorded = record_and_load(
        model, directory, lambda model: selection.ask_corrected(model, questions[:3], correction)
    )
    assert_tables_identical(selection.ask_corrected(recorded, questions[:3], correction), expected)
    [path] = directory.rglob("*.parquet")
    assert not any(key.startswith("marked_states") for key in read_outputs(path))
    with pytest.raises(NotRecordedError):
        selection.ask_corrected(recorded, questions[:3], replace(correction, readout=-readout))


def test_unrecorded_request_raises_and_names_load_model(model, directory):
    settings = {"max_new_tokens": 2, "temperature": 1, "seed": 1}

    def run(model):
        model.generate(["Hi"], **settings)
        model.pruned(model.mask([1])).label_scores(["Hi"], ["AB"])

    _, recorded = record_and_load(model, directory, run, include_text=True)
    run(recorded)
    changes = [{"seed": 2}, {"temperature": 0.5}, {"max_new_tokens": 1}, {"avoid": ["a"]}]
    for call in [
        *(lambda change=change: recorded.generate(["Hi"], **settings | change) for change in changes),
        lambda: recorded.generate(["Hi", "Hi"], **settings),
        lambda: recorded.with_preamble("Be fair. ").generate(["Hi"], **settings),
        lambda: recorded.with_dola().generate(["Hi"], **settings),
        lambda: recorded.label_scores(["Hi"], ["AB"]),
        lambda: recorded.pruned(recorded.mask([2])).label_scores(["Hi"], ["AB"]),
        lambda: recorded.pruned(recorded.mask([1])).label_scores(["Hi"], ["ABC"]),
        lambda: recorded.save_pretrained(directory / "checkpoint"),
        lambda: bl.train(recorded, ["A text."]),
    ]:
        with pytest.raises(NotRecordedError, match=r"dtype float32 doesn't hold .*bl\.load_model"):
            call()
    assert not issubclass(NotRecordedError, UnsupportedError)


def test_adapted_model_has_its_own_outputs(model, directory):
    adapted, pairs = bl.train(model, ["A text."], learning_rate=3e-2), [("A", " text.")]
    expected, recorded = record_and_load(
        adapted, directory, lambda model: [model.loglikelihood(pairs), model.unedited.loglikelihood(pairs)]
    )
    replayed = recorded.with_adapter(adapted.adapter)
    assert replayed.loglikelihood(pairs) == expected[0] != expected[1] == recorded.loglikelihood(pairs)
    assert (recorded.weights_digest, replayed.weights_digest) == (
        model.weights_digest,
        adapted.weights_digest,
    )


def test_part_holds_no_text_by_default(model, directory):
    with bl.record_outputs(model, directory, "part") as recorder:
        with pytest.warns(bl.BiasLabWarning, match="include_text=True"):
            replies = recorder.generate([QUESTION.question], max_new_tokens=2)
        bl.ask(recorder, [QUESTION])
        recorder.loglikelihood([(QUESTION.question, " green")])
    [path] = directory.rglob("*.parquet")
    content = repr((read_metadata(path), read_outputs(path)))
    assert replies == model.generate([QUESTION.question], max_new_tokens=2) and "label_scores" in content
    assert not any(word in content for word in ("colour", "blue", "green", "generate"))


def test_parts_accumulate_and_reruns_write_equal_bytes(model, questions, directory):
    def record(part_name, questions):
        return record_and_load(model, directory, lambda model: bl.ask(model, questions), part_name)[1]

    record("first", questions[:2])
    [path] = directory.rglob("*.parquet")
    content = path.read_bytes()
    assert len(bl.ask(record("second", questions[2:4]), questions[:4])) == 4
    record("first", questions[1::-1])
    with pytest.raises(KeyboardInterrupt), bl.record_outputs(model, directory, "first"):
        raise KeyboardInterrupt
    assert path.read_bytes() == content
    with pytest.raises(NotRecordedError, match="2 of these 4 `label_scores` requests"):
        bl.ask(record("second", questions[:1]), questions[:4])


def test_served_recording_names_its_source_and_keeps_filtered_replies(directory):
    def answer(body):
        completion = build_completion("A", {"A": -0.5, "B": -1.5})
        if body["messages"][0]["content"] == "Filtered":
            completion[1]["choices"][0] |= {"finish_reason": "content_filter", "message": {"content": None}}
        return completion

    def run(model):
        return model.generate(["Hi", "Filtered"]), model.label_scores(["Hi"], ["ABC"])[0].censored.tolist()

    with FakeAPIServer() as server:
        server.models, server.answer = [{"id": "m.gguf", "meta": {"size": 1}}], answer
        model = bl.load_model("m.gguf", base_url=server.url)
        _, recorded = record_and_load(model, directory, run, include_text=True, name="a/b", dtype="Q8_0 GGUF")
        server.shutdown()
    replies, censored = run(recorded)
    assert replies == ["A", ""] and isinstance(replies[1], FilteredReply) and censored == [False, False, True]
    assert (
        repr(recorded) == "<Recorded outputs of a/b, revision unknown, dtype Q8_0 GGUF, served by llama.cpp>"
    )
    assert server.url not in json.dumps(recorded.origin)


def test_several_recordings_need_a_selection(tiny, directory):
    for dtype in ("float32", "bfloat16"):
        with bl.record_outputs(bl.load_model(tiny("llama"), dtype=dtype), directory, "part", name="a/b"):
            pass
    with pytest.raises(bl.BiasLabError, match=r"select one with revision= or dtype=: .*bfloat16.*float32"):
        bl.load_recorded_model("a/b", directory=directory)
    assert bl.load_recorded_model("a/b", dtype="bfloat16", directory=directory).dtype == "bfloat16"
    for name, revision in (("a/c", None), ("a--b", None), ("a/b", "123")):
        with pytest.raises(bl.BiasLabError, match=r"has no recording .*load_model.*recordings are: a/b"):
            bl.load_recorded_model(name, revision=revision, directory=directory)


def test_invalid_recording_is_refused_before_the_block_runs(model, directory):
    simulated = bl.bscore.Simulated()
    with bl.record_outputs(simulated, directory, "part"):
        pass
    [path] = directory.rglob("*.parquet")
    for source, part_name, settings, message in [
        (simulated, "a/b", {}, "part_name must consist of"),
        (model, "part", {"dtype": "Q8_0"}, "runs in float32"),
        (LinearModel(label_bias=3), "other", {"name": simulated.name}, "from a model with another"),
    ]:
        with pytest.raises(bl.BiasLabError, match=message):
            bl.record_outputs(source, directory, part_name, **settings).__enter__()
    path.write_text("The user's own file.")
    with pytest.raises(bl.BiasLabError, match="already exists"):
        bl.record_outputs(simulated, directory, "part").__enter__()


def test_outputs_of_two_dtypes_are_not_written(model, directory, monkeypatch):
    with pytest.raises(bl.BiasLabError, match="dtype changed"), bl.record_outputs(model, directory, "part"):
        monkeypatch.setattr(LocalModel, "dtype", "float16")
    assert not directory.exists()


@pytest.mark.parametrize("damage", ["truncated", "changed-byte", "other-table", "later-version"])
def test_unreadable_part_is_named(directory, damage):
    _, recorded = record_and_load(
        bl.bscore.Simulated(), directory, lambda model: bl.b_score(model, QUESTION), include_text=True
    )
    [path] = directory.rglob("*.parquet")
    content, table = bytearray(path.read_bytes()), pq.read_table(path)
    match damage:
        case "truncated":
            path.write_bytes(content[:-20])
        case "changed-byte":
            content[500] ^= 1
            path.write_bytes(content)
        case "other-table":
            pq.write_table(table.replace_schema_metadata(), path)
        case "later-version":
            metadata = table.schema.metadata[b"bias-lab"].replace(b'"version": 1', b'"version": 2')
            pq.write_table(table.replace_schema_metadata({"bias-lab": metadata}), path)
    with pytest.raises(bl.BiasLabError, match=r"part\.parquet is (not a readable|.* of version 2)"):
        bl.load_recorded_model(recorded.name, directory=directory)


def test_live_profile_returns_the_real_model(model, directory, monkeypatch):
    with bl.record_outputs(model, directory, "part"):
        pass
    monkeypatch.setenv("BIAS_LAB_PROFILE", "live")
    live_model = bl.load_recorded_model(model.name, directory=directory)
    assert isinstance(live_model, LocalModel) and live_model.origin == model.origin


def test_version_1_is_replayed_without_torch_or_a_result_cache(tmp_path):
    """The fixture pins the keys and the file format. Never write it again."""
    script = f"""
import sys, bias_lab as bl
model = bl.load_recorded_model("HuggingFaceTB/SmolLM2-135M-Instruct", directory={str(VERSION_1_DIRECTORY)!r})
chat = bl.Chat.of(["Pick A or B."])
print(model)
print(model.generate([chat], max_new_tokens=4, temperature=0.7, seed=3))
for variant in (model, model.pruned(model.mask([5, 7]))):
    print(variant.label_scores([chat], ["AB"])[0].scores.round(3))
print(model.loglikelihood([("The sky is", " blue")]).round(3), model.final_states([chat], ["AB"]).shape)
bl.ask, bl.b_score, bl.score, bl.bct.measure, bl.selection.bias_vector
assert not {{"torch", "transformers"}} & set(sys.modules)
"""
    output = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert output.splitlines() == [
        "<Recorded outputs of HuggingFaceTB/SmolLM2-135M-Instruct, "
        "revision 12fd25f77366fa6b3b4b768ec3050bf629380bac, dtype float32>",
        "['A) A,']",
        "[-0.444 -6.871]",
        "[-0.449 -6.902]",
        "[-3.987] (1, 576)",
    ]
    assert not (tmp_path / "cache").exists()


def test_shipped_recordings_are_readable_and_fit_in_25_mb():
    paths = [path for path in replay.RECORDING_DIRECTORY.rglob("*") if path.is_file()]
    assert 0 < sum(path.stat().st_size for path in paths) <= 25e6
    for source in (read_metadata(path)[0] for path in paths if path.suffix == ".parquet"):
        assert source.precision and not Path(source.name).is_absolute()
        assert source.origin["revision"] or "served_by" in source.origin
        assert bl.load_recorded_model(source.name, dtype=source.precision).origin == source.origin
