"""The learners that each task accepts."""

from fedmend.errors import InvalidError
from fedmend.learning import LEARNERS
from fedmend.learning.base import Learner
from fedmend.learning.multilabel import MultilabelFedAvg, MultilabelFedSgd, MultilabelSiteEm
from fedmend.study.spec import StudySpec

MULTILABEL_LEARNERS: dict[str, type[Learner]] = {
    "fedavg": MultilabelFedAvg,
    "fedsgd": MultilabelFedSgd,
    "site-em": MultilabelSiteEm,
}


def get_task_learner_class(spec: StudySpec, learner_class: type[Learner]) -> type[Learner]:
    """Return the variant of `learner_class` for `spec.task`, or raise InvalidError."""
    if spec.task != "multilabel" or learner_class.supports_multilabel:
        return learner_class
    if spec.learner in MULTILABEL_LEARNERS and learner_class is LEARNERS[spec.learner]:
        return MULTILABEL_LEARNERS[spec.learner]
    raise InvalidError(
        f'the learner {spec.learner!r} does not support task = "multilabel"; '
        f"choose {', '.join(MULTILABEL_LEARNERS)}"
    )
