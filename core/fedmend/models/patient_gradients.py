"""The sum over patients of each patient's gradient, clipped to L2 norm 1."""

import numpy as np

from fedmend.arrays import Arrays, Floats, Ints
from fedmend.models.dense import DenseNetwork
from fedmend.models.ghost_clipping import GhostClipping
from fedmend.models.inputs import ModelInputs
from fedmend.models.network import Network
from fedmend.models.patient_batches import LogitGradients, group_rows_by_patient
lazy from fedmend.models.module_clipping import ModuleClipping


class ClippedGradients:
    """Computes clipped per-patient gradients of `network` at `model`, for rows of `inputs`."""

    def __init__(self, network: Network, model: Arrays, inputs: ModelInputs) -> None:
        self._weight_count = network.weight_count
        self._clipping = (
            GhostClipping(network, model["weights"], inputs)
            if isinstance(network, DenseNetwork)
            else ModuleClipping(network, model, inputs)
        )

    def compute_sum(
        self, row_indices: Ints, patient_indices: Ints, logit_gradients: LogitGradients
    ) -> Floats:
        """Return the (weight_count,) sum of each patient's mean gradient, clipped to norm 1.

        `patient_indices` holds the patient of each entry of `row_indices`. A gradient that is not
        finite counts as zero, because an error would itself depend on the data.
        """
        total = np.zeros(self._weight_count, np.float32)
        with np.errstate(all="ignore"):
            for patients in group_rows_by_patient(row_indices, patient_indices):
                self._clipping.add_patients(total, patients, logit_gradients)
        return total
