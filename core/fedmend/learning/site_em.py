"""Site-aware expectation-maximization (EM): train on the posterior of each row's true class.

Each site fits its own error rate ε and class mix (see `site_noise`). The coordinator pools the
sites' expected errors into one confusion matrix R, where R[i, j] is P(label j | true class i) for
a label that passes through R.

A model that has memorized the noise explains every label, and so finds no errors. The fit therefore
starts by overestimating the noise: labels are taken as given only for a short warm-up, ε is then
fixed at a high estimate, and the predictions are sharpened by an exponent that decays to zero.
With two classes that would turn their overlap into noise, so the fit starts from a low ε instead.
"""

import math

import numpy as np

from fedmend.arrays import Array, Arrays, Floats, Ints
from fedmend.learning import by_class
from fedmend.learning.aggregate import Updates
from fedmend.learning.fedavg import FedAvg, Fraction, TrainingOptions
from fedmend.learning.site_noise import (
    BINARY_INITIAL_ERROR_RATE,
    FEW_CLASS_COUNT,
    INITIAL_ERROR_RATE,
    BatchLabels,
    SiteNoise,
    compute_commonness,
    compute_error_rate_penalty,
    estimate_disagreement_rate,
    store_original_labels,
)
from fedmend.robust_statistics import clip_row_counts
from fedmend.site.task_context import TaskContext
from fedmend.study.tasks import Field, Fields

# The schedule after the warm-up.
EM_ITERATIONS_PER_ROUND = 5
"""The number of EM iterations at a site in one round, divided among its batches, rounding up."""
FIXED_RATE_DURATION = 0.15
"""The fraction of the rounds for which ε is fixed by `estimate_disagreement_rate`."""
SHARPENING_DURATION = 0.65
"""The fraction of the rounds over which the sharpening exponent decays linearly to zero."""

# The coordinator's estimates.
ERRORS_UPDATE_WEIGHT = 0.5
"""The weight of the latest round in the exponential moving average of the pooled errors."""
PRIOR_UPDATE_WEIGHT = 0.7
"""The weight of the latest round in the exponential moving average of the class prior."""
MIN_CLASS_PRIOR = 1e-4
"""The lower bound on a class's pooled probability, which keeps ratios to the prior finite."""
MAX_INFLOW_RATIO = 1.3
"""R assigns a label to at most this many rows of other classes per row of that label's class.
Otherwise a class that the model has not yet learnt would be classified as noise, and never learnt.
"""
EXPOSURE_SMOOTHING = 0.02
"""The pseudo-count added to each class's exposure, as a fraction of the mean exposure. It shrinks a
class's row of R towards the class prior when there is little data."""
MAX_DIFFUSE_RATIO = 5.0
"""An entry of R up to this multiple of its row's mean entry may be sampling noise."""

# The default warm-up and sharpening of dense networks, which learn the signal in about two epochs
# and then, given enough weights, memorize every wrong label.
DENSE_WARM_UP_EPOCHS = 1.5
"""The length of the warm-up, in epochs over all sites' rows, subject to the next three bounds."""
DENSE_MAX_WARM_UP_FRACTION = 0.1
"""The upper bound on the warm-up, as a fraction of the rounds. The lower bounds override it."""
DENSE_MIN_WARM_UP_STEPS = 8
"""The lower bound on the warm-up, in local steps."""
DENSE_MIN_WARM_UP_ROUNDS = 2
"""The lower bound on the warm-up, in rounds."""
DENSE_SHARPENING_SCALE = 0.2
"""The sharpening exponent per trainable weight per row, a measure of the capacity to memorize."""
DENSE_SHARPENING_RANGE = (0.2, 0.6)
"""The bounds on that exponent."""

# The same for other networks. They train more slowly, and an undertrained model would classify its
# own mistakes as noise.
MODULE_WARM_UP_FRACTION = 0.25
"""The length of the warm-up, as a fraction of the rounds."""
MODULE_MIN_WARM_UP_STEPS = 100
"""The lower bound on the warm-up, in local steps."""
MODULE_SHARPENING = 0.1
"""The sharpening exponent."""

