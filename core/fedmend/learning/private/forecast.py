"""Predictions of what noise costs, from the size of a study alone.

The constants were fitted to simulated studies with 2 to 26 classes; docs/private-training.md has
the figures.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fedmend.learning.private.base import StageStart
from fedmend.models.architectures import build_dense_network
from fedmend.models.capacity import prefers_linear_model

NOISE_VARIANCE_WEIGHT = 6.0
"""The weight of the noise's variance, relative to that of sampling, in an MLP's effective rows."""
REGULARIZATION_GAIN = 2.0
"""Multiplies those rows. Small weights and short training keep a private MLP from overfitting."""

LOSS_SCALE = 0.32
"""The accuracy lost per unit of the noise's L2 norm in the mean gradient, at log(classes) = 1."""
CLASS_EXPONENT = 1.8
"""The loss grows with this power of log(classes)."""
MIN_NOTABLE_LOSS = 0.005
"""A smaller loss, or a smaller saving, is not worth a change of the study."""


def prefers_linear_private_model(
    start: StageStart, input_shape: tuple[int, ...], hidden_widths: Sequence[int]
) -> bool:
    """Return whether a linear model is expected to beat an MLP under the noise of `start`.

    Noise acts like a smaller sample, so the rule for plain studies gets an effective row count.
    """
    class_count = len(start.prevalence)
    weight_count = build_dense_network(input_shape, hidden_widths, class_count).weight_count
    # With few inputs most weights are redundant, and their noise cancels. A quadratic model's size
    # stands for the number that matter.
    weight_count = min(weight_count, math.prod(input_shape) ** 2 * (class_count - 1) // 2)
    patient_count = max(start.patient_count, 1)
    noise_variance = (
        weight_count * (start.noise_multiplier / patient_count) ** 2 / start.stage_count
    )
    row_count = patient_count * max(start.rows_per_patient, 1)
    effective_row_count = REGULARIZATION_GAIN / (
        1 / row_count + NOISE_VARIANCE_WEIGHT * noise_variance
    )
    return prefers_linear_model(effective_row_count, start.prevalence, input_shape)


@dataclass(frozen=True)
class NoiseForecast:
    """Expected losses of accuracy, or of AUROC with two classes, as fractions."""

    accuracy_loss: float
    secure_accuracy_loss: float
    """With secure aggregation. Equal to `accuracy_loss` if that is in use or unavailable."""
    linear_accuracy_loss: float
    """For a linear model, relative to a linear model without noise."""

    @property
    def secure_aggregation_helps(self) -> bool:
        return self.accuracy_loss - self.secure_accuracy_loss >= MIN_NOTABLE_LOSS

    @property
    def smaller_model_helps(self) -> bool:
        return self.accuracy_loss - self.linear_accuracy_loss >= MIN_NOTABLE_LOSS

    def describe(self) -> list[str]:
        """Return one sentence on the cost, and one for each change that would lower it."""
        if not self.accuracy_loss:
            return ["No weights are trained, so noise affects only grants and estimates."]
        if self.accuracy_loss < MIN_NOTABLE_LOSS:
            return [f"Noise should cost less than {_format_points(MIN_NOTABLE_LOSS)} of accuracy."]
        sentences = [
            f"Noise should cost about {_format_points(self.accuracy_loss)} of accuracy "
            "(AUROC with two classes). The estimate may be several times too low."
        ]
        if self.secure_aggregation_helps:
            sentences.append(
                "With `privacy.secure_aggregation = true` it would cost about "
                f"{_format_points(self.secure_accuracy_loss)}."
            )
        if self.smaller_model_helps:
            sentences.append(
                'With `model.kind = "linear"` it would cost about '
                f"{_format_points(self.linear_accuracy_loss)}, but that model may fit less well."
            )
        return sentences


def forecast_noise(
    *,
    mu: float,
    site_count: int,
    patient_count: float,
    class_count: int,
    weight_count: int,
    linear_weight_count: int,
    shared_noise_ratio: float | None,
    secure_aggregation: bool,
) -> NoiseForecast:
    """Return the expected cost of the noise in training.

    Args:
        mu: The Gaussian privacy parameter of all stages' training together.
        site_count: The number of sites.
        patient_count: The training patients of all sites.
        class_count: The number of classes.
        weight_count: The trainable weights of the study's model.
        linear_weight_count: Those of a linear model on the same inputs.
        shared_noise_ratio: The noise of a secure sum over that of one site's own reply, or None if
            there are too few sites for secure aggregation.
        secure_aggregation: Whether the study uses it.
    """
    if not weight_count:
        return NoiseForecast(0, 0, 0)
    shared_ratio = shared_noise_ratio or math.sqrt(site_count)
    noise_ratio = shared_ratio if secure_aggregation else math.sqrt(site_count)
    max_loss = (1 - 1 / class_count) / 2

    def estimate_loss(noise_ratio: float, weight_count: int) -> float:
        noise_norm = noise_ratio * math.sqrt(weight_count) / (mu * max(patient_count, 1))
        loss = LOSS_SCALE * math.log(class_count) ** CLASS_EXPONENT * noise_norm
        return -max_loss * math.expm1(-loss / max_loss)

    return NoiseForecast(
        estimate_loss(noise_ratio, weight_count),
        estimate_loss(shared_ratio, weight_count),
        estimate_loss(noise_ratio, min(linear_weight_count, weight_count)),
    )


def _format_points(fraction: float) -> str:
    return f"{100 * fraction:.{int(fraction < 0.1)}f} points"
