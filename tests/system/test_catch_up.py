"""A site gets the coordinator's exact weights, however many compressed rounds it has missed."""

import numpy as np
import pytest

from fedmend.engine import compression
from fedmend.errors import InvalidError
from fedmend_agent.connection.task_receiver import TaskReceiver
from fedmend_server.studies.task_encoding import MAX_DELTA_COUNT, TaskEncoder, WeightsHistory
from tests.support.training import train_study


@pytest.fixture
def plans(monkeypatch):
    monkeypatch.setattr(compression, "MIN_WEIGHT_COUNT", 1_000)
    return train_study("dividemix", model={"hidden": [64]}, options={"rounds": 12}).plans


def create_encoders(plans):
    history = WeightsHistory()
    for serial, plan in enumerate(plans):
        yield (encoder := TaskEncoder("study", serial, plan, history))
        history = encoder.history


def receive_task(receiver, task):
    receiver.begin_task(task.header).add_chunk(b"".join(task.payload.buffers))
    return receiver.finish_task(task.header)


@pytest.mark.parametrize("interval", [1, MAX_DELTA_COUNT, MAX_DELTA_COUNT + 1])
def test_site_that_misses_rounds_gets_the_same_task(plans, interval):
    receiver, encoders = TaskReceiver(), list(create_encoders(plans))
    for index in range(0, len(plans), interval):
        task = encoders[index].encode_task(receiver.describe_progress().weights_digest)
        assert bool(task.header.base_digest) == (index > 0 and interval <= MAX_DELTA_COUNT)
        arrays = receive_task(receiver, task)
        np.testing.assert_equal(arrays, plans[index].task.arrays)
        arrays["weights"][:] = 0  # A learner may do this.


def test_wrong_base_raises_invalid_error_and_the_next_task_is_whole(plans):
    receiver, encoders = TaskReceiver(), list(create_encoders(plans))
    receive_task(receiver, encoders[0].encode_task(b""))
    with pytest.raises(InvalidError, match="weights_digest"):
        receive_task(receiver, encoders[2].encode_task(encoders[1].history.digest))
    task = encoders[2].encode_task(receiver.describe_progress().weights_digest)
    np.testing.assert_equal(receive_task(receiver, task), plans[2].task.arrays)
