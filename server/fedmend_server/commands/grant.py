"""The `fedmend grant` commands."""

import math
import re
from datetime import UTC
from typing import Annotated

import typer

from fedmend.access import DEFAULT_STATE_DIR
from fedmend.errors import ConflictError, InvalidError, NotFoundError
from fedmend.terminal import JsonFlag, create_command_group, escape_control_characters, print_table
from fedmend_server import measures
from fedmend_server.commands.common import (
    AccessOption,
    ReasonOption,
    SiteArgument,
    StudyArgument,
    connect_operator,
    format_budget,
    format_enum,
    format_timestamp,
    parse_duration_argument,
    print_proto_json,
)
from fedmend_server.commands.results import print_error_estimates
lazy from fedmend.client import Operator
lazy from fedmend.selection.explanations import get_score_definition
lazy from fedmend.v1.operator_pb2 import (
    AuditEvent,
    Decision,
    ErrorEstimate,
    Grant,
    GrantLabel,
    ListGrantsResponse,
)

app = create_command_group("List, explain, approve, extend and cancel review grants.")

StageOption = Annotated[int, typer.Option(min=0, max=1_000_000, show_default=False)]
_MAX_SITE_COLUMNS = 8
"""Up to this many sites, the score table has a column for each, because score names are long."""


@app.command("list")
def list_grants(
    study_name: StudyArgument,
    stage: StageOption = 0,
    site: Annotated[str, typer.Option(show_default=False)] = "",
    as_json: JsonFlag = False,
    access_path: AccessOption = DEFAULT_STATE_DIR,
) -> None:
    """Print the ledger. The counts are reported by the sites."""
    with connect_operator(access_path) as operator:
        _print_grants(operator.grants(study_name, stage=stage, site=site), as_json)


@app.command("why")
def explain_decision(
    study_name: StudyArgument,
    site: Annotated[str | None, typer.Argument(metavar="SITE", help="Only this site.")] = None,
    stage: StageOption = 0,
    replay: Annotated[
        bool, typer.Option("--replay", help="Select again from the stored evidence, and compare.")
    ] = False,
    as_json: JsonFlag = False,
    access_path: AccessOption = DEFAULT_STATE_DIR,
) -> None:
    """Explain a stage's selection, by default the latest."""
    with connect_operator(access_path) as operator:
        decision = operator.decision(study_name, stage)
        if replay:
            replayed = operator.decision(study_name, decision.stage, replay=True)
            if not _are_decisions_close(decision, replayed):
                raise ConflictError(f"replaying stage {decision.stage} gives a different choice")
        overrides = _list_overrides(operator, study_name, decision.stage, site or "")
    if site is not None:
        verdicts = [verdict for verdict in decision.verdicts if verdict.site == site]
        if not verdicts:
            raise NotFoundError(f"{site} was neither scored nor chosen in stage {decision.stage}")
        decision = Decision(
            stage=decision.stage,
            selector=decision.selector,
            advice=decision.advice,
            verdicts=verdicts,
            errors=decision.errors if decision.HasField("errors") else None,
        )
    if as_json:
        print_proto_json(decision)
        return
    for event in overrides:
        print(escape_control_characters(f"{event.actor} overrode {event.site}, {event.detail}"))
    _print_decision(decision)
    if replay:
        print("Replayed from the stored evidence: the choice and the scores are the same.")


@app.command("approve")
def approve_grants(
    study_name: StudyArgument,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="SITE=N", help="Grant N reviews instead; 0 for none."),
    ] = None,
    reason: ReasonOption = "",
    access_path: AccessOption = DEFAULT_STATE_DIR,
) -> None:
    """Offer the proposed grants to their sites."""
    reviews_by_site = dict(map(_parse_override, overrides or ()))
    with connect_operator(access_path) as operator:
        grants = operator.grants(study_name).grants
        proposed = [grant for grant in grants if format_enum(grant, "state") == "proposed"]
        if not proposed:
            raise ConflictError(f"no grants of {study_name} await approval")
        _print_grants(operator.approve(study_name, proposed[0].stage, reviews_by_site, reason))


@app.command("extend")
def extend_grant(
    study_name: StudyArgument,
    site: SiteArgument,
    duration: Annotated[
        str, typer.Argument(metavar="DURATION", help="The time to add, such as 7d.")
    ],
    access_path: AccessOption = DEFAULT_STATE_DIR,
) -> None:
    """Postpone the deadline of a site's open grant."""
    extension = parse_duration_argument(duration)
    with connect_operator(access_path) as operator:
        grant = _get_open_grant(operator, study_name, site)
        deadline = grant.expire_time.ToDatetime(UTC) + extension
        _print_grants(operator.extend_grant(study_name, grant.stage, site, deadline))


@app.command("cancel")
def cancel_grant(
    study_name: StudyArgument,
    site: SiteArgument,
    reason: ReasonOption = "",
    access_path: AccessOption = DEFAULT_STATE_DIR,
) -> None:
    """Close a site's open grant. Reviews not yet done return to the budget."""
    with connect_operator(access_path) as operator:
        grant = _get_open_grant(operator, study_name, site)
        _print_grants(operator.cancel_grant(study_name, grant.stage, site, reason))


