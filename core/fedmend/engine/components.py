"""A study file's names resolved to code. The coordinator and each site resolve them locally."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from fedmend.arrays import Arrays
from fedmend.engine.compression import Compression
from fedmend.engine.exact_scheme import ExactScheme
from fedmend.engine.private_scheme import PrivateScheme
from fedmend.engine.registry import get_learner_class, get_selector_class
from fedmend.engine.reply_scheme import ReplyScheme
from fedmend.engine.secure_schemes import SecureExactScheme, SecurePrivateScheme
from fedmend.engine.secure_training import SecureTraining
from fedmend.errors import InvalidError
from fedmend.learning import LEARNERS
from fedmend.learning.base import Learner
from fedmend.learning.no_training import NoTraining
from fedmend.learning.private import PRIVATE_LEARNERS, PrivateLearner, check_private_network
from fedmend.learning.task_learners import get_task_learner_class
from fedmend.models.architectures import build_network
from fedmend.models.encoders.store import EncoderStore
from fedmend.models.network import Network
from fedmend.names import format_unknown_name
from fedmend.privacy.plan import PrivacyPlan
from fedmend.selection.base import Selector
from fedmend.settings import Settings
from fedmend.study.spec import DEFAULT_SELECTOR, StudySpec
from fedmend.study.tasks import Fields, Phase
from fedmend.user_code import ModelSource

NO_NOISE_HINT = "run without noise, by adding `epsilon = inf` under `[privacy]`"
NO_SUM_HINT = "set `epsilon = inf` and `secure_aggregation = false` under `[privacy]`"
_GRADIENT_EVIDENCE = ("sketches", "head_gradient")
"""The evidence that a network without trainable weights does not have."""


@dataclass(frozen=True)
class StudyComponents:
    """The network, learner and selector of a study. Not thread-safe, as the network is not."""

    spec: StudySpec
    network: Network
    learner: Learner
    selector: Selector

    @classmethod
    def from_spec(
        cls,
        spec: StudySpec,
        *,
        models: Mapping[str, ModelSource] = {},
        encoders: EncoderStore | None = None,
        selectors: Mapping[str, type[Selector]] = {},
        learners: Mapping[str, type[Learner]] = {},
    ) -> Self:
        """Build the components that `spec` names, or raise InvalidError.

        Args:
            models: Factories of custom models, by `model.name`, and files of pretrained weights.
            encoders: Where `model.encoder` may come from. None: anywhere.
            selectors: Classes that take precedence over the registry, by name.
            learners: The same for learners.
        """
        learner_class = learners.get(spec.learner) or get_learner_class(spec.learner)
        selector_class = selectors.get(spec.selector) or get_selector_class(spec.selector)
        sums_over_patients = spec.privacy.adds_noise or spec.privacy.secure_aggregation
        hint = NO_SUM_HINT if spec.privacy.secure_aggregation else NO_NOISE_HINT
        if sums_over_patients:
            learner_class = _get_private_learner_class(spec.learner, learner_class, hint)
        elif issubclass(learner_class, PrivateLearner):
            raise InvalidError(f"the learner {spec.learner!r} needs a finite `privacy.epsilon`")
        learner_class = get_task_learner_class(spec, learner_class)
        known_keys = learner_class.Options.get_keys() | selector_class.Options.get_keys()
        if unknown_keys := sorted(spec.options.keys() - known_keys):
            raise InvalidError(
                "\n".join(format_unknown_name("option", key, known_keys) for key in unknown_keys)
            )

        def parse_options(options_class: type[Settings]) -> Settings:
            keys = options_class.get_keys() & spec.options.keys()
            return options_class.from_dict({key: spec.options[key] for key in keys}, "options")

        network = build_network(spec, models, encoders)
        if sums_over_patients:
            try:
                check_private_network(network)
            except InvalidError as error:
                raise InvalidError(f"{error}; or {hint}") from None
        selector = selector_class(parse_options(selector_class.Options))
        if not network.weight_count:
            _check_study_without_training(spec, selector)
            return cls(spec, network, NoTraining(network, Settings()), selector)
        learner = learner_class(network, parse_options(learner_class.Options))
        return cls(spec, network, learner, selector)

    @property
    def has_training(self) -> bool:
        """False if the sites supply predictions, or if the whole network is frozen."""
        return self.network.weight_count > 0

    def measures_scaling(self, stage: int) -> bool:
        """Return whether sites send statistics of their features as `stage` begins."""
        return stage == 1 and self.network.fixed_scaling is None

    @cached_property
    def scheme(self) -> ReplyScheme:
        adds_noise = self.spec.privacy.adds_noise
        if self.spec.privacy.secure_aggregation:
            return SecurePrivateScheme(self) if adds_noise else SecureExactScheme(self)
        return PrivateScheme(self) if adds_noise else ExactScheme(self)

    @property
    def compression(self) -> Compression:
        return Compression(self)

    @property
    def secure_training(self) -> SecureTraining | None:
        """The training rounds of a study with secure aggregation, and otherwise None."""
        return SecureTraining(self) if self.spec.privacy.secure_aggregation else None

    @property
    def privacy_plan(self) -> PrivacyPlan | None:
        """The split of the privacy budget, or None if the study adds no noise."""
        return self.scheme.plan if isinstance(self.scheme, PrivateScheme) else None

    @property
    def needs(self) -> tuple[str, ...]:
        """The evidence that the selector requests in this study."""
        needs = self.selector.needs
        if self.spec.privacy.adds_noise and self.selector.private_needs is not None:
            needs = self.selector.private_needs
        omitted = [] if self.has_training else [*_GRADIENT_EVIDENCE]
        if self.spec.label_task.label_shape:
            omitted += self.selector.single_label_needs
        return tuple(name for name in needs if name not in omitted)

    def resolve_model(self, arrays: Arrays) -> StudyComponents:
        """Return the components for the model that the coordinator chose for the kind "auto".

        `arrays` are a task's, or the state's "architecture" group. Until this is called, an
        automatic model is the MLP.
        """
        if self.spec.model.kind != "auto" or "is_linear" not in arrays:
            return self
        return self._variants[bool(arrays["is_linear"].any())]

    @cached_property
    def _variants(self) -> list[StudyComponents]:
        """The components with an MLP and with a linear model."""
        variants = []
        for kind in ("mlp", "linear"):
            model = self.spec.model.model_copy(update={"kind": kind})
            spec = self.spec.model_copy(update={"model": model})
            network = build_network(spec, {})
            learner = type(self.learner)(network, self.learner.options)
            variants.append(StudyComponents(spec, network, learner, self.selector))
        return variants

    def has_selection(self, stage: int) -> bool:
        """Return whether `stage` ends with grants. The final stage only trains and evaluates."""
        return stage <= self.spec.budget.stages

    def has_evidence(self, stage: int) -> bool:
        """Return whether the selector runs in `stage`, to select or only to estimate errors."""
        return self.has_selection(stage) or self.selector.estimates_errors

    def has_probes(self, stage: int) -> bool:
        """Return whether sites send gradient sketches in `stage`."""
        return self.has_selection(stage) and "sketches" in self.needs

    def needs_early_model(self, stage: int) -> bool:
        """Return whether sites rank their labels for the selector in `stage`."""
        ranks_labels = not {"label_scores", "suspects"}.isdisjoint(self.get_measure_names(stage))
        return ranks_labels and not self.spec.privacy.adds_noise  # Noise prevents memorization.

    def get_measure_names(self, stage: int) -> tuple[str, ...]:
        """Return the keys of `evidence.MEASURES` that sites send in `stage`."""
        needs = self.needs if self.has_evidence(stage) else ()
        return tuple(name for name in needs if name != "sketches")

    def count_rounds(self, phase: Phase, stage: int) -> int:
        """Return the number of tasks that `phase` has in `stage`, which may be zero."""
        if not 1 <= stage <= self.spec.budget.stages + 1:
            return 0
        match phase:
            case Phase.DESCRIBE:
                return self.scheme.count_describe_rounds(stage)
            case Phase.TRAIN:
                return self.learner.round_count
            case _:
                return int(
                    phase is Phase.ASSESS or (phase is Phase.PROBE and self.has_probes(stage))
                )

    def get_reply_fields(self, phase: Phase, stage: int, round_index: int = 0) -> Fields:
        """Return the declaration of everything that a site sends in reply to one task."""
        if not 0 <= round_index < self.count_rounds(phase, stage):
            raise InvalidError(
                f"this study has no {phase} task in stage {stage}, round {round_index}"
            )
        return self.scheme.get_fields(phase, stage, round_index)


def _check_study_without_training(spec: StudySpec, selector: Selector) -> None:
    """Raise InvalidError if `spec` or its `selector` depends on gradients."""
    if spec.privacy.secure_aggregation:
        raise InvalidError(
            "privacy.secure_aggregation masks only training updates, and this study trains "
            "nothing; remove it"
        )
    # A selector that omits gradients under noise can run without them.
    required_names = selector.needs if selector.private_needs is None else selector.private_needs
    if names := [name for name in required_names if name in _GRADIENT_EVIDENCE]:
        raise InvalidError(
            f"the selector {spec.selector!r} needs gradients ({', '.join(names)}), and this study "
            f"trains nothing; choose another, such as {DEFAULT_SELECTOR!r}"
        )


def _get_private_learner_class(name: str, learner_class: type[Learner], hint: str) -> type[Learner]:
    if issubclass(learner_class, PrivateLearner):
        return learner_class
    if name in PRIVATE_LEARNERS and learner_class is LEARNERS[name]:
        return PRIVATE_LEARNERS[name]
    names = ", ".join(sorted(PRIVATE_LEARNERS))
    raise InvalidError(f"the learner {name!r} cannot be made private; choose {names}, or {hint}")
