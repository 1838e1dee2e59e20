"""Clipping of a dense network's per-patient gradients without forming them (Li et al., 2022).

A layer's gradient is the sum over rows of input ⊗ error, so its squared norm is the inner product
of the Gram matrices of the inputs and of the errors. NumPy is used because its products with a few
columns, one for each class, take a third of torch's time.
"""

import numpy as np

from fedmend.arrays import Floats
from fedmend.models.dense import DenseNetwork
from fedmend.models.inputs import ModelInputs
from fedmend.models.patient_batches import (
    ROUNDING_MARGIN,
    LogitGradients,
    PatientBatch,
    compute_clip_factors,
)

MAX_GRAM_ROWS = 128
"""A patient with more rows gets an explicit gradient, since Gram matrices grow quadratically."""
_UNDERFLOW_MARGIN = 1e-24
"""Added to products of errors, which could underflow to 0 although huge inputs multiply them."""


class GhostClipping:
    """Clips the gradients of `network` at `weights`, for rows of `inputs`."""

    def __init__(self, network: DenseNetwork, weights: Floats, inputs: ModelInputs) -> None:
        self._network, self._inputs = network, inputs
        self._layers = self._unpack_layers(weights)

    def add_patients(
        self, total: Floats, patients: PatientBatch, logit_gradients: LogitGradients
    ) -> None:
        """Add each patient's mean gradient, clipped to norm 1, to the (weight_count,) `total`."""
        max_row_count = min(self._network.max_batch_rows, MAX_GRAM_ROWS)
        if (row_count := patients.row_indices.shape[1]) <= max_row_count:
            batch_size = self._network.max_batch_rows // max(row_count, row_count**2 // 16)
            for batch in patients.split(max(batch_size, 1), axis=0):
                self._add_batch(total, batch, logit_gradients)
            return
        for patient in patients.split(1, axis=0):
            gradient = np.zeros_like(total)
            for batch in patient.split(self._network.max_batch_rows, axis=1):
                self._add_products(gradient, self._backpropagate(batch, logit_gradients))
            squared_norm = np.square(gradient).sum(dtype=np.float64) * (1 + ROUNDING_MARGIN)
            if factor := float(compute_clip_factors(np.asarray(squared_norm))):
                total += factor * gradient

    def _add_batch(
        self, total: Floats, batch: PatientBatch, logit_gradients: LogitGradients
    ) -> None:
        shape, layers = batch.row_indices.shape, self._backpropagate(batch, logit_gradients)
        products = np.zeros((*shape, shape[1]), np.float32)
        for activations, errors in layers:
            input_gram = _compute_gram(activations, shape) + 1  # The bias's input is 1.
            products += input_gram * (_compute_gram(errors, shape) + _UNDERFLOW_MARGIN)
        # The gradients of a patient's rows can cancel, so the rounding error of the squared norm
        # scales with the sum of their norms.
        margins = ROUNDING_MARGIN * np.sqrt(products.diagonal(0, 1, 2)).sum(1) ** 2
        factors = compute_clip_factors(products.sum((1, 2)) + margins).repeat(shape[1])
        for activations, errors in layers:
            activations[factors == 0] = errors[factors == 0] = 0
            errors *= factors[:, None]
        self._add_products(total, layers)

    def _backpropagate(
        self, batch: PatientBatch, logit_gradients: LogitGradients
    ) -> list[tuple[Floats, Floats]]:
        """Return each layer's (rows, inputs) activations and weighted (rows, outputs) errors."""
        row_indices = batch.row_indices.reshape(-1)
        activations = [self._inputs[row_indices].reshape(len(row_indices), -1)]
        *hidden_layers, (head_matrix, head_bias) = self._layers
        for matrix, bias in hidden_layers:
            hidden = activations[-1] @ matrix
            hidden += bias
            activations.append(hidden.clip(0, np.inf, out=hidden))
        # Column-major order makes reductions over the classes fast.
        logits = np.asfortranarray(activations[-1] @ head_matrix) + head_bias
        errors = [logit_gradients(logits, row_indices) * batch.row_weights.reshape(-1, 1)]
        for (matrix, _), hidden in zip(self._layers[:0:-1], activations[:0:-1], strict=True):
            errors.insert(0, errors[0] @ matrix.T)
            errors[0] *= hidden > 0
        return list(zip(activations, errors, strict=True))

    def _add_products(self, total: Floats, layers: list[tuple[Floats, Floats]]) -> None:
        """Add the gradient of the activations and errors in `layers` to `total`."""
        views = self._unpack_layers(total)
        for (matrix, bias), (activations, errors) in zip(views, layers, strict=True):
            matrix += activations.T @ errors
            bias += np.ones(len(errors), np.float32) @ errors

    def _unpack_layers(self, flat: Floats) -> list[tuple[Floats, Floats]]:
        """Return each layer's (inputs, outputs) matrix and its bias, as views of `flat`."""
        slices, layers = self._network.weights.slices, []
        for name in self._network.layer_names:
            bias = flat[slices[f"{name}.bias"]]
            layers.append((flat[slices[f"{name}.weight"]].reshape(-1, len(bias)), bias))
        return layers


def _compute_gram(values: Floats, batch_shape: tuple[int, ...]) -> Floats:
    """Return the (patients, rows, rows) Gram matrices of (patients × rows, width) `values`."""
    if batch_shape[1] == 1:
        return np.asarray(np.einsum("ij,ij->i", values, values)[:, None, None])
    values = np.ascontiguousarray(values).reshape(*batch_shape, -1)
    return np.asarray(values @ values.mT)
