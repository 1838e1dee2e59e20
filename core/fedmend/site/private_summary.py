"""The noisy counts with which a site begins a stage of a private study, and how they are read."""

import math

import numpy as np

from fedmend.arrays import Arrays, Floats
from fedmend.privacy.denoising import estimate_positive_mean
from fedmend.privacy.plan import COUNTS_FRACTION, PrivacyPlan
from fedmend.site import private_label_counts
from fedmend.site.output_filter import MIN_ROWS
from fedmend.site.task_context import TaskContext
from fedmend.study.classes import estimate_prevalence
from fedmend.study.tasks import MAX_COUNT, PUBLIC, Field, Fields, Mechanism

_MAX_LOG_ROWS = math.log(32)
"""A patient's log row count is clipped here."""
_ARITHMETIC_MEAN_EXPONENT = 1.25
"""Converts the geometric mean of the patients' row counts, which are skewed, to their mean."""
_EXPONENT_STD = 0.15
"""The relative uncertainty of that exponent."""
_CLASS_FIELDS = {"class_counts", "label_counts"}
_MIN_Z_SCORE = 3.0
"""A count that is usually zero is read as zero below this many standard deviations."""


def get_reply_fields(plan: PrivacyPlan, stage: int) -> Fields:
    """Return the fields of `count_patients` in `stage`."""

    def declare_field(shape: tuple[int, ...], description: str, weight: float) -> Field:
        return Field(
            shape, "float64", description, mechanism=Mechanism(1, weight * COUNTS_FRACTION)
        )

    fields = {
        "capacity": Field(
            (), "int64", "The most reviews that the site will take in a stage.", mechanism=PUBLIC
        ),
        "patients": declare_field(
            (), "The number of patients that the site trains on.", 0.3 / plan.stage_count
        ),
    }
    if stage == 1:
        fields |= {
            "class_counts": declare_field(
                (len(plan.spec.label_task.review_classes),), "The patients with each label.", 0.3
            ),
            "log_rows": declare_field((), "The sum of the logarithms of their row counts.", 0.36),
            "reviewed": declare_field((), "The patients reviewed before this study.", 0.04),
        }
    if stage == 1 and plan.label_counts_fraction:
        fields["label_counts"] = Field(
            (len(plan.spec.classes), 2),
            "float64",
            "For each label, the patients who have it and those for whom it is unknown.",
            mechanism=Mechanism(private_label_counts.MAX_ROW_NORM, plan.label_counts_fraction),
        )
    return fields


def count_patients(context: TaskContext) -> Arrays:
    """Return every field of `get_reply_fields` before noise, with a leading site axis."""
    site_data, rows = context.site_data, context.row_indices
    weights = site_data.patient_weights[rows]
    task = context.network.label_task
    class_counts = np.zeros((len(context.site_indices), task.class_count))
    classes = task.get_review_classes(site_data.labels[rows])
    np.add.at(class_counts, (context.row_site_indices, classes), weights)
    sums = {"label_counts": private_label_counts.sum_patients(context)} if task.label_shape else {}
    return sums | {
        "capacity": site_data.capacity[context.site_indices],
        "patients": context.sum_by_site(weights),
        "class_counts": class_counts,
        "log_rows": context.sum_by_site(weights * np.minimum(-np.log(weights) / _MAX_LOG_ROWS, 1)),
        "reviewed": context.sum_by_site(weights * site_data.reviewed[rows]),
    }


def estimate_counts(sums: Arrays, noise_stds: dict[str, float], previous_counts: Arrays) -> Arrays:
    """Convert the sites' noisy `sums` to the counts of a study without noise.

    The result also has each site's "patients", and the pooled "rows_per_patient" with the standard
    deviation of its logarithm. What only the first stage measures is taken from `previous_counts`.
    """
    patients, patients_std = _estimate_patients(sums, noise_stds)
    if "class_counts" in sums:
        ratio = _estimate_rows_per_patient(
            sums["log_rows"], noise_stds["log_rows"], patients, patients_std
        )
        counts = {
            name: _lift_totals(sums[name].clip(-MAX_COUNT, MAX_COUNT), noise_stds[name])
            for name in _CLASS_FIELDS & sums.keys()
        }
        if "label_counts" in counts:
            counts["label_counts"] = private_label_counts.estimate_counts(
                counts["label_counts"], patients
            )
        reviewed = sums["reviewed"] * (sums["reviewed"] > _MIN_Z_SCORE * noise_stds["reviewed"])
    else:
        ratio = previous_counts["rows_per_patient"][0]
        counts = {
            name: np.multiply.outer(patients, estimate_prevalence(previous_counts[name]))
            for name in _CLASS_FIELDS & previous_counts.keys()
        }
        reviewed = np.zeros_like(patients)
    return {
        "rows": np.rint(ratio[0] * patients).astype(np.int64),
        "reviewed": np.rint(ratio[0] * reviewed.clip(0, patients)).astype(np.int64),
        "capacity": sums["capacity"],
        **{name: ratio[0] * counts[name] for name in sorted(counts)},
        "patients": patients,
        "rows_per_patient": np.tile(ratio, (len(patients), 1)),
    }


def _estimate_patients(sums: Arrays, noise_stds: dict[str, float]) -> tuple[Floats, float]:
    """Return each site's patients and their standard deviation. Class counts measure them too."""
    counts, variance = sums["patients"].clip(-MAX_COUNT, MAX_COUNT), noise_stds["patients"] ** 2
    if "class_counts" in sums:
        class_counts = sums["class_counts"].clip(-MAX_COUNT, MAX_COUNT)
        gain = variance / (variance + class_counts.shape[1] * noise_stds["class_counts"] ** 2)
        counts, variance = counts + gain * (class_counts.sum(1) - counts), (1 - gain) * variance
    return counts.clip(MIN_ROWS, MAX_COUNT / 1_000), math.sqrt(variance)


def _lift_totals(counts: Floats, noise_std: float) -> Floats:
    """Shift (sites, classes) `counts` so each total is its mean given that it is positive."""
    totals = counts.sum(0)
    shifts = estimate_positive_mean(totals, noise_std * math.sqrt(len(counts))) - totals
    return np.asarray(counts + shifts / len(counts))


def _estimate_rows_per_patient(
    log_sums: Floats, noise_std: float, patients: Floats, patients_std: float
) -> Floats:
    total = log_sums.clip(-_MIN_Z_SCORE * noise_std, patients + _MIN_Z_SCORE * noise_std).sum()
    total_std = noise_std * math.sqrt(len(patients))
    if total <= _MIN_Z_SCORE * total_std:
        return np.array([1.0, 0.0])
    factor = _ARITHMETIC_MEAN_EXPONENT * _MAX_LOG_ROWS / patients.sum()
    log_ratio = factor * min(total, patients.sum())
    relative_std = math.hypot(
        patients_std * math.sqrt(len(patients)) / patients.sum(), _EXPONENT_STD
    )
    return np.array([math.exp(log_ratio), math.hypot(factor * total_std, relative_std * log_ratio)])
