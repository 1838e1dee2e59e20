"""The site's end of the Attend RPC, which converts between frames and whole messages."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence

import grpc

from fedmend.arrays import Arrays
from fedmend.errors import FedmendError
from fedmend.v1.site_pb2 import CoordinatorMessage, SiteMessage, Task
from fedmend.wire import frames
from fedmend.wire.arrays import Payload
from fedmend.wire.credentials import build_auth_metadata
from fedmend.wire.flow_control import WRITE_ERRORS, FrameWriter
from fedmend.wire.status import UnavailableError
from fedmend_agent.connection.coordinator_client import CoordinatorClient, translate_rpc_errors
from fedmend_agent.connection.task_receiver import TaskReceiver


class CoordinatorStream:
    """One bidirectional stream on `client`, shared by all studies: one reader, many writers.

    The call carries `metadata`, and each message carries the result of `get_log_position`.
    """

    def __init__(
        self,
        client: CoordinatorClient,
        metadata: Sequence[tuple[str, str]] = (),
        get_log_position: Callable[[], int] = int,
    ) -> None:
        self.client = client
        self.task_receivers = defaultdict[str, TaskReceiver](TaskReceiver)
        """By study. A worker installs its own before it joins."""
        self._get_log_position = get_log_position
        self._call: grpc.aio.StreamStreamCall[bytes, bytes] = client.channel.stream_stream(
            frames.ATTEND_METHOD
        )(metadata=(*build_auth_metadata(client.credential), *metadata))
        self._writer = writer = FrameWriter(lambda data: self._call.write(data), SiteMessage)
        self._call.add_done_callback(lambda _: writer.close())
        self._message_lock = asyncio.Lock()

    @property
    def is_open(self) -> bool:
        return not self._call.done()

    async def receive_message(self) -> tuple[CoordinatorMessage, Arrays]:
        """Return the next message and its arrays, which are empty unless it is a task.

        Raises a FedmendError when the stream ends or a transfer is malformed.
        """
        assembler = None
        while True:
            frame_message, chunk = await self._read_frame()
            if frame_message.WhichOneof("kind"):
                message = frame_message
                if not message.HasField("task") or message.task.HasField("reply_offset"):
                    return message, {}
                receiver = self.task_receivers[message.task.study]
                assembler = receiver.begin_task(message.task)
            if assembler:
                assembler.add_chunk(chunk)
                if not assembler.missing_bytes:
                    return message, receiver.finish_task(message.task)

    async def send_message(
        self, message: SiteMessage, arrays: Arrays | None = None, task: Task | None = None
    ) -> bool:
        """Send `message` and `arrays`, which answer `task`. Return False if the stream has ended.

        The cause is not raised here, because `receive_message` raises it.
        """
        # Shielded, because a cancelled write would end the stream for every study.
        return await asyncio.shield(self._write_message(message, arrays or {}, task or Task()))

    async def _write_message(self, message: SiteMessage, arrays: Arrays, task: Task) -> bool:
        first_message = SiteMessage(log_position=self._get_log_position())
        first_message.MergeFrom(message)
        payload = Payload.from_arrays(arrays)[message.reply.offset :]
        try:
            with translate_rpc_errors():
                async with self._message_lock:
                    if task.is_timed and payload:
                        await self._writer.write_message(first_message)
                        first_message = SiteMessage()
                    await self._writer.write_message(first_message, payload, task.window_bytes)
        except (FedmendError, *WRITE_ERRORS):
            return False
        return True

    async def _read_frame(self) -> tuple[CoordinatorMessage, memoryview]:
        with translate_rpc_errors():
            frame = await self._call.read()
        if not isinstance(frame, bytes):
            raise UnavailableError("the coordinator ended the stream")
        message, chunk = frames.decode_frame(frame, CoordinatorMessage)
        self._writer.handle_acks(message)
        return message, chunk
