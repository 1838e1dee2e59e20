"""The options of the private learners, which accept every key of their plain namesakes."""

from pydantic import Field as Option

from fedmend.learning.fedavg import TrainingOptions
from fedmend.learning.fedsgd import FedSgdOptions
from fedmend.learning.site_em import SiteEmOptions


class PrivateOptions(TrainingOptions):
    """The options of private `fedavg`. Of the inherited keys, only `momentum` and `weight_decay`
    have an effect. A key that is None gets its value from `hyperparameters`."""

    rounds: int | None = Option(None, ge=1, le=100_000)  # type: ignore[assignment]
    learning_rate: float | None = Option(None, gt=0)  # type: ignore[assignment]
    """The coordinator's initial learning rate, which multiplies the mean clipped gradient."""
    clip_norm: float | None = Option(None, ge=1e-6, le=1e6)
    """The upper bound on the L2 norm of a patient's mean gradient."""


class PrivateFedSgdOptions(PrivateOptions, FedSgdOptions):
    """The options of private `fedsgd`."""


class PrivateSiteEmOptions(PrivateOptions, SiteEmOptions):
    """The options of private `site-em`."""
