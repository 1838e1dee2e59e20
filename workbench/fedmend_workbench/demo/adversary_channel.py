"""File-based requests from an unreliable site's agent to the demo's orchestrator.

The files are in the site's directory, so they bypass the coordinator, and the two processes may
run in separate containers.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import numpy as np
import safetensors.numpy
from pydantic import TypeAdapter

from fedmend.arrays import Arrays
from fedmend.files import write_atomically
from fedmend.study.ledger import Tally

POLL_SECONDS = 0.02
REPLY_PREFIX = "reply."
"""In an assessment request, distinguishes the site's true reply from the task's arrays."""
_TALLY_ADAPTER = TypeAdapter(Tally)


class Topic(StrEnum):
    """What a request asks the orchestrator to falsify."""

    LABELS = "labels"
    ASSESSMENT = "assessment"
    TALLY = "tally"


@dataclass(frozen=True)
class AdversaryChannel:
    """The request and response files of the site whose directory is `site_path`."""

    site_path: Path

    @property
    def directory(self) -> Path:
        """The directory of the files. It exists only at an unreliable site."""
        return self.site_path / "adversary"

    def send_request(self, topic: Topic, stage: int, arrays: Arrays) -> Arrays:
        """Send `arrays` and block until the response to `topic` and `stage` exists."""
        request_file = self.directory / f"{topic}-{stage}.request"
        if not (response_file := request_file.with_suffix(".response")).exists():
            _write_arrays(request_file, arrays)
        while not response_file.exists():
            time.sleep(POLL_SECONDS)
        return safetensors.numpy.load_file(response_file)

    def serve_requests(self, handle_request: Callable[[Topic, int, Arrays], Arrays]) -> None:
        """Respond to each pending request with `handle_request(topic, stage, arrays)`."""
        for request_file in self.directory.glob("*.request"):
            topic, stage = request_file.stem.split("-")
            request = safetensors.numpy.load_file(request_file)
            response = handle_request(Topic(topic), int(stage), request)
            _write_arrays(request_file.with_suffix(".response"), response)
            request_file.unlink()


def encode_tally(tally: Tally) -> Arrays:
    """Return `tally` as the arrays of a response."""
    return {"tally": np.frombuffer(_TALLY_ADAPTER.dump_json(tally), np.uint8)}


def decode_tally(response: Arrays) -> Tally:
    """Return the tally in a `response` from `encode_tally`."""
    return _TALLY_ADAPTER.validate_json(response["tally"].tobytes())


def _write_arrays(path: Path, arrays: Arrays) -> None:
    with write_atomically(path) as file:
        file.write(safetensors.numpy.save({name: array.copy() for name, array in arrays.items()}))
