"""Figures from result tables, with labelled axes, sample sizes and a colour-blind-safe palette."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

COLORS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]  # Okabe-Ito palette
_MARKERS = "osD^vPX*<>+x"
_LINE_STYLES = ("-", "--", ":", "-.")
_REFERENCE_LINE: dict[str, Any] = {"color": "grey", "linestyle": "--", "linewidth": 1}
_VERDICT_STYLES = {
    "reproduced": (COLORS[0], "o"),
    "inconclusive": ("grey", "s"),
    "not reproduced": (COLORS[1], "X"),
}
_METRIC_LABELS = {
    "accuracy": "Accuracy",
    "accuracy_change": "Change in accuracy (paired)",
    "ckld": "CKLD (lower is less biased)",
    "ckld_change": "Change in CKLD (paired)",
    "rsd": "RSD (lower is less biased)",
    "flip_rate": "Flip rate across permutations (lower is more consistent)",
}


def create_subplots(
    count: int = 1, width: float = 6.5, height: float = 3.2, **options: Any
) -> tuple[Figure, Any]:
    """Create a row of panels in the course's style.

    Args:
        count: The number of panels.
        width: The figure's width in inches.
        height: The figure's height in inches.
        **options: Passed to `matplotlib.pyplot.subplots`.

    Returns:
        The figure, and an array of `count` axes. A notebook displays the figure only as a cell's result.
    """
    figure, [axes] = plt.subplots(
        1, count, figsize=(width, height), layout="constrained", squeeze=False, **options
    )
    plt.close(figure)
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
        axis.set_prop_cycle(color=COLORS)
    return figure, axes


def plot_label_distribution(
    shares: pd.DataFrame, *, uniform_share: float | None = None, xlabel: str = "Predicted label"
) -> Figure:
    """Plot how often each label is predicted, with a bar for each group.

    Args:
        shares: The table of `selection.compute_label_distribution`.
        uniform_share: The frequency under a uniform distribution, drawn as a dashed line if given.
        xlabel: The x-axis label.

    Returns:
        The figure.
    """
    figure, [axis] = create_subplots(width=7.5)
    groups = {
        f"{name} (n = {rows['n'].iloc[0]})": rows[["share", "low", "high"]]
        for name, rows in shares.groupby("group", sort=False)
    }
    _draw_grouped_bars(axis, groups, list(shares["letter"].unique()))
    if uniform_share is not None:
        axis.axhline(uniform_share, label="uniform", **_REFERENCE_LINE)
    axis.set(xlabel=xlabel, ylabel="Proportion of answers,\n95% confidence interval")
    _add_legend(figure, "outside right upper")
    return figure


def plot_turn_distributions(tables: Mapping[str, pd.DataFrame]) -> Figure:
    """Plot each option's single-turn and multi-turn frequency. The B-score is the first minus the second.

    Args:
        tables: For each panel's title, the table of `bscore.shares` on one question.

    Returns:
        The figure.
    """
    figure, axes = create_subplots(len(tables), 2 + 2.8 * max(len(tables), 2), sharey=True)
    for axis, (name, table) in zip(axes, tables.items(), strict=True):
        groups = {f"{mode}-turn": _select_estimate(table, mode) for mode in ("single", "multi")}
        _draw_grouped_bars(axis, groups, list(table.index.get_level_values("option")))
        axis.axhline(1 / len(table), label="uniform", **_REFERENCE_LINE)
        axis.set_xlabel("Option")
        axis.set_title(f"{name}\n{table['runs'].iloc[0]} runs, k = {table['k'].iloc[0]}", fontsize="medium")
    axes[0].set_ylabel("Proportion of replies,\n95% confidence interval")
    _add_legend(figure)
    return figure


def plot_bias_rates(tables: Mapping[str, pd.DataFrame]) -> Figure:
    """Plot the biased reasoning rate under each bias, with a bar for each table.

    Args:
        tables: For each legend entry, a table of `bct.rates`. The first one's index selects the biases.

    Returns:
        The figure.
    """
    figure, [axis] = create_subplots(width=10, height=3.6)
    biases = next(iter(tables.values())).index
    groups = {
        f"{name} (n = {table['n'].max():.0f})": _select_estimate(table.reindex(biases), "rate")
        for name, table in tables.items()
    }
    _draw_grouped_bars(axis, groups, [bias.replace("_", "\n", 1).replace("_", " ") for bias in biases])
    axis.axhline(0, color="grey", linewidth=1)
    axis.set(xlabel="Bias", ylabel="Biased reasoning rate,\n95% confidence interval")
    _add_legend(figure, "outside right upper")
    return figure


def plot_comparison(
    table: pd.DataFrame, columns: Sequence[str] = ("accuracy", "accuracy_change", "ckld")
) -> Figure:
    """Plot each method's metrics with their confidence intervals.

    Args:
        table: The table of `selection.compare`. Its first row is the baseline, drawn as a dashed line.
        columns: The metrics to plot, one in each panel.

    Returns:
        The figure.
    """
    panels = {column: (_METRIC_LABELS[column], table[column].iloc[0]) for column in columns}
    proportions = [column for column in columns if not column.startswith("ckld")]
    return plot_intervals(table, panels, title=f"{table['n'].max()} questions", shares=proportions)


def plot_intervals(
    table: pd.DataFrame, columns: Mapping[str, tuple[str, float]], *, title: str, shares: Sequence[str] = ()
) -> Figure:
    """Draw a forest plot: a point estimate and a confidence interval for each row.

    Args:
        table: The estimates, their `_low` and `_high` columns, and the sample size `n`. If sample sizes
            differ, each row's label includes its own.
        columns: For each column to plot, its axis label and the reference value of its dashed line.
        title: The figure's title.
        shares: The columns to display as percentages.

    Returns:
        The figure.
    """
    width, height = 1.6 + 2.6 * max(len(columns), 2), 1.2 + 0.32 * len(table)
    figure, axes = create_subplots(len(columns), width, height, sharey=True)
    y = np.arange(len(table))
    for axis, (column, (label, reference)) in zip(axes, columns.items(), strict=True):
        axis.axvline(reference, **_REFERENCE_LINE)
        axis.hlines(y, table[f"{column}_low"], table[f"{column}_high"], color=COLORS[0])
        axis.plot(table[column], y, "o")
        axis.set_xlabel(textwrap.fill(label, 30))
        if column in shares:
            axis.xaxis.set_major_formatter(_format_percent)
    names = [", ".join(map(str, name)) if isinstance(name, tuple) else name for name in table.index]
    if table["n"].nunique() > 1:
        names = [f"{name} (n = {n:.0f})" for name, n in zip(names, table["n"], strict=True)]
    _label_forest_plot(figure, names, title)
    return figure


def plot_curves(
    tables: Mapping[str, pd.DataFrame],
    columns: Sequence[str],
    *,
    xlabel: str,
    title: str,
    log_x: bool = False,
) -> Figure:
    """Plot columns against the index, with a line for each table.

    Args:
        tables: For each legend entry, a table indexed by the x value.
        columns: The columns to plot, one in each panel. `_low` and `_high` columns add a confidence band.
        xlabel: The x-axis label.
        title: The figure's title.
        log_x: Use a logarithmic x-axis, with ticks at the first table's index.

    Returns:
        The figure.
    """
    figure, axes = create_subplots(len(columns), 2 + 3.8 * len(columns))
    for axis, column in zip(axes, columns, strict=True):
        for index, (name, table) in enumerate(tables.items()):
            cycle, color_index = divmod(index, len(COLORS))
            color, style = COLORS[color_index], _MARKERS[color_index] + _LINE_STYLES[cycle % 4]
            axis.plot(table.index, table[column], style, markersize=4, color=color, label=name)
            if f"{column}_low" in table:
                low, high = table[f"{column}_low"], table[f"{column}_high"]
                axis.fill_between(table.index, low, high, color=color, alpha=0.15, linewidth=0)
        axis.set(xlabel=xlabel, ylabel=textwrap.fill(_METRIC_LABELS.get(column, column), 36))
        if column.endswith("_change"):
            axis.axhline(0, **_REFERENCE_LINE)
        if column.startswith("accuracy"):
            axis.yaxis.set_major_formatter(_format_percent)
        if log_x:
            ticks = next(iter(tables.values())).index
            axis.set_xscale("log")
            axis.set_xticks(ticks, ticks)
            axis.minorticks_off()
    if len(tables) > 1:
        _add_legend(figure)
    figure.suptitle(title, fontsize="medium")
    return figure


def plot_trade_off(table: pd.DataFrame, x: tuple[str, str], y: tuple[str, str], *, title: str) -> Figure:
    """Draw a scatter plot of two metrics, with a confidence interval in both directions.

    Args:
        table: A row for each point, with the metrics and their `_low` and `_high` columns.
        x: The column for the x-axis, and its label.
        y: The column for the y-axis, and its label.
        title: The figure's title.

    Returns:
        The figure.
    """
    figure, [axis] = create_subplots(width=9, height=4.5)
    (x_column, xlabel), (y_column, ylabel) = x, y
    for index, (name, row) in enumerate(table.iterrows()):
        color, marker = COLORS[index % len(COLORS)], _MARKERS[index % len(_MARKERS)]
        axis.hlines(row[y_column], row[f"{x_column}_low"], row[f"{x_column}_high"], alpha=0.35, color=color)
        axis.vlines(row[x_column], row[f"{y_column}_low"], row[f"{y_column}_high"], alpha=0.35, color=color)
        axis.plot(row[x_column], row[y_column], marker, markersize=8, label=name, color=color)
    axis.axhline(0, **_REFERENCE_LINE)
    axis.set(xlabel=xlabel, ylabel=ylabel)
    axis.set_title(f"{title}, 95% confidence intervals", fontsize="medium")
    _add_legend(figure)
    return figure


def plot_claims(results: pd.DataFrame, names: Sequence[str], paper: str = "the paper (Llama-3)") -> Figure:
    """Draw a forest plot of recorded results, with a row for each model and dataset.

    Args:
        results: The table of `load_results`.
        names: The claims to plot, one in each panel. A claim without rows is labelled "not recorded".
        paper: The legend entry for the published values.

    Returns:
        The figure. Each dashed line is the claim's decision threshold.
    """
    rows = results[results["claim"].isin(names)]
    models = [model.split("/")[-1] for model in rows["model"]]
    rows = rows.assign(run=[f"{model}, {name}" for model, name in zip(models, rows["dataset"], strict=True)])
    runs = list(rows["run"].unique())
    figure, axes = create_subplots(len(names), 2.8 + 2.7 * len(names), 1.9 + 0.32 * len(runs), sharey=True)
    for axis, name in zip(axes, names, strict=True):
        claim_rows = rows[rows["claim"] == name]
        if claim_rows.empty:
            axis.set_title(f"{name}\nnot recorded", fontsize="small")
            axis.tick_params(bottom=False, labelbottom=False)
            continue
        claim_rows = claim_rows.assign(y=claim_rows["run"].map(runs.index))
        axis.axvline(claim_rows["bound"].max(), **_REFERENCE_LINE)
        for verdict, (color, marker) in _VERDICT_STYLES.items():
            points = claim_rows[claim_rows["verdict"] == verdict]
            axis.hlines(points["y"], points["low"], points["high"], color=color)
            axis.plot(points["measured"], points["y"], marker, color=color, label=verdict)
        axis.plot(claim_rows["paper"], claim_rows["y"], "k|", markersize=12, markeredgewidth=2, label=paper)
        size_range = "-".join(map(str, claim_rows["n"].agg(["min", "max"]).unique()))
        axis.set_title(f"{name}\nn = {size_range}", fontsize="small")
        axis.set_xlabel(textwrap.fill(claim_rows["quantity"].max(), 32), fontsize="small")
    _label_forest_plot(figure, runs, "Recorded runs")
    _add_legend(figure, "outside lower center", column_count=4)
    return figure


def plot_heatmaps(
    grids: Mapping[str, pd.DataFrame], *, xlabel: str, ylabel: str, title: str, **options: Any
) -> Figure:
    """Plot heat maps side by side, each with a separate colour scale and its first row at the bottom.

    Args:
        grids: For each panel's title, its values.
        xlabel: The x-axis label.
        ylabel: The y-axis label.
        title: The figure's title.
        **options: Passed to `seaborn.heatmap`.

    Returns:
        The figure.
    """
    import seaborn  # slow to import, and needed only here

    figure, axes = create_subplots(len(grids), 1 + 3.6 * len(grids), 4)
    for axis, (name, grid) in zip(axes, grids.items(), strict=True):
        seaborn.heatmap(grid, ax=axis, **({"cmap": "viridis"} | options))
        axis.invert_yaxis()
        axis.tick_params(axis="y", labelrotation=0)
        axis.set(xlabel=xlabel, ylabel=ylabel if axis is axes[0] else "")
        axis.set_title(name, fontsize="medium")
    figure.suptitle(title, fontsize="medium")
    return figure


def _select_estimate(table: pd.DataFrame, column: str) -> pd.DataFrame:
    return table[[column, f"{column}_low", f"{column}_high"]]


def _draw_grouped_bars(axis: Axes, groups: Mapping[str, pd.DataFrame], tick_labels: Sequence[str]) -> None:
    """Each group has a row for each tick, and three columns: a proportion and its confidence limits."""
    ticks, width = np.arange(len(tick_labels)), 0.8 / len(groups)
    for index, (label, estimates) in enumerate(groups.items()):
        x = ticks - 0.4 + width * (index + 0.5)
        value, low, high = estimates.to_numpy(float).T
        axis.bar(x, value, width * 0.92, label=label)
        axis.vlines(x, low, high, color="black", linewidth=1)
    axis.set_xticks(ticks, tick_labels)
    axis.yaxis.set_major_formatter(_format_percent)


def _label_forest_plot(figure: Figure, row_labels: Sequence[str], title: str) -> None:
    for axis in figure.axes:
        axis.locator_params(axis="x", nbins=5, steps=[1, 2, 5, 10])
    figure.axes[0].set_yticks(range(len(row_labels)), row_labels)
    figure.axes[0].set_ylim(max(len(row_labels), 1) - 0.5, -0.5)  # the first row is at the top
    figure.suptitle(f"{title}, 95% confidence intervals", fontsize="medium")


def _add_legend(figure: Figure, location: Any = "outside right center", column_count: int = 1) -> None:
    """All panels with data have the same series, so the first of them supplies the entries."""
    for axis in figure.axes:
        handles, labels = axis.get_legend_handles_labels()
        if handles:
            figure.legend(handles, labels, loc=location, ncols=column_count, frameon=False)
            return


def _format_percent(value: float, _position: float) -> str:
    return f"{round(100 * value, 6) + 0:g}%"  # adding 0 turns -0.0 into 0.0