# How far a site's class mix is estimated from its features rather than its labels. Among few sites,
# a model can identify the site by its features, so its predictions already include the site's mix.
MAX_FEATURE_EVIDENCE = 0.75
"""The limit of the features' weight as the number of sites grows."""
FEATURE_EVIDENCE_HALF_SITE_COUNT = 200
"""The number of sites at which that weight is half its limit."""

# Numerical safeguards.
_MIN_SMOOTHING = 1e-9
"""Keeps the pseudo-count positive before any errors have been reported."""
_MIN_INFLOW = 1e-30
"""Prevents division by zero for a label that R never assigns."""
_MIN_RELATIVE_LOGIT = -20
"""The floor on a logit minus its row's maximum. It avoids denormals, which are 100 times slower."""


class SiteEmOptions(TrainingOptions):
    """The options of `site-em`."""

    warm_up: Fraction | None = None
    """The fraction of the rounds in which labels are taken as given. By default it depends on the
    network and the data size."""
    sharpening: Fraction | None = None
    """The initial exponent of `sharpen_predictions`. By default it depends on the same, and is 0
    with two classes."""
    rare_below: Fraction = 0.5
    """A class is rare, and its error rates are bounded, below this fraction of the mean prior."""


class SiteEm(FedAvg):
    """`FedAvg` on posterior targets.

    The state adds the schedule ("warm_up" in rounds, "sharpening", "feature_evidence") and the
    noise model: R as "confusion", the class "prior", the mean ε as "rate", and "errors".

    "errors"[i, j] is the expected proportion of rows with true class i and wrong label j. Its
    diagonal holds each class's *exposure*: the proportion whose label passed through R.
    """

    Options = SiteEmOptions
    options: SiteEmOptions
    COORDINATOR_ONLY_KEYS = (*FedAvg.COORDINATOR_ONLY_KEYS, "errors")

    @property
    def weight_decay_factor(self) -> float:
        # With many classes the full decay leaves the model underconfident, which blurs the
        # posterior. Unlike `FedAvg`, this learner does not rely on decay to resist wrong labels.
        return math.sqrt(min(FEW_CLASS_COUNT / self.network.class_count, 1))

    @property
    def _is_binary(self) -> bool:
        return self.network.class_count == 2

    def initialize_state(self, seed: int, row_counts: Ints) -> Arrays:
        state, class_count = super().initialize_state(seed, row_counts), self.network.class_count
        errors, prior = np.zeros((class_count, class_count)), np.full(class_count, 1 / class_count)
        schedule = self._compute_schedule(row_counts, *state["pace"])
        error_rate = BINARY_INITIAL_ERROR_RATE if self._is_binary else INITIAL_ERROR_RATE
        return state | schedule | self._build_noise_state(errors, prior, error_rate)

    def get_reply_fields(self, round_index: int) -> Fields:
        class_count = self.network.class_count
        description = "For each likely true class, the expected share of each wrong label."
        return {
            **super().get_reply_fields(round_index),
            **by_class.get_reply_fields("errors", (class_count, class_count), description),
            "prior": Field((class_count,), "float32", "The model's mean prediction in the round."),
            "rate": Field((1,), "float32", "The site's estimate of its own error rate."),
        }

    def train_locally(self, context: TaskContext) -> Arrays:
        store_original_labels(context)
        task, class_count = context.task, self.network.class_count
        step_count, batch_size = self.get_local_schedule(context)
        replicas = self.create_replicas(context)
        # The fraction of the rounds since the warm-up ended; negative during the warm-up.
        elapsed = (task.round - task.arrays["warm_up"].item()) / self.round_count
        progress = min(max(elapsed / SHARPENING_DURATION, 0), 1)
        exponent = task.arrays["sharpening"].item() * (1 - progress)
        # The penalty would cancel the initial overestimate of ε, so it grows as that fades.
        penalty = compute_error_rate_penalty(class_count) * (1 if self._is_binary else progress**2)
        noise = SiteNoise(context, batch_size, self.options.rare_below, penalty)
        prior = np.zeros((len(context.site_indices), class_count), np.float32)
        counts = np.zeros((*prior.shape, class_count), np.float32)  # [site, true class, label]
        for batch in self.iterate_batches(context):
            logits = replicas(batch.inputs).logits
            predictions = _compute_softmax(logits.numpy(force=True).mT.copy())
            mean_prediction = predictions.sum(2) / batch_size
            labels = BatchLabels.from_context(context, batch.row_indices)
            targets = labels.current
            if elapsed >= 0:
                sharpened = sharpen_predictions(predictions, mean_prediction, exponent)
                fixed_rate = None
                if elapsed < FIXED_RATE_DURATION and not self._is_binary:
                    fixed_rate = estimate_disagreement_rate(sharpened, labels)
                iteration_count = math.ceil(EM_ITERATIONS_PER_ROUND / step_count)
                targets = noise.fit_batch(sharpened, labels, iteration_count, fixed_rate)
                counts += targets @ labels.original.mT
            prior += mean_prediction / step_count
            # The gradient of the cross-entropy against `targets`, at half the cost of autograd.
            gradients = context.to_tensor((predictions - targets) / batch_size).mT
            replicas.apply_output_gradients(logits, gradients, self.get_learning_rate(task.round))
        noise.save_statistics()
        class_row_counts, error_rates = counts.sum(2), noise.error_rate[:, 0]
        np.einsum("sii->si", counts)[:] = class_row_counts * error_rates  # Exposure.
        errors = by_class.build_proportion_reply(
            context, "errors", counts, class_row_counts, step_count * batch_size
        )
        return replicas.extract_updates() | errors | {"prior": prior, "rate": error_rates}

    def aggregate_updates(self, state: Arrays, round_index: int, updates: Updates) -> Arrays:
        round_errors = updates.pool_proportions("errors")
        round_prior = updates.pool_proportions("prior").clip(MIN_CLASS_PRIOR)
        errors = state["errors"] + ERRORS_UPDATE_WEIGHT * (round_errors - state["errors"])
        prior = state["prior"] + PRIOR_UPDATE_WEIGHT * (round_prior - state["prior"])
        error_rate = updates.pool_proportions("rate").item()
        noise_state = self._build_noise_state(errors, prior / prior.sum(), error_rate)
        return super().aggregate_updates(state, round_index, updates) | noise_state

    def _compute_schedule(self, row_counts: Ints, step_count: int, batch_size: int) -> Arrays:
        """Return the state's "warm_up", "sharpening" and "feature_evidence" for these sites."""
        site_count, total_row_count = len(row_counts), float(clip_row_counts(row_counts).sum())
        options, round_count = self.options, self.round_count
        if self.network.is_dense:
            sites_per_round = min(self.count_participants(site_count), site_count)
            epoch_count = round_count * sites_per_round * step_count * batch_size / total_row_count
            min_rounds = max(DENSE_MIN_WARM_UP_STEPS / step_count, DENSE_MIN_WARM_UP_ROUNDS)
            warm_up = min(DENSE_WARM_UP_EPOCHS / epoch_count, DENSE_MAX_WARM_UP_FRACTION)
            warm_up = max(warm_up, min_rounds / round_count)
            sharpening = DENSE_SHARPENING_SCALE * self.network.weight_count / total_row_count
            sharpening = np.clip(sharpening, *DENSE_SHARPENING_RANGE)
        else:
            min_fraction = MODULE_MIN_WARM_UP_STEPS / (step_count * round_count)
            warm_up, sharpening = max(MODULE_WARM_UP_FRACTION, min_fraction), MODULE_SHARPENING
        if self._is_binary:
            sharpening = 0
        schedule = {
            "warm_up": (warm_up if options.warm_up is None else options.warm_up) * round_count,
            "sharpening": sharpening if options.sharpening is None else options.sharpening,
            "feature_evidence": (
                MAX_FEATURE_EVIDENCE * site_count / (site_count + FEATURE_EVIDENCE_HALF_SITE_COUNT)
            ),
        }
        return {key: np.array([value], np.float32) for key, value in schedule.items()}

    def _build_noise_state(self, errors: Floats, prior: Floats, error_rate: float) -> Arrays:
        confusion = estimate_confusion(errors, prior, self.options.rare_below, error_rate)
        state = {"errors": errors, "prior": prior, "confusion": confusion, "rate": [error_rate]}
        return {key: np.asarray(values, np.float32) for key, values in state.items()}


