"""The counts and feature statistics that a site reports at the start of a stage."""

import numpy as np

from fedmend.arrays import Arrays, Ints
from fedmend.models import scaling
from fedmend.site import feature_ranges
from fedmend.site.output_filter import round_counts
from fedmend.site.site_data import SiteData
from fedmend.study.spec import StudySpec
from fedmend.study.tasks import Field, Fields

_COUNT_FIELDS = {
    "rows": Field((), "int64", "The number of rows that the site trains on."),
    "reviewed": Field((), "int64", "How many of those rows have been reviewed."),
    "capacity": Field((), "int64", "The most reviews that the site will take in a stage."),
}
COUNT_NAMES = (*_COUNT_FIELDS, "class_counts", "label_counts")
"""The fields that sites send in every stage. Only a multi-label study has the last."""


def get_reply_fields(spec: StudySpec, *, with_statistics: bool) -> Fields:
    """Return the summary's fields: counts, and feature statistics if `with_statistics`."""
    task = spec.label_task
    fields = dict(_COUNT_FIELDS)
    description = "The rows with each label, rounded."
    if task.label_shape:
        fields["label_counts"] = Field((*task.label_shape, 2), "int64", description)
        description = "The rows with and without a finding, rounded."
    fields["class_counts"] = Field((task.class_count,), "int64", description)
    if with_statistics:
        fields |= scaling.get_reply_fields(spec.data)
        fields |= feature_ranges.get_magnitude_fields(spec.data)
    return fields


def summarize_sites(
    site_data: SiteData, site_indices: Ints, spec: StudySpec, *, with_statistics: bool
) -> Arrays:
    """Compute the arrays of `get_reply_fields` for `site_indices`, with a leading site axis."""
    reviewed_row_sites = site_data.row_site_indices[site_data.reviewed & ~site_data.held_out]
    is_training = ~site_data.held_out
    task, labels = spec.label_task, site_data.labels[is_training]
    sites = [site_data.sites[index] for index in site_indices]

    def count_rows(classes: Ints) -> Ints:
        """Count (rows, ...) `classes` by site. A last, discarded column takes `UNKNOWN`."""
        counts = np.zeros((len(site_data.sites), *classes.shape[1:], task.class_count + 1), int)
        indices = np.indices(classes.shape, sparse=True)
        row_sites = site_data.row_site_indices[is_training].reshape(-1, *[1] * (classes.ndim - 1))
        np.add.at(counts, (row_sites, *indices[1:], classes), 1)
        return round_counts(counts[site_indices, ..., :-1], sites, site_data.min_rows)

    summary = {
        "class_counts": count_rows(task.get_review_classes(labels)),
        "rows": site_data.training_row_counts[site_indices],
        "reviewed": np.bincount(reviewed_row_sites, minlength=len(site_data.sites))[site_indices],
        "capacity": site_data.capacity[site_indices],
    }
    if task.label_shape:
        summary["label_counts"] = count_rows(labels)
    if with_statistics:
        statistics = [
            scaling.compute_site_statistics(spec.data, site_data.features, row_indices)
            | feature_ranges.compute_magnitude_statistics(
                spec.data, site_data.features, row_indices
            )
            for row_indices in map(site_data.get_training_row_indices, site_indices[:, None])
        ]
        summary |= {name: np.stack([site[name] for site in statistics]) for name in statistics[0]}
    return summary
