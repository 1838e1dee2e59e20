"""Training by secure aggregation: each exchange of the protocol is one step of the engine.

The *round's task* is what sites would receive without secure aggregation. Only a MASK request
carries it. The protocol's state is the "secure" group of `State`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedmend.arrays import Arrays
from fedmend.engine.secure_schemes import PATIENT_COUNT_FIELD, get_patient_counts
from fedmend.engine.state import State
from fedmend.errors import InvalidError
from fedmend.learning.private.base import PrivateLearner
from fedmend.privacy.noise import hash_task
from fedmend.secure_aggregation import coordinator, encoding, groups, messages, shared_noise
from fedmend.secure_aggregation.coordinator import GroupSum
from fedmend.secure_aggregation.encoding import FieldEncoding, Words
from fedmend.secure_aggregation.masks import hash_parts
from fedmend.secure_aggregation.messages import Exchange, Request
from fedmend.secure_aggregation.participant import InputSource, Release
from fedmend.study.spec import MIN_SECURE_SITES
from fedmend.study.tasks import MAX_COUNT, Fields, Phase, Replies, StepPlan, Task
lazy from fedmend.engine.components import StudyComponents

_MAX_PATIENTS_KEY = "max_patient_count"
"""In the round's task of a study without noise. It sets the range of the encoding."""
_OUTLIER_NORM_RATIO = 100
"""A group's sum that exceeds its bound by this factor was not unmasked correctly."""


