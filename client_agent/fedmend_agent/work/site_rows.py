"""Builds the `SiteData` that the engine computes on from a site's dataset and corrections."""

import numpy as np

from fedmend.arrays import Bools, Floats
from fedmend.data import Dataset
from fedmend.data.patients import index_patients
from fedmend.site.site_data import UNLIMITED, SiteData
from fedmend_agent.labels.overlay import CorrectedLabels


def build_site_data(
    site_name: str,
    dataset: Dataset,
    corrected: CorrectedLabels,
    holdout_mask: Bools,
    *,
    min_rows: int,
    capacity: int | None = None,
    predictions: Floats | None = None,
) -> SiteData:
    """Return the rows of `dataset` with the `corrected` labels. Patient ids become indices."""
    return SiteData(
        sites=(site_name,),
        total_row_counts=np.array([len(dataset)]),
        features=dataset.features,
        labels=corrected.labels,
        reviewed=corrected.reviewed,
        held_out=holdout_mask,
        capacity=np.array([UNLIMITED if capacity is None else capacity]),
        min_rows=min_rows,
        predictions=predictions,
        patients=None if dataset.patients is None else index_patients(dataset.patients),
    )
