"""Imports fedmend once, then forks a process for each requested command.

Importing torch takes seconds and a fork takes milliseconds. Nothing here opens a channel or a
database, so a child inherits no connection. Requests and responses are JSON lines.
"""

import gc
import importlib
import json
import os
import signal
import sys

from sqlalchemy.orm import configure_mappers

from fedmend.privacy.accounting import compute_mu
from fedmend.study.spec import PrivacySpec
from fedmend_agent import cli as agent_cli
from fedmend_workbench import cli as workbench_cli
from tests.support import injections

ENTRY_POINTS = {"fedmend": workbench_cli.main, "client_agent": agent_cli.main}
PRELOADED_MODULES = (
    "fedmend_agent.agent",
    "fedmend_agent.commands.app",
    "fedmend.data.tables",
    "fedmend_server.service",
    "fedmend_workbench.commands.app",
    "h11",
    "pandas",  # pyarrow imports it when it is installed.
    "psycopg",
    "sqlalchemy.dialects.postgresql",
    "torch.fx.experimental.symbolic_shapes",
)
"""Modules that the commands import lazily, which every child would otherwise import again."""


def run_child(command, pipe_path, injected_arguments):
    """Redirect the output to `pipe_path`, apply the injections, and run `command`."""
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    output_descriptor = os.open(pipe_path, os.O_WRONLY)
    os.dup2(output_descriptor, 1)
    os.dup2(output_descriptor, 2)
    for name, argument in injected_arguments.items():
        getattr(injections, name)(argument)
    sys.argv = command
    ENTRY_POINTS[command[0]]()


def serve_requests():
    """Answer fork and signal requests. Return only in a child, with the request that forked it.

    At the end of its input, the server kills the remaining children and exits.
    """
    running_pids, exit_codes = set(), {}
    while line := sys.stdin.readline():
        request = json.loads(line)
        if "command" in request:
            if not (response := os.fork()):
                return request
            running_pids.add(response)
        else:
            # A pid is not reused until it is reaped, so the signal cannot reach another process.
            if (pid := request["pid"]) in running_pids:
                os.kill(pid, request["signal"])
                reaped_pid, status = os.waitpid(pid, os.WNOHANG)
                if reaped_pid:
                    running_pids.remove(pid)
                    exit_codes[pid] = os.waitstatus_to_exitcode(status)
            response = None if pid in running_pids else exit_codes[pid]
        print(json.dumps(response), flush=True)
    for pid in running_pids:
        os.kill(pid, signal.SIGKILL)
    os._exit(0)


if __name__ == "__main__":
    for module_name in PRELOADED_MODULES:
        importlib.import_module(module_name)
    configure_mappers()
    compute_mu(PrivacySpec().epsilon, PrivacySpec().delta)  # Cached, for every restarted agent.
    gc.freeze()
    run_child(**serve_requests())
