"""`client_agent disclose` and `sent`: what a study would send, and what has been sent."""

from pathlib import Path
from typing import Annotated

import typer
from sqlalchemy import select
lazy import numpy as np

from fedmend.errors import InvalidError, NotFoundError
from fedmend.terminal import JsonFlag, escape_control_characters, print_json, print_table
from fedmend_agent.site_directory import DEFAULT_HOME, HomeOption, SiteDirectory
lazy from fedmend.arrays import Array
lazy from fedmend.engine.components import StudyComponents
lazy from fedmend.engine.quantization import decode_arrays
lazy from fedmend.study.spec import StudySpec
lazy from fedmend.study.tasks import Phase
lazy from fedmend_agent.config import Policy
lazy from fedmend_agent.store.outbound import Participation, SentMessage
lazy from fedmend_agent.work.disclosure import render_disclosure
lazy from fedmend_agent.work.reply_archive import get_reply_path, load_reply

_MAX_PRINTED_VALUES = 200


def print_disclosure(
    study: Annotated[str, typer.Argument(help="A study file, or the name of a study.")],
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Print a page, in Markdown, of every field that a study takes from this site."""
    site_directory, study_file = SiteDirectory(home), Path(study)
    if study_file.is_file():
        spec = StudySpec.load(study_file)
    else:
        spec = _find_named_spec(site_directory, study)
    if site_directory.config_file.exists():
        components = site_directory.load_components(spec)
        print(render_disclosure(components, site_directory.load_config().policy))
    else:
        print(render_disclosure(StudyComponents.from_spec(spec), Policy()))


def _find_named_spec(site_directory: SiteDirectory, study_name: str) -> StudySpec:
    """Return the study `study_name` as offered, or else as last joined, or else as approved."""
    if site_directory.config_file.exists():
        if spec := site_directory.offered_studies.load_spec(study_name):
            return spec
        query = select(Participation.definition).filter_by(name=study_name)
        with site_directory.open_store() as store, store.read() as session:
            if definition := session.scalar(query.order_by(Participation.joined_at.desc())):
                return StudySpec.from_definition(definition, study_name)
        if spec := site_directory.approved_studies.load_spec(study_name):
            return spec
    raise NotFoundError(
        f"{study_name} is neither a study file nor a study that {site_directory.path} has joined, "
        "approved or been offered"
    )


def list_sent_messages(
    study: Annotated[str | None, typer.Option(help="Only this study.")] = None,
    last: Annotated[
        int | None, typer.Option(min=1, help="Only this many of the latest messages.")
    ] = None,
    values: Annotated[
        int | None,
        typer.Option(min=1, max=2**63 - 1, metavar="ID", help="Show the values in this message."),
    ] = None,
    home: HomeOption = DEFAULT_HOME,
    as_json: JsonFlag = False,
) -> None:
    """List everything that has left this site: time, kind, size and BLAKE3 digest."""
    if values is not None:
        if study or last:
            raise InvalidError("--values names one message; omit --study and --last")
        _print_message_values(SiteDirectory(home), values, as_json)
        return
    query = select(
        SentMessage.id,
        SentMessage.at,
        SentMessage.study,
        SentMessage.kind,
        SentMessage.size,
        SentMessage.digest,
        SentMessage.detail,
    )
    if study:
        query = query.where(SentMessage.study == study)
    with SiteDirectory(home).open_store() as store, store.read() as session:
        newest_first = session.execute(query.order_by(SentMessage.id.desc()).limit(last)).all()
    columns = ["id", "time", "study", "kind", "bytes", "blake3", "detail"]
    rows = [
        (message_id, at.isoformat(timespec="seconds"), study_name, kind, size, digest.hex(), detail)
        for message_id, at, study_name, kind, size, digest, detail in reversed(newest_first)
    ]
    if as_json:
        print_json([dict(zip(columns, row, strict=True)) for row in rows])
    else:
        print_table(columns, rows)


def _print_message_values(site_directory: SiteDirectory, message_id: int, as_json: bool) -> None:
    """Print the arrays of the reply `message_id`. Any other message is described by its detail."""
    with site_directory.open_store() as store, store.read() as session:
        message = session.get(SentMessage, message_id)
    if message is None:
        raise NotFoundError(f"no message has the id {message_id}; see `client_agent sent`")
    path, reply = None, {}
    if message.kind in Phase:
        path = get_reply_path(site_directory.reply_directory, message.kind, message.digest)
        reply = decode_arrays(load_reply(path, message.digest)) if message.size else {}
    if as_json:
        values = {name: _to_json_values(array) for name, array in reply.items()}
        header = {"id": message.id, "study": message.study, "kind": message.kind}
        print_json(header | {"detail": message.detail, "values": values})
        return
    print(escape_control_characters(f"{message.study}, {message.kind}: {message.detail}"))
    for name, array in reply.items():
        text = np.array2string(array, threshold=_MAX_PRINTED_VALUES, separator=", ")
        print(f"\n{name}, {array.dtype}{list(array.shape)}:\n{text}")
    if any(array.size > _MAX_PRINTED_VALUES for array in reply.values()):
        print(f"\nLong arrays are abbreviated. For every value, pass --json or open {path}.")


def _to_json_values(array: Array) -> object:
    """Return `array` as nested lists. JSON has no NaN or infinity, so they become null."""
    return np.where(np.isfinite(array), array.astype(object), np.array(None)).tolist()
