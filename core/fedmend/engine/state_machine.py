"""The stage loop as a pure state machine: state and replies in, state and tasks out.

The coordinator runs it over gRPC and SQL, and the simulator in memory. The caller handles waiting,
quorum and storage; nothing here reads a clock or a global random generator.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedmend.arrays import Array, Arrays, Ints
from fedmend.engine import data_questions
from fedmend.engine.assessment import evaluate_model
from fedmend.engine.components import StudyComponents
from fedmend.engine.convergence import check_convergence
from fedmend.engine.holdout_reviews import add_holdout_reviews, allocate_holdout_reviews
from fedmend.engine.state import STAGE_GROUPS, State
from fedmend.errors import ConflictError
from fedmend.evaluation.decision import RULE_KEYS, create_rule_arrays
from fedmend.models.export import ExportedModel
from fedmend.seeds import create_generator, derive_seed
from fedmend.selection.base import Selection, Situation
from fedmend.site import evidence, feature_ranges, probes
from fedmend.study.classes import describe_classes, estimate_label_prevalence
from fedmend.study.estimates import ErrorEstimate
from fedmend.study.ledger import Ledger, remove_holdout_reviews
from fedmend.study.metrics import Metrics
from fedmend.study.tasks import Phase, Replies, StepPlan, Task


@dataclass(frozen=True)
class StepResult:
    """The output of one step. The caller must store all of it in one transaction."""

    state: State
    metrics: Metrics | None = None
    situation: Situation | None = None
    selection: Selection | None = None
    errors: ErrorEstimate | None = None


@dataclass(frozen=True)
class Engine:
    """Runs one study: call `plan_step`, collect the replies, call `apply_replies`, and repeat."""

    components: StudyComponents
    seed: int
    test_set: tuple[Array, Ints] | None = None
    """Trusted features and labels. If None, the model is evaluated on the sites' held-out rows."""
    test_patients: Ints | None = None
    """(rows,) integers that are equal for one patient's rows in `test_set`."""
    skips_masking: bool = False
    """For a simulation: under secure aggregation, take unmasked replies and compute their sum."""

    def initialize_state(self) -> State:
        """Return the state before the first step."""
        return State()

    def plan_step(self, state: State, members: Collection[str]) -> StepPlan | None:
        """Return the next task and its recipients among the site names `members`.

        Return None in the Correct and Done phases, which have no task.
        """
        if state.phase in (Phase.CORRECT, Phase.DONE):
            return None
        plan = self._plan_task(state, members)
        secure = self._get_components(state).secure_training
        if secure and state.phase is Phase.TRAIN and not self.skips_masking:
            return secure.plan_exchange(state, plan)
        return plan

    def _plan_task(self, state: State, members: Collection[str]) -> StepPlan:
        seed = derive_seed(self.seed, state.stage, state.phase, state.round)
        sites = sorted(members if state.phase is Phase.DESCRIBE else {*members} & {*state.sites})
        learner = self._get_components(state).learner
        arrays: Arrays = {}
        expected: Arrays = {}
        match state.phase:
            case Phase.PROBE:
                arrays, expected = probes.generate_probes(self._get_components(state).network, seed)
            case Phase.TRAIN:
                training = state.groups["training"]
                arrays = learner.get_task_arrays(training, state.round)
                if secure := self._get_components(state).secure_training:
                    arrays = arrays | secure.get_task_arrays(state)
                rng = create_generator(self.seed, state.stage, "participants", state.round)
                sites = sorted(
                    learner.select_participants(training, state.round, state.sites, sites, rng)
                )
            case Phase.ASSESS:
                arrays = learner.get_assessment_arrays(state.groups["training"])
                arrays = arrays | evidence.pack_early_model(state.groups.get("early", {}))
                arrays |= describe_classes(self.components.spec, self._get_site_counts(state))
                arrays |= feature_ranges.get_task_arrays(
                    self.components.spec.data, state.groups.get("ranges", {})
                )
                model = state.groups["model"]
                arrays |= {key: model[key] for key in RULE_KEYS if key in model}
        if state.phase is Phase.DESCRIBE:
            arrays = state.groups.get("describe", {})
        else:
            arrays = arrays | state.groups["scaling"] | state.groups.get("architecture", {})
        task = Task(state.phase, state.stage, state.round, seed, arrays)
        fields = self._get_components(state).get_reply_fields(state.phase, state.stage, state.round)
        plan = StepPlan(task, tuple(sites), fields, expected)
        return self._get_components(state).compression.compress_plan(state, plan)

    def apply_replies(self, state: State, replies: Sequence[Replies], ledger: Ledger) -> StepResult:
        """Advance `state` by one step.

        `replies` must be validated and sorted by site, and may load lazily. It is empty in the
        Correct phase. `ledger` gives the selector its budget and the earlier grants.
        """
        match state.phase:
            case Phase.DESCRIBE:
                return StepResult(self._apply_summaries(state, Replies.concatenate(replies)))
            case Phase.PROBE:
                probed = Replies.concatenate(replies)
                groups = {"probe": {"sketches": probed.arrays["sketches"]}}
                return StepResult(state.advance_to(Phase.TRAIN, groups, probed=probed.sites))
            case Phase.TRAIN:
                return StepResult(self._apply_updates(state, replies))
            case Phase.ASSESS:
                return self._apply_assessments(state, Replies.concatenate(replies), ledger)
            case Phase.CORRECT:
                return StepResult(state.advance_to(Phase.DESCRIBE, {}, stage=state.stage + 1))
        raise ConflictError("the study is over")

    def export_model(self, state: State) -> ExportedModel:
        """Return the model of the latest stage of `state` whose training has ended."""
        if "model" not in state.groups:
            raise ConflictError("there is no model until the first stage has been trained")
        arrays = state.groups["model"] | state.groups["scaling"]
        components = self._get_components(state)
        return ExportedModel(components.spec, arrays, components.network)

    def _get_components(self, state: State) -> StudyComponents:
        return self.components.resolve_model(state.groups.get("architecture", {}))

    def _apply_summaries(self, state: State, summaries: Replies) -> State:
        scheme = self.components.scheme
        groups = scheme.read_summaries(state, summaries)
        if state.round + 1 < scheme.count_describe_rounds(state.stage):
            return state.advance_to(Phase.DESCRIBE, groups, round=state.round + 1)
        if state.stage == 1:
            groups["model"] = {}  # After a restart, an earlier model would not fit the new scaling.
            if scaling := self.components.network.fixed_scaling:
                groups["scaling"] = scaling
            if self.components.spec.model.kind == "auto":
                is_linear = scheme.prefers_linear_model(groups["census"])
                groups["architecture"] = {"is_linear": np.array([is_linear], np.uint8)}
        described = replace(state, sites=summaries.sites, groups=state.groups | groups)
        seed = derive_seed(self.seed, state.stage, "weights")
        if not self.components.has_training:
            model = self.components.network.initialize_model(seed)
            return self._end_training(described, {"training": model})
        groups["training"] = self._get_components(described).scheme.begin_training(described, seed)
        phase = Phase.PROBE if self.components.has_probes(state.stage) else Phase.TRAIN
        return state.advance_to(phase, groups, sites=summaries.sites, round=0)

    def _apply_updates(self, state: State, replies: Sequence[Replies]) -> State:
        components = self._get_components(state)
        if not (secure := components.secure_training):
            replies = components.compression.decode_replies(state, replies)
            return self._end_round(state, components.scheme.apply_updates(state, replies), {})
        task, groups = self._plan_task(state, state.sites).task, {}
        if self.skips_masking:
            sums = secure.sum_unmasked(state, task, replies)
        else:
            groups["secure"], sums = secure.apply_exchange(state, task, replies)
            state = replace(state, full_noise_sites=secure.list_full_noise_sites(state, replies))
            if "secure" not in state.groups:  # Only now is the noise in the stage's sums known.
                seed = derive_seed(self.seed, state.stage, "weights")
                groups["training"] = components.scheme.begin_training(state, seed)
        if sums:
            return self._end_round(state, secure.apply_sums(state, task, sums), groups)
        if secure.should_skip_round(state, groups["secure"]):
            return self._end_round(state, state.groups["training"], groups)
        return state.advance_to(Phase.TRAIN, groups)

    def _end_round(self, state: State, training: Arrays, groups: dict[str, Arrays]) -> State:
        components = self._get_components(state)
        learner, groups = components.learner, groups | {"training": training}
        is_early = evidence.is_early_round(state.round, learner.round_count)
        if is_early and self.components.needs_early_model(state.stage):
            groups["early"] = evidence.update_early_model(
                state.groups.get("early", {}), learner.get_model(training), state.round
            )
        path_length, has_converged = check_convergence(components, state, training)
        if has_converged or state.round + 1 == learner.round_count:
            return self._end_training(state, groups | {"broadcast": {}})
        groups["broadcast"] = components.compression.advance_broadcast(state, training)
        return state.advance_to(Phase.TRAIN, groups, round=state.round + 1, path_length=path_length)

    def _end_training(self, state: State, groups: dict[str, Arrays]) -> State:
        learner, training = self._get_components(state).learner, groups["training"]
        prevalence = estimate_label_prevalence(self._get_site_counts(state))
        rule = create_rule_arrays(self.components.spec, prevalence, state.groups.get("model", {}))
        groups["model"] = learner.get_model(training) | rule
        return state.advance_to(Phase.ASSESS, groups, round=0)

    def _apply_assessments(self, state: State, assessments: Replies, ledger: Ledger) -> StepResult:
        groups: dict[str, Arrays] = {name: {} for name in STAGE_GROUPS}
        groups["carried"] = {}
        model, scheme = self.export_model(state), self._get_components(state).scheme
        noise_stds = scheme.get_noise_stds(Phase.ASSESS, state.stage)
        state = data_questions.record_questions(state, assessments, noise_stds)
        metrics, rule_arrays = evaluate_model(
            state.stage - 1,
            model,
            assessments,
            self.test_set,
            self.test_patients,
            noise_stds if self.components.privacy_plan else None,
        )
        if any(
            not np.array_equal(rule_arrays[key], model.arrays.get(key, ())) for key in rule_arrays
        ):
            groups["model"] = state.groups["model"] | rule_arrays
        if not self.components.has_evidence(state.stage):
            return StepResult(state.advance_to(Phase.DONE, groups), metrics)
        holdout_reviews = self._allocate_holdout_reviews(state, assessments, ledger)
        situation = self._build_situation(state, assessments, ledger, holdout_reviews)
        situation = data_questions.limit_reviews(situation, state.questioned_sites)
        if situation.sites:
            selection = self.components.selector.select(situation)
        else:
            selection = Selection((), memory=state.memory, advice="No site sent all its evidence.")
        if not self.components.has_selection(state.stage):
            return StepResult(
                state.advance_to(Phase.DONE, groups), metrics, errors=selection.errors
            )
        selection = data_questions.add_advice(selection, state.questioned_sites)
        selection = add_holdout_reviews(selection, state.stage, holdout_reviews)
        groups["carried"] = scheme.get_carried_state(state)
        next_state = state.advance_to(Phase.CORRECT, groups, probed=(), memory=selection.memory)
        return StepResult(next_state, metrics, situation, selection, selection.errors)

    def _allocate_holdout_reviews(
        self, state: State, assessments: Replies, ledger: Ledger
    ) -> Counter[str]:
        if not self.components.has_selection(state.stage):
            return Counter()
        return allocate_holdout_reviews(
            min(self.components.spec.budget.holdout_reviews, ledger.free),
            assessments,
            Replies(state.sites, state.groups["census"]).select_sites(assessments.sites)[
                "capacity"
            ],
            ledger,
            create_generator(self.seed, state.stage, "holdout reviews"),
        )

    def _get_site_counts(self, state: State) -> Arrays:
        # A stage that format version 1 began has no class counts.
        unknown = np.zeros((len(state.sites), len(self.components.spec.classes)), np.int64)
        return {"class_counts": unknown} | state.groups["census"]

    def _build_situation(
        self, state: State, assessments: Replies, ledger: Ledger, holdout_reviews: Counter[str]
    ) -> Situation:
        """Return the selector's input, without past, present or future `holdout_reviews`."""
        scheme = self._get_components(state).scheme
        sources = [scheme.read_evidence(state, assessments, Phase.ASSESS)]
        if self.components.has_probes(state.stage):
            sources.append(
                scheme.read_evidence(
                    state, Replies(state.probed, state.groups["probe"]), Phase.PROBE
                )
            )
        sites = tuple(sorted(set.intersection(*({*source.values.sites} for source in sources))))
        counts = Replies(state.sites, self._get_site_counts(state)).select_sites(sites)
        grants = remove_holdout_reviews(ledger.grants)
        allocated = replace(ledger, grants=grants).count_allocated_reviews()
        unavailable_counts = np.maximum(
            counts["reviewed"], np.array([allocated[site] for site in sites], np.int64)
        )
        class_arrays = describe_classes(self.components.spec, self._get_site_counts(state))
        budget = self.components.spec.budget
        later_stages = max(budget.stages - state.stage, 0)
        reviews = ledger.free - later_stages * budget.reviews_per_stage - holdout_reviews.total()
        capacities = counts["capacity"] - np.array([holdout_reviews[site] for site in sites], int)
        if "patients" in counts:  # A private worklist has one row of a patient.
            capacities = np.minimum(capacities, counts["patients"].round().astype(np.int64))
        return Situation(
            stage=state.stage,
            seed=derive_seed(self.seed, state.stage, "select"),
            sites=sites,
            rows=counts["rows"],
            room=np.clip(counts["rows"] - unavailable_counts, 0, capacities),
            evidence={**source.values.select_sites(sites) for source in sources},
            noise_stds={
                **replace(source.values, arrays=source.noise_stds).select_sites(sites)
                for source in sources
            },
            reviews=max(reviews, 0) if state.stage <= budget.stages else 0,
            later_reviews=later_stages * (budget.reviews_per_stage - budget.holdout_reviews),
            max_sites=budget.max_sites_per_stage,
            grants=grants,
            memory=state.memory,
            classes=self.components.spec.label_task.review_classes,
            class_counts=counts["class_counts"],
            error_values=class_arrays["class.error_values"],
            label_prevalence=class_arrays.get("label.prevalence", np.zeros((0, 2))),
        )
