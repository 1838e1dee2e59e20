"""The measures of a stage's model, and their change since the study's first model."""

from dataclasses import dataclass

from fedmend.evaluation.comparison import StageComparison, compare_stages
from fedmend.study.metrics import MEASURE_TITLES, Metrics, SiteMetrics
from fedmend_server.domain.study import StageResult, Study


@dataclass(frozen=True)
class Measure:
    """One measure with its 95% interval. The fields are those of the `Measure` message."""

    name: str
    title: str
    value: float
    low: float | None = None
    """None, like `high`, in a result of format version 1."""
    high: float | None = None
    baseline: float | None = None
    """The value of a constant guess or, for the mean risk, the prevalence."""


def get_pooled_measures(metrics: Metrics) -> dict[str, Measure]:
    """Return the measures in `metrics` by name, in display order."""
    baselines = {
        "accuracy": metrics.constant_accuracy,
        "brier": metrics.constant_brier,
        "mean_risk": metrics.prevalence,
    }
    measures = {}
    for name, title in MEASURE_TITLES.items():
        if (value := metrics.get_value(name)) is not None:
            _, low, high = metrics.measures.get(name, (value, None, None))
            measures[name] = Measure(name, title, value, low, high, baselines.get(name))
    return measures


def get_site_measures(metrics: SiteMetrics) -> dict[str, Measure]:
    """Return the measures in one site's `metrics` by name, in display order."""
    return {
        name: Measure(name, title, *metrics.measures[name])
        for name, title in MEASURE_TITLES.items()
        if name in metrics.measures
    }


def compare_with_first_stage(
    study: Study, result: StageResult
) -> tuple[int, StageComparison] | None:
    """Return the first evaluated stage of `study`, and the like-for-like change up to `result`.

    Return None if `result` is that stage, or was not evaluated.
    """
    for first in study.results:
        if first.metrics and result.metrics and first.stage < result.stage:
            return first.stage, compare_stages(first.metrics, result.metrics)
    return None
