"""Persistence of studies. Only changed rows are written, so a round costs one small update."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from pydantic import TypeAdapter
from sqlalchemy import Connection, Table, bindparam, delete, insert, select, update

from fedmend.engine.state import State
from fedmend.selection.base import Selection
from fedmend.study.estimates import ErrorEstimate
from fedmend.study.ledger import Grant, GrantState, Ledger, Tally
from fedmend.study.metrics import Metrics
from fedmend.study.spec import StudySpec
from fedmend_server.domain.study import Hold, MembershipState, StageResult, Study
from fedmend_server.store.schema import grants, members, results, studies

Row = dict[str, Any]
_TALLY_ADAPTER = TypeAdapter(Tally)
_ERRORS_ADAPTER = TypeAdapter(ErrorEstimate)
_HOLDS_ADAPTER = TypeAdapter(dict[str, Hold])


def list_study_ids(connection: Connection, name: str | None = None) -> list[str]:
    """Return the ids of all studies in order of creation, or only that of the study `name`."""
    query = select(studies.c.id).order_by(studies.c.created_at)
    return list(connection.scalars(query.where(studies.c.name == name) if name else query))


def load_studies(connection: Connection) -> list[Study]:
    """Return all studies in order of creation."""
    return [load_study(connection, study_id) for study_id in list_study_ids(connection)]


def load_study(connection: Connection, study_id: str) -> Study:
    """Return the study `study_id` with its grants, members and results."""
    row = dict(connection.execute(select(studies).where(studies.c.id == study_id)).mappings().one())
    grant_rows = _select_rows(connection, grants, study_id)
    member_rows = _select_rows(connection, members, study_id)
    result_rows = _select_rows(connection, results, study_id)
    name = row.pop("name")
    spec = StudySpec.from_definition(row.pop("spec"), name)
    return Study(
        spec=spec,
        archived_name="" if name == spec.name else name,
        holds=_HOLDS_ADAPTER.validate_python(row.pop("holds")),
        unreconciled_sites=frozenset(row.pop("unreconciled_sites")),
        state=State.from_header(row.pop("state"), {}),
        ledger=Ledger(row.pop("budget"), tuple(map(_decode_grant, grant_rows))),
        members={member["site"]: MembershipState(member["standing"]) for member in member_rows},
        results=tuple(map(_decode_stage_result, result_rows)),
        **row,
    )


def insert_study(connection: Connection, study: Study) -> None:
    """Insert a new `study`, which has no grants or results yet."""
    immutable_columns = {
        "id": study.id,
        "spec": study.spec.to_toml(),
        "receipt_key": study.receipt_key,
        "request_id": study.request_id,
        "needs_approval": study.needs_approval,
        "test_file": study.test_file,
        "created_at": study.created_at,
    }
    connection.execute(insert(studies), immutable_columns | _get_mutable_columns(study))
    _save_members(connection, study.id, {}, study.members)


def save_study(connection: Connection, old: Study, new: Study) -> None:
    """Write the difference between the stored study `old` and its successor `new`."""
    connection.execute(update(studies).where(studies.c.id == new.id), _get_mutable_columns(new))
    if new.members is not old.members:
        _save_members(connection, new.id, old.members, new.members)
    if new.ledger is not old.ledger:
        stale_grants = old.ledger.get_changed_grants(new.ledger)
        stale_keys = [{"stage": grant.stage, "site": grant.site} for grant in stale_grants]
        _delete_rows(connection, grants, new.id, stale_keys)
        new_grants = new.ledger.get_changed_grants(old.ledger)
        _insert_rows(connection, grants, new.id, [asdict(grant) for grant in new_grants])
    if new.results is not old.results:
        old_results = {result.stage: result for result in old.results}
        changed = [result for result in new.results if result is not old_results.get(result.stage)]
        _delete_rows(connection, results, new.id, [{"stage": result.stage} for result in changed])
        _insert_rows(connection, results, new.id, list(map(_encode_stage_result, changed)))


def _decode_grant(row: Row) -> Grant:
    decoded: Row = {
        "state": GrantState(row["state"]),
        "tally": row["tally"] and _TALLY_ADAPTER.validate_python(row["tally"]),
        "label_quotas": tuple(row.get("label_quotas", ())),  # Absent in format version 1.
    }
    return Grant(**row | decoded)


def _encode_stage_result(result: StageResult) -> Row:
    # `Selection.errors` equals `StageResult.errors`, so it is stored only in that column.
    selection = result.selection and replace(result.selection, errors=None)
    return asdict(replace(result, selection=selection))


def _decode_stage_result(row: Row) -> StageResult:
    # Types are not validated, so that a plug-in selector's output cannot prevent startup.
    if metrics := row["metrics"]:
        row["metrics"] = Metrics.from_dict(metrics)
    errors = row["errors"] = row["errors"] and _ERRORS_ADAPTER.validate_python(row["errors"])
    if selection := row["selection"]:
        selected_grants = tuple(map(_decode_grant, selection["grants"]))
        row["selection"] = Selection(**selection | {"grants": selected_grants, "errors": errors})
    return StageResult(**row)


def _get_mutable_columns(study: Study) -> Row:
    return {
        "name": study.name,
        "seed": study.seed,
        "budget": study.ledger.budget,
        "started_at": study.started_at,
        "paused_at": study.paused_at,
        "cancelled_at": study.cancelled_at,
        "state": study.state.serialize_header(),
        "files": study.files,
        "privacy_spent": study.privacy_spent,
        "holds": _HOLDS_ADAPTER.dump_python(dict(study.holds), mode="json"),
        "unreconciled_sites": sorted(study.unreconciled_sites),
        "overdraft": study.overdraft,
        "rerun_count": study.rerun_count,
    }


def _save_members(
    connection: Connection,
    study_id: str,
    old: Mapping[str, MembershipState],
    new: Mapping[str, MembershipState],
) -> None:
    changed_sites = [site for site in new if new[site] is not old.get(site)]
    stale_keys = [{"site": site} for site in changed_sites if site in old]
    _delete_rows(connection, members, study_id, stale_keys)
    rows = [{"site": site, "standing": new[site]} for site in changed_sites]
    _insert_rows(connection, members, study_id, rows)


def _select_rows(connection: Connection, table: Table, study_id: str) -> list[Row]:
    columns = [column for column in table.c if column.name != "study_id"]
    query = select(*columns).where(table.c.study_id == study_id).order_by(*table.primary_key)
    return [dict(row) for row in connection.execute(query).mappings()]


def _delete_rows(connection: Connection, table: Table, study_id: str, keys: list[Row]) -> None:
    if keys:
        conditions = (column == bindparam(column.name) for column in table.primary_key)
        parameters = [key | {"study_id": study_id} for key in keys]
        connection.execute(delete(table).where(*conditions), parameters)


def _insert_rows(connection: Connection, table: Table, study_id: str, rows: list[Row]) -> None:
    if rows:
        connection.execute(insert(table), [row | {"study_id": study_id} for row in rows])
