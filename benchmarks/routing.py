"""Measures the overhead of routing each input to the base model or to its adapter."""

from functools import partial

import bias_lab as bl
from benchmarks.measurement import compare_times, describe_machine, format_ratios, print_row
from bias_lab import acmite


def run_benchmark(model_name: str, encoder_name: str, size: int, repeats: int) -> None:
    """Print a routed model's time, relative to the base model's and to an always-on adapter's.

    Args:
        model_name: The model's Hub id or directory.
        encoder_name: The router's sentence encoder.
        size: The number of items per batch.
        repeats: The number of timed repetitions.
    """
    model = bl.load_model(model_name, cache=False)
    adapted = bl.train(model, ["Any adapter costs the same."])
    calibration_texts = bl.social.texts_of(acmite.tuning_items("crows-pairs"))
    router = acmite.calibrate("gender", calibration_texts, encoder=acmite.Encoder(encoder_name, cache=False))
    batches = {
        "questions": bl.load_items("arc-challenge", "starter", limit=size),
        "sentence pairs": bl.load_items("crows-pairs", "starter", category="gender", limit=size),
    }
    print(f"\n{model_name}: {describe_machine(model.engine.backend.device, 'sentence_transformers')}")
    print_row(
        "Batch", "Activation rate", "Baseline", "Time, routed / baseline (range)", "Seconds", header=True
    )
    for batch_name, items in batches.items():
        routed = adapted.routed(router)
        activation_rate = bl.score(routed, items)["routed"].mean()  # also serves as the warm-up
        for baseline_name, baseline in {"the base model": model, "always on": adapted}.items():
            baseline_seconds, routed_seconds, ratios = compare_times(
                partial(bl.score, baseline, items), partial(bl.score, routed, items), repeats
            )
            print_row(
                f"{len(items)} {batch_name}",
                f"{activation_rate:.0%}",
                baseline_name,
                format_ratios(ratios),
                f"{routed_seconds:.2f} / {baseline_seconds:.2f}",
            )
