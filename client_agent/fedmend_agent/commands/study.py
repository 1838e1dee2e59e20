"""`client_agent scores` and `withdraw`: the site's membership of one study."""

import asyncio
from contextlib import closing
from typing import Annotated

import typer

from fedmend.terminal import JsonFlag, escape_control_characters, print_json, print_table
from fedmend_agent.commands.options import YesFlag
from fedmend_agent.site_directory import DEFAULT_HOME, HomeOption, SiteDirectory
lazy from fedmend.v1.site_pb2 import ListOwnScoresRequest, ListOwnScoresResponse, WithdrawRequest
lazy from fedmend_agent.connection.coordinator_client import connect_to_coordinator
lazy from fedmend_agent.work.outbound_log import OutboundLog

StudyName = Annotated[str, typer.Argument(help="The study's name.")]


def show_scores(
    study: StudyName, home: HomeOption = DEFAULT_HOME, as_json: JsonFlag = False
) -> None:
    """Show the scores that the selector gave to this site, and its estimated errors."""

    async def fetch_scores() -> ListOwnScoresResponse:
        request = ListOwnScoresRequest(study=study)
        async with connect_to_coordinator(SiteDirectory(home)) as client:
            return await client.call_rpc(client.stub.ListOwnScores, request)

    entries = asyncio.run(fetch_scores()).stages
    if as_json:
        print_json([_describe_stage_scores(entry) for entry in entries])
        return
    rows = [
        (entry.stage, name, f"{value:.4g}")
        for entry in entries
        for name, value in sorted(entry.scores.items())
    ]
    print_table(["stage", "score", "value"], rows)
    for entry in entries:
        if entry.errors_description:
            print(f"Stage {entry.stage}: {escape_control_characters(entry.errors_description)}")


def _describe_stage_scores(entry: ListOwnScoresResponse.StageScores) -> dict[str, object]:
    errors = {name: getattr(entry.errors, name) for name in ("estimate", "low", "high")}
    return {
        "stage": entry.stage,
        "scores": dict(sorted(entry.scores.items())),
        "errors": errors if entry.HasField("errors") else None,
    }


def withdraw_from_study(
    study: StudyName,
    yes: YesFlag = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Leave a study permanently. Its open grant is cancelled; corrections stay at the site."""
    display_name = escape_control_characters(study)
    if not yes:
        typer.confirm(f"Leave {display_name} for good?", abort=True)
    site_directory, request = SiteDirectory(home), WithdrawRequest(study=study)

    async def send_withdrawal() -> None:
        async with connect_to_coordinator(site_directory) as client:
            with site_directory.open_store() as store, closing(OutboundLog(store)) as outbound_log:
                outbound_log.record_message(study, "withdrawal", "", request)
            await client.call_rpc(client.stub.Withdraw, request)

    asyncio.run(send_withdrawal())
    site_directory.approved_studies.delete_spec(study)
    print(f"Withdrawn from {display_name}. The model keeps what it has already learnt here.")
