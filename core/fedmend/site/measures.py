"""The kinds of per-site statistic that a selector can request, each exact and as a private sum."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedmend.arrays import Array, Bools, Floats, Ints
from fedmend.models.network import Network
from fedmend.site import head
from fedmend.site.output_filter import round_counts
from fedmend.site.predictions import Predictions
from fedmend.study.tasks import Field

CONFIDENT_FRACTION = 0.25
"""The fraction of a site's rows, by confidence, whose predicted class is assumed to be true."""


@dataclass(frozen=True, kw_only=True)
class Measure(ABC):
    """A per-site statistic. Results have a leading site axis."""

    is_count: ClassVar[bool] = False
    """Whether the statistic counts rows. Otherwise it is a mean over them."""
    description: str
    get_shape: Callable[[Network], tuple[int, ...]] = lambda _: ()
    budget_weights: tuple[float, float]
    """Its claim on the privacy budget for evidence, in the first stage and in each later one."""

    def get_field(self, network: Network) -> Field:
        """Return the declaration of one site's exact value."""
        return Field(self.get_shape(network), "float64", self.description)

    def get_sensitivity(self, network: Network) -> float:
        """Return the largest L2 norm by which one patient can change `sum_patients`."""
        return 1.0

    @abstractmethod
    def compute(self, predictions: Predictions) -> Array:
        """Return the exact statistic."""

    @abstractmethod
    def sum_patients(self, predictions: Predictions, patient_weights: Floats) -> Floats:
        """Return the sum of the rows' terms under (rows,) `patient_weights`, before noise."""


@dataclass(frozen=True, kw_only=True)
class MeanMeasure(Measure):
    """The mean of a value that each row has."""

    compute_rows: Callable[[Predictions], Array]
    get_max_norm: Callable[[Network], float] = lambda _: 1.0
    """Under privacy, each row's value is clipped to this L2 norm."""

    def get_sensitivity(self, network: Network) -> float:
        return self.get_max_norm(network)

    def compute(self, predictions: Predictions) -> Array:
        context = predictions.context
        return np.asarray(
            (context.sum_by_site(self.compute_rows(predictions)).T / context.row_counts).T
        )

    def sum_patients(self, predictions: Predictions, patient_weights: Floats) -> Floats:
        max_norm = self.get_max_norm(predictions.context.network)
        values = np.nan_to_num(self.compute_rows(predictions).astype(float), posinf=0, neginf=0)
        norms = np.linalg.norm(values.reshape(len(values), -1), axis=1)
        factors = patient_weights * max_norm / np.maximum(norms, max_norm)
        return predictions.context.sum_by_site((values.T * factors).T)


@dataclass(frozen=True, kw_only=True)
class HeadGradientMeasure(MeanMeasure):
    """The last layer's gradient. Under privacy only the excess loss that it implies is sent."""

    def get_field(self, network: Network) -> Field:
        return Field(head.get_gradient_shape(network), "float32", self.description)

    def compute(self, predictions: Predictions) -> Array:
        return np.asarray(predictions.head_gradient)


@dataclass(frozen=True, kw_only=True)
class CountMeasure(Measure):
    """A table that counts each row in at most one cell."""

    is_count: ClassVar[bool] = True
    select_rows: Callable[[Predictions], Bools]
    get_cells: Callable[[Predictions], Ints] | None = None
    """Returns each row's index into the flattened table. None for a single, unrounded count."""
    support: str | None = None

    def get_field(self, network: Network) -> Field:
        return Field(self.get_shape(network), "int64", self.description, self.support)

    def compute(self, predictions: Predictions) -> Array:
        context = predictions.context
        counts = self.sum_patients(predictions, np.ones(len(predictions.labels))).astype(np.int64)
        if self.get_cells is None:
            return counts
        return round_counts(counts, context.sites, context.site_data.min_rows)

    def sum_patients(self, predictions: Predictions, patient_weights: Floats) -> Floats:
        context = predictions.context
        shape = len(context.site_indices), *self.get_shape(context.network)
        cells = context.row_site_indices * math.prod(shape[1:])
        if self.get_cells:
            cells += self.get_cells(predictions)
        weights = patient_weights * self.select_rows(predictions)
        return np.asarray(np.bincount(cells, weights, math.prod(shape)).reshape(shape), float)


@dataclass(frozen=True, kw_only=True)
class ConfidentDisagreement(Measure):
    """Two means over each site's most confident rows, where the model is nearly always right.

    The first is the disagreement with the labels. The second is what that would be if every label
    were drawn from the prevalence, so their ratio estimates the noise rate.
    """

    def get_sensitivity(self, network: Network) -> float:
        # A new patient adds a weight of at most 1 to the selection and displaces less than 1 from
        # it, so each of the two sums of values in [0, 1] changes by at most 1.
        return math.sqrt(2) / CONFIDENT_FRACTION

    def compute(self, predictions: Predictions) -> Array:
        context = predictions.context
        counts = np.maximum(CONFIDENT_FRACTION * context.row_counts, context.site_data.min_rows)
        sums = self._sum_confident(predictions, np.ones(len(predictions.labels)), counts.round())
        return np.asarray(sums / counts.round()[:, None])

    def sum_patients(self, predictions: Predictions, patient_weights: Floats) -> Floats:
        totals = CONFIDENT_FRACTION * predictions.context.sum_by_site(patient_weights)
        return self._sum_confident(predictions, patient_weights, totals) / CONFIDENT_FRACTION

    def _sum_confident(
        self, predictions: Predictions, row_weights: Floats, totals: Array
    ) -> Floats:
        context, predicted = predictions.context, predictions.ranking.predicted_class
        chance = 1 - np.nan_to_num(context.task.arrays["class.prevalence"]).clip(0, 1)[predicted]
        values = np.column_stack([predicted != predictions.labels, chance])
        return context.sum_by_site(
            values * predictions.select_confident_rows(row_weights, totals)[:, None]
        )
