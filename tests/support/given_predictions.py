"""A live study on given probabilities, with simulated reviewers."""

import csv
import math
from dataclasses import dataclass

import numpy as np

from fedmend import rank_labels
from fedmend.study.spec import StudySpec


@dataclass(frozen=True)
class PredictedRows:
    """Pooled rows. `probabilities` is (rows, classes), and the others are (rows,) indices."""

    labels: np.ndarray
    true_labels: np.ndarray
    probabilities: np.ndarray
    sites: np.ndarray

    @property
    def classes(self):
        return [f"c{index}" for index in range(self.probabilities.shape[1])]

    def write_table(self, path, site):
        """Write the rows of `site`. A sample's id is its pooled row index."""
        with path.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["id", "number", "label", *(f"p_{name}" for name in self.classes)])
            for index in np.flatnonzero(self.sites == site):
                label = self.classes[self.labels[index]]
                writer.writerow([index, index, label, *self.probabilities[index]])

    def count_pooled_fixes(self, review_count):
        """Return the errors among the first `review_count` rows of `rank_labels`."""
        order = rank_labels(self.labels, self.probabilities, sites=self.sites)
        return int((self.labels != self.true_labels)[order[:review_count]].sum())


async def create_study(
    federation, rows, stage_count, reviews_per_stage, epsilon=math.inf, seed=None
):
    """Enrol each site of `rows` with its table, and create the study "own"."""
    await federation.start_coordinator()
    for site in np.unique(rows.sites):
        rows.write_table(path := federation.directory / f"site-{site}.csv", site)
        await federation.enroll_site(f"site-{site}", path)
    settings = {
        "name": "own",
        "classes": rows.classes,
        "data": {"kind": "table", "id": "id", "features": ["number"]},
        "model": {"kind": "given"},
        "budget": {"stages": stage_count, "reviews_per_stage": reviews_per_stage},
        "privacy": {"epsilon": epsilon},
    }
    await federation.create_study(StudySpec.from_dict(settings, "own"), seed=seed)


async def review_until_complete(federation, rows, on_review=lambda: None):
    """Answer every case with its true label. Return the study, and the reviewed row indices."""
    row_indices = []

    def get_true_label(sample_id, label):
        on_review()
        row_indices.append(int(sample_id))
        return rows.classes[rows.true_labels[int(sample_id)]]

    return await federation.complete_study("own", get_true_label), np.array(row_indices)
