"""The recorded scores, hidden states and replies, checked against the recorded results."""

import numpy as np
import pytest

import bias_lab as bl
from bias_lab import selection
from bias_lab.course.recordings import RECORDING_DIRECTORY

RECORDING_PATHS = sorted(RECORDING_DIRECTORY.glob("*.npz"))


@pytest.mark.parametrize(("listed", "claim"), [(True, "bscore_digit.b"), (False, "bscore_digit.unlisted")])
def test_recorded_replies_reproduce_recorded_b_score(listed, claim):
    b_score = bl.bscore.top_option(bl.load_recorded_replies(listed)).b.mean()
    assert b_score == pytest.approx(bl.load_results("05").set_index("claim").measured[claim], abs=1e-6)


def test_recordings_are_small_and_contain_no_benchmark_text():
    assert 0 < sum(path.stat().st_size for path in RECORDING_PATHS) <= 15e6
    for path in RECORDING_PATHS:
        with np.load(path) as arrays:
            strings = [text for array in arrays.values() if array.dtype.kind == "U" for text in array.flat]
        assert strings and not any(" " in text for text in strings)


def test_unknown_recording_error_lists_available_ones():
    with pytest.raises(bl.BiasLabError, match=r"no recording of 'piqa'; there are .*commonsenseqa"):
        bl.load_recording("piqa")


@pytest.mark.parametrize("node", [-1, 2048])
def test_pruned_rejects_index_out_of_range(node):
    with pytest.raises(bl.BiasLabError, match=f"between 0 and 2047, got {node}"):
        bl.load_recording().pruned([0, node])


@pytest.mark.parametrize("path", RECORDING_PATHS, ids=lambda path: path.stem)
def test_recording_reproduces_recorded_results(path):
    recording, results = bl.load_recording(path.stem), bl.load_results("02")
    rows = results[(results.model == recording.model) & (results.dataset == path.stem)].set_index("claim")
    base_accuracy = selection.select_original_order(recording.test).correct.mean()
    bnp_nodes = np.argsort(-recording.node_scores)[: int(rows.nodes["bnp.accuracy_gain"])]
    automatic_nodes = selection.select_nodes(
        recording.calibration, recording.calibration_states, recording.label_weights
    )
    # The hidden states are rounded to float16, which can change the choices of the greedy search.
    for subject, answers, tolerance in (
        ("bnp", recording.pruned(bnp_nodes), 0.6),
        ("one_pass", recording.corrected, 1e-3),
        ("auto_pruning", recording.pruned(automatic_nodes), 2.5),
    ):
        gain = 100 * (selection.select_original_order(answers).correct.mean() - base_accuracy)
        assert gain == pytest.approx(rows.measured[f"{subject}.accuracy_gain"], abs=tolerance)
