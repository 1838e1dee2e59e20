"""The report's charts, as SVG."""

import io
from collections.abc import Iterator
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedmend.arrays import Floats
from fedmend_workbench.report.comparison import (
    ERRORS,
    ERRORS_ESTIMATE,
    ERRORS_HIGH,
    ERRORS_LOW,
    REVIEWED,
    Comparison,
    ReportMetric,
)
from fedmend_workbench.report.series import MIN_SEED_COUNT

# Okabe and Ito's colour-blind-safe palette. Its length is coprime to that of MARKERS, so the
# first 63 arms all have different styles.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
MARKERS = "os^Dv<>PX"
_BASELINE_STYLE: dict[str, Any] = {"color": "#7a828e", "marker": "."}
_CLEAN_STYLE: dict[str, Any] = {"color": "#1c2330", "ls": "--", "lw": 1, "label": "true labels"}
_DIAGONAL_STYLE: dict[str, Any] = {"color": "#1c2330", "ls": ":", "lw": 1}
_WIDTH_INCHES, _LINE_CHART_HEIGHT_INCHES = 5.8, 3.8


def draw_charts(comparison: Comparison) -> dict[str, str]:
    """Return the SVG text of each chart of `comparison`, by caption."""
    charts = {}
    for metric in comparison.outcome_metrics:
        draw = _draw_means if comparison.stage_count else _draw_means_by_arm
        caption = f"{metric.title}{metric.unit and ' (%)'}, mean ± one standard deviation"
        charts[caption] = draw(comparison, metric)
    if comparison.stage_count and comparison.compared_arms:
        for metric in comparison.outcome_metrics:
            name = metric.title + (metric.unit and " (points)")
            caption = f"{name} over {comparison.baseline}"
            if comparison.seed_count >= MIN_SEED_COUNT:
                caption += ", with 95% intervals"
            charts[caption] = _draw_differences(comparison, metric)
    if comparison.get_curves(comparison.baseline, "roc"):
        suffix = (
            "" if comparison.summary["setting"]["classes"] == 2 else ", each class against the rest"
        )
        if comparison.is_multilabel:
            suffix = ", over all labels"
        charts[f"ROC curve of the last model{suffix}"] = _draw_roc(comparison)
        charts[f"Calibration of the last model{suffix}"] = _draw_calibration(comparison)
    if comparison.stage_count and comparison.estimating_arms:
        charts["Wrong labels, and their estimate with its 90% interval"] = _draw_errors(comparison)
    return charts


def _draw_roc(comparison: Comparison) -> str:
    axes = _create_axes(_LINE_CHART_HEIGHT_INCHES, "1 − specificity")
    for arm, _, style in _iterate_lines(comparison):
        curve = np.mean(comparison.get_curves(arm, "roc"), axis=0)
        axes.plot(*curve.T, markersize=4, markevery=8, linewidth=1.5, **style)
    axes.plot([0, 1], [0, 1], label="chance", **_DIAGONAL_STYLE)
    axes.set(ylabel="sensitivity")
    return _render_svg(axes)


def _draw_calibration(comparison: Comparison) -> str:
    """Pool each arm's points over seeds by rank of predicted probability, weighted by rows."""
    axes = _create_axes(_LINE_CHART_HEIGHT_INCHES, "predicted probability")
    limit = 0.0
    for arm, _, style in _iterate_lines(comparison):
        curves = comparison.get_curves(arm, "calibration")
        points = np.concatenate(curves)
        groups = np.array_split(points[points[:, 0].argsort()], max(map(len, curves)))
        curve = np.array([np.average(group[:, :2], 0, group[:, -1]) for group in groups])
        axes.plot(*curve.T, markersize=4, linewidth=1.5, **style)
        limit = max(limit, curve.max())
    axes.plot([0, limit], [0, limit], label="calibrated", **_DIAGONAL_STYLE)
    axes.set(ylabel="observed frequency")
    return _render_svg(axes)


