"""The schema of the study file, whose keys docs/study-file.md and docs/data.md describe.

This module must not import torch, so that commands which only parse a study start quickly.
"""

import math
from datetime import timedelta
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import Field, JsonValue, PositiveInt, model_validator

from fedmend.names import format_unknown_name, require_distinct_names
from fedmend.settings import Duration, Name, Settings, Text
from fedmend.study.data_spec import DataSpec
from fedmend.study.model_spec import RANDOM_WEIGHTS, ModelSpec
lazy from fedmend.study.label_task import LABEL_TASKS, LabelTask

DEFAULT_SELECTOR = "audit"
DEFAULT_LEARNER = "site-em"
MAX_CLASSES = 1_000
MAX_EPSILON = 50
MIN_SECURE_SITES = 3
"""With two sites in a secure sum, each could subtract its own input."""

TaskName = Literal["multiclass", "ordinal", "multilabel"]


class BudgetSpec(Settings):
    """The `[budget]` table: the number of review stages and their size."""

    stages: int = Field(ge=0, le=1_000)
    reviews_per_stage: int = Field(default=0, ge=0, le=1_000_000)
    max_sites_per_stage: PositiveInt | None = None
    error_values: dict[Text, Annotated[float, Field(ge=1e-3, le=1e3)]] | None = None
    holdout_reviews: int = Field(default=0, ge=0)
    """How many of each stage's reviews go to random held-out rows."""

    @property
    def total(self) -> int:
        """The number of reviews in the whole study."""
        return self.stages * self.reviews_per_stage

    @model_validator(mode="after")
    def _validate(self) -> Self:
        if self.stages and not self.reviews_per_stage:
            raise ValueError("`reviews_per_stage` is needed when there are stages")
        if self.holdout_reviews > self.reviews_per_stage:
            raise ValueError(
                f"`holdout_reviews` = {self.holdout_reviews} exceeds `reviews_per_stage` = "
                f"{self.reviews_per_stage}, of which it is a part"
            )
        return self


class EvaluationSpec(Settings):
    """The `[evaluation]` table: the decision rule of a model with two classes."""

    positive_class: Text | None = None
    """None: the second class, unless the first is clearly rarer."""
    sensitivity: float | None = Field(default=None, gt=0, lt=1)
    """The sensitivity to set the threshold for. None: the best balanced accuracy."""


class QuorumSpec(Settings):
    """The `[quorum]` table: how many replies let a step end once its deadline has passed."""

    sites: int = Field(default=2, ge=2)
    share: float = Field(default=0.5, gt=0, le=1)

    def get_required_count(self, site_count: int) -> int:
        """Return the number of replies required of a task sent to `site_count` sites."""
        return max(min(self.sites, site_count), math.ceil(self.share * site_count))


class DeadlineSpec(Settings):
    """The `[deadlines]` table: the time to join a study, reply to a task and finish a grant."""

    join: Duration = timedelta(days=7)
    reply: Duration = timedelta(minutes=10)
    review: Duration = timedelta(days=14)


class PrivacySpec(Settings):
    """The `[privacy]` table: the guarantee for each patient, over the whole study."""

    epsilon: float = Field(default=8.0, ge=0.1, allow_inf_nan=True)
    """Infinity adds no noise."""
    delta: float = Field(default=1e-5, ge=1e-10, le=1e-3)
    secure_aggregation: bool = False

    @property
    def adds_noise(self) -> bool:
        return math.isfinite(self.epsilon)

    @model_validator(mode="after")
    def _validate(self) -> Self:
        if MAX_EPSILON < self.epsilon < math.inf:
            raise ValueError(f"`epsilon` is at most {MAX_EPSILON}, or inf; got {self.epsilon}")
        return self


