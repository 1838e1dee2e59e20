"""The `fedmend serve`, `backup` and `restore` commands, which run on the coordinator's host."""

import contextlib
import gc
import shlex
import signal
import sys
from pathlib import Path
from typing import Annotated, Any
lazy import asyncio
lazy import resource  # Windows has no such module.

import typer

from fedmend.access import DEFAULT_LISTEN, DEFAULT_STATE_DIR
from fedmend.user_code import parse_model_options
lazy from fedmend.allocator import configure_allocator
lazy from fedmend_server import backups, logs, service
lazy from fedmend_server.config import CoordinatorConfig
lazy from fedmend_server.coordinator import Coordinator
lazy from fedmend_server.dashboard import get_default_address

_FALLBACK_OPEN_FILE_LIMIT = 1 << 16
"""The soft limit on file descriptors where the hard limit is infinite."""
_STEPS_AFTER_RESTORE = """\
Restored. Start `fedmend serve` at its old address. Only its new local operator has access.
For each account in `fedmend site list` and `fedmend user list`:
  unchanged since the backup     fedmend site confirm SITE, or fedmend user confirm NAME
  revoked since                  fedmend site revoke SITE, or fedmend user revoke NAME
  credential replaced since      fedmend site invite SITE --replace, or fedmend user add --replace
Unused invitations have expired."""


def _create_option(variable_suffix: str, help_text: str, *flags: str) -> Any:
    """Return an option that the environment variable FEDMEND_`variable_suffix` also sets."""
    return typer.Option(*flags, envvar=f"FEDMEND_{variable_suffix}", help=help_text)


StateDirOption = Annotated[Path, _create_option("STATE_DIR", "Holds the weights and keys.")]
DatabaseOption = Annotated[
    str | None,
    _create_option(
        "DATABASE", "postgresql://USER@HOST/NAME. By default, SQLite in the state directory."
    ),
]


def serve_coordinator(
    state_dir: StateDirOption = DEFAULT_STATE_DIR,
    database: DatabaseOption = None,
    listen: Annotated[
        str, _create_option("LISTEN", "HOST:PORT. Port 0 selects a free port.")
    ] = DEFAULT_LISTEN,
    addresses: Annotated[
        list[str] | None,
        _create_option(
            "ADDRESSES", "HOST:PORT that sites connect to. Repeat for standbys.", "--address"
        ),
    ] = None,
    dashboard: Annotated[
        str | None,
        _create_option("DASHBOARD", "HOST:PORT, or off. By default, on this machine only."),
    ] = None,
    standby: Annotated[
        bool, _create_option("STANDBY", "Wait while another coordinator leads.", "--standby")
    ] = False,
    tls_cert: Annotated[
        Path | None, _create_option("TLS_CERT", "Your own certificate chain.")
    ] = None,
    tls_key: Annotated[
        Path | None, _create_option("TLS_KEY", "The private key of --tls-cert.")
    ] = None,
    tls_ca: Annotated[
        Path | None, _create_option("TLS_CA", "Authorities for sites to trust.")
    ] = None,
    client_ca: Annotated[
        Path | None,
        _create_option("CLIENT_CA", "Require client certificates from these authorities."),
    ] = None,
    model_options: Annotated[
        list[str] | None,
        _create_option("MODELS", "NAME=FILE.py:FUNCTION, or NAME=WEIGHTS.safetensors.", "--model"),
    ] = None,
    log_json: Annotated[
        bool, _create_option("LOG_JSON", "Log as JSON lines.", "--log-json")
    ] = False,
) -> None:
    """Run the coordinator."""
    config = CoordinatorConfig(
        state_dir=state_dir.expanduser().absolute(),
        database=database,
        listen=listen,
        addresses=tuple(addresses or ()),
        dashboard=None if dashboard == "off" else dashboard or get_default_address(listen),
        standby=standby,
        tls_cert=tls_cert,
        tls_key=tls_key,
        tls_ca=tls_ca,
        client_ca=client_ca,
        models=parse_model_options(model_options or ()),
    )
    logs.configure_logging(as_json=log_json)
    _run_coordinator(config)


def create_backup(
    output_path: Annotated[
        Path, typer.Argument(metavar="OUT", help="Such as fedmend-backup.zip. It holds keys.")
    ],
    state_dir: StateDirOption = DEFAULT_STATE_DIR,
    database: DatabaseOption = None,
) -> None:
    """Save the database, weights and keys together. The coordinator may be running."""
    unpurged_study_names = backups.create_backup(output_path, state_dir.expanduser(), database)
    print(f"Wrote {output_path}.")
    if unpurged_study_names:
        print(
            f"warning: it holds the gradient sketches of {', '.join(unpurged_study_names)}; "
            "run `fedmend study purge-evidence`, and replace it with a new backup"
        )


def restore_backup(
    backup_path: Annotated[
        Path, typer.Argument(metavar="FILE", help="A file from `fedmend backup`.")
    ],
    state_dir: StateDirOption = DEFAULT_STATE_DIR,
    database: DatabaseOption = None,
) -> None:
    """Load a backup into a new state directory and an empty SQLite or Postgres database."""
    paused_study_names = backups.restore_backup(backup_path, state_dir.expanduser(), database)
    print(_STEPS_AFTER_RESTORE)
    for name in paused_study_names:
        print(f"{name} is paused. To continue it: fedmend study resume {name}")


def _run_coordinator(config: CoordinatorConfig) -> None:
    """Serve until SIGINT or SIGTERM."""
    # Creating the coroutine triggers the lazy imports, which must precede gc.freeze().
    serve_coroutine = service.serve(config, _print_startup_message)

    async def serve_until_signal() -> None:
        serve_task = asyncio.create_task(serve_coroutine)
        if sys.platform != "win32":  # There, `asyncio.run` cancels the task on Ctrl-C.
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(signal_number, serve_task.cancel)
        await serve_task

    _configure_process()
    with contextlib.suppress(asyncio.CancelledError):
        asyncio.run(serve_until_signal())


def _configure_process() -> None:
    """Apply the coordinator's process-wide settings."""
    configure_allocator()
    # A full collection blocks every RPC. Exclude the libraries' objects from it, and run it
    # less often, because it still takes 0.1 s with 1,000 streams.
    gc.freeze()
    gc.set_threshold(2_000, 10, 100)
    # One RPC must reacquire the GIL from a study's compute thread many times.
    sys.setswitchinterval(0.0005)
    if sys.platform != "win32":
        # Each site needs at least one file descriptor, and the default soft limit is 1,024.
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        soft_limit = _FALLBACK_OPEN_FILE_LIMIT if hard_limit < 0 else hard_limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))


def _print_startup_message(coordinator: Coordinator) -> None:
    print(f"Serving at {', '.join(coordinator.addresses)}", flush=True)
    if (state_dir := coordinator.config.state_dir) != DEFAULT_STATE_DIR.expanduser():
        assignment = f"FEDMEND_STATE_DIR={shlex.quote(str(state_dir))}"
        print(f"For commands on this machine: export {assignment}", flush=True)
    if coordinator.config.dashboard:
        print("For the dashboard: fedmend dashboard", flush=True)
