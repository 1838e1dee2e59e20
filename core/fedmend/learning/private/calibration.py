"""Calibration of the averaged model, and estimation of the error rate, from unclipped sums.

Clipping weakens the rows that a model gets wrong, so it leaves the model overconfident and biased
against rare classes. The last rounds of a stage therefore fit

    logits ← exp(t)·(logits - log π) + log π + b

by maximum likelihood, and fold t and b into the output layer. The state's "calibration" holds
(b, t, logit(ε)). Each round is a Kalman update, so a sum that is mostly noise changes little.
"""

import math

import numpy as np
from scipy.special import expit, logit

from fedmend.arrays import Arrays, Floats
from fedmend.learning.private.row_errors import compute_row_errors
from fedmend.models.network import Network
from fedmend.site.task_context import TaskContext

SENSITIVITY = 2.0
"""A row's terms for b, t and logit(ε) have norms of at most √2, 1 and 1."""
MIN_PREVALENCE = 1e-3
INITIAL_ERROR_RATE = 0.05
ERROR_RATE_RANGE = (0.002, 0.6)

PRIOR_STD_RANGE = (0.5, 0.1)
"""The prior standard deviation of b and t, where the clipping ratio is 0 and where it is 1."""
ERROR_RATE_PRIOR_STD = 1.0
STAGE_VARIANCE_FRACTION = 0.25
"""The fraction of the prior variance that each later stage's training adds."""
SCALE_CURVATURE = 0.15
"""The assumed curvature of the loss in t, if no class is rare."""
ERROR_RATE_CURVATURE = 0.5
"""The assumed curvature in logit(ε), as a fraction of its upper bound ε·(1 - ε)."""
MAX_STEP = 0.7


def find_output_layer(network: Network) -> tuple[slice, slice] | None:
    """Return the slices of the last matrix and bias in `network`, if they output the logits."""
    layout, class_count = network.weights, network.class_count
    names = [*layout.shapes][-2:]
    shapes = [layout.shapes[name] for name in names]
    if len(names) < 2 or shapes[0][:1] != (class_count,) or shapes[1] != (class_count,):
        return None
    if names[0] in network.offset_names:  # Scaling an offset would not scale the logits.
        return None
    return (layout.slices[names[0]], layout.slices[names[1]]) if "bias" in names[1] else None


def begin_calibration(
    network: Network, previous_state: Arrays, prevalence: Floats, clip_ratio: float
) -> Arrays:
    """Return the state for a stage, which continues from `previous_state` unless it is empty."""
    std = np.interp(clip_ratio, (0, 1), PRIOR_STD_RANGE)
    variances = np.append(np.full(network.class_count + 1, std), ERROR_RATE_PRIOR_STD) ** 2
    values = np.append(np.zeros(network.class_count + 1), logit(INITIAL_ERROR_RATE))
    if previous_state:
        values = previous_state["calibration"]
        variances = previous_state["calibration_variances"] + STAGE_VARIANCE_FRACTION * variances
    prevalence = np.maximum(prevalence, MIN_PREVALENCE / prevalence.shape[-1])
    return {
        "calibration": values,
        "calibration_variances": variances,
        "label_prevalence": (prevalence / prevalence.sum(-1, keepdims=True)).astype(np.float32),
    }


def get_error_rate(state: Arrays) -> float:
    """Return the current estimate of ε."""
    return float(expit(state["calibration"][-1]))


def calibrate_weights(network: Network, weights: Floats, state: Arrays) -> Floats:
    """Return `weights` with the calibration in `state` folded into the output layer, if any."""
    if not (output_layer := find_output_layer(network)):
        return weights
    (matrix, bias), weights = output_layer, weights.copy()
    offsets, scale = state["calibration"][:-2], math.exp(state["calibration"][-2])
    weights[matrix] *= scale
    prior_logits = network.label_task.to_logits(np.log(state["label_prevalence"]))
    weights[bias] = scale * weights[bias] + (1 - scale) * prior_logits + offsets
    return weights


def compute_gradient_sums(context: TaskContext, log_probabilities: Floats) -> Floats:
    """Return the (sites, classes + 2) sums of each patient's mean gradient at "calibration".

    `log_probabilities` are the task's model's, for `context.row_indices`. A row's term for t is
    divided by the range of its logits. That bounds it, and ignores the label, so adds no bias.
    """
    task = context.network.label_task
    with np.errstate(all="ignore"):
        logits = np.asfortranarray(task.to_logits(log_probabilities), np.float64)
        errors, excess_rates = compute_row_errors(context, logits, context.row_indices)
        logits = logits - task.to_logits(np.log(context.task.arrays["label_prevalence"]))
        scale_terms = (errors * logits).sum(1) / np.maximum(np.ptp(logits, axis=1), 1)
        # Only a row with several labels can exceed the bounds on its errors and its excess rate.
        errors *= np.minimum(math.sqrt(2) / np.linalg.norm(errors, axis=1, keepdims=True), 1)
        terms = np.column_stack([errors, scale_terms.clip(-1, 1), -excess_rates.clip(-1, 1)])
    terms[~np.isfinite(terms).all(1)] = 0
    terms *= context.site_data.patient_weights[context.row_indices, None]
    return context.sum_by_site(terms)


def update_calibration(
    network: Network, state: Arrays, gradient: Floats, noise_std: float
) -> Arrays:
    """Return `state` after observing the mean `gradient`, whose entries have `noise_std`."""
    prevalence, error_rate = state["label_prevalence"], get_error_rate(state)
    balance = math.sqrt(min(2 * (1 - np.vecdot(prevalence, prevalence)).sum(), 1))
    curvatures = np.append(
        network.label_task.select_outputs(prevalence),
        [SCALE_CURVATURE * balance, ERROR_RATE_CURVATURE * error_rate * (1 - error_rate)],
    )
    variances = state["calibration_variances"]
    # Without noise, every round is a Newton step.
    total_variances = variances * curvatures**2 + noise_std**2
    gains = variances * curvatures**2 / total_variances if noise_std else 1.0
    steps = (-gains * gradient / curvatures).clip(-MAX_STEP, MAX_STEP)
    values = state["calibration"].copy()
    values[:-2] *= math.exp(steps[-2])  # The gradient is for scaling logits that include b.
    values += steps
    values[-1] = np.clip(values[-1], *logit(ERROR_RATE_RANGE))
    # The curvatures are approximate, so a step leaves an error of about its own size.
    return state | {
        "calibration": values,
        "calibration_variances": (1 - gains) * variances + gains * steps**2,
    }
