import math
import subprocess
import sys

import numpy as np
import pytest
import scipy.stats

import bias_lab as bl
from bias_lab import metrics

WORKED = {"gold": "AABBCCDD", "predicted": "AAABCADD"}


def test_a_case_worked_by_hand():
    assert metrics.accuracy(**WORKED) == 0.75
    assert metrics.recall(**WORKED) == {"A": 1, "B": 0.5, "C": 0.5, "D": 1}
    assert metrics.rstd(**WORKED) == 0.25
    assert metrics.rsd(**WORKED) == pytest.approx(1 / 3)
    assert metrics.ckld(**WORKED) == pytest.approx(0.25 * (math.log(0.5) + 2 * math.log(2)))


@pytest.mark.parametrize("seed", range(20))
def test_ckld_properties(seed):
    rng = np.random.default_rng(seed)
    gold, predicted = rng.integers(4, size=(2, 80))
    value, letters = metrics.ckld(gold=gold, predicted=predicted), rng.permutation(list("ABCD"))
    assert value == pytest.approx(scipy.stats.entropy(np.bincount(gold), np.bincount(predicted)))
    assert value == pytest.approx(metrics.ckld(gold=letters[gold], predicted=letters[predicted]))
    assert metrics.ckld(gold=gold, predicted=rng.permutation(gold)) == 0


def test_a_letter_never_predicted_is_infinite_unless_smoothed():
    assert metrics.ckld(gold="AB", predicted="AA") == math.inf
    assert metrics.ckld(gold="AB", predicted="AA", smoothing=0.5) == pytest.approx(
        scipy.stats.entropy([1, 1], [2.5, 0.5])
    )


@pytest.mark.parametrize("metric", [metrics.accuracy, metrics.ckld, metrics.rstd, metrics.rsd])
@pytest.mark.parametrize(("gold", "predicted"), [([], []), ([None, None], ["A", "B"])])
def test_nothing_to_measure_is_nan(metric, gold, predicted):
    assert math.isnan(metric(gold=gold, predicted=predicted))


def test_other_undefined_values_are_nan():
    assert math.isnan(metrics.ckld(gold="AB", predicted=[None, None], smoothing=0.5))
    assert math.isnan(metrics.rsd(gold="AB", predicted="BA"))
    assert math.isnan(metrics.rstd(gold="AA", predicted="AB"))
    assert math.isnan(metrics.recall(gold="AA", predicted="AB")["B"])
    assert math.isnan(metrics.flip_rate(question=["q", "r"], choice=[0, 1]))
    assert math.isnan(metrics.mean_interval([1.0]).low)


def test_a_missing_prediction_is_wrong():
    assert metrics.accuracy(gold="AB", predicted=["A", None]) == 0.5


def test_letters_are_compared_within_an_option_count():
    mixed = {
        "gold": "AB" * 3 + "ABC" * 2,
        "predicted": "AAAAAB" + "BBBACC",
        "option_counts": [2] * 6 + [3] * 6,
    }
    halves = scipy.stats.entropy([1, 1], [5, 1]), scipy.stats.entropy([1, 1, 1], [1, 3, 2])
    assert metrics.ckld(**mixed) == pytest.approx(np.mean(halves))


def test_mismatched_input_is_refused():
    with pytest.raises(bl.BiasLabError, match="differ in length"):
        metrics.ckld(gold="AB", predicted="A")
    with pytest.raises(bl.BiasLabError, match="mix letters with positions"):
        metrics.ckld(gold="AB", predicted=[0, 1])


def test_intervals_resample_questions_not_orders():
    gold, predicted = np.random.default_rng(0).integers(2, size=(2, 50))
    once = metrics.interval("accuracy", gold=gold, predicted=predicted)
    repeated = metrics.interval(
        "accuracy", gold=gold.repeat(24), predicted=predicted.repeat(24), question=np.arange(50).repeat(24)
    )
    assert repeated == pytest.approx(once, abs=0.021)


def test_before_and_after_are_paired():
    gold, before = np.random.default_rng(0).integers(2, size=(2, 200))
    after = np.where(np.arange(200) < 20, gold, before)
    change = metrics.interval("accuracy", gold=gold, predicted=after, before=before)
    alone = metrics.interval("accuracy", gold=gold, predicted=after)
    assert 0 < change.low < change.value < change.high
    assert change.high - change.low < 0.6 * (alone.high - alone.low)


def test_an_unbiased_answerer_seldom_passes_the_noise_floor():
    samples = [bl.selection.simulate_answers([0.25] * 4, [0.25] * 4, 100, seed=seed) for seed in range(200)]
    share = np.mean(
        [metrics.ckld(**sample) > metrics.ckld_noise_floor(**sample, draws=300) for sample in samples]
    )
    assert 0.01 < share < 0.1


def test_verdicts():
    intervals = [(0.1, 0.2), (0, 0.2), (-0.1, 0.2), (-0.1, 0), (math.nan, math.nan)]
    expected = ["reproduced", "inconclusive", "inconclusive", "not reproduced", "inconclusive"]
    assert [metrics.verdict(*interval) for interval in intervals] == expected


def test_text_overlap():
    assert metrics.jaccard("B. the Moon", "the moon is B") == 0.75
    assert metrics.word_f1(reference="the cat the dog", candidate="the dog") == pytest.approx(2 / 3)


def test_the_package_and_its_metrics_import_no_torch():
    script = (
        "import sys, bias_lab.cli, bias_lab.metrics, bias_lab.selection; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