def _draw_errors(comparison: Comparison) -> str:
    axes = _create_axes(_LINE_CHART_HEIGHT_INCHES, "reviews")
    for arm, review_counts, style in _iterate_lines(comparison):
        if arm in comparison.estimating_arms:
            truth, estimate, low, high = (
                comparison.get_series(arm, metric).mean
                for metric in (ERRORS, ERRORS_ESTIMATE, ERRORS_LOW, ERRORS_HIGH)
            )
            colour = style["color"]
            axes.plot(review_counts, truth, markersize=4, linewidth=1.5, **style)
            axes.plot(review_counts, estimate, "--", color=colour, label=f"{arm}, estimate")
            axes.fill_between(review_counts, low, high, color=colour, alpha=0.12, linewidth=0)
    axes.set_ylim(bottom=0)
    return _render_svg(axes)


def _draw_means(comparison: Comparison, metric: ReportMetric) -> str:
    axes = _create_axes(_LINE_CHART_HEIGHT_INCHES, "reviews")
    for arm, review_counts, style in _iterate_lines(comparison):
        series = comparison.get_series(arm, metric)
        _plot_with_band(axes, review_counts, series.mean, series.standard_deviation, style)
    if metric is comparison.headline:
        axes.axhline(comparison.clean_headline.mean[0], **_CLEAN_STYLE)
    return _render_svg(axes)


def _draw_differences(comparison: Comparison, metric: ReportMetric) -> str:
    """Plot differences paired by seed, since variance that all arms share can hide a real one."""
    axes = _create_axes(_LINE_CHART_HEIGHT_INCHES, "reviews")
    for arm, review_counts, style in _iterate_lines(comparison):
        series = comparison.get_series(arm, metric)
        _plot_with_band(axes, review_counts, series.difference, series.margin_of_error, style)
    return _render_svg(axes)


def _draw_means_by_arm(comparison: Comparison, metric: ReportMetric) -> str:
    axes = _create_axes(1.2 + 0.3 * len(comparison.arms), metric.label)
    for index, arm in enumerate(comparison.arms):
        series = comparison.get_series(arm, metric)
        colour = _BASELINE_STYLE["color"] if arm == comparison.baseline else COLOURS[0]
        axes.errorbar(
            series.mean, [index], xerr=series.standard_deviation, fmt="o", color=colour, capsize=3
        )
    axes.axvline(comparison.clean_headline.mean[0], **_CLEAN_STYLE)
    axes.set_yticks(range(len(comparison.arms)), comparison.arms)
    axes.set_ylim(len(comparison.arms) - 0.5, -0.5)
    return _render_svg(axes)


def _iterate_lines(comparison: Comparison) -> Iterator[tuple[str, Floats, dict[str, Any]]]:
    """Yield each arm's name, mean review count by stage, and line style."""
    styles = (
        {"color": colour, "marker": marker}
        for colour, marker in zip(cycle(COLOURS), cycle(MARKERS))
    )
    for arm in comparison.arms:
        style = _BASELINE_STYLE if arm == comparison.baseline else next(styles)
        yield arm, comparison.get_series(arm, REVIEWED).mean, style | {"label": arm}


def _plot_with_band(
    axes: Axes, x: Floats, y: Floats, margin: Floats, style: dict[str, Any]
) -> None:
    axes.plot(x, y, markersize=4, linewidth=1.5, **style)
    axes.fill_between(x, y - margin, y + margin, color=style["color"], alpha=0.12, linewidth=0)


def _create_axes(height_inches: float, x_label: str) -> Axes:
    axes = Figure((_WIDTH_INCHES, height_inches), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color("#aab1bc")
    axes.tick_params(color="#aab1bc", labelsize=9)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(lambda value, _: f"{round(value, 9):z,.12g}")
    axes.grid(color="#e8ebef")
    axes.set(xlabel=x_label, axisbelow=True)
    return axes


def _render_svg(axes: Axes) -> str:
    figure = axes.get_figure(root=True)
    assert figure
    max_label_length = max(map(len, axes.get_legend_handles_labels()[1]))
    column_count = min(1 + 45 // (max_label_length + 4), 4)
    figure.legend(frameon=False, loc="outside upper left", ncols=column_count, fontsize=9)
    buffer = io.StringIO()
    # A fixed salt and no date make the output deterministic.
    with matplotlib.rc_context({"svg.hashsalt": "fedmend"}):
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()
