"""Figures show the values of their tables."""

import io

import pandas as pd
import pytest

from bias_lab import plots

RESULTS = pd.DataFrame(
    {"claim": "gain", "model": ["org/a", "b"], "dataset": "quiz", "verdict": ["reproduced", "inconclusive"]}
).assign(measured=[2.0, 1.0], low=[1.0, -1.0], high=3.0, bound=0.0, paper=4.0, n=[10, 20], quantity="Gain")


def make_estimates(*columns):
    table = pd.DataFrame({"n": 10, "runs": 3, "k": 6}, index=pd.Index(["a", "b"], name="option"))
    for column in columns:
        table[[column, f"{column}_low", f"{column}_high"]] = [[0.2, 0.1, 0.3], [0.8, 0.7, 0.9]]
    return table


def get_texts(artists):
    return [artist.get_text() for artist in artists]


@pytest.mark.parametrize("names", [["gain"], ["absent", "gain"], ["absent"]])
def test_claim_without_rows_is_labelled_not_recorded(names):
    figure = plots.plot_claims(RESULTS, names, paper="paper")
    figure.savefig(io.BytesIO(), format="svg")
    titles = {"gain": "gain\nn = 10-20", "absent": "absent\nnot recorded"}
    assert [axis.get_title() for axis in figure.axes] == [titles[name] for name in names]
    if "gain" in names:
        assert get_texts(figure.axes[0].get_yticklabels()) == ["a, quiz", "b, quiz"]
        assert get_texts(figure.legends[0].texts) == ["reproduced", "inconclusive", "not reproduced", "paper"]


def test_bars_show_values_and_confidence_intervals():
    shares = make_estimates("share").rename(columns={"share_low": "low", "share_high": "high"})
    for figure in (
        plots.plot_label_distribution(shares.assign(group="model", letter=["A", "B"]), uniform_share=0.5),
        plots.plot_turn_distributions({"model": make_estimates("single", "multi")}),
        plots.plot_bias_rates({"model": make_estimates("rate")}),
    ):
        [axis] = figure.axes
        assert [bar.get_height() for bar in axis.containers[0]] == [0.2, 0.8]
        intervals = [segment[:, 1].tolist() for segment in axis.collections[0].get_segments()]
        assert intervals == [[0.1, 0.3], [0.7, 0.9]]
        assert "95% confidence interval" in axis.get_ylabel()


def test_comparison_uses_first_row_as_reference():
    figure = plots.plot_comparison(make_estimates("accuracy").assign(n=[10, 20]), ["accuracy"])
    reference, points = figure.axes[0].lines
    assert reference.get_xdata()[0] == 0.2 and list(points.get_xdata()) == [0.2, 0.8]
    assert get_texts(figure.axes[0].get_yticklabels()) == ["a (n = 10)", "b (n = 20)"]


def test_curves_have_distinct_styles():
    tables = {str(index): make_estimates("ckld").set_axis([1, 2]) for index in range(16)}
    [axis] = plots.plot_curves(tables, ["ckld"], xlabel="k", title="t", log_x=True).axes
    assert len({(line.get_color(), line.get_marker(), line.get_linestyle()) for line in axis.lines}) == 16


def test_trade_off_has_a_point_for_each_row():
    [axis] = plots.plot_trade_off(make_estimates("x", "y"), ("x", "X"), ("y", "Y"), title="t").axes
    assert [line.get_xydata().tolist() for line in axis.lines[:2]] == [[[0.2, 0.2]], [[0.8, 0.8]]]
