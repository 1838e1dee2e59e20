"""A selector and a learner that pyproject.toml registers through entry points."""

from pydantic import Field as Option
lazy from torch import Tensor
lazy from torch.nn import functional

from fedmend.learning.fedavg import FedAvg, TrainingOptions
from fedmend.learning.local import Replicas
from fedmend.selection.base import Selection, Selector, Situation
from fedmend.selection.whole_sites import highest_first
from fedmend.site.task_context import Batch, TaskContext


class LeastAgreement(Selector):
    """Grants reviews to the sites whose labels agree least with the model."""

    needs = ("agreement",)

    def select(self, situation: Situation) -> Selection:
        return highest_first(situation, "disagreement", 1 - situation.evidence["agreement"][:, 0])


class LabelSmoothingOptions(TrainingOptions):
    smoothing: float = Option(0.1, ge=0, lt=1)


class LabelSmoothing(FedAvg):
    """Federated averaging on labels mixed with the uniform distribution."""

    Options = LabelSmoothingOptions
    options: LabelSmoothingOptions

    def compute_loss(self, replicas: Replicas, batch: Batch, context: TaskContext) -> Tensor:
        logits = replicas(batch.inputs).logits  # (sites, rows, classes)
        return functional.cross_entropy(
            logits.mT, batch.labels, reduction="none", label_smoothing=self.options.smoothing
        ).mean(1)
