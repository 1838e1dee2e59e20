"""Gradient matching (Zhu et al. 2019): fit rows whose gradients equal those that a site sent.

It supports two classes, and a linear model or one hidden layer. The first layer's gradient is then
Xᵀ·Φ, where X holds the rows and Φ[row, unit] is the row's error at the unit. Columns of Φ are
highly correlated, so the fit is by generalized least squares.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from privacy_audit_study import Step
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching
from torch import Tensor

from fedmend.arrays import Bools, Floats, Ints
from fedmend.models.dense import DenseNetwork
from fedmend.site.private_probes import CLIP_NORM
from fedmend.study.tasks import Phase

TOLERANCE = 0.25
"""A value is recovered if its error is below this many standard deviations."""
LEARNING_RATE = 0.2
GATE_WIDTHS = (0.3, 0.08)
"""The half-width of the smooth gate that replaces ReLU's in the backward pass: first and last."""
PRIOR_ROW_COUNT = 2_000
RIDGE = 1.0
"""Added to the diagonal of Φ's covariance, relative to its mean."""
WINDOWS_PER_STAGE = 2
"""A private stage's gradient rounds are averaged in this many windows, to reduce their noise."""


@dataclass(frozen=True)
class Observations:
    """Sums of gradients over each site's rows, at several models."""

    network: DenseNetwork
    weights: Floats
    """(sites, models, weight_count)."""
    sums: Floats
    """(sites, models, weight_count)."""
    clip_norms: Floats | None = None
    """(models,) norms by which a row's gradient is clipped and divided, or (1,) for a joint one."""


def observe_sketches(steps: Sequence[Step], row_counts: Ints) -> Observations | None:
    """Return the first stage's sketches, or None if the selector requests none."""
    if not (step := next((step for step in steps if step.task.phase is Phase.PROBE), None)):
        return None
    network, sketches = step.components.network, step.replies.arrays["sketches"]
    if sketches.shape[2] != network.weight_count:
        raise ValueError(
            f"the attack needs sketches of all {network.weight_count} weights, "
            f"got {sketches.shape[2]}; use fewer features"
        )
    weights = [network.initialize_weights(seed) for seed in step.task.arrays["seeds"].tolist()]
    weights = np.broadcast_to(weights, sketches.shape)
    if step.components.privacy_plan:
        return Observations(network, weights, CLIP_NORM * sketches, np.array([CLIP_NORM]))
    return Observations(network, weights, sketches * row_counts[:, None, None])


def observe_updates(steps: Sequence[Step], row_counts: Ints) -> Observations:
    """Return the training updates: all private gradients, or each stage's first plain update."""
    steps = [step for step in steps if step.task.phase is Phase.TRAIN]
    components = steps[0].components
    if components.privacy_plan:
        return _observe_private_updates([s for s in steps if "gradient" in s.replies.arrays])
    weights, sums = [], []
    # Several local steps are approximated by one at their midpoint (Zhu, Yao and Blaschko 2023).
    for step in (step for step in steps if step.task.round == 0):
        deltas = step.replies.arrays["weights"]
        total_rate = components.learner.get_learning_rate(0) * step.task.arrays["pace"][0]
        weights.append(step.task.arrays["weights"] + deltas / 2)
        sums.append(-deltas * row_counts[:, None] / total_rate)
    return Observations(components.network, np.stack(weights, 1), np.stack(sums, 1))


def _observe_private_updates(steps: Sequence[Step]) -> Observations:
    weights, sums, clip_norms = [], [], []
    for _, stage_steps in groupby(steps, lambda step: step.task.stage):
        for window in np.array_split(np.array([*stage_steps]), WINDOWS_PER_STAGE):
            weights.append(np.mean([step.task.arrays["weights"] for step in window], 0))
            sums.append(np.mean([step.replies.arrays["gradient"] for step in window], 0))
            clip_norms.append(window[0].task.arrays["clip_norm"].item())
    site_sums = np.stack(sums, 1)
    site_weights = np.broadcast_to(weights, site_sums.shape)
    return Observations(steps[0].components.network, site_weights, site_sums, np.array(clip_norms))