def _get_open_grant(operator: Operator, study_name: str, site: str) -> Grant:
    for grant in operator.grants(study_name, site=site).grants:
        if format_enum(grant, "state") in ("proposed", "offered", "accepted"):
            return grant
    raise NotFoundError(f"{site} has no open grant in {study_name}")


def _list_overrides(operator: Operator, study_name: str, stage: int, site: str) -> list[AuditEvent]:
    """Return the audit events that changed the choice of `stage` for `site`, or for any if ""."""
    created_at = operator.study(study_name).create_time.ToDatetime()  # The name may be reused.
    return [
        event
        for event in operator.audit(study=study_name, site=site)
        if event.action == "grant.override" and event.detail.startswith(f"stage {stage}:")
        if event.time.ToDatetime() >= created_at
    ]


def _parse_override(text: str) -> tuple[str, int]:
    if not (match := re.fullmatch(r"(.+)=(\d{1,9})", text)):
        raise InvalidError(f"--set takes SITE=REVIEWS, not {text!r}")
    return match[1], int(match[2])


def _are_decisions_close(stored: Decision, replayed: Decision) -> bool:
    """Compare grants exactly, and scores up to rounding, which can differ between machines.

    Reviews of held-out rows are ignored, since the selector does not allocate them.
    """

    def get_grant_terms(decision: Decision) -> dict[str, object]:
        return {
            verdict.site: (review_count, [label.quota for label in verdict.labels])
            for verdict in decision.verdicts
            if (review_count := verdict.reviews - verdict.holdout_reviews)
        }

    old_scores, new_scores = (
        {(v.site, name): value for v in decision.verdicts for name, value in v.scores.items()}
        for decision in (stored, replayed)
    )
    return (
        get_grant_terms(stored) == get_grant_terms(replayed)
        and old_scores.keys() == new_scores.keys()
        and all(
            math.isclose(value, new_scores[key], rel_tol=1e-4, abs_tol=1e-9)
            for key, value in old_scores.items()
        )
    )


def _print_decision(decision: Decision) -> None:
    description = decision.errors.description
    advice = (
        decision.advice if description in decision.advice else f"{description} {decision.advice}"
    )
    heading = f"Stage {decision.stage}, chosen by {decision.selector}. {advice}"
    print(escape_control_characters(heading.rstrip()), end="\n\n")
    is_transposed = len(decision.verdicts) <= _MAX_SITE_COLUMNS
    for verdict in decision.verdicts:
        if verdict.reviews or is_transposed:
            holdout = f", {verdict.holdout_reviews:,} held out" if verdict.holdout_reviews else ""
            explanation = f"{verdict.site}, {verdict.reviews:,} reviews{holdout}: {verdict.reason}"
            print(escape_control_characters(explanation), end="\n\n")
    score_names = sorted({name for verdict in decision.verdicts for name in verdict.scores})
    table = [["site", "reviews", *map(escape_control_characters, score_names)]]
    for verdict in decision.verdicts:
        scores = verdict.scores
        cells = (f"{scores[name]:.4g}" if name in scores else "" for name in score_names)
        table.append([verdict.site, str(verdict.reviews), *cells])
    if is_transposed:
        table.append(["meaning", "", *map(get_score_definition, score_names)])
    header, *rows = zip(*table, strict=True) if is_transposed else table
    print_table(header, rows)
    site_errors = [
        ErrorEstimate.Part(name=verdict.site, count=verdict.errors)
        for verdict in decision.verdicts
        if verdict.HasField("errors")
    ]
    print_error_estimates("site", site_errors)
    print_error_estimates("labelled, at all sites", decision.errors.by_class)


def _print_grants(response: ListGrantsResponse, as_json: bool = False) -> None:
    if as_json:
        print_proto_json(response)
        return
    columns = ["stage", "site", "state", "reviews", "reviewed", "changed", "deadline", "split"]
    print_table(columns, map(_format_grant_row, response.grants))
    print(f"Reviews: {format_budget(response.budget)}.")
    if any(grant.noisy for grant in response.grants):
        print("A count marked ≈ includes privacy noise.")


def _format_grant_row(grant: Grant) -> list[object]:
    return [
        grant.stage,
        grant.site,
        format_enum(grant, "state"),
        grant.reviews,
        grant.reviewed,
        measures.format_count(grant.changed, grant.noisy) if grant.HasField("changed") else "",
        format_timestamp(grant, "expire_time"),
        _format_split(grant),
    ]


def _format_split(grant: Grant) -> str:
    """Return the held-out and random reviews of `grant`, and its quota or result for each label."""
    counts = {"held out": grant.holdout_reviews, "random": grant.random_slice}
    parts = [f"{count} {kind}" for kind, count in counts.items() if count]
    parts += [_format_label(label) for label in grant.labels if label.quota or label.reviewed]
    changes = sorted(grant.label_changes.items())
    parts += [f"{count} changed in {name}" for name, count in changes if count]
    return ", ".join(parts)


def _format_label(label: GrantLabel) -> str:
    outcome = f" ({label.changed} of {label.reviewed} changed)" if label.reviewed else ""
    return f"{label.quota} labelled {label.name}{outcome}"
