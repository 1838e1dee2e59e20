"""Output and error handling shared by the `fedmend` and `client_agent` commands."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, Any
lazy from importlib import metadata

import typer

from fedmend.errors import FedmendError

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def create_command_group(summary: str, *, version: bool = False) -> typer.Typer:
    """Return a typer app whose help text is `summary`, with a --version flag if `version`."""
    app = typer.Typer(
        help=summary,
        no_args_is_help=True,
        add_completion=False,
        # Typer's own tracebacks can print local variables, which may hold patient records.
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    if version:
        app.callback()(_declare_version_option)
    return app


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"fedmend {metadata.version('fedmend')}")
        raise typer.Exit


def _declare_version_option(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    pass


def run_app(app: typer.Typer) -> None:
    """Run `app`. On a FedmendError or OSError, print its message and exit with status 1."""
    try:
        app()
    except (FedmendError, OSError) as error:
        lines = "\n".join(map(escape_control_characters, str(error).splitlines()))
        sys.exit(f"error: {lines}")


def escape_control_characters(value: object) -> str:
    """Return `str(value)` with non-printable characters escaped, so it is safe in a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))


def print_json(value: Any) -> None:
    """Print `value` as indented JSON. NaN and infinity raise ValueError."""
    print(json.dumps(value, indent=2, allow_nan=False), flush=True)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `rows` under the headings `columns`, one unwrapped line each, so grep works on them."""
    lines = [list(columns), *([escape_control_characters(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths, strict=True)).rstrip())
