"""Execution of jobs on a Dask cluster, whose scheduler reruns the tasks of a lost worker."""

# mypy: allow-untyped-calls
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from fedmend.allocator import configure_allocator
from fedmend.arrays import Array
from fedmend.errors import FedmendError, NotFoundError
from fedmend_workbench.datasets.corpus import Corpus
from fedmend_workbench.simulation.jobs import Job, JobResult, limit_to_one_thread

try:
    import distributed
except ImportError:
    raise NotFoundError("--scheduler needs: pip install 'fedmend[dask]'") from None

CONNECT_TIMEOUT_SECONDS = 10
_RESUME_HINT = "finished runs are cached, so run the command again to resume"


def run_jobs_on_cluster(address: str, jobs: Iterable[Job], corpus: Corpus) -> Iterator[JobResult]:
    """Run `jobs` on `corpus` via the scheduler at `address`. Yield results in completion order."""
    try:
        client = distributed.Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise NotFoundError(f"cannot connect to a Dask scheduler at {address}: {error}") from None
    with client:
        try:
            yield from _submit_jobs(client, iter(jobs), corpus)
        except distributed.KilledWorker:
            raise FedmendError(
                f"a run repeatedly crashed its worker (out of memory?); {_RESUME_HINT}"
            ) from None
        except (distributed.CancelledError, OSError) as error:
            raise FedmendError(f"lost the Dask scheduler ({error}); {_RESUME_HINT}") from None


def _submit_jobs(
    client: distributed.Client, jobs: Iterator[Job], corpus: Corpus
) -> Iterator[JobResult]:
    if not client.nthreads():
        print("Waiting for a Dask worker to join.", file=sys.stderr)
        client.wait_for_workers(1)
    # The data is in the task graph on purpose: the scheduler can resend it, unlike scattered data.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        corpus_future = client.submit(_store_corpus, _OpaqueArgument(corpus), pure=False)
    futures = distributed.as_completed(loop=client.loop)
    while True:
        # One job per thread is enough: a job releases its thread while its groups are scored.
        for job in islice(jobs, max(_count_threads(client) - futures.count(), 0)):
            futures.add(client.submit(_run_job, _OpaqueArgument(job), corpus_future, pure=False))
        if futures.is_empty():
            return
        yield next(futures).result()


class _OpaqueArgument:
    """Hides `value` from Dask, which would traverse a dataclass argument to look for futures."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _store_corpus(corpus: _OpaqueArgument) -> _OpaqueArgument:
    """Return `corpus`, so that it becomes a task result that all jobs share."""
    return corpus


def _count_threads(client: distributed.Client) -> int:
    return max(sum(client.nthreads().values()), 1)


def _run_job(job: _OpaqueArgument, corpus: _OpaqueArgument) -> JobResult:
    """Run `job` in a worker process."""
    configure_allocator()
    # Set the limit permanently, or one job would restore it while another thread's is running.
    limit_to_one_thread()
    result: JobResult = job.value.run(corpus.value, _map_on_cluster)
    return result


def _map_on_cluster(
    function: Callable[..., Any], blocks: Iterable[Array], losses: list[Array]
) -> Iterator[Any]:
    """Map `function` over groups of sites on the workers, with about one task per thread."""
    if len(losses) == 1:
        yield from map(function, blocks, losses, strict=True)
        return
    with distributed.worker_client() as client:
        futures: deque[distributed.Future[Any]] = deque()
        for group in zip(blocks, losses, strict=True):
            futures.append(client.submit(_score_group, function, *group, pure=False, priority=1))
            if len(futures) > _count_threads(client):
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()


def _score_group(function: Callable[..., Any], block: Array, losses: Array) -> Any:
    """Score one group of sites in a worker process."""
    limit_to_one_thread()
    return function(block, losses)
