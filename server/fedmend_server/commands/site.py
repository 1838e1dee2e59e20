"""The `fedmend site` commands."""

from pathlib import Path
from typing import Annotated

import typer

from fedmend.access import DEFAULT_STATE_DIR
from fedmend.errors import InvalidError
from fedmend.files import check_output_file, write_atomically
from fedmend.terminal import JsonFlag, create_command_group, print_table
from fedmend_server.commands.common import (
    AccessOption,
    ReasonOption,
    ReplaceFlag,
    SiteArgument,
    connect_operator,
    format_enum,
    format_timestamp,
    parse_duration_argument,
    print_proto_json,
)
lazy from fedmend.wire.invitation import Invitation

app = create_command_group("Invite, list, confirm and revoke sites.")


@app.command("invite")
def invite_sites(
    sites: Annotated[list[str], typer.Argument(metavar="SITE...")],
    output_directory: Annotated[
        Path | None,
        typer.Option("--out", help="Write SITE.invitation to this directory instead of printing."),
    ] = None,
    expires: Annotated[str, typer.Option(help="How long the invitation is valid.")] = "7d",
    replace: ReplaceFlag = False,
    access_path: AccessOption = DEFAULT_STATE_DIR,
) -> None:
    """Create a one-time invitation, to be sent to the site privately."""
    ttl = parse_duration_argument(expires)
    paths: dict[str, Path] = {}
    if output_directory:
        output_directory.mkdir(parents=True, exist_ok=True)
        paths = {site: output_directory / f"{site}.invitation" for site in sites}
        for path in paths.values():
            check_output_file(path, "an invitation", _is_invitation_file)
    elif len(sites) > 1:
        raise InvalidError(f"to invite {len(sites)} sites, set an output directory with --out")
    with connect_operator(access_path) as operator:
        for site in sites:
            invitation = operator.invite(site, ttl=ttl, replace=replace)
            if site in paths:
                with write_atomically(paths[site]) as file:
                    file.write(f"{invitation}\n".encode())
            print(paths.get(site, invitation))


@app.command("list")
def list_sites(as_json: JsonFlag = False, access_path: AccessOption = DEFAULT_STATE_DIR) -> None:
    """List the sites, and which are online."""
    with connect_operator(access_path) as operator:
        sites = operator.sites()
    if as_json:
        print_proto_json(sites)
        return
    rows = (
        [
            site.name,
            format_enum(site, "state"),
            "online" if site.online else format_timestamp(site, "last_seen_time"),
            format_timestamp(site, "expire_time"),
            site.note,
        ]
        for site in sites
    )
    print_table(["site", "state", "last seen", "expires", "note"], rows)


@app.command("confirm")
def confirm_sites(
    sites: Annotated[list[str], typer.Argument(metavar="SITE...")],
    access_path: AccessOption = DEFAULT_STATE_DIR,
) -> None:
    """After a restore, accept again the credential that each site had in the backup."""
    with connect_operator(access_path) as operator:
        for site in sites:
            operator.confirm_site(site)
            print(f"Confirmed {site}.")


@app.command("revoke")
def revoke_site(
    site: SiteArgument, reason: ReasonOption = "", access_path: AccessOption = DEFAULT_STATE_DIR
) -> None:
    """Revoke a site's credential immediately, and remove the site from its studies."""
    with connect_operator(access_path) as operator:
        operator.revoke_site(site, reason)
    print(f"Revoked {site}.")


def _is_invitation_file(path: Path) -> bool:
    return bool(Invitation.decode(path.read_text()))
