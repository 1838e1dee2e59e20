"""Replies under differential privacy: sums over patients, each with Gaussian noise."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from fedmend.arrays import Arrays, Floats
from fedmend.engine.reply_scheme import Evidence, ReplyScheme
from fedmend.engine.state import State
from fedmend.errors import InvalidError
from fedmend.evaluation.decision import create_rule_arrays
from fedmend.learning.private import PrivateLearner, prefers_linear_private_model
from fedmend.learning.private.base import StageStart
from fedmend.privacy.noise import NoiseSource, hash_task
from fedmend.privacy.plan import SCALING_FRACTION, PrivacyPlan
from fedmend.robust_statistics import clip_row_counts, compute_lower_median
from fedmend.site import (
    evidence,
    feature_ranges,
    output_filter,
    private_holdout,
    private_probes,
    private_scaling,
    private_summary,
)
from fedmend.site.task_context import TaskContext
from fedmend.study.classes import build_uniform_counts, describe_classes, estimate_label_prevalence
from fedmend.study.tasks import PUBLIC, Field, Fields, Mechanism, Phase, Replies, Task

NOISE_SCALE_FIELD = "noise_scale"
_SKETCH_BUDGET_WEIGHT = 6.0
"""The sketches' claim on the budget for evidence, in the unit of `Measure.budget_weights`."""
_MAX_SIGNAL_RATIO = 3.0
"""A site's sum, per patient and beyond its noise, is clipped to this multiple of the median."""
_MAX_NOISE_SCALE = 10.0
"""The most by which the coordinator believes that a site has raised its noise."""


