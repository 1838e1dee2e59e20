"""The selection and number formats of measures, shared by the commands and the dashboard."""

_DECIMAL_MEASURES = ("auroc", "average_precision", "weighted_kappa", "brier")
"""The measures that are written as decimals. The others are percentages."""
_COMPANION_MEASURES = {"auroc": ("sensitivity", "specificity")}
"""The measures that are shown together with a headline measure."""


def list_leading_measures(headline: str) -> list[str]:
    """Return the names of the measures that a summary shows: `headline` first, accuracy last."""
    return list(dict.fromkeys([headline, *_COMPANION_MEASURES.get(headline, ()), "accuracy"]))


def format_count(count: float, is_noisy: bool) -> str:
    """Format `count`, marked as approximate if it includes privacy noise."""
    return f"{'≈' if is_noisy else ''}{count:,.0f}"


def format_measure(value: float, name: str) -> str:
    """Format `value` of the measure `name`."""
    return f"{value:.3f}" if name in _DECIMAL_MEASURES else f"{value:.1%}"


def format_interval(low: float, high: float, name: str) -> str:
    """Format the interval from `low` to `high` of the measure `name`."""
    return f"{format_measure(low, name)} to {format_measure(high, name)}"


def format_change(change: float, name: str) -> str:
    """Format the signed `change` in the measure `name`."""
    return f"{change:+z.3f}" if name in _DECIMAL_MEASURES else f"{100 * change:+z.1f} points"


def format_baseline(value: float, name: str) -> str:
    """Format the reference `value` that is shown beside the measure `name`."""
    label = "prevalence" if name == "mean_risk" else "constant guess"
    return f"{label} {format_measure(value, name)}"
