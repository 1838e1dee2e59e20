"""Federated SGD: each round is one step along the sites' mean gradient."""

from typing import Literal

from pydantic import Field as Option

from fedmend.learning.fedavg import FedAvg, TrainingOptions
from fedmend.site.output_filter import MIN_ROWS


class FedSgdOptions(TrainingOptions):
    """The options of `fedsgd`."""

    learning_rate: float = Option(0.5, gt=0)
    batch_size: int = Option(256, ge=MIN_ROWS, le=65_536)
    max_local_steps: Literal[1] = 1


class FedSgd(FedAvg):
    """`FedAvg` with one local step per round."""

    Options = FedSgdOptions
