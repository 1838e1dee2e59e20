"""Forward correction with the true transition matrix, a baseline that only a simulation can run."""

import numpy as np
from pydantic import field_validator
lazy from torch import Tensor

from fedmend.errors import InvalidError
from fedmend.learning.fedavg import FedAvg, Fraction, TrainingOptions
from fedmend.learning.local import Replicas
from fedmend.learning.losses import compute_forward_loss
from fedmend.models.network import Network
from fedmend.site.task_context import Batch, TaskContext


class KnownMatrixOptions(TrainingOptions):
    """The options of `known-matrix`."""

    matrix: tuple[tuple[Fraction, ...], ...]
    """Entry [i][j] is P(label j | true class i)."""

    @field_validator("matrix")
    @classmethod
    def _validate_matrix(
        cls, matrix: tuple[tuple[float, ...], ...]
    ) -> tuple[tuple[float, ...], ...]:
        for index, row in enumerate(matrix):
            if len(row) != len(matrix) or abs(sum(row) - 1) > 1e-3:
                raise ValueError(
                    f"must be square, with rows that sum to one; row {index} is {list(row)}"
                )
        return matrix


class KnownMatrix(FedAvg):
    """`FedAvg` with the forward-corrected loss for the `matrix` option."""

    Options = KnownMatrixOptions

    def __init__(self, network: Network, options: KnownMatrixOptions) -> None:
        super().__init__(network, options)
        if len(options.matrix) != network.class_count:
            raise InvalidError(
                f"options: matrix: needs a row for each of {network.class_count} classes, "
                f"got {len(options.matrix)} rows"
            )
        self._transition = network.to_tensor(np.array(options.matrix, np.float32))

    def compute_loss(self, replicas: Replicas, batch: Batch, context: TaskContext) -> Tensor:
        return compute_forward_loss(replicas(batch.inputs).logits, self._transition, batch)
