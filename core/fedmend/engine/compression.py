"""Compression of a large model's training rounds, with error feedback in both directions.

A site quantizes its update after the output filter, and adds the rounding error to its next one.
The coordinator keeps the weights that sites hold, and moves them by a quantized step towards the
learner's. A task has those weights in full, so a site may be sent either them or the steps.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedmend.arrays import Array, Arrays
from fedmend.engine.quantization import (
    CODES_SUFFIX,
    FIFTEEN_LEVELS,
    FIVE_LEVELS,
    THREE_LEVELS,
    Quantizer,
    add_decoded,
)
from fedmend.engine.state import State
from fedmend.engine.weights_delta import select_weights
from fedmend.site.task_context import TaskContext
from fedmend.study.tasks import Field, Fields, Phase, Replies, StepPlan
lazy from fedmend.engine.components import StudyComponents

MIN_WEIGHT_COUNT = 100_000
"""A smaller model takes about one round trip to send at 20 Mbit/s, so it is sent exactly."""
_MIN_ROUNDS = 32
"""Coarse levels defer part of an update to later rounds, so a shorter stage gets fine ones."""
_MAX_DECODED_BYTES = 96 << 20
"""If a round's updates are larger than this in total, each is decoded whenever it is read."""


@dataclass(frozen=True)
class Compression:
    """Both sides for `components`, whose model is resolved. If disabled, it changes nothing."""

    components: StudyComponents

    @property
    def is_enabled(self) -> bool:
        components = self.components
        if not components.spec.compression or components.network.weight_count < MIN_WEIGHT_COUNT:
            return False
        return any(field.is_update for field in components.learner.get_reply_fields(0).values())

    @property
    def _needs_fine_levels(self) -> bool:
        # The private optimizer subtracts the known noise from a norm, and rounding would add to it.
        components = self.components
        return components.spec.privacy.adds_noise or components.learner.round_count < _MIN_ROUNDS

    @property
    def _update_quantizer(self) -> Quantizer:
        return FIFTEEN_LEVELS if self._needs_fine_levels else THREE_LEVELS

    @property
    def _broadcast_quantizer(self) -> Quantizer:
        # It has more levels, because the mean over sites does not reduce its error.
        return FIFTEEN_LEVELS if self._needs_fine_levels else FIVE_LEVELS

    def _count_update_values(self, fields: Fields) -> dict[str, int]:
        """Return the length of each of `fields` that sites compress. Masks do not compress."""
        if self.components.secure_training or not self.is_enabled:
            return {}
        return {name: field.shape[0] for name, field in fields.items() if field.is_update}

    # At the coordinator.

    def compress_plan(self, state: State, plan: StepPlan) -> StepPlan:
        """Return `plan` with the weights that sites hold, and the fields of a compressed reply."""
        if state.phase is not Phase.TRAIN or not self.is_enabled:
            return plan
        fields = dict(plan.fields)
        for name, value_count in self._count_update_values(fields).items():
            description = fields.pop(name).description
            for key, zeros in self._update_quantizer.create_zeros(name, value_count).items():
                dtype = "uint8" if key.endswith(CODES_SUFFIX) else "float32"
                fields[key] = Field(zeros.shape, dtype, description)  # type: ignore[arg-type]
        weights_delta = dict(state.groups.get("broadcast", {}))
        weights = {name: weights_delta.pop(name) for name in select_weights(weights_delta)}
        task = replace(plan.task, arrays=plan.task.arrays | weights)
        return replace(plan, task=task, fields=fields, weights_delta=weights_delta)

    def decode_replies(self, state: State, replies: Sequence[Replies]) -> Sequence[Replies]:
        """Return the `replies` to the training round of `state`, with their declared fields."""
        fields = self.components.get_reply_fields(Phase.TRAIN, state.stage, state.round)
        if not (value_counts := self._count_update_values(fields)):
            return replies
        site_count = sum(len(block.sites) for block in replies)
        keeps_values = 4 * site_count * sum(value_counts.values()) <= _MAX_DECODED_BYTES
        return [
            Replies(block.sites, _DecodedArrays(block.arrays, value_counts, keeps_values))
            for block in replies
        ]

    def advance_broadcast(self, state: State, training: Arrays) -> Arrays:
        """Return the "broadcast" group for the round after `state`, whose result is `training`.

        It has the weights that sites will hold, and the quantized step that leads to them.
        """
        learner, group = self.components.learner, Arrays()
        if not self.is_enabled:
            return group
        held = state.groups.get("broadcast") or learner.get_task_arrays(
            state.groups["training"], state.round
        )
        targets = select_weights(learner.get_task_arrays(training, state.round + 1))
        for name in sorted(targets.keys() & held.keys()):
            weights = targets[name] - held[name]
            group |= self._broadcast_quantizer.extract_quantized(name, weights)
            weights[:] = held[name]
            add_decoded(weights, group, name)
            group[name] = weights
        return group

    # At the site.

    def encode_reply(self, context: TaskContext, fields: Fields, reply: Arrays) -> Arrays:
        """Return the filtered (sites, ...) `reply` as it is sent, and store its rounding errors."""
        reply = dict(reply)
        for name, value_count in self._count_update_values(fields).items():
            errors = {
                key: context.site_data.get_site_memory(f"rounding_error.{key}", zeros)
                for key, zeros in FIFTEEN_LEVELS.create_zeros(name, value_count).items()
            }
            encodings = []
            for index, values in zip(context.site_indices, reply.pop(name), strict=True):
                add_decoded(values, {key: table[index] for key, table in errors.items()}, name)
                encodings.append(self._update_quantizer.extract_quantized(name, values))
                # The error is committed with every reply, so it is quantized too.
                for key, encoded in FIFTEEN_LEVELS.extract_quantized(name, values).items():
                    errors[key][index] = np.nan_to_num(encoded, copy=False, posinf=0)
            reply |= {key: np.stack([item[key] for item in encodings]) for key in errors}
        return reply


class _DecodedArrays(dict[str, Array]):
    """The arrays of a block of replies, which decodes those in `value_counts` on access."""

    def __init__(self, arrays: Arrays, value_counts: dict[str, int], keeps_values: bool) -> None:
        super().__init__(arrays)
        self._value_counts, self._keeps_values = value_counts, keeps_values

    def __missing__(self, name: str) -> Array:
        values = np.zeros((len(self[name + CODES_SUFFIX]), self._value_counts[name]), np.float32)
        for index, site_values in enumerate(values):
            add_decoded(site_values, {key: array[index] for key, array in self.items()}, name)
        if self._keeps_values:
            self[name] = values
        return values