@dataclass(frozen=True)
class SecureTraining:
    """Both sides of a training round of `components`, whose model is resolved."""

    components: StudyComponents

    # At the coordinator.

    def get_task_arrays(self, state: State) -> Arrays:
        """Return the arrays that the round's task needs besides the learner's."""
        if self.components.spec.privacy.adds_noise:
            return {}
        max_count = get_patient_counts(state.groups["census"]).max()
        return {_MAX_PATIENTS_KEY: np.array([max_count], np.float64)}

    def plan_exchange(self, state: State, plan: StepPlan) -> StepPlan:
        """Return the plan of the next exchange of the round whose own task is in `plan`."""
        request, task = self._build_request(state), plan.task
        arrays, word_count = request.to_arrays(), 0
        if request.exchange is Exchange.MASK:
            arrays, word_count = task.arrays | arrays, encoding.count_words(self._get_layout(task))
        return StepPlan(
            replace(task, arrays=arrays),
            plan.sites,
            messages.get_reply_fields(request.exchange, len(state.sites), word_count),
            min_reply_count=groups.compute_min_reply_count(len(state.sites)),
            weights_delta=plan.weights_delta,
        )

    def apply_exchange(
        self, state: State, task: Task, replies: Sequence[Replies]
    ) -> tuple[Arrays, list[GroupSum]]:
        """Return the next "secure" group, and the sums if the round of `task` is complete."""
        request = self._build_request(state)
        task_digest = self._hash_task(task) if request.exchange is Exchange.MASK else b""
        return coordinator.apply_replies(request, replies, task_digest)

    def list_full_noise_sites(self, state: State, replies: Sequence[Replies]) -> tuple[str, ...]:
        """Return `state.full_noise_sites`, updated from the `replies` to an exchange."""
        sites = {*state.full_noise_sites} & {*state.sites}
        has_flags = self._build_request(state).exchange in (Exchange.KEYS, Exchange.MASK)
        for block in replies if has_flags and self.components.spec.privacy.adds_noise else ():
            flags = zip(block.sites, block.arrays["shares_noise"], strict=True)
            sites = sites - {*block.sites} | {site for site, flag in flags if not flag.any()}
        return tuple(sorted(sites))

    def should_skip_round(self, state: State, next_protocol_state: Arrays) -> bool:
        """Return whether the study's last round has failed after sites sent their inputs.

        A new attempt is paid for by later rounds' budget, and this round has none after it.
        """
        components = self.components
        last_position = components.spec.budget.stages + 1, components.learner.round_count - 1
        request = self._build_request(state)
        next_state = replace(state, groups={"secure": next_protocol_state})
        return (
            components.spec.privacy.adds_noise
            and (state.stage, state.round) == last_position
            and request.exchange >= Exchange.MASK
            and self._build_request(next_state).attempt > request.attempt
        )

    def sum_unmasked(self, state: State, task: Task, replies: Sequence[Replies]) -> list[GroupSum]:
        """Return the sums that the protocol would give, from all sites' `replies` to `task`."""
        if (site_count := len(state.sites)) < MIN_SECURE_SITES:
            raise InvalidError(
                f"privacy.secure_aggregation needs {MIN_SECURE_SITES} sites or more, "
                f"got {site_count}"
            )
        layout = self._get_layout(task)
        words = (
            encoding.encode_arrays(layout, {name: block.arrays[name][index] for name in layout})
            for block in replies
            for index in range(len(block.sites))
        )
        sums = []
        for group in groups.split_into_groups(site_count):
            sites, total = state.sites[group], next(words)
            for _ in sites[1:]:
                total += next(words)
            sums.append(GroupSum(sites, groups.compute_threshold(len(sites), len(sites)), total))
        return sums

    def apply_sums(self, state: State, task: Task, group_sums: Sequence[GroupSum]) -> Arrays:
        """Return the learner's state after the round, with each of `group_sums` bounded."""
        layout, learner = self._get_layout(task), self.components.learner
        assert isinstance(learner, PrivateLearner)
        counts = dict(zip(state.sites, get_patient_counts(state.groups["census"]), strict=True))
        noise_stds, sensitivities = self._get_noise_stds(task), self._get_sensitivities(task)
        totals = {name: np.zeros(field.shape, np.float32) for name, field in layout.items()}
        total_count = 0.0
        for group_sum in group_sums:
            patient_count = float(sum(counts[site] for site in group_sum.sites))
            total_count += patient_count
            for name, values in encoding.decode_sum(layout, group_sum.words).items():
                std = noise_stds.get(name, 0)  # Every site may have added its full noise.
                noise_norm = std * math.sqrt(len(group_sum.sites)) * (math.sqrt(values.size) + 4)
                max_norm = sensitivities[name] * patient_count + noise_norm
                if (norm := float(np.linalg.norm(values))) <= max_norm:
                    totals[name] += values
                elif norm <= _OUTLIER_NORM_RATIO * max_norm:
                    totals[name] += values * (max_norm / norm)
        if not self.components.spec.privacy.adds_noise:
            total_count = max(float(totals.pop(PATIENT_COUNT_FIELD)), 1.0)
        return learner.apply_sums(state.groups["training"], state.round, totals, total_count)

    def _build_request(self, state: State) -> Request:
        protocol_state = state.groups.get("secure", {})
        return coordinator.build_request(
            protocol_state, self._hash_study(), state.stage, state.round, state.sites
        )

    # At the site.

    def parse_request(self, task: Task) -> Request:
        """Return the request that a training `task` carries, or raise InvalidError."""
        return Request.from_arrays(self._hash_study(), task.stage, task.round, task.arrays)

    def create_input_source(
        self, task: Task, compute_reply: Callable[[Task, Release], Arrays]
    ) -> InputSource:
        """Return the site's input to the MASK request in `task`.

        `compute_reply` returns the site's reply to the round's task, with the noise of a
        `SharedNoiseSource`.
        """
        arrays = {k: v for k, v in task.arrays.items() if not k.startswith(messages.PREFIX)}
        task = replace(task, arrays=arrays)
        layout = self._get_layout(task)

        def compute_words(release: Release) -> Words:
            return encoding.encode_arrays(layout, compute_reply(task, release))

        return InputSource(self._hash_task(task), encoding.count_words(layout), compute_words)

    # At both.

    def _get_fields(self, task: Task) -> Fields:
        return self.components.get_reply_fields(Phase.TRAIN, task.stage, task.round)

    def _get_noise_stds(self, task: Task) -> dict[str, float]:
        return self.components.scheme.get_noise_stds(Phase.TRAIN, task.stage, task.round)

    def _get_sensitivities(self, task: Task) -> dict[str, float]:
        sensitivities = {}
        for name, field in self._get_fields(task).items():
            if not field.mechanism or field.mechanism.sensitivity <= 0:
                raise InvalidError(
                    f"the field {name!r} declares no sensitivity, so it has no range"
                )
            sensitivities[name] = field.mechanism.sensitivity
        return sensitivities

    def _get_layout(self, task: Task) -> dict[str, FieldEncoding]:
        fields, noise_stds, layout = self._get_fields(task), self._get_noise_stds(task), {}
        for name, sensitivity in self._get_sensitivities(task).items():
            if name in noise_stds:
                step = shared_noise.compute_noise_step(noise_stds[name])
            else:
                step = encoding.compute_step(sensitivity * _read_max_patient_count(task))
            layout[name] = FieldEncoding(fields[name].shape, step)
        return layout

    def _hash_study(self) -> bytes:
        """With `_hash_task`, this stops masks from cancelling unless sites plan equal noise."""
        spec = self.components.spec
        return hash_parts("study", spec.name, repr((spec.privacy.epsilon, spec.privacy.delta)))

    def _hash_task(self, task: Task) -> bytes:
        fields, parts = self._get_fields(task), []
        for name, field_encoding in self._get_layout(task).items():
            mechanism = fields[name].mechanism
            assert mechanism
            parts += [name, str(field_encoding.shape), field_encoding.step.hex()]
            parts += [f"{mechanism.sensitivity:.6e}", f"{mechanism.budget_fraction:.6e}"]
        return hash_parts("task", hash_task(task), *parts)


def _read_max_patient_count(task: Task) -> float:
    values = task.arrays.get(_MAX_PATIENTS_KEY, np.zeros(0))
    if values.shape != (1,) or not 1 <= values[0] <= MAX_COUNT:
        raise InvalidError(f"the task's {_MAX_PATIENTS_KEY!r} must be one count, got {values}")
    return float(values[0])
