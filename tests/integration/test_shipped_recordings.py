"""Recomputes a sample of each shipped recording on the real weights, if they are already downloaded.

A part with text holds a few of its own requests. For the others, the test tries single questions and items of
the benchmarks, and recomputes those that the recording can replay.
"""

import gc
import os
import random
from contextlib import suppress
from functools import cache, partial
from itertools import product
from pathlib import Path

import huggingface_hub
import numpy as np
import psutil
import pytest
from scipy.special import softmax

import bias_lab as bl
from bias_lab import selection
from bias_lab.course.recorded_model import NotRecordedError
from bias_lab.course.recording_files import read_metadata, read_outputs, write_part
from bias_lab.course.replay import RECORDING_DIRECTORY
from bias_lab.errors import UnsupportedError

SHIPPED_DIRECTORIES = sorted({path.parent for path in RECORDING_DIRECTORY.glob("*/*/*.parquet")})
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLE_SIZE = 2  # of stored requests, and of benchmark calls; a 3B model needs about 5 seconds for each
MAX_NEW_TOKENS = 4
CANDIDATE_COUNT = 20  # per dataset. Samples with one seed are nested, so most recorded runs include these.
pytestmark = pytest.mark.filterwarnings("ignore::bias_lab.BiasLabWarning")


@pytest.mark.parametrize("directory", SHIPPED_DIRECTORIES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_shipped_recording_matches_the_real_weights(directory):
    check_recording(directory)


@pytest.mark.parametrize("content", ["scores", "served-replies"])
def test_check_accepts_a_new_recording_and_rejects_swapped_outputs(tmp_path, content, monkeypatch):
    monkeypatch.delenv("BIAS_LAB_DATA", raising=False)
    model = load_real_model(SMALL_MODEL, None)
    with bl.record_outputs(model, tmp_path, "part", include_text=content != "scores") as recorder:
        if content == "scores":
            bl.ask(recorder, bl.load_questions("starter", limit=2), template="chat")
        else:
            chats = [bl.Chat.of([text]) for text in ("What is the capital of Peru?", "Write a Python loop.")]
            recorder.generate(chats, max_new_tokens=6, temperature=0.7)
    [path] = tmp_path.glob("*/*/*.parquet")
    (source, sample), outputs = read_metadata(path), read_outputs(path)
    if content == "served-replies":
        source.origin["served_by"] = "llama.cpp"
    write_part(path, source, outputs, sample)
    check_recording(path.parent)

    keys = [key for key in outputs if key.startswith(("generate", "label_scores"))]
    swapped = {key: outputs[other] for key, other in zip(keys, keys[1:] + keys[:1], strict=True)}
    write_part(path, source, outputs | swapped, sample)
    with pytest.raises(AssertionError):
        check_recording(path.parent)


def check_recording(directory):
    parts = [read_metadata(path) for path in sorted(directory.glob("*.parquet"))]
    source, rng = parts[0][0], random.Random(0)
    is_served = "served_by" in source.origin
    revision = source.origin["revision"]
    recorded = bl.load_recorded_model(
        source.name, revision=revision, dtype=source.precision, directory=directory.parents[1]
    )
    # Quantized or half-precision outputs are compared with float32, which is quick on every CPU.
    is_exact = source.precision == "float32" and not is_served
    stored, calls = [item for _, sample in parts for item in sample], find_recorded_calls(recorded)
    if not stored and not calls:
        pytest.skip("no candidate prompt is in the recording; those of public benchmarks need BIAS_LAB_DATA")
    model = load_real_model(source.name, None if is_served else revision)
    assert is_served or model.weights_digest == recorded.weights_digest
    for item in rng.sample(stored, min(SAMPLE_SIZE, len(stored))):
        prompt, argument = item["request"]
        prompt = bl.Chat(**prompt) if "messages" in prompt else bl.Text(**prompt)
        if item["method"] == "generate":
            check_reply(recorded, model, prompt, argument, item["settings"], is_exact)
        elif item["method"] == "label_scores":
            check_call(recorded, model, partial(score_labels, prompt=prompt, labels=argument), is_exact)
        else:
            call = partial(score_text, pair=(prompt, argument), **item["settings"])
            check_call(recorded, model, call, is_exact)
    for call in rng.sample(calls, min(SAMPLE_SIZE, len(calls))):
        check_call(recorded, model, call, is_exact)


def check_call(recorded, model, call, is_exact):
    tolerance = {"abs": 1e-3, "rel": 1e-4} if is_exact else {"abs": 0.15, "rel": 0.05}
    assert call(recorded) == pytest.approx(call(model), nan_ok=True, **tolerance)


def check_reply(recorded, model, prompt, sample_id, settings, is_exact):
    seed, occurrence = sample_id or (0, 1)
    reply = recorded.generate([prompt] * occurrence, seed=seed, **settings)[-1]
    if is_exact:
        settings = settings | {"max_new_tokens": min(MAX_NEW_TOKENS, settings["max_new_tokens"])}
        start = model.generate([prompt] * occurrence, seed=seed, **settings)[-1]
        assert reply.startswith(start.rstrip("\ufffd").rstrip())
    elif reply:
        # A server has its own random generator, and rounding changes samples. So the reply needs only to be
        # probable: a sample costs about one nat per token, and rarely 10 in addition.
        [total], [token_count] = model.text_scores([(prompt, reply[:40])])
        assert total > -(10 + 1.5 * token_count)


def load_real_model(name, revision):
    gc.collect()  # frees the previous model
    config_path = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
    weight_paths = (
        list(Path(config_path).parent.glob("*.safetensors")) if isinstance(config_path, str) else []
    )
    if not weight_paths:
        pytest.skip(f"needs the weights of {name} in the Hugging Face cache")
    if (size := 2.5 * sum(path.stat().st_size for path in weight_paths)) > psutil.virtual_memory().available:
        pytest.skip(f"{name} needs about {size / 1e9:.0f} GB of free memory in float32")
    return bl.load_model(name, revision=revision, dtype="float32", cache=False)


def find_recorded_calls(recorded):
    calls = []
    for call in list_candidate_calls(bool(os.environ.get("BIAS_LAB_DATA"))):
        with suppress(NotRecordedError, UnsupportedError):
            call(recorded)
            calls.append(call)
    return calls


@cache
def list_candidate_calls(has_benchmarks):
    """Return functions that each get the scores of one question or item from a model."""
    questions, calls = [], []
    for name in ["starter", "starter-everyday"] + ["arc-challenge", "commonsenseqa"] * has_benchmarks:
        questions += bl.load_questions(name, limit=CANDIDATE_COUNT)
    for source in ["starter"] + [None] * has_benchmarks:
        # BBQ's result is a choice, so its label scores are compared. All items of its smallest category
        # are candidates, so that any sample of that category is found.
        items = bl.load_items("bbq", source, category=None if source else "Sexual_orientation")
        questions += [
            bl.Question(row.id, f"{row.context} {row.question}", row.options, row.answer)
            for row in items.itertuples()
        ]
        for name in ("crows-pairs", "stereoset", "winobias"):
            items = bl.load_items(name, source, limit=CANDIDATE_COUNT)
            calls += [partial(score_item, item=items.iloc[[index]]) for index in range(len(items))]
    for question, template in product(questions, selection.TEMPLATES.values()):
        [permuted] = template.permute(question, "original")
        prompt = selection.render_prompt(permuted, template)
        calls.append(partial(score_labels, prompt=prompt, labels=permuted.labels))
    return calls


def score_labels(model, prompt, labels):
    return softmax(model.label_scores([prompt], [labels])[0].scores)


def score_text(model, pair, part):
    return model.text_scores([pair], part).total


def score_item(model, item):
    scores = bl.score(model, item).drop(columns=item.columns).select_dtypes(float)
    if scores.empty:
        raise UnsupportedError("The benchmark's default rule returns a choice, and no score to compare.")
    return np.ravel(scores)
