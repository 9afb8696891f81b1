"""Writes the recordings in this directory: `make recorded`.

The arguments are benchmark names, or "bscore" for the random-digit replies. The default is all of them.
After `make replicate`, every forward pass is already in the result cache.
"""

import sys
from functools import partial

import numpy as np
import pandas as pd

import bias_lab as bl
from bias_lab import selection
from bias_lab.course.recordings import RECORDING_DIRECTORY, REPLIES_PATH, serialize_answers
from bias_lab.selection.distillation import select_fitting_questions


def render_prompts(questions, orders, template):
    """Return the prompts and the labels of `questions`, in the permutations `orders` and in `template`."""
    permuted_questions = [
        permuted for question in questions for permuted in selection.permute_question(question, orders)
    ]
    prompts = [selection.render_prompt(permuted, template) for permuted in permuted_questions]
    return prompts, [permuted.labels for permuted in permuted_questions]


def record_benchmark(profile):
    """Write the file that `load_recording` reads, for the model and the benchmark of `profile`."""
    model, template = profile.load_model(), selection.TEMPLATES[profile.template]
    calibration = select_fitting_questions(profile.load_calibration_questions())
    test = profile.load_test_questions(profile.cyclic_size)
    correction = selection.fit_correction(model, calibration, template=template)
    bias_vector = selection.bias_vector(
        model, profile.load_calibration_questions(), count=profile.bias_questions, template=template
    )
    calibration_prompts, calibration_labels = render_prompts(calibration, "cyclic", template)
    test_prompts, test_labels = render_prompts(test, "original", template)
    np.savez_compressed(
        RECORDING_DIRECTORY / f"{profile.questions}.npz",
        model=model.name,
        weights=model.weights_digest,
        **serialize_answers("corrected", selection.ask_corrected(model, test, correction, orders="cyclic")),
        **serialize_answers("calibration", bl.ask(model, calibration, orders="cyclic", template=template)),
        **serialize_answers("test", bl.ask(model, test, orders="cyclic", template=template)),
        calibration_states=model.final_states(calibration_prompts, calibration_labels).astype(np.float16),
        test_states=model.final_states(test_prompts, test_labels).astype(np.float16),
        label_weights=model.label_weights(calibration_prompts[0], max(test_labels, key=len)),
        node_scores=selection.compute_node_scores(model, bias_vector),
    )


def record_replies(profile):
    """Write the file that `load_recorded_replies` reads, for the model of the B-score `profile`."""
    model, question = profile.load_model(), profile.load_digit_question()
    collect_replies = partial(bl.bscore.collect, model, question, k=30, runs=profile.digit_runs)
    unlisted = collect_replies(listed=False, request="Reply with the digit alone.")
    replies = pd.concat([collect_replies().assign(listed=True), unlisted.assign(listed=False)])
    columns = ["id", "listed", "run", "arm", "turn", "order", "reply", "choice"]
    replies[columns].to_json(REPLIES_PATH, orient="records", lines=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or ("bscore", "commonsenseqa", "arc-challenge"):
        if name == "bscore":
            record_replies(bl.load_bscore_profile("benchmark"))
        else:
            record_benchmark(bl.load_profile("benchmark", questions=name))
