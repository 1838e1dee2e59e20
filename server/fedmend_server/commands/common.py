"""Options and formatting helpers for the commands that call a coordinator."""

import os
from collections.abc import Iterable
from datetime import UTC, timedelta
from pathlib import Path
from typing import Annotated, Any

import typer
lazy from google.protobuf.message import Message

from fedmend.errors import InvalidError
from fedmend.terminal import print_json
lazy from fedmend.client import Operator, to_dict
lazy from fedmend.settings import parse_duration
lazy from fedmend.v1.operator_pb2 import Budget

AccessOption = Annotated[
    Path,
    typer.Option(
        "--access",
        envvar=["FEDMEND_ACCESS", "FEDMEND_STATE_DIR"],
        help="Your access file, or the coordinator's state directory.",
    ),
]
StudyArgument = Annotated[str, typer.Argument(metavar="STUDY")]
SiteArgument = Annotated[str, typer.Argument(metavar="SITE")]
ReasonOption = Annotated[str, typer.Option(help="Recorded in the audit log.")]
ReplaceFlag = Annotated[bool, typer.Option("--replace", help="Invalidate the existing credential.")]


def connect_operator(access_path: Path) -> Operator:
    """Return a client for `access_path`, with the certificate in FEDMEND_CLIENT_CERT if set."""
    certificate = os.environ.get("FEDMEND_CLIENT_CERT")
    return Operator(access_path, certificate=Path(certificate) if certificate else None)


def parse_duration_argument(text: str) -> timedelta:
    """Parse `text`, such as "7d", or raise InvalidError."""
    if not isinstance(duration := parse_duration(text), timedelta):
        raise InvalidError(f"{text!r} is not a duration; write one like 90m, 12h or 7d")
    return duration


def print_proto_json(value: Message | Iterable[Message]) -> None:
    """Print `value` as a JSON object, or as an array if it is several messages."""
    print_json(list(map(to_dict, value)) if isinstance(value, Iterable) else to_dict(value))


def format_enum(message: Message, field_name: str) -> str:
    """Return the lower-case name of the enum value in `field_name`, or "unknown"."""
    enum_type = message.DESCRIPTOR.fields_by_name[field_name].enum_type
    value = enum_type.values_by_number.get(getattr(message, field_name)) if enum_type else None
    return value.name.lower() if value else "unknown"


def format_timestamp(message: Any, field_name: str) -> str:
    """Return the timestamp in `field_name` in UTC, or "" if it is unset."""
    if not message.HasField(field_name):
        return ""
    return f"{getattr(message, field_name).ToDatetime(UTC):%Y-%m-%d %H:%M:%S}Z"


def format_budget(budget: Budget) -> str:
    """Return the spent, reserved, free and total reviews of `budget` on one line."""
    return (
        f"{budget.spent:,} spent, {budget.reserved:,} reserved, {budget.free:,} free, "
        f"of {budget.total:,}"
    )
