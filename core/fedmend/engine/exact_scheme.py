"""Replies without noise: exact means and counts, withheld or rounded if they cover few rows."""

from collections.abc import Sequence
from dataclasses import replace

from fedmend.arrays import Arrays
from fedmend.engine.reply_scheme import Evidence, ReplyScheme
from fedmend.engine.state import State
from fedmend.learning.aggregate import Updates
from fedmend.models import capacity, scaling
from fedmend.privacy.noise import NoiseSource
from fedmend.robust_statistics import clip_row_counts
from fedmend.site import (
    evidence,
    feature_range_estimates,
    feature_ranges,
    holdout,
    output_filter,
    probes,
    site_summary,
)
from fedmend.site.task_context import TaskContext
from fedmend.study.classes import estimate_label_prevalence
from fedmend.study.tasks import Fields, Phase, Replies


class ExactScheme(ReplyScheme):
    """For a study whose `privacy.epsilon` is infinite."""

    def count_describe_rounds(self, stage: int) -> int:
        return 1

    def get_fields(self, phase: Phase, stage: int, round_index: int) -> Fields:
        components = self.components
        match phase:
            case Phase.DESCRIBE:
                return site_summary.get_reply_fields(
                    components.spec, with_statistics=components.measures_scaling(stage)
                )
            case Phase.PROBE:
                return probes.get_reply_fields(components.network)
            case Phase.TRAIN:
                return components.learner.get_reply_fields(round_index)
            case _:
                measures = evidence.get_reply_fields(
                    components.get_measure_names(stage), components.network
                )
                margins: Fields = {}
                if components.measures_scaling(1):
                    margins = feature_ranges.get_margin_fields(components.spec.data)
                return {**measures, **margins, **holdout.get_reply_fields(components.spec)}

    def compute_reply(self, context: TaskContext) -> Arrays:
        components, stage = self.components, context.task.stage
        match context.task.phase:
            case Phase.DESCRIBE:
                return site_summary.summarize_sites(
                    context.site_data,
                    context.site_indices,
                    components.spec,
                    with_statistics=components.measures_scaling(stage),
                )
            case Phase.PROBE:
                return probes.compute_sketches(context)
            case Phase.TRAIN:
                return components.learner.compute_reply(context)
            case _:
                reply = holdout.count_evaluation_rows(components.spec, context)
                reply |= feature_ranges.compute_margins(context, components.spec.data)
                if components.has_evidence(stage):
                    reply |= evidence.compute_measures(context, components.get_measure_names(stage))
                return reply

    def filter_reply(
        self, context: TaskContext, fields: Fields, computed: Arrays, noise: NoiseSource | None
    ) -> Arrays:
        return output_filter.filter_reply(fields, computed, context.site_data.min_rows)

    def read_summaries(self, state: State, summaries: Replies) -> dict[str, Arrays]:
        groups = {
            "census": {
                name: values
                for name, values in summaries.arrays.items()
                if name in site_summary.COUNT_NAMES
            }
        }
        if self.components.measures_scaling(state.stage):
            groups["scaling"] = scaling.pool_statistics(summaries.arrays)
            groups["ranges"] = feature_range_estimates.estimate_from_moments(
                self.components.spec.data, summaries.arrays
            )
        return groups

    def prefers_linear_model(self, counts: Arrays) -> bool:
        return capacity.prefers_linear_model(
            float(clip_row_counts(counts["rows"]).sum()),
            estimate_label_prevalence(counts),
            self.components.spec.data.input_shape,
        )

    def begin_training(self, state: State, seed: int) -> Arrays:
        # Each stage starts from new weights: updates at the same weights before and after a
        # correction would expose the corrected rows.
        return self.components.learner.initialize_state(seed, state.groups["census"]["rows"])

    def apply_updates(self, state: State, replies: Sequence[Replies]) -> Arrays:
        updates = Updates(replies, state.sites, state.groups["census"]["rows"])
        return self.components.learner.aggregate_updates(
            state.groups["training"], state.round, updates
        )

    def read_evidence(self, state: State, replies: Replies, phase: Phase) -> Evidence:
        if phase is Phase.PROBE:
            return Evidence(replies, {})
        measures = {
            name: replies.arrays[name] for name in self.components.get_measure_names(state.stage)
        }
        measures = evidence.build_evidence(measures, self.components.network, state.groups["model"])
        return Evidence(replace(replies, arrays=measures), {})
