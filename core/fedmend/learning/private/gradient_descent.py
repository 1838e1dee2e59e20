"""Full-batch gradient descent on clipped per-patient gradients, followed by calibration."""

import math
from dataclasses import astuple
from functools import cached_property
from typing import ClassVar

import numpy as np

from fedmend.arrays import Arrays, Floats, Ints
from fedmend.learning.private import calibration, optimizer
from fedmend.learning.private.base import PrivateLearner, StageStart
from fedmend.learning.private.hyperparameters import (
    Hyperparameters,
    get_round_count,
    has_one_hidden_layer,
    is_linear,
)
from fedmend.learning.private.options import (
    PrivateFedSgdOptions,
    PrivateOptions,
    PrivateSiteEmOptions,
)
from fedmend.learning.private.row_errors import compute_row_errors
from fedmend.models.patient_gradients import ClippedGradients
from fedmend.settings import Settings
from fedmend.site.task_context import TaskContext
from fedmend.study.tasks import Field, Fields, Mechanism

MAX_CALIBRATION_ROUNDS = 4
MIN_ROUNDS_PER_CALIBRATION_ROUND = 5
CALIBRATION_FRACTION = 0.06
"""The fraction of a stage's budget that its calibration rounds spend together."""

# Random initial weights are noise that small learning rates would not remove.
LINEAR_INITIAL_SCALE = 0.01
OUTPUT_INITIAL_SCALE = 0.1
SHALLOW_INPUT_INITIAL_SCALE = 0.1
DEEP_INPUT_INITIAL_SCALE = 0.3