class _GradientModel:
    """Predicts one site's observations. A linear model is one unit that is always active."""

    def __init__(self, observations: Observations, site_index: int) -> None:
        network = observations.network
        self.is_linear = len(network.layer_names) == 1
        weights, sums = (
            _unpack_layers(network, values[site_index])
            for values in (observations.weights, observations.sums)
        )
        clip_norms = observations.clip_norms
        self.clip_norms = None if clip_norms is None else torch.tensor(clip_norms).float()[:, None]
        if self.is_linear:
            self.first_layer, targets = weights[0].diff(), sums[0].diff() / 2
            self.head, self.head_bias = torch.ones(len(targets), 1, 1), 0
        else:
            self.first_layer = weights[0]
            self.head, self.head_bias = weights[1][:, :-1].diff(), weights[1][:, -1].diff()
            # A unit with a tiny outgoing weight has more noise than signal, so it is given none.
            self.is_used = (self.head.abs() > 0.05 * self.head.std()).mT
            targets = torch.where(self.is_used, sums[0] / self.head.mT, 0)
        self.targets = targets.transpose(0, 1).flatten(1)
        """(inputs + 1, models × units)."""

    def compute_unit_errors(self, inputs: Tensor, labels: Tensor, gate_width: float) -> Tensor:
        """Return Φ, as (models, rows, units), for (rows, features + 1) `inputs`."""
        activations = inputs @ self.first_layer
        if self.is_linear:
            gates, logits = 1, activations[..., 0]
        else:
            gates = _SmoothedStep.apply(activations, gate_width, self.is_used)
            activations = activations.relu()
            logits = (activations @ self.head)[..., 0] + self.head_bias
        if self.clip_norms is None:
            return gates * (logits.sigmoid() - labels)[..., None]
        # A soft label mixes the clipped errors of both labels, which keeps the loss smooth.
        errors = logits.sigmoid() - torch.arange(2)[:, None, None]
        squared_norms = errors**2 * self._compute_squared_jacobian_norms(inputs, activations)
        if len(self.clip_norms) == 1:
            squared_norms = squared_norms.sum(1, keepdim=True)
        errors = errors * squared_norms.maximum(self.clip_norms**2).rsqrt()
        return gates * errors[0].lerp(errors[1], labels)[..., None]

    def _compute_squared_jacobian_norms(self, inputs: Tensor, hidden: Tensor) -> Tensor:
        """Return the (models, rows) squared norms of the rows' gradients at an error of 1."""
        if self.is_linear:
            return 2 * inputs.square().sum(1)
        first_layer = inputs.square().sum(1) * (hidden.detach().sign() @ self.head**2)[..., 0]
        return first_layer + 2 * (torch.linalg.vecdot(hidden, hidden) + 1)


class _SmoothedStep(torch.autograd.Function):
    """The step function times `mask`, with the derivative of a sigmoid of scale `width`."""

    @staticmethod
    def forward(context, values: Tensor, width: float, mask: Tensor) -> Tensor:
        slopes = (values / width).sigmoid_()
        context.slopes = slopes.addcmul_(slopes, slopes, value=-1).mul_(mask / width)
        return values.sign().relu_().mul_(mask.float())

    @staticmethod
    def backward(context, gradients: Tensor) -> tuple[Tensor, None, None]:
        return context.slopes.mul_(gradients), None, None


def _unpack_layers(network: DenseNetwork, flat: Floats) -> list[Tensor]:
    """Return each layer of (models, weight_count) `flat` as (models, inputs + 1, outputs)."""
    tensors = network.weights.unpack_tensors(torch.tensor(flat, dtype=torch.float32))
    return [
        torch.cat([tensors[f"{name}.weight"].mT, tensors[f"{name}.bias"][:, None]], 1)
        for name in network.layer_names
    ]


def reconstruct_rows(
    observations: Observations, site_index: int, row_count: int, step_count: int, seed: int
) -> tuple[Floats, Bools]:
    """Return `row_count` guesses of one site's scaled rows, and of their labels."""
    model, generator = _GradientModel(observations, site_index), torch.Generator().manual_seed(seed)
    feature_count = math.prod(observations.network.input_shape)

    def append_bias(rows: Tensor) -> Tensor:
        return torch.cat([rows, torch.ones(len(rows), 1)], 1)

    prior_rows = torch.randn(PRIOR_ROW_COUNT, feature_count, generator=generator)
    prior_labels = torch.arange(PRIOR_ROW_COUNT) % 2.0
    prior_errors = model.compute_unit_errors(append_bias(prior_rows), prior_labels, 1.0)
    prior_errors = prior_errors.transpose(0, 1).flatten(1)
    covariance = prior_errors.T @ prior_errors
    covariance.diagonal().add_(RIDGE * covariance.diagonal().mean())
    precision = torch.linalg.cholesky(covariance).cholesky_inverse().contiguous() * PRIOR_ROW_COUNT

    rows = (0.5 * torch.randn(row_count, feature_count, generator=generator)).requires_grad_()
    labels = torch.rand(row_count, generator=generator).requires_grad_()
    optimizer = torch.optim.Adam([rows, labels], betas=(0.9, 0.99))
    for progress in np.linspace(0, 1, step_count, endpoint=False).tolist():
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * math.cos(math.pi / 2 * progress**2) ** 2
        inputs, gate_width = append_bias(rows), float(np.interp(progress, (0, 1), GATE_WIDTHS))
        sums = inputs.T @ model.compute_unit_errors(inputs, labels, gate_width)
        sums = sums.transpose(0, 1).flatten(1)
        optimizer.zero_grad()
        sums.backward((sums.detach() - model.targets) @ precision)
        optimizer.step()
        labels.data.clamp_(0, 1)
    return rows.detach().numpy(), labels.detach().numpy() > 0.5


def count_recovered(guesses: tuple[Floats, Ints], records: tuple[Floats, Ints]) -> int:
    """Return the size of the largest one-to-one matching of `guesses` to `records`.

    Both are (rows, labels), in standard deviations. A pair needs equal labels, and every value
    within TOLERANCE.
    """
    is_close = (np.abs(guesses[0][:, None] - records[0]) < TOLERANCE).all(2)
    is_match = is_close & (guesses[1][:, None] == records[1])
    return int((maximum_bipartite_matching(csr_array(is_match)) >= 0).sum())
