"""`fedmend` and `client_agent` as real processes, which a test can kill, suspend and limit."""

import atexit
import functools
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

from tests.support.polling import wait_until

TIMEOUT_SECONDS = 240


@contextmanager
def reserve_address():
    """Yield a loopback address that stays reserved while a server stops and restarts on it."""
    with socket.socket() as placeholder:
        placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        placeholder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{placeholder.getsockname()[1]}"


class _ForkServer:
    """Starts `fork_server.py` without proxy or FEDMEND_ variables, and sends it requests."""

    def __init__(self):
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.lower().endswith("_proxy") and not name.startswith("FEDMEND_")
        }
        self._lock = threading.Lock()
        self._process = subprocess.Popen(
            [sys.executable, "-m", "tests.support.fork_server"],
            cwd=Path(__file__).parents[2],
            env=environment | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        atexit.register(self._process.communicate)

    def send_request(self, **request):
        with self._lock:
            print(json.dumps(request, default=str), file=self._process.stdin, flush=True)
            return json.loads(self._process.stdout.readline())


_get_fork_server = functools.cache(_ForkServer)


class Process:
    """A restartable `command` whose output is collected through a FIFO at `pipe_path`.

    `injections` maps the name of a function in `injections.py` to its argument.
    """

    def __init__(self, pipe_path, *command, **injections):
        self.command, self.injections = [str(argument) for argument in command], injections
        self.pid = None
        self._pipe_path, self._output, self._reader_thread = pipe_path, bytearray(), None

    def start(self):
        self._pipe_path.unlink(missing_ok=True)
        os.mkfifo(self._pipe_path)
        self.pid = _get_fork_server().send_request(
            command=self.command, pipe_path=self._pipe_path, injected_arguments=self.injections
        )
        self._reader_thread = threading.Thread(
            target=self._read_output, args=[self._pipe_path.open("rb")], daemon=True
        )
        self._reader_thread.start()
        return self

    def _read_output(self, pipe):
        with pipe:
            while data := pipe.read1():
                self._output += data

    def send_signal(self, signal_number):
        """Send `signal_number`. Return the exit code, or None if the process is still alive."""
        return _get_fork_server().send_request(pid=self.pid, signal=signal_number)

    @property
    def exit_code(self):
        return self.send_signal(0)

    @property
    def output(self):
        """The standard output and standard error of all runs so far."""
        return self._output.decode(errors="replace")

    def wait_for_output(self, text):
        wait_until(lambda: text in self.output, TIMEOUT_SECONDS, interval_seconds=0.05)

    def wait_for_exit(self):
        """Return the exit code, once the process has exited and all its output has been read."""
        wait_until(lambda: self.exit_code is not None, TIMEOUT_SECONDS, interval_seconds=0.02)
        self._reader_thread.join()
        return self.exit_code

    def kill(self):
        """Send SIGKILL and wait for the exit, if the process was ever started."""
        if self.pid:
            self.send_signal(signal.SIGKILL)
            self.wait_for_exit()

    def restart(self):
        self.kill()
        return self.start()

    def suspend(self):
        self.send_signal(signal.SIGSTOP)

    def resume(self):
        self.send_signal(signal.SIGCONT)

    @contextmanager
    def simulate_full_disk(self):
        """Make every write to a file fail. The output is a pipe, and so is not affected."""
        limits = resource.prlimit(self.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(self.pid, resource.RLIMIT_FSIZE, (0, limits[1]))
        yield
        resource.prlimit(self.pid, resource.RLIMIT_FSIZE, limits)


@contextmanager
def supervise_processes(*processes):
    """Restart any of `processes` that SIGKILL terminates, as an init system would."""
    stop_event = threading.Event()

    def restart_killed_processes():
        while not stop_event.wait(0.05):
            for process in processes:
                if process.exit_code == -signal.SIGKILL:
                    process.start()

    thread = threading.Thread(target=restart_killed_processes)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
