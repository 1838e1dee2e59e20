"""The result of validating a data source."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedmend.arrays import Ints
from fedmend.data.dataset import UNLABELLED, Dataset
from fedmend.data.load_context import LoadContext, format_list
from fedmend.data.repeats import describe_repeats
from fedmend.data.value_checks import check_columns


@dataclass(frozen=True)
class SourceReport:
    """A summary of a source. The field names are keys of `client_agent check --json`."""

    rows: int
    classes: dict[str, int]
    """The row count by class name; in a multi-label study, of rows where it is present."""
    digest: str | None
    """`Dataset.digest`, or None if there are problems."""
    problems: list[str]
    notes: list[str]
    """Warnings that do not prevent the site from joining the study."""
    patients: int | None = None
    """The number of patients, or None if the source has no groups."""

    @classmethod
    def from_dataset(cls, context: LoadContext, dataset: Dataset | None) -> Self:
        """Summarize the load that `context` recorded. `dataset` is None if the reader failed."""
        spec, problems = context.spec, context.problems.format_lines()
        labels = np.empty(0, np.int64) if dataset is None else dataset.labels
        counts = _count_rows_by_class(labels, len(spec.classes))
        count_by_class = dict(zip(spec.classes, counts.tolist(), strict=True))
        notes = context.notes
        if dataset is None or problems:
            return cls(len(labels), count_by_class, None, problems, notes)
        if empty_classes := [name for name, count in count_by_class.items() if not count]:
            notes.append(f"no samples of: {format_list(empty_classes)}")
        if unknown_count := int(np.sum(labels == UNLABELLED)):
            notes.append(f"{unknown_count:,} of {labels.size:,} labels are blank or uncertain")
            if names := np.array(spec.classes)[(labels != 0).all(axis=0) & (counts > 0)].tolist():
                notes.append(
                    f"never marked absent: {format_list(names)}; if a blank cell means absent, "
                    'set `classes.absent = [0, ""]` in the site\'s mapping'
                )
        if spec.data.kind == "table":
            check_columns(context, dataset)
        if context.seeks_patient_column and dataset.patients is None:
            notes += describe_repeats(dataset.features, context.unused_columns)
        patient_count = len(set(dataset.patients)) if dataset.patients else None
        return cls(len(labels), count_by_class, dataset.digest, problems, notes, patient_count)


def _count_rows_by_class(labels: Ints, class_count: int) -> Ints:
    class_indices = np.nonzero(labels == 1)[1] if labels.ndim == 2 else labels
    return np.bincount(class_indices[class_indices != UNLABELLED], minlength=class_count)