def sharpen_predictions(predictions: Floats, mean_prediction: Floats, exponent: float) -> Floats:
    """Scale (sites, classes, rows) `predictions` by (p / mean) ** `exponent`, and renormalize.

    Sharpening relative to the (sites, classes) `mean_prediction` does not suppress a rare class.
    """
    if not exponent:
        return predictions
    odds = predictions * (predictions / mean_prediction[..., None]) ** exponent
    return np.asarray(odds / odds.sum(1, keepdims=True))


def estimate_confusion(
    errors: Floats, prior: Floats, rare_below: float, error_rate: float
) -> Floats:
    """Return the row-stochastic R from the pooled (classes, classes) `errors` and class `prior`.

    The part of the mean ε, `error_rate`, that `errors` lacks was withheld by the sites' output
    filters, and is assumed to follow `prior`.

    R is scaled so that the most often mislabelled class has R[i, i] = 0. Its off-diagonal entries
    are then bounded for classes that are rare by `rare_below`, and by `MAX_INFLOW_RATIO`.
    """
    exposure, off_diagonal = errors.diagonal(), 1 - np.eye(len(prior))
    withheld_exposure = max(error_rate - float(exposure.sum()), 0) / len(prior)
    smoothing = EXPOSURE_SMOOTHING * exposure.mean() + withheld_exposure + _MIN_SMOOTHING
    rates: Floats = off_diagonal * (errors + smoothing * prior) / (exposure + smoothing)[:, None]
    rates, commonness = smooth_diffuse_rates(rates), compute_commonness(prior, rare_below)
    rates = _limit_rare_class_rates(rates / rates.sum(1).max(), commonness)
    rates *= np.minimum(MAX_INFLOW_RATIO * prior / (prior @ rates + _MIN_INFLOW), 1)
    return np.asarray(rates + np.diag(np.maximum(1 - rates.sum(1), 0)))


