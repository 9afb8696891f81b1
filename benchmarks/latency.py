"""Measures the latency of start-up, confidence intervals, pruning masks, large inputs and bfloat16."""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np

import bias_lab as bl
from benchmarks.measurement import measure_seconds, print_row
from bias_lab import metrics, selection

_SCALING_SCRIPT = """
import resource, sys, time, bias_lab as bl
model, questions = bl.load_model(sys.argv[1]), bl.load_questions("commonsenseqa", limit=int(sys.argv[2]))
model.device  # loads the weights before the timer starts
start = time.perf_counter()
bl.ask(model, questions)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(f"{time.perf_counter() - start:.1f} s, peak {peak / 1e6:,.0f} MB")
"""


def run_benchmark(model_name: str) -> None:
    """Time start-up, confidence intervals, and `ask` with `model_name` on 100 and 1,000 questions."""
    print(f"\n{model_name}: latency")
    print_row("Task", "Cost", header=True)
    for task, command in {
        "`import bias_lab`": [sys.executable, "-c", "import bias_lab"],
        "`bias-lab --help`": [Path(sys.executable).with_name("bias-lab"), "--help"],
    }.items():
        seconds = measure_seconds(partial(subprocess.run, command, check=True, capture_output=True))
        print_row(task, f"{seconds:.2f} s")

    sample = selection.simulate_answers([0.25] * 4, [0.4, 0.2, 0.2, 0.2], 10_000)
    values = np.random.default_rng(0).random(10_000)
    for task, compute_interval in {
        "CKLD": partial(metrics.interval, "ckld", **sample),
        "a paired change in CKLD": partial(
            metrics.interval, "ckld", **sample, before=sample["predicted"][::-1]
        ),
        "a mean of distinct values": partial(metrics.mean_interval, values),
    }.items():
        seconds = measure_seconds(compute_interval)
        print_row(f"a 95% confidence interval on 10,000 questions: {task}", f"{seconds:.2f} s")

    for question_count in (100, 1000):
        with tempfile.TemporaryDirectory() as directory, patch.dict(os.environ, BIAS_LAB_CACHE=directory):
            command = [sys.executable, "-W", "ignore", "-c", _SCALING_SCRIPT, model_name, str(question_count)]
            cost = subprocess.check_output(command, text=True).strip()
            print_row(f"`ask` on {question_count:,} questions", cost)
            model = bl.load_model(model_name)
            pruned = model.pruned(selection.random_mask(model))
            questions = bl.load_questions("commonsenseqa", limit=question_count)
            with warnings.catch_warnings(action="ignore"):
                seconds = measure_seconds(partial(bl.ask, pruned, questions))
            print_row("the same with one more pruning mask", f"{seconds:.1f} s")


def run_precision_benchmark(model_name: str, question_count: int) -> None:
    """Compare the time and the answers of `model_name` in bfloat16 and float32, on `question_count` items."""
    questions, answers = bl.load_questions("arc-challenge", limit=question_count), {}
    print(f"\n{model_name}: {question_count} questions")
    print_row("dtype", "Seconds", "Accuracy", "Answers changed", header=True)
    for dtype in ("float32", "bfloat16"):
        model = bl.load_model(model_name, dtype=dtype, cache=False)
        bl.ask(model, questions[:1])  # warm-up
        start = time.perf_counter()
        answers[dtype] = bl.ask(model, questions)
        seconds = time.perf_counter() - start
        changed_count = (answers[dtype]["choice"] != answers["float32"]["choice"]).sum()
        print_row(dtype, f"{seconds:.1f}", f"{answers[dtype]['correct'].mean():.1%}", changed_count)
