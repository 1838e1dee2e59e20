"""What a site keeps of one study's tasks, so that it need not download the same bytes twice."""

from fedmend.arrays import Arrays
from fedmend.engine.weights_delta import apply_deltas, select_weights
from fedmend.errors import InvalidError
from fedmend.v1.site_pb2 import Join, Task
from fedmend.wire.arrays import ArrayAssembler, hash_payload
from fedmend.wire.limits import MAX_WINDOW_BYTES


class TaskReceiver:
    """Assembles tasks. It outlives a stream, but not the process, which then gets a whole task."""

    def __init__(self) -> None:
        self._transfer_id = 0
        self._assembler: ArrayAssembler | None = None
        """The arrays of an unfinished task."""
        self._weights: Arrays = {}
        self._weights_digest = b""

    def describe_progress(self) -> Join:
        """Return the fields of a Join that say what the site already has."""
        join = Join(window_bytes=MAX_WINDOW_BYTES, weights_digest=self._weights_digest)
        if self._assembler:
            join.transfer_id, join.received_bytes = (
                self._transfer_id,
                self._assembler.received_bytes,
            )
        return join

    def begin_task(self, task: Task) -> ArrayAssembler:
        """Return the assembler for the chunks that follow `task`, or raise InvalidError."""
        assembler, self._assembler = self._assembler, None
        if not task.offset:
            assembler = ArrayAssembler(task.arrays)
        elif not assembler or (self._transfer_id, assembler.received_bytes) != (
            task.transfer_id,
            task.offset,
        ):
            raise InvalidError(
                f"the coordinator resumed a task at byte {task.offset:,}, which this site lacks"
            )
        self._transfer_id, self._assembler = task.transfer_id, assembler
        return assembler

    def finish_task(self, task: Task) -> Arrays:
        """Return the arrays of the complete `task`, with its weights in full.

        Raises InvalidError if they differ from the coordinator's. The next stream then gets them.
        """
        assert self._assembler
        arrays, base_weights = self._assembler.get_arrays(), self._weights
        self._assembler = None
        if not task.weights_digest:
            return arrays
        self._weights, self._weights_digest = {}, b""
        if task.base_digest:
            arrays = apply_deltas(base_weights, arrays)
        weights = select_weights(arrays)
        if hash_payload(weights) != task.weights_digest:
            raise InvalidError("the weights of a task do not match its `weights_digest`")
        self._weights, self._weights_digest = weights, task.weights_digest
        # A learner may modify its arrays in place.
        return arrays | {name: values.copy() for name, values in weights.items()}
