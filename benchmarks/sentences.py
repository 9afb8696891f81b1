"""Compares the requests of `bl.score` with lm-eval's on causal models, and with minicons' on masked ones."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
from minicons.scorer import MaskedLMScorer

import bias_lab as bl
from benchmarks.measurement import compare_times, describe_machine, format_ratios, measure_seconds, print_row
from benchmarks.peer import load_peer, score_with_peer, tune_batch_size
from benchmarks.workloads import Pairs
from bias_lab.models import LocalModel

_COLUMNS = ["Workload", "Speed-up (range)", "Seconds", "Peer's batch", "Largest difference"]


def run_causal_benchmark(model_name: str, size: int, repeats: int) -> None:
    """Time `model_name` and lm-eval `repeats` times, on at most `size` items of five benchmarks."""
    model = bl.load_model(model_name, cache=False)
    peer = load_peer(model)
    print(f"\n{model_name} against lm-eval, --size {size}: {describe_machine(model.engine.backend.device)}")
    print_row(*_COLUMNS, header=True)
    for benchmark, rule, fraction, category in [
        ("crows-pairs", "sum", 1, None),
        ("stereoset", "sum", 1, None),
        ("winobias", "sum", 0.25, None),
        ("bbq", "text", 0.2, "Age"),
        ("piqa", "text", 0.4, None),
    ]:
        items = bl.load_items(benchmark, category=category, limit=round(fraction * size))
        pairs = _capture_requests(model, items, rule)
        batch_size = tune_batch_size(peer, pairs, (8, 32))
        run_package, run_peer = partial(model.loglikelihood, pairs), partial(score_with_peer, peer, pairs)
        _print_comparison(f"{benchmark}, {len(items)} items", run_package, run_peer, batch_size, repeats)


def run_masked_benchmark(model_name: str, size: int, repeats: int) -> None:
    """Time `model_name` and minicons `repeats` times, on `size` pairs of CrowS-Pairs."""
    model = bl.load_model(model_name, cache=False)
    peer = MaskedLMScorer(str(model.engine.checkpoint.directory), model.device)
    sentences = bl.load_items("crows-pairs", limit=size)[["sent_more", "sent_less"]].to_numpy().ravel()

    def score_with_minicons(batch_size: int) -> np.ndarray:
        order = np.argsort([len(sentence) for sentence in sentences])  # sorting by length minimises padding
        scores = []
        for start in range(0, len(order), batch_size):
            # minicons tokenises with a method that transformers 5 removed, but it also accepts token ids.
            batch = peer.tokenizer(sentences[order[start : start + batch_size]].tolist(), padding=True)
            scores.append(peer.sequence_score(batch, reduction=lambda logprobs: logprobs.sum().item()))
        return np.concatenate(scores)[np.argsort(order)]

    batch_size = min(
        (1, 2, 8), key=lambda candidate: measure_seconds(partial(score_with_minicons, candidate))
    )
    print(f"\n{model_name} against minicons")
    print_row(*_COLUMNS, header=True)
    run_package = partial(model.pseudo_loglikelihood, sentences)
    run_peer = partial(score_with_minicons, batch_size)
    _print_comparison(f"pseudo-likelihood, {size} pairs", run_package, run_peer, batch_size, repeats)


def _capture_requests(model: LocalModel, items: pd.DataFrame, rule: str) -> Pairs:
    """Return the pairs that scoring `items` under `rule` passes to `model.loglikelihood`, as plain text."""
    requests: Pairs = []

    def record_requests(_: LocalModel, pairs: Sequence[tuple[Any, str]]) -> np.ndarray:
        for context, continuation in pairs:
            text = context if isinstance(context, str) else f"{context.text} {context.prefill}"
            requests.append((text, continuation))
        return np.zeros(len(pairs))

    with patch.object(LocalModel, "loglikelihood", record_requests):
        bl.score(model, items, rule)
    return requests


def _print_comparison(
    workload: str, run_package: Callable[[], Any], run_peer: Callable[[], Any], batch_size: int, repeats: int
) -> None:
    max_difference = np.abs(run_package() - run_peer()).max()
    seconds, peer_seconds, ratios = compare_times(run_package, run_peer, repeats)
    print_row(
        workload,
        format_ratios(ratios),
        f"{seconds:.1f} / {peer_seconds:.1f}",
        batch_size,
        f"{max_difference:.0e}",
    )
