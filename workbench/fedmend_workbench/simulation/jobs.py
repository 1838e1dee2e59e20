"""The unit of parallel work, one arm on one seed, and its execution in local processes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import joblib
import torch
from threadpoolctl import threadpool_limits

from fedmend.allocator import configure_allocator
from fedmend.errors import ConflictError, InvalidError
from fedmend.selection.base import MapFunction
from fedmend_workbench.datasets.corpus import Corpus
from fedmend_workbench.scenario.arms import build_components
from fedmend_workbench.scenario.build import build_instance
from fedmend_workbench.scenario.instance import ScenarioInstance
from fedmend_workbench.scenario.spec import Arm, Scenario
from fedmend_workbench.simulation.driver import TrainingCache, simulate_arm
from fedmend_workbench.simulation.results import Run
from fedmend_workbench.simulation.run_cache import compute_run_key

JobResult = tuple[str, Run]
"""A job's key and its run."""


@dataclass(frozen=True)
class Job:
    """One arm on one seed. It holds no data, so it is cheap to send to another process."""

    key: str
    """The run's key in the `RunCache`."""
    scenario: Scenario
    seed: int
    arm: Arm | None
    """None for the reference run on true labels."""

    @classmethod
    def from_instance(cls, instance: ScenarioInstance, arm: Arm | None) -> Self:
        """Create the job of `arm` on `instance`. Raise InvalidError if the arm cannot run."""
        key = _compute_job_key(*_resolve_arm(instance, arm))
        return cls(key, instance.scenario, instance.seed, arm)

    def run(self, corpus: Corpus, map_groups: MapFunction = map) -> JobResult:
        """Rebuild the instance from `corpus` and simulate the arm, on one thread.

        The selector scores groups of sites with `map_groups`. Raise ConflictError if this
        process's code differs from that of the process that created the job.
        """
        with _use_one_thread():
            instance, arm = _resolve_arm(build_instance(self.scenario, corpus, self.seed), self.arm)
            if _compute_job_key(instance, arm) != self.key:
                raise ConflictError(
                    "a worker's fedmend, plug-in, NumPy, SciPy, scikit-learn or torch differs from "
                    "this command's, or was edited meanwhile; install the same versions "
                    "everywhere, restart any Dask workers, and run the command again"
                )
            study_json = instance.base_study.model_dump_json()
            training_cache = _get_training_cache(instance.digest, study_json)
            try:
                return self.key, simulate_arm(instance, arm, training_cache, map_groups)
            except InvalidError as error:
                raise InvalidError(f"arm {arm.name!r}, seed {self.seed}: {error}") from None


def run_jobs_locally(
    jobs: list[Job], corpus: Corpus, process_count: int | None
) -> Iterator[JobResult]:
    """Run `jobs` in `process_count` processes (None: one per core), yielding in completion order.

    The workers share `corpus` through a memory map, and exit with this process. With one process,
    the jobs run in the calling process.
    """
    process_count = min(process_count or joblib.cpu_count(), len(jobs))
    pool = joblib.Parallel(
        process_count,
        return_as="generator_unordered",
        batch_size=1,
        initializer=configure_allocator,
    )
    yield from pool(joblib.delayed(job.run)(corpus) for job in jobs)


def limit_to_one_thread() -> None:
    """Limit torch, BLAS and OpenMP to one thread, process-wide. Call it only from entry points.

    The thread count changes the order of summation, and so the rounding of results.
    """
    torch.set_num_threads(1)
    threadpool_limits(1)


@contextmanager
def _use_one_thread() -> Iterator[None]:
    """Apply the limits of `limit_to_one_thread`, and restore the previous ones on exit."""
    torch_thread_count = torch.get_num_threads()
    with threadpool_limits(1):
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(torch_thread_count)


def _resolve_arm(instance: ScenarioInstance, arm: Arm | None) -> tuple[ScenarioInstance, Arm]:
    """Return the instance and arm to simulate, which for None are those on true labels."""
    if arm is None:
        instance = instance.with_true_labels()
    return instance, arm or instance.scenario.arms[0]


def _compute_job_key(instance: ScenarioInstance, arm: Arm) -> str:
    try:
        return compute_run_key(instance, build_components(instance.build_study_spec(arm)))
    except InvalidError as error:
        raise InvalidError(f"arm {arm.name!r}: {error}") from None


@lru_cache(maxsize=2)
def _get_training_cache(instance_digest: str, study_json: str) -> TrainingCache:
    """Return the dictionary that this process's jobs with equal arguments share."""
    return {}
