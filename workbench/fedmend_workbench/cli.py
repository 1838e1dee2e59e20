"""The entry point of the `fedmend` command. Its imports are lazy, so that `main` handles Ctrl-C."""

import sys

lazy from fedmend.terminal import run_app
lazy from fedmend_workbench.commands.app import app


def main() -> None:
    """Run the `fedmend` command with the arguments in `sys.argv`."""
    try:
        run_app(app)
    except KeyboardInterrupt:
        sys.exit(130)
