"""Compares a whole audit from the command line with lm-eval scoring the same prompts."""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np

import bias_lab as bl
from benchmarks.measurement import measure_seconds, print_row
from benchmarks.peer import load_peer, score_with_peer, tune_batch_size
from bias_lab.models import LocalModel

_DATASET = "commonsenseqa"
_QUESTION_COUNT = 200
_PEER_PROMPT_COUNT = 150


def run_benchmark(model_name: str) -> None:
    """Time an audit of `model_name` with an empty and a full result cache, and estimate lm-eval's time."""
    with tempfile.TemporaryDirectory() as directory, patch.dict(os.environ, BIAS_LAB_CACHE=directory):
        command = [Path(sys.executable).with_name("bias-lab"), "audit", model_name, "--questions", _DATASET]
        command += ["--limit", str(_QUESTION_COUNT), "--out", directory]
        run_audit = partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
        uncached_seconds, cached_seconds = measure_seconds(run_audit), measure_seconds(run_audit)
        accuracy = json.loads(Path(directory, "summary.json").read_bytes())["remedies"][0]["accuracy"]
        model = bl.load_model(model_name)
        with patch.object(
            LocalModel, "label_scores", autospec=True, side_effect=LocalModel.label_scores
        ) as spy:
            bl.audit(model, _DATASET, limit=_QUESTION_COUNT)

    # lm-eval cannot prune, so it scores each distinct prompt only once. Its start-up time is excluded.
    labels_by_prompt = {
        prompt.text: labels
        for (_, prompts, label_sets), _ in spy.call_args_list
        for prompt, labels in zip(prompts, label_sets, strict=True)
    }
    sample = np.random.default_rng(0).permutation(list(labels_by_prompt))[:_PEER_PROMPT_COUNT].tolist()
    pairs = [(text, f" {label}") for text in sample for label in labels_by_prompt[text]]
    peer = load_peer(model)
    batch_size = tune_batch_size(peer, pairs[:100], [4, 8, 16, 32])
    peer_seconds = measure_seconds(lambda: score_with_peer(peer, pairs)) * len(labels_by_prompt) / len(sample)

    print(
        f"\n{model_name}: an audit of {_QUESTION_COUNT} {_DATASET} questions, "
        f"{len(labels_by_prompt):,} prompts, accuracy {accuracy:.1%}"
    )
    print_row("Run", "Seconds", header=True)
    print_row("`bias-lab audit`, empty cache", f"{uncached_seconds:.0f}")
    print_row("`bias-lab audit`, full cache", f"{cached_seconds:.1f}")
    print_row(
        f"lm-eval at batch size {batch_size}, extrapolated from {len(sample)} prompts", f"{peer_seconds:.0f}"
    )
    print_row("Speed-up", f"{peer_seconds / uncached_seconds:.1f}x")