class StudySpec(Settings):
    """A validated study file."""

    format: Literal[2] = 2
    """Marks the output of `to_toml`, so that `from_definition` can recognize an older one."""
    name: Name = "study"
    task: TaskName = "multiclass"
    classes: tuple[Text, ...] = Field(min_length=2, max_length=MAX_CLASSES)
    sites: tuple[Name, ...] = ()
    selector: str = DEFAULT_SELECTOR
    learner: str = DEFAULT_LEARNER
    options: dict[str, JsonValue] = Field(default_factory=dict)
    data: DataSpec
    model: ModelSpec = ModelSpec()
    budget: BudgetSpec
    evaluation: EvaluationSpec = EvaluationSpec()
    privacy: PrivacySpec = PrivacySpec()
    compression: bool = True
    """Whether the training rounds of a large model are quantized."""
    quorum: QuorumSpec = QuorumSpec()
    deadlines: DeadlineSpec = DeadlineSpec()

    @property
    def label_task(self) -> LabelTask:
        return LABEL_TASKS[self.task](self.classes)

    @model_validator(mode="before")
    @classmethod
    def _infer_quorum(cls, values: Any) -> Any:
        match values:
            case {"privacy": {"secure_aggregation": True}} if isinstance(
                quorum := values.get("quorum", {}), dict
            ):
                return {**values, "quorum": {"sites": MIN_SECURE_SITES, **quorum}}
        return values

    @model_validator(mode="before")
    @classmethod
    def _infer_holdout(cls, values: Any) -> Any:
        """With given predictions no model is trained, so by default every row can be reviewed."""
        match values:
            case {"model": {"kind": "given"}, "data": dict(data)}:
                return {**values, "data": {"holdout": 0, **data}}
        return values

    @model_validator(mode="after")
    def _validate(self) -> Self:
        require_distinct_names(self.classes, "classes")
        require_distinct_names(self.sites, "sites")
        for name in self.budget.error_values or ():
            if name not in self.classes:
                raise ValueError(
                    f"budget.error_values: {format_unknown_name('class', name, self.classes)}"
                )
        if self.task == "multilabel":
            data = self.data
            columns = [*data.features, *filter(None, (data.text, data.id))]
            require_distinct_names([*self.classes, *columns], "label and data columns")
        if self.task == "ordinal" and len(self.classes) < 3:
            raise ValueError(f'task = "ordinal" needs 3 classes or more, got {len(self.classes)}')
        self._validate_evaluation()
        for key, count in (("`sites`", len(self.sites)), ("quorum.sites", self.quorum.sites)):
            if self.privacy.secure_aggregation and 0 < count < MIN_SECURE_SITES:
                raise ValueError(
                    f"privacy.secure_aggregation needs {MIN_SECURE_SITES} sites or more, "
                    f"but {key} gives {count}"
                )
        if 0 < len(self.sites) < self.quorum.sites:
            raise ValueError(f"`sites` names fewer than the quorum of {self.quorum.sites}")
        shape = self.data.input_shape
        if self.model.kind == "cnn" and (len(shape) != 3 or min(shape[1:]) < 8):
            raise ValueError("the cnn needs samples of shape [channels, height, width], 8 × 8 up")
        return self

    def _validate_evaluation(self) -> None:
        if self.task == "multilabel":
            if self.evaluation.positive_class:
                raise ValueError('evaluation.positive_class does not apply to task = "multilabel"')
        elif len(self.classes) > 2 and (keys := self.evaluation.model_dump(exclude_none=True)):
            raise ValueError(
                f"evaluation.{next(iter(keys))} needs 2 classes, got {len(self.classes)}"
            )
        if (name := self.evaluation.positive_class) and name not in self.classes:
            raise ValueError(
                f"evaluation.positive_class: {format_unknown_name('class', name, self.classes)}"
            )
        if self.budget.holdout_reviews and not self.data.holdout:
            raise ValueError(
                f"budget.holdout_reviews = {self.budget.holdout_reviews} needs held-out rows, "
                "but data.holdout = 0"
            )
        if self.budget.holdout_reviews and self.data.test:
            raise ValueError(
                f"budget.holdout_reviews = {self.budget.holdout_reviews} needs held-out rows, "
                f"but data.test = {self.data.test!r} replaces them"
            )

    @classmethod
    def from_definition(cls, text: str, source: str) -> Self:
        """Parse `text` that `to_toml` produced, in this release or an earlier one.

        A study of format version 1 keeps the behaviour that it was created with, where the default
        of a newer key would change it.
        """
        spec = cls.from_toml(text, source)
        if "format" in spec.model_fields_set:
            return spec
        if spec.model.kind == "custom":
            model = spec.model.model_copy(update={"weights": RANDOM_WEIGHTS})
            spec = spec.model_copy(update={"model": model})
        data = spec.data.model_copy(update={"group": ""})
        privacy = PrivacySpec(epsilon=math.inf)
        return spec.model_copy(update={"data": data, "privacy": privacy, "compression": False})

    def to_toml(self) -> str:
        """Serialize with every default written out, so that a later release reads the same."""
        return tomli_w.dumps(self.model_dump(mode="json", exclude_none=True))
