"""Options and output helpers that several commands share."""

import sys
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from fedmend.errors import ConflictError, InvalidError
from fedmend.terminal import print_json, print_table

GrantOption = Annotated[
    str | None, typer.Option(help="The grant's name. Needed unless exactly one is open.")
]
ReaderOption = Annotated[
    str | None,
    typer.Option(
        envvar="FEDMEND_READER", help="Your name, for the history. By default, your login name."
    ),
]
ShowLabelsFlag = Annotated[
    bool,
    typer.Option(
        "--show-labels", help="Show the current label and the model's guess. They bias a reader."
    ),
]
ForceFlag = Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")]
YesFlag = Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")]


def require_confirmation(question: str, is_confirmed: bool) -> None:
    """Unless `is_confirmed`, ask `question` on a terminal, and elsewhere raise InvalidError."""
    if is_confirmed:
        return
    if not sys.stdin.isatty():
        raise InvalidError("nothing has changed; to confirm, pass --yes")
    typer.confirm(question, abort=True)


def print_rows(
    columns: Sequence[str], rows: Sequence[Sequence[object]], as_json: bool, empty_message: str
) -> None:
    """Print `rows` as JSON or as a table. An empty table is replaced by `empty_message`."""
    if as_json:
        print_json([dict(zip(columns, map(_format_json_cell, row), strict=True)) for row in rows])
    elif rows:
        print_table(columns, (list(map(_format_table_cell, row)) for row in rows))
    else:
        print(empty_message)


def _format_json_cell(cell: object) -> object:
    return cell.isoformat(timespec="seconds") if isinstance(cell, datetime) else cell


def _format_table_cell(cell: object) -> object:
    if isinstance(cell, datetime):
        return f"{cell.astimezone():%Y-%m-%d %H:%M}"
    return "-" if cell is None else cell


def has_subcommand(context: typer.Context) -> bool:
    """Return whether the command group of `context` was invoked with a subcommand.

    Raises InvalidError if options precede the subcommand, since they would be ignored.
    """
    subcommand = context.invoked_subcommand
    sources = [context.get_parameter_source(name) for name in context.params]
    if subcommand and any(source and source.name == "COMMANDLINE" for source in sources):
        raise InvalidError(f"put options after `{subcommand}`, not before it")
    return bool(subcommand)


def check_export_path(path: Path, force: bool, data_path: Path) -> None:
    """Raise if `path` is within `data_path`, has no parent, or exists and `force` is false."""
    if path.resolve().is_relative_to(data_path.resolve()):
        raise ConflictError(f"{path} is part of the site's data, which is never written to")
    if not path.parent.is_dir():
        raise InvalidError(f"{path}: the directory {path.parent} does not exist")
    if path.exists() and not force:
        raise ConflictError(f"{path} exists and may hold work; name a new file, or pass --force")