class PrivateScheme(ReplyScheme):
    """For a study whose `privacy.epsilon` is finite."""

    @cached_property
    def plan(self) -> PrivacyPlan:
        return PrivacyPlan(
            self.components.spec,
            has_evidence=any(self._evidence_weights.values()),
            has_training=self.components.has_training,
            has_scaling=self.components.measures_scaling(1),
        )

    @property
    def learner(self) -> PrivateLearner:
        assert isinstance(self.components.learner, PrivateLearner)
        return self.components.learner

    def count_describe_rounds(self, stage: int) -> int:
        return private_scaling.ROUND_COUNT if self.components.measures_scaling(stage) else 1

    def get_fields(self, phase: Phase, stage: int, round_index: int) -> Fields:
        spec, fields = self.components.spec, dict[str, Field]()
        match phase:
            case Phase.DESCRIBE:
                if self.components.measures_scaling(stage):
                    fields |= private_scaling.get_reply_fields(
                        spec.data, round_index, SCALING_FRACTION
                    )
                if round_index + 1 == self.count_describe_rounds(stage):
                    fields |= private_summary.get_reply_fields(self.plan, stage)
            case Phase.PROBE:
                fraction = self._get_evidence_fraction("sketches", stage)
                fields |= private_probes.get_reply_fields(self.components.network, fraction)
            case Phase.TRAIN:
                for name, field in self.learner.get_reply_fields(round_index).items():
                    fields[name] = _scale_budget(field, self.plan.get_training_fraction(stage))
            case _:
                fields |= {
                    name: self._declare_measure(name, stage)
                    for name in self.components.get_measure_names(stage)
                }
                fields |= private_holdout.get_reply_fields(self.plan)
                if self.plan.has_scaling:
                    fraction = self.plan.range_check_fraction / self.plan.stage_count
                    fields |= feature_ranges.get_margin_fields(spec.data, fraction)
                description = "The factor by which the site has raised its noise above the plan."
                fields[NOISE_SCALE_FIELD] = Field((), "float64", description, mechanism=PUBLIC)
        return fields

    def get_noise_stds(self, phase: Phase, stage: int, round_index: int = 0) -> dict[str, float]:
        return {
            name: self.plan.get_noise_std(field.mechanism)
            for name, field in self.get_fields(phase, stage, round_index).items()
            if field.mechanism and field.mechanism.sensitivity
        }

    def _declare_measure(self, name: str, stage: int) -> Field:
        measure, network = evidence.MEASURES[name], self.components.network
        mechanism = Mechanism(
            measure.get_sensitivity(network), self._get_evidence_fraction(name, stage)
        )
        return Field(
            measure.get_shape(network), "float64", measure.description, mechanism=mechanism
        )

    @cached_property
    def _evidence_weights(self) -> dict[tuple[str, int], float]:
        """The claim of each name in each stage on the budget for evidence."""
        components, weights = self.components, {}
        for stage in range(1, components.spec.budget.stages + 2):
            for name in components.get_measure_names(stage):
                weights[name, stage] = evidence.MEASURES[name].budget_weights[stage > 1]
            if components.has_probes(stage):
                weights["sketches", stage] = _SKETCH_BUDGET_WEIGHT
        return weights

    @cached_property
    def _evidence_fraction_per_weight(self) -> float:
        return self.plan.evidence_fraction / sum(self._evidence_weights.values())

    def _get_evidence_fraction(self, name: str, stage: int) -> float:
        return self._evidence_fraction_per_weight * self._evidence_weights[name, stage]

    # At the site.

    def restrict_task(self, task: Task) -> Task:
        # An array of another shape could broadcast across rows, and so mix patients or make an
        # error depend on their number. Describe and Probe check their own arrays.
        template = self._build_task_template(task)
        for name, expected in template.items():
            actual = task.arrays.get(name)
            if actual is None or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
                raise InvalidError(
                    f"a {task.phase} task needs {name!r} as {expected.dtype}{list(expected.shape)}"
                )
        if task.phase in (Phase.DESCRIBE, Phase.PROBE):
            return task
        return replace(task, arrays={name: task.arrays[name] for name in template})

    def _build_task_template(self, task: Task) -> Arrays:
        """Return arrays of the shapes and types that an honest coordinator sends with `task`."""
        if task.phase is Phase.DESCRIBE:
            return {}
        spec = self.components.spec
        template: Arrays = dict.fromkeys(
            ("centre", "spread"), np.empty(spec.data.input_shape[0], np.float32)
        )
        if task.phase is Phase.TRAIN:
            template |= self.learner.get_task_arrays(self._template_state, task.round)
        elif task.phase is Phase.ASSESS:
            counts = build_uniform_counts(spec, np.ones(1))
            template |= self.learner.get_assessment_arrays(self._template_state)
            template |= feature_ranges.get_task_arrays(spec.data, {})
            template |= describe_classes(spec, counts)
            template |= create_rule_arrays(spec, estimate_label_prevalence(counts), {})
        return template

    @cached_property
    def _template_state(self) -> Arrays:
        prevalence = estimate_label_prevalence(
            build_uniform_counts(self.components.spec, np.ones(1))
        )
        return self.learner.begin_stage(StageStart(0, 1, 1, 1_000, 1, prevalence, 1, {}))

    def compute_reply(self, context: TaskContext) -> Arrays:
        components, stage = self.components, context.task.stage
        match context.task.phase:
            case Phase.DESCRIBE:
                reply = private_summary.count_patients(context)
                if components.measures_scaling(stage):
                    reply |= private_scaling.compute_sums(context, components.spec.data)
                return reply
            case Phase.PROBE:
                return private_probes.compute_sums(context)
            case Phase.TRAIN:
                return self.learner.compute_reply(context)
            case _:
                reply = private_holdout.compute_sums(components.spec, context)
                reply |= feature_ranges.compute_margins(context, components.spec.data)
                if components.has_evidence(stage):
                    reply |= evidence.sum_measures(context, components.get_measure_names(stage))
                return reply

    def filter_reply(
        self, context: TaskContext, fields: Fields, computed: Arrays, noise: NoiseSource | None
    ) -> Arrays:
        if noise is None:
            raise TypeError("a study with finite `privacy.epsilon` needs a `noise` source")
        sites = context.sites
        computed = computed | {NOISE_SCALE_FIELD: np.full(len(sites), noise.scale)}
        return output_filter.release_with_noise(
            fields, computed, sites, self.plan, noise, hash_task(context.task)
        )

    # At the coordinator.

    def read_summaries(self, state: State, summaries: Replies) -> dict[str, Arrays]:
        noise_stds = self.get_noise_stds(Phase.DESCRIBE, state.stage, state.round)
        groups: dict[str, Arrays] = {}
        if self.components.measures_scaling(state.stage):
            estimate = private_scaling.update_estimate(
                state.groups.get("describe", {}),
                state.round,
                self.components.spec.data,
                summaries.arrays,
                noise_stds,
            )
            if not state.round:
                groups["ranges"] = private_scaling.estimate_ranges(
                    self.components.spec.data, summaries.arrays, noise_stds
                )
            if state.round + 1 < self.count_describe_rounds(state.stage):
                return groups | {"describe": estimate}
            groups = {
                "describe": {},
                "scaling": {name: estimate[name] for name in ("centre", "spread")},
            }
        groups["census"] = private_summary.estimate_counts(
            summaries.arrays, noise_stds, state.groups.get("census", {})
        )
        return groups

    def prefers_linear_model(self, counts: Arrays) -> bool:
        spec = self.components.spec
        start = self._describe_stage(State(groups={"census": counts}), seed=0)
        return prefers_linear_private_model(start, spec.data.input_shape, spec.model.hidden)

    def begin_training(self, state: State, seed: int) -> Arrays:
        return self.learner.begin_stage(self._describe_stage(state, seed))

    def get_carried_state(self, state: State) -> Arrays:
        return state.groups["training"]

    def _describe_stage(self, state: State, seed: int) -> StageStart:
        counts = state.groups["census"]
        site_weights = _get_site_weights(counts)
        whole_stage = Mechanism(1, self.plan.get_training_fraction(state.stage))
        return StageStart(
            seed,
            state.stage,
            self.plan.stage_count,
            patient_count=float(site_weights @ counts["patients"]),
            rows_per_patient=float(counts["rows_per_patient"][0, 0]),
            prevalence=estimate_label_prevalence(counts),
            noise_multiplier=self.plan.get_noise_std(whole_stage)
            * float(np.linalg.norm(site_weights)),
            previous_state=state.groups.get("carried", {}),
        )

    def apply_updates(self, state: State, replies: Sequence[Replies]) -> Arrays:
        sites = tuple(site for block in replies for site in block.sites)
        all_weights = {"weight": _get_site_weights(state.groups["census"])}
        counts = Replies(state.sites, state.groups["census"] | all_weights).select_sites(sites)
        sums = {}
        for name, noise_std in self.get_noise_stds(Phase.TRAIN, state.stage, state.round).items():
            sums[name] = _sum_bounded(
                replies, name, counts["weight"], counts["patients"], noise_std
            )
        patient_count = float(counts["weight"] @ counts["patients"])
        return self.learner.apply_sums(state.groups["training"], state.round, sums, patient_count)

    def read_evidence(self, state: State, replies: Replies, phase: Phase) -> Evidence:
        counts = Replies(state.sites, state.groups["census"]).select_sites(replies.sites)
        rows_per_patient, log_scale_stds = counts["rows_per_patient"].T
        noise_stds = self.get_noise_stds(phase, state.stage)
        scales = get_noise_scales(replies)
        names = (
            ("sketches",)
            if phase is Phase.PROBE
            else self.components.get_measure_names(state.stage)
        )
        values, stds = {}, {}
        for name in names:
            is_count = name in evidence.MEASURES and evidence.MEASURES[name].is_count
            factors = rows_per_patient if is_count else 1 / counts["patients"]
            sums = replies.arrays[name].clip(-1e15, 1e15)
            key = "excess_loss" if name == "head_gradient" else name
            values[key] = (sums.T * factors.astype(sums.dtype)).T
            stds[key] = noise_stds[name] * scales * factors
        if phase is Phase.ASSESS:
            first_counts = self.get_noise_stds(Phase.DESCRIBE, 1, self.count_describe_rounds(1) - 1)
            stds |= {
                "rows": first_counts["patients"] * rows_per_patient,
                "class_counts": first_counts["class_counts"] * rows_per_patient,
                "tally": np.full(len(scales), self.plan.get_noise_std(self.plan.tally_mechanism)),
                "log_scale": log_scale_stds,
            }
        return Evidence(replace(replies, arrays=values), stds)