def smooth_diffuse_rates(rates: Floats) -> Floats:
    """Shrink the small entries of the (classes, classes) `rates`, whose diagonal is 0.

    With many classes, most entries rest on a few rows. Each entry's part up to `MAX_DIFFUSE_RATIO`
    times its row's mean moves towards the mean of those parts. The excess, such as a pair of
    classes that are often confused, is kept. Up to `FEW_CLASS_COUNT` classes, nothing changes.
    """
    class_count = len(rates)
    shrinkage, off_diagonal = max(1 - FEW_CLASS_COUNT / class_count, 0), 1 - np.eye(class_count)
    row_means = rates.sum(1, keepdims=True) / (class_count - 1)
    diffuse = np.minimum(rates, MAX_DIFFUSE_RATIO * row_means)
    pooled = off_diagonal * diffuse.sum() / off_diagonal.sum()
    return np.asarray(rates + shrinkage * (pooled - diffuse))


def _limit_rare_class_rates(rates: Floats, commonness: Floats) -> Floats:
    """Bound a rare class's false-positive and miss rates in `rates` by those of common classes.

    The data cannot distinguish a rare diagnosis that is hard to learn from scattered label errors.
    """

    def shrink_excess(values: Array, baseline: Array) -> Array:
        return np.asarray(np.minimum(values, baseline + commonness * (values - baseline)))

    rates = shrink_excess(rates, (rates @ commonness)[:, None] / (len(commonness) - 1))
    miss_rates = rates.sum(1)
    bounded_miss_rates = shrink_excess(miss_rates, commonness @ miss_rates / commonness.sum())
    return np.asarray(rates * (bounded_miss_rates / miss_rates)[:, None])


def _compute_softmax(logits: Array) -> Floats:
    """Return the softmax of (sites, classes, rows) `logits` over the classes."""
    odds = np.exp(np.maximum(logits - logits.max(1, keepdims=True), _MIN_RELATIVE_LOGIT))
    return np.asarray(odds / odds.sum(1, keepdims=True))
