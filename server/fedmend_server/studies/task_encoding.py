"""One step's task as it is sent: whole, or as quantized steps from the weights that a site has."""

import secrets
from dataclasses import dataclass, field

from fedmend.arrays import Arrays
from fedmend.engine.weights_delta import replace_with_deltas, select_weights
from fedmend.study.tasks import StepPlan
from fedmend.v1 import site_pb2
from fedmend.wire.arrays import Payload, build_headers, hash_payload

MAX_DELTA_COUNT = 5
"""A site that is more rounds behind gets the whole weights."""


@dataclass(frozen=True)
class WeightsHistory:
    """The latest compressed rounds of a study. It is in memory only, and starts empty."""

    stage: int = 0
    round: int = 0
    digest: bytes = b""
    """Of that round's weights."""
    deltas: list[tuple[bytes, Arrays]] = field(default_factory=list)
    """The steps to those weights, oldest first, each with the digest of its starting weights."""

    def add_plan(self, plan: StepPlan, digest: bytes) -> WeightsHistory:
        """Return the history after `plan`, whose weights have `digest`."""
        task, deltas = plan.task, []
        if digest == self.digest:
            deltas = self.deltas
        elif plan.weights_delta and (task.stage, task.round) == (self.stage, self.round + 1):
            deltas = [*self.deltas, (self.digest, plan.weights_delta)][-MAX_DELTA_COUNT:]
        return WeightsHistory(task.stage, task.round, digest, deltas)

    def find_deltas(self, base_digest: bytes) -> list[Arrays] | None:
        """Return the steps from the weights of `base_digest`, or None if they are not kept."""
        digests = [*(digest for digest, _ in self.deltas), self.digest]
        if base_digest not in digests:
            return None
        return [delta for _, delta in self.deltas[digests.index(base_digest) :]]


@dataclass(frozen=True)
class EncodedTask:
    """A Task message, without the fields that differ between streams, and its payload."""

    header: site_pb2.Task
    payload: Payload


class TaskEncoder:
    """Encodes the task of `plan`. `history` is the previous step's, and then includes this one."""

    def __init__(
        self, study_name: str, serial: int, plan: StepPlan, history: WeightsHistory
    ) -> None:
        self._study_name, self._serial, self._task = study_name, serial, plan.task
        weights = {} if plan.weights_delta is None else select_weights(plan.task.arrays)
        self._digest = hash_payload(weights) if weights else b""
        self.history = history.add_plan(plan, self._digest) if weights else history
        self._encodings: dict[bytes, EncodedTask] = {}

    def encode_task(self, held_digest: bytes) -> EncodedTask:
        """Return the smallest encoding for a site that holds the weights of `held_digest`."""
        deltas = self.history.find_deltas(held_digest) if self._digest else None
        base_digest, task = b"" if deltas is None else held_digest, self._task
        if base_digest not in self._encodings:
            arrays = task.arrays if deltas is None else replace_with_deltas(task.arrays, deltas)
            header = site_pb2.Task(
                study=self._study_name,
                serial=self._serial,
                phase=site_pb2.Task.Phase.Value(task.phase.name),
                stage=task.stage,
                round=task.round,
                seed=task.seed,
                arrays=build_headers(arrays),
                transfer_id=secrets.randbits(63),
                weights_digest=self._digest,
                base_digest=base_digest,
            )
            self._encodings[base_digest] = EncodedTask(header, Payload.from_arrays(arrays))
        return self._encodings[base_digest]

    def has_transfer(self, transfer_id: int) -> bool:
        """Return whether `transfer_id` identifies any encoding of this task."""
        return any(item.header.transfer_id == transfer_id for item in self._encodings.values())
