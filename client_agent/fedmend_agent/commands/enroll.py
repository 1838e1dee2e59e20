"""`client_agent enroll` and `rotate`: create and replace the site's credential."""

import asyncio
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from fedmend.errors import FedmendError
from fedmend.terminal import escape_control_characters
from fedmend.wire.invitation import PREFIX, Invitation
from fedmend_agent.site_directory import DEFAULT_HOME, HomeOption, SiteDirectory
lazy from fedmend.settings import read_settings_text
lazy from fedmend.study.spec import StudySpec
lazy from fedmend_agent.connection import enrolment
lazy from fedmend_agent.connection.coordinator_client import connect_to_coordinator
lazy from fedmend_agent.recovery import runs
lazy from fedmend_agent.work import policy


def enroll_site(
    invitation: Annotated[
        str, typer.Argument(help="The invitation, a file that holds it, or - for standard input.")
    ],
    data: Annotated[Path | None, typer.Option(help="The site's table, .npz or images.")] = None,
    study: Annotated[
        list[Path] | None, typer.Option(help="A study file to approve. May be repeated.")
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Enrol again, keeping all work.")
    ] = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Join a coordinator with a one-time invitation."""
    decoded = Invitation.decode(_read_invitation_text(invitation))
    specs = [StudySpec.load(study_file) for study_file in study or ()]
    site_directory = SiteDirectory(home)
    site_directory.create(data)
    site_name = asyncio.run(enrolment.enroll_site(site_directory, decoded, replace=replace))
    print(
        f"Enrolled as {escape_control_characters(site_name)}. "
        f"Settings are in {site_directory.config_file}."
    )
    for spec in specs:
        site_directory.approve_study(spec)
        print(f"Approved {spec.name}; `client_agent disclose {spec.name}` shows what it sends.")
        try:
            policy.check_study(site_directory.load_config().policy, spec)
        except FedmendError as error:
            print(f"The site will refuse {spec.name} for now: {error}")
    if asyncio.run(_is_outdated(site_directory)):
        print(
            "This site has worked from another directory. If you have that directory or a backup "
            f"of it, copy {site_directory.identity_file} into it and use it instead.\n"
            "Next: `client_agent recover`, with every worklist file that you have."
        )
        return
    approval_step = "" if specs else "`client_agent approve STUDY_FILE`, "
    print(f"Next: {approval_step}`client_agent check`, then `client_agent run`.")


def rotate_credential(home: HomeOption = DEFAULT_HOME) -> None:
    """Replace the site's credential. A running agent is not interrupted."""

    async def request_rotation() -> None:
        async with connect_to_coordinator(SiteDirectory(home)) as client:
            await client.rotate_credential()

    asyncio.run(request_rotation())
    print("The credential is replaced; the old one no longer works.")


async def _is_outdated(site_directory: SiteDirectory) -> bool:
    async with connect_to_coordinator(site_directory) as client:
        last_run = client.membership.last_run
    with site_directory.open_store() as store:
        return bool(last_run.id) and not runs.contains_run(store, last_run)


def _read_invitation_text(argument: str) -> str:
    if argument == "-":
        return sys.stdin.read()
    # Path.exists would raise on a name as long as an invitation.
    is_invitation = PREFIX in argument and not os.access(argument, os.F_OK)
    return argument if is_invitation else read_settings_text(Path(argument))
