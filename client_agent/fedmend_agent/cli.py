"""The entry point of `client_agent`. Its imports are lazy, so that `main` handles Ctrl-C."""

import sys

lazy from fedmend.terminal import run_app
lazy from fedmend_agent.commands.app import app


def main() -> None:
    """Run `client_agent` with the process's arguments."""
    try:
        run_app(app)
    except KeyboardInterrupt:
        sys.exit(130)