def get_noise_scales(replies: Replies) -> Floats:
    """Return the (sites,) factor by which each site says that it has raised its noise."""
    scales = replies.arrays.get(NOISE_SCALE_FIELD, np.ones(len(replies.sites)))
    return scales.clip(1, _MAX_NOISE_SCALE)


def _scale_budget(field: Field, factor: float) -> Field:
    if field.mechanism is None:
        return field
    fraction = factor * field.mechanism.budget_fraction
    return replace(field, mechanism=replace(field.mechanism, budget_fraction=fraction))


def _get_site_weights(counts: Arrays) -> Floats:
    """Return the (sites,) weight of one patient: 1, unless the site claims to dwarf the others."""
    return np.asarray(clip_row_counts(counts["patients"]) / counts["patients"])


def _sum_bounded(
    replies: Sequence[Replies],
    name: str,
    site_weights: Floats,
    patient_counts: Floats,
    noise_std: float,
) -> Floats:
    """Sum the field `name` over sites, clipping any that is far longer than its size explains."""
    with np.errstate(over="ignore"):
        flat_blocks = (block.arrays[name].reshape(len(block.sites), -1) for block in replies)
        norms = np.concatenate([np.sqrt(np.vecdot(values, values)) for values in flat_blocks])
    total = np.zeros(replies[0].arrays[name].shape[1:], np.float32)
    noise_norm = noise_std * (math.sqrt(total.size) + 4)
    limits = (
        noise_norm
        + _MAX_SIGNAL_RATIO * compute_lower_median(norms / patient_counts) * patient_counts
    )
    coefficients = (site_weights * np.minimum(limits / norms.clip(1e-30), 1)).astype(np.float32)
    start = 0
    for block in replies:
        total += np.tensordot(
            np.nan_to_num(coefficients[start : start + len(block.sites)]), block.arrays[name], 1
        )
        start += len(block.sites)
    return total
