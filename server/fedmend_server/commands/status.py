"""The `fedmend status` and `fedmend audit` commands."""

import json
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Annotated

import typer

from fedmend.access import DEFAULT_STATE_DIR
from fedmend.errors import NotFoundError
from fedmend.terminal import JsonFlag, escape_control_characters, print_table
from fedmend_server.commands.common import (
    AccessOption,
    connect_operator,
    format_budget,
    format_enum,
    format_timestamp,
    print_proto_json,
)
from fedmend_server.commands.results import iter_result_lines
lazy from fedmend.client import Operator, to_dict
lazy from fedmend.v1.operator_pb2 import Member, Privacy, RoundTiming, Status, Study
lazy from fedmend.wire.status import UnavailableError

_POLL_INTERVAL_SECONDS = 1.0
"""The time between two status requests of `--watch`."""
_MAX_LISTED_SITES = 10
"""How many awaited or absent sites a summary lists by name."""
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def show_status(
    study_name: Annotated[
        str | None, typer.Argument(metavar="STUDY", help="Only this study.")
    ] = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Print each change, until STUDY ends or Ctrl-C.")
    ] = False,
    as_json: JsonFlag = False,
    access_path: AccessOption = DEFAULT_STATE_DIR,
) -> None:
    """Show each study's stage, phase and budget, and the sites that it is waiting for."""
    with connect_operator(access_path) as operator:
        if watch:
            _watch_status(operator, study_name, as_json)
        elif as_json:
            print_proto_json(_fetch_status(operator, study_name))
        else:
            print(_format_status(_fetch_status(operator, study_name)))


def print_audit_log(
    study_name: Annotated[str, typer.Option("--study", help="Only this study's events.")] = "",
    site: Annotated[str, typer.Option(help="Only events about this site.")] = "",
    as_json: JsonFlag = False,
    access_path: AccessOption = DEFAULT_STATE_DIR,
) -> None:
    """Print the audit log."""
    with connect_operator(access_path) as operator:
        events = operator.audit(study=study_name, site=site)
        if as_json:
            print_proto_json(events)
            return
        rows = (
            [
                event.id,
                format_timestamp(event, "time"),
                event.actor,
                event.action,
                event.study,
                event.site,
                event.detail,
            ]
            for event in events
        )
        print_table(["id", "time", "actor", "action", "study", "site", "detail"], rows)


def format_study_summary(study: Study) -> str:
    """Return the state, budget, latest result and awaited sites of `study`, on several lines."""
    return "\n".join(map(escape_control_characters, _iter_summary_lines(study)))


def format_member_notes(member: Member) -> str:
    """Return whether `member` is late and why it is not participating, or ""."""
    return "; ".join(
        filter(
            None,
            [
                "late" if member.late else "",
                "data question" if member.data_question else "",
                member.note,
            ],
        )
    )


def _fetch_status(operator: Operator, study_name: str | None) -> Status:
    """Return the coordinator's status, restricted to `study_name` unless that is None."""
    status = operator.status()
    if study_name is not None:
        for other_study in [study for study in status.studies if study.name != study_name]:
            status.studies.remove(other_study)
        if not status.studies:
            raise NotFoundError(f"no study is named {study_name!r}")
    return status


def _watch_status(operator: Operator, study_name: str | None, as_json: bool) -> None:
    """Print the status whenever it changes, also across restarts of the coordinator.

    With `as_json`, each change is one line of JSON.
    """
    previous_text, is_finished = "", False
    while not is_finished:
        try:
            status = _fetch_status(operator, study_name)
            text = json.dumps(to_dict(status)) if as_json else _format_status(status)
            if study_name:
                is_finished = format_enum(status.studies[0], "state") in ("completed", "cancelled")
        except UnavailableError as error:
            message = " ".join(str(error).split())
            text = json.dumps({"error": message}) if as_json else escape_control_characters(message)
        if text != previous_text:
            if sys.stdout.isatty() and not as_json:
                print(_CLEAR_SCREEN, end="")
            print(text, end="\n" if as_json else "\n\n", flush=True)
            previous_text = text
        time.sleep(0 if is_finished else _POLL_INTERVAL_SECONDS)


def _format_status(status: Status) -> str:
    header_lines = [f"{status.sites_online} of {status.sites} sites online"]
    header_lines += [f"warning: {escape_control_characters(text)}" for text in status.warnings]
    summaries = [format_study_summary(study) for study in status.studies]
    sections = summaries or ["No studies. Use `fedmend study create`."]
    return "\n\n".join(["\n".join(header_lines), *sections])


def _iter_summary_lines(study: Study) -> Iterator[str]:
    state = format_enum(study, "state")
    yield ", ".join([f"{study.name}: {state}", *_describe_progress(study)])
    yield f"  reviews   {format_budget(study.budget)}"
    yield f"  privacy   {_describe_privacy(study.privacy)}"
    for label, text in iter_result_lines(study.results[-1]) if study.results else ():
        yield f"  {label:9} {text}"
    if study.problem:
        yield f"  problem   {study.problem}"
    elif study.activity != state:
        yield f"  now       {study.activity}"
    if study.HasField("round_timing"):
        yield f"  round     {_describe_round_timing(study.round_timing)}"
    if training_end := format_timestamp(study, "training_end_time"):
        yield f"  expected  this stage's training should end at {training_end}"
    if study.waiting_for:
        yield f"  waits for {_format_members(study.waiting_for, study.waiting_count)}"
    if study.absent:
        yield f"  absent    {_format_members(study.absent, study.absent_count)}"
    if deadline := format_timestamp(study, "deadline_time"):
        yield f"  deadline  {deadline}"


def _describe_progress(study: Study) -> list[str]:
    """Return the stage and the phase of `study`, or nothing if it is joining or completed."""
    if format_enum(study, "state") in ("joining", "completed"):
        return []
    is_final = study.stage > study.stages
    stage = "final training" if is_final else f"stage {study.stage} of {study.stages}"
    phase = format_enum(study, "phase")
    if phase == "train" and study.rounds:
        phase += f", round {study.round + 1} of {study.rounds}"
    return [stage, phase]


def _describe_round_timing(timing: RoundTiming) -> str:
    parts = {
        "download": timing.download_seconds,
        "computing": timing.compute_seconds,
        "upload": timing.upload_seconds,
        "coordinator": timing.coordinator_seconds,
    }
    details = ", ".join(f"{name} {seconds:,.2f}" for name, seconds in parts.items())
    return f"{sum(parts.values()):,.2f} s: {details}; {timing.slowest_site} replied last"


def _describe_privacy(privacy: Privacy) -> str:
    if not privacy.max_epsilon_spent:
        return privacy.description
    return f"{privacy.description}; sites have spent up to ε = {privacy.max_epsilon_spent:.2f}"


def _format_members(members: Sequence[Member], total_count: int) -> str:
    """Return the first of `members` with their notes, and how many of `total_count` are omitted."""
    names = [_format_member(member) for member in members[:_MAX_LISTED_SITES]]
    omitted_count = total_count - len(names)
    return ", ".join(names) + (f", and {omitted_count} more" if omitted_count else "")


def _format_member(member: Member) -> str:
    return f"{member.site} ({notes})" if (notes := format_member_notes(member)) else member.site
