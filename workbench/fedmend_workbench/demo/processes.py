"""The demo's local processes: one coordinator, and up to `MAX_AGENT_PROCESSES` for the agents.

One launcher process forks them all, so torch is imported once. It kills them when its standard
input closes, which happens however the demo exits, even on SIGKILL.
"""

import asyncio
import json
import multiprocessing
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

from fedmend.access import ACCESS_FILE
from fedmend.errors import ConflictError

MAX_AGENT_PROCESSES = 8
_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class DemoProcesses:
    """A handle to the launcher, whose coordinator keeps its state in `state_dir`."""

    state_dir: Path
    _launcher: subprocess.Popen[str]

    def check_running(self) -> None:
        """Raise ConflictError if the coordinator or an agent process has exited."""
        if self._launcher.poll() is not None:
            raise ConflictError("the demo's coordinator or one of its agents has stopped")

    def wait_for_coordinator(self) -> None:
        """Block until the coordinator has written its access file."""
        while not (self.state_dir / ACCESS_FILE).exists():
            self.check_running()
            time.sleep(_POLL_SECONDS)

    def start_agents(self, site_paths: Sequence[Path]) -> None:
        """Tell the launcher to start an agent for each of `site_paths`. Call it only once."""
        print(json.dumps(list(map(str, site_paths))), file=self._launcher.stdin, flush=True)


@contextmanager
def launch_processes(state_dir: Path) -> Iterator[DemoProcesses]:
    """Start a coordinator in `state_dir`. On exit, stop it and the agents, and wait for them."""
    # With a new session, Ctrl-C reaches only the demo, which then stops the others in order.
    command = [sys.executable, "-P", "-m", __name__, str(state_dir)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, text=True, start_new_session=True
    ) as launcher:
        try:
            yield DemoProcesses(state_dir, launcher)
        finally:
            launcher.communicate()  # After Ctrl-C, Popen.__exit__ would not wait.


def _run_launcher(state_dir: Path) -> None:
    # These are not lazy imports, which would be resolved after the fork, once in each child.
    from fedmend.allocator import configure_allocator
    from fedmend_server import service
    from fedmend_server.config import CoordinatorConfig
    from fedmend_workbench.demo.agents import run_agent_process
    from fedmend_workbench.simulation.jobs import limit_to_one_thread

    def run_coordinator_process() -> None:
        limit_to_one_thread()
        configure_allocator()
        asyncio.run(service.serve(CoordinatorConfig(state_dir, listen="127.0.0.1:0")))

    fork_context = multiprocessing.get_context("fork")
    children = [fork_context.Process(target=run_coordinator_process)]
    try:
        children[0].start()
        if wait([sys.stdin.fileno(), children[0].sentinel]) != [sys.stdin.fileno()]:
            return
        site_paths = [Path(path) for path in json.loads(sys.stdin.readline() or "[]")]
        for process_index in range(min(len(site_paths), MAX_AGENT_PROCESSES)):
            assigned_paths = site_paths[process_index::MAX_AGENT_PROCESSES]
            children.append(fork_context.Process(target=run_agent_process, args=[assigned_paths]))
            children[-1].start()
        wait([sys.stdin.fileno(), *(child.sentinel for child in children)])
    finally:
        for child in reversed(multiprocessing.active_children()):
            child.kill()
        for child in children:
            child.join()


if __name__ == "__main__":
    _run_launcher(Path(sys.argv[1]))