class PrivateFedAvg(PrivateLearner):
    """One step at the coordinator in each round, on the cross-entropy.

    Sites take no local steps, since each would make a patient's term depend on the others. The
    state holds the arrays of `optimizer` and `calibration`, and the stage's "hyperparameters".
    """

    Options: ClassVar[type[Settings]] = PrivateOptions
    options: PrivateOptions
    supports_multilabel = True

    @property
    def round_count(self) -> int:
        return get_round_count(self.network, self.options)

    @cached_property
    def _calibration_round_count(self) -> int:
        if not calibration.find_output_layer(self.network):
            return 0
        return min(self.round_count // MIN_ROUNDS_PER_CALIBRATION_ROUND, MAX_CALIBRATION_ROUNDS)

    @property
    def _step_count(self) -> int:
        """The number of gradient rounds, which precede the calibration rounds."""
        return self.round_count - self._calibration_round_count

    def begin_stage(self, start: StageStart) -> Arrays:
        values = Hyperparameters.for_stage(start, self.network, self.options, self._step_count)
        previous_state = start.previous_state
        state = calibration.begin_calibration(
            self.network, previous_state, start.prevalence, values.clip_ratio
        )
        if not previous_state:
            previous_state = self._initialize_model(start.seed, state["label_prevalence"])
            previous_state |= optimizer.initialize_optimizer(previous_state.pop("weights"))
        return previous_state | state | {"hyperparameters": np.array(astuple(values))}

    def _initialize_model(self, seed: int, prevalence: Floats) -> Arrays:
        """Return a model with small weights that predicts about `prevalence` for every row."""
        network = self.network
        model = network.initialize_model(seed)
        if output_layer := calibration.find_output_layer(network):
            weights, (matrix, bias) = model["weights"], output_layer
            weights[matrix] *= LINEAR_INITIAL_SCALE if is_linear(network) else OUTPUT_INITIAL_SCALE
            log_prevalence = np.log(prevalence)
            log_prevalence -= log_prevalence.mean(-1, keepdims=True)
            weights[bias] = network.label_task.to_logits(log_prevalence)
            if network.is_dense and not is_linear(network):
                is_shallow = has_one_hidden_layer(network)
                scale = SHALLOW_INPUT_INITIAL_SCALE if is_shallow else DEEP_INPUT_INITIAL_SCALE
                weights[next(iter(network.weights.slices.values()))] *= scale
        return model

    def get_model(self, state: Arrays) -> Arrays:
        weights = calibration.calibrate_weights(self.network, state["average"], state)
        return {"weights": weights, "buffers": state["buffers"], "counters": state["counters"]}

    def get_error_rate(self, state: Arrays) -> float:
        """Return the ε of `likelihood` that sites train with."""
        return 0.0

    def get_task_arrays(self, state: Arrays, round_index: int) -> Arrays:
        arrays = self.get_model(state)
        if round_index < self._step_count:
            arrays["weights"] = state["iterate"]
        return arrays | {
            "clip_norm": np.array([_read_hyperparameters(state).clip_norm], np.float32),
            "error_rate": np.array([self.get_error_rate(state)], np.float32),
            "label_prevalence": state["label_prevalence"],
        }

    def get_reply_fields(self, round_index: int) -> Fields:
        if round_index < self._step_count:
            budget_fraction = 1 - CALIBRATION_FRACTION * bool(self._calibration_round_count)
            mechanism = Mechanism(1, budget_fraction / self._step_count)
            description = "The sum of the patients' gradients, each clipped to a fixed length."
            shape = (self.network.weight_count,)
            return {
                "gradient": Field(shape, "float32", description, None, mechanism, is_update=True)
            }
        budget_fraction = CALIBRATION_FRACTION / self._calibration_round_count
        mechanism = Mechanism(calibration.SENSITIVITY, budget_fraction)
        description = "Sums of how far the predicted probabilities are from the labels."
        shape = (self.network.class_count + 2,)
        return {"calibration": Field(shape, "float32", description, mechanism=mechanism)}

    def train_locally(self, context: TaskContext) -> Arrays:
        arrays = context.task.arrays
        if context.task.round >= self._step_count:
            log_probabilities = self.network.predict_log_probabilities(
                arrays, context.inputs, context.row_indices
            )
            sums = calibration.compute_gradient_sums(context, log_probabilities)
            return {"calibration": sums.astype(np.float32)}

        def compute_logit_gradients(logits: Floats, row_indices: Ints) -> Floats:
            errors = compute_row_errors(context, logits, row_indices)[0]
            return np.divide(errors, arrays["clip_norm"], out=errors)

        gradients = ClippedGradients(self.network, arrays, context.inputs)
        patient_indices = context.site_data.patient_indices
        site_sums = [
            gradients.compute_sum(indices, patient_indices[indices], compute_logit_gradients)
            for indices in np.split(context.row_indices, np.cumsum(context.row_counts)[:-1])
        ]
        return {"gradient": np.stack(site_sums)}

    def apply_sums(
        self, state: Arrays, round_index: int, sums: Arrays, patient_count: float
    ) -> Arrays:
        values, patient_count = _read_hyperparameters(state), max(patient_count, 1)
        [(name, field)] = self.get_reply_fields(round_index).items()
        assert field.mechanism
        mean, noise_std = sums[name] / patient_count, values.noise * field.mechanism.sensitivity
        noise_std /= math.sqrt(field.mechanism.budget_fraction)
        if name == "calibration":
            return calibration.update_calibration(self.network, state, mean, noise_std)
        gradient = (mean * values.clip_norm).astype(np.float32)
        noise_std *= values.clip_norm
        return optimizer.apply_gradient(
            state, gradient, noise_std, self.network.weights, values, self._step_count
        )


class PrivateFedSgd(PrivateFedAvg):
    """`PrivateFedAvg`, which is already one step in each round, with the options of `fedsgd`."""

    Options = PrivateFedSgdOptions


class PrivateSiteEm(PrivateFedAvg):
    """`PrivateFedAvg` on the likelihood of noisy labels, with one error rate for all sites.

    A site's own rate would make each patient's term depend on the other patients.
    """

    Options = PrivateSiteEmOptions

    def get_error_rate(self, state: Arrays) -> float:
        return calibration.get_error_rate(state)


def _read_hyperparameters(state: Arrays) -> Hyperparameters:
    return Hyperparameters(*state["hyperparameters"].tolist())
