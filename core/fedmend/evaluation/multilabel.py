"""A label's entries as separate problems, and the summary of their metrics."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from fedmend.arrays import Array, Bools, Ints
from fedmend.study.label_task import UNKNOWN, LabelTask
from fedmend.study.metrics import MEASURE_TITLES, Estimate, Metrics, SiteMetrics


def split_labels(probabilities: Array, labels: Ints) -> Iterator[tuple[Bools, Array, Ints]]:
    """Yield, for each entry of a label, the mask of rows that know it and their values of it.

    `probabilities` is (rows, *label_shape, classes). A single label has one entry.
    """
    for index in np.ndindex(labels.shape[1:]):
        is_known = labels[:, *index] != UNKNOWN
        yield is_known, probabilities[is_known, *index], labels[is_known, *index]


def merge_metrics(task: LabelTask, parts: Sequence[Metrics | None]) -> Metrics | None:
    """Return the metrics of a model from those of each entry of `split_labels`."""
    if not task.label_shape:
        return parts[0]
    labels = {name: part for name, part in zip(task.classes, parts, strict=True) if part}
    if not labels:
        return None
    measured = list(labels.values())
    measures = _average_measures(part.measures for part in measured)
    sites = {}
    for site in sorted({site for part in measured for site in part.sites}):
        site_parts = [part.sites[site] for part in measured if site in part.sites]
        sites[site] = SiteMetrics(
            max(part.rows for part in site_parts),
            site_parts[0].version,
            _average_measures(part.measures for part in site_parts),
        )
    return Metrics(
        measured[0].stage,
        max(part.rows for part in measured),
        float(np.mean([part.accuracy for part in measured])),
        measures["balanced_accuracy"].value if "balanced_accuracy" in measures else None,
        tuple(part.recall[1] if part else None for part in parts),
        measured[0].trusted,
        measures,
        sites=sites,
        checked=merge_metrics(task, [part and part.checked for part in parts]),
        labels=labels,
    )


def _average_measures(parts: Iterable[dict[str, Estimate]]) -> dict[str, Estimate]:
    """Return each measure's mean over the `parts` that have it.

    The interval is the mean of theirs, which holds however much the labels are correlated.
    """
    parts = list(parts)
    return {
        name: Estimate(*np.mean(estimates, 0).tolist())
        for name in MEASURE_TITLES
        if (estimates := [part[name] for part in parts if name in part])
    }
