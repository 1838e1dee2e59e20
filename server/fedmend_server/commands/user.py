"""The `fedmend user` commands."""

import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from fedmend.access import DEFAULT_STATE_DIR, Access
from fedmend.errors import ConflictError, InvalidError
from fedmend.files import check_output_file
from fedmend.terminal import JsonFlag, create_command_group, print_table
from fedmend_server.commands.common import (
    AccessOption,
    ReasonOption,
    ReplaceFlag,
    connect_operator,
    format_enum,
    print_proto_json,
)

app = create_command_group("Add, list, confirm and revoke the coordinator's users.")

NameArgument = Annotated[str, typer.Argument(metavar="NAME")]


@app.command("add")
def add_user(
    name: NameArgument,
    output_path: Annotated[Path, typer.Argument(metavar="OUT", help="The access file to write.")],
    role: Literal["viewer", "operator"] = "viewer",
    replace: ReplaceFlag = False,
    access_path: AccessOption = DEFAULT_STATE_DIR,
) -> None:
    """Create an access file, to be sent to its user privately."""
    # Validate the path first: the credential is returned only once, and may replace the caller's.
    if output_path.is_dir() or not os.access(output_path.parent, os.W_OK):
        raise InvalidError(f"cannot write {output_path}")
    if output_path.exists() and not replace:
        raise ConflictError(
            f"{output_path} exists, and may be another user's access file; choose a new path"
        )
    check_output_file(output_path, "an access file", lambda path: bool(Access.load(path)))
    with connect_operator(access_path) as operator:
        operator.add_user(name, role, replace=replace).save(output_path)
    print(f"Wrote {output_path}. Its holder uses it with --access or FEDMEND_ACCESS.")


@app.command("list")
def list_users(as_json: JsonFlag = False, access_path: AccessOption = DEFAULT_STATE_DIR) -> None:
    """List the operators and viewers."""
    with connect_operator(access_path) as operator:
        users = operator.users()
    if as_json:
        print_proto_json(users)
        return
    rows = ([user.name, format_enum(user, "role"), format_enum(user, "state")] for user in users)
    print_table(["user", "role", "state"], rows)


@app.command("confirm")
def confirm_users(
    names: Annotated[list[str], typer.Argument(metavar="NAME...")],
    access_path: AccessOption = DEFAULT_STATE_DIR,
) -> None:
    """After a restore, accept again the access file that each user had in the backup."""
    with connect_operator(access_path) as operator:
        for name in names:
            operator.confirm_user(name)
            print(f"Confirmed {name}.")


@app.command("revoke")
def revoke_user(
    name: NameArgument, reason: ReasonOption = "", access_path: AccessOption = DEFAULT_STATE_DIR
) -> None:
    """Invalidate a user's access file."""
    with connect_operator(access_path) as operator:
        operator.revoke_user(name, reason)
    print(f"Revoked {name}.")
