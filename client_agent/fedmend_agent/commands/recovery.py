"""`client_agent backup` and `recover`: before and after the loss of the site's directory."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from fedmend.terminal import escape_control_characters
from fedmend_agent.commands.options import ReaderOption, YesFlag, require_confirmation
from fedmend_agent.site_directory import DEFAULT_HOME, HomeOption, SiteDirectory
lazy from fedmend.v1.site_pb2 import RecoverSiteRequest, RecoverSiteResponse
lazy from fedmend_agent.connection.coordinator_client import connect_to_coordinator
lazy from fedmend_agent.connection.identity import SiteIdentity
lazy from fedmend_agent.recovery.backups import create_backup
lazy from fedmend_agent.recovery.plan import RecoveryPlan


def back_up_site(
    destination: Annotated[Path, typer.Argument(help="A directory that does not exist yet.")],
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Copy the site's settings, credential, answers and privacy ledger. The agent may run."""
    create_backup(SiteDirectory(home), destination)
    print(
        f"Wrote {destination}. Protect it as you would the records.\n"
        f"To restore it, copy it to {home} and run `client_agent recover`."
    )


def recover_site(
    worklists: Annotated[
        list[Path] | None,
        typer.Argument(help="Worklists that were exported before the loss, filled or not."),
    ] = None,
    reader: ReaderOption = None,
    yes: YesFlag = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Bring a new or restored directory up to date with what the site has already done."""
    site_directory = SiteDirectory(home)

    async def fetch_record() -> RecoverSiteResponse:
        async with connect_to_coordinator(site_directory) as client:
            return await client.call_rpc(client.stub.RecoverSite, RecoverSiteRequest())

    with site_directory.open_store() as store, site_directory.hold_lock():
        site_name = SiteIdentity.load(site_directory.identity_file).site
        plan = RecoveryPlan(store, site_name, asyncio.run(fetch_record()), worklists or [])
        if plan.is_behind:
            print(
                "The site has done work that this directory lacks. If a newer copy of the "
                "directory exists, use that instead."
            )
        for line in plan.describe_steps():
            print(escape_control_characters(line))
        if plan.is_behind or plan.grants:
            print("Name every worklist file that you have, so that its answers are kept.")
            require_confirmation("Recover this directory?", yes)
        plan.apply_steps(site_directory, reader)
    print("The directory is up to date.")
    if site_directory.load_config().policy.studies is None:
        for name in plan.active_study_names:
            if name not in site_directory.approved_studies.list_names():
                print(
                    f"{name} needs approval again; once the agent runs: client_agent approve {name}"
                )
    print("Next: `client_agent run`.")
