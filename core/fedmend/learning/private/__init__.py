"""The learners for studies with differential privacy. `base.PrivateLearner` is their interface."""

from fedmend.learning.private.base import PrivateLearner
from fedmend.learning.private.forecast import (
    NoiseForecast,
    forecast_noise,
    prefers_linear_private_model,
)
from fedmend.learning.private.gradient_descent import PrivateFedAvg, PrivateFedSgd, PrivateSiteEm
from fedmend.learning.private.network_check import check_private_network

__all__ = [
    "PRIVATE_LEARNERS",
    "NoiseForecast",
    "PrivateLearner",
    "check_private_network",
    "forecast_noise",
    "prefers_linear_private_model",
]

PRIVATE_LEARNERS: dict[str, type[PrivateLearner]] = {
    "fedsgd": PrivateFedSgd,
    "fedavg": PrivateFedAvg,
    "site-em": PrivateSiteEm,
}
