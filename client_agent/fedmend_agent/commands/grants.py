"""`client_agent grants`: the reviews offered to this site, and their worklists."""

from pathlib import Path
from typing import Annotated

import typer

from fedmend.errors import InvalidError
from fedmend.study.ledger import GrantState
from fedmend.terminal import JsonFlag, escape_control_characters, print_json
from fedmend_agent.commands.options import (
    ForceFlag,
    GrantOption,
    ReaderOption,
    ShowLabelsFlag,
    check_export_path,
    has_subcommand,
    print_rows,
)
from fedmend_agent.grants import answers, worklists
from fedmend_agent.site_directory import DEFAULT_HOME, HomeOption, SiteDirectory
from fedmend_agent.store.tables import LocalGrant
lazy from fedmend_agent.grants import exports, imports, label_studio
lazy from fedmend_agent.grants.case_views import CaseRenderer

app = typer.Typer(rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def list_grants(
    context: typer.Context, home: HomeOption = DEFAULT_HOME, as_json: JsonFlag = False
) -> None:
    """List the reviews offered to this site; export and import their worklists."""
    if has_subcommand(context):
        return
    with SiteDirectory(home).open_store() as store, store.read() as session:
        grants = worklists.list_grants(session)
        summaries = [worklists.describe_grant(session, grant) for grant in grants]
    if as_json:
        print_json(summaries)
        return
    keys = ["name", "state", "cases", "settled", "waiting", "disputed", "charged"]
    rows = [
        [*map(summary.get, keys), grant.deadline if grant.state.is_open else None]
        for summary, grant in zip(summaries, grants, strict=True)
    ]
    print_rows(["grant", *keys[1:], "due"], rows, False, "This site has been offered no grant yet.")
    if any(grant.state.is_open for grant in grants):
        print("\nAnswer with `client_agent review`, or `client_agent grants export FILE.csv`.")


@app.command("export")
def export_worklist(
    file: Annotated[Path, typer.Argument(help=".csv, .tsv, .xlsx, or .json for Label Studio.")],
    grant: GrantOption = None,
    decide: Annotated[
        bool, typer.Option("--decide", help="Only the cases on which readers disagree.")
    ] = False,
    show_labels: ShowLabelsFlag = False,
    force: ForceFlag = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Write the remaining cases to a file, for a reader to fill in."""
    site_directory = SiteDirectory(home)
    with site_directory.open_store() as store:
        with store.read() as session:
            local_grant = worklists.get_grant(session, grant)
        spec = local_grant.study.spec
        for path in (file, *exports.get_companion_paths(file)):
            check_export_path(path, force, site_directory.get_data_path(spec.name))
        renderer = CaseRenderer(site_directory, store, local_grant)
        result = exports.export_worklist(
            store, local_grant, renderer, file, disputed=decide, show_labels=show_labels
        )
    print(
        f"Wrote {result.case_count:,} cases of {local_grant.name} to {file}. "
        "It holds records: keep it on site."
    )
    if result.altered_count:
        print(
            f"Left out {result.altered_count:,} whose data has changed since the grant was offered."
        )
    decide_flag = " --decide" if decide else ""
    if label_studio.is_label_studio_file(file):
        interface_path = label_studio.get_interface_path(file)
        print(f"In Label Studio, use {interface_path} as the labelling interface.")
        print(f"Export as JSON, then run: client_agent grants import FILE{decide_flag}")
    else:
        print(escape_control_characters(renderer.answer_format.sheet_instructions))
        print(f"Then run: client_agent grants import {file}{decide_flag}")


@app.command("import")
def import_answers(
    file: Annotated[Path, typer.Argument(help="A filled worklist, or Label Studio's JSON.")],
    reader: ReaderOption = None,
    grant: Annotated[
        str | None, typer.Option(help="Needed if the file does not name its grant.")
    ] = None,
    decide: Annotated[
        bool, typer.Option("--decide", help="These answers overrule the readers'.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check, but save nothing.")] = False,
    home: HomeOption = DEFAULT_HOME,
    as_json: JsonFlag = False,
) -> None:
    """Import answers. Empty ones are skipped, and importing a file twice changes nothing."""
    with SiteDirectory(home).open_store() as store:
        result = imports.import_answers(
            store, file, reader, grant_name=grant, decides=decide, dry_run=dry_run
        )
    if as_json:
        grant_fields = {
            "grant": result.grant.name,
            "state": result.grant.state,
            "charged": result.grant.charged,
        }
        print_json(vars(result) | grant_fields | {"dry_run": dry_run})
        return
    if dry_run:
        print("Dry run: nothing was saved. An import would give this.")
    print(
        f"Answers: {result.new:,} new, {result.revised:,} revised, "
        f"{result.repeated:,} already known. Labels changed: {result.relabelled:,}."
    )
    if result.disputed:
        print(f"Held, as readers disagree: {result.disputed:,}. Decide them on the review page.")
    if result.late and result.batch:
        print("The grant had closed, so these correct the labels but are not charged.")
    _print_progress(result.grant)
    if result.batch and not dry_run:
        print(f"To take this import back: client_agent labels undo --batch {result.batch}")


@app.command("accept")
def accept_grant(grant: GrantOption = None, home: HomeOption = DEFAULT_HOME) -> None:
    """Tell the study that the site will do the reviews. The first answer does so too."""
    _change_state(home, grant, GrantState.ACCEPTED)


@app.command("decline")
def decline_grant(grant: GrantOption = None, home: HomeOption = DEFAULT_HOME) -> None:
    """Decline a grant, so that its reviews can go to another site."""
    _change_state(home, grant, GrantState.DECLINED)


@app.command("finish")
def finish_grant(grant: GrantOption = None, home: HomeOption = DEFAULT_HOME) -> None:
    """Close a grant early. Its answers are kept, and the unused reviews return to the study."""
    _change_state(home, grant, GrantState.COMPLETED)


@app.command("readers")
def set_required_readers(
    count: Annotated[int, typer.Argument(min=1, max=5)],
    grant: GrantOption = None,
    reader: ReaderOption = None,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Set how many people must agree on each case of a grant. A case still costs one review."""
    with SiteDirectory(home).open_store() as store:
        _print_progress(answers.set_required_readers(store, grant, count, reader))


@app.command("capacity")
def show_or_set_capacity(
    reviews: Annotated[str | None, typer.Argument(help="A number, or `unlimited`.")] = None,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Show or set the most reviews that the site can do in one stage of a study."""
    with SiteDirectory(home).open_store() as store:
        if reviews is not None:
            worklists.set_capacity(store, _parse_capacity(reviews))
        capacity = worklists.get_capacity(store)
    print(f"Reviews a stage: {'unlimited' if capacity is None else capacity}.")
    if reviews is not None:
        print("A study learns of this when its next stage starts.")


def _parse_capacity(text: str) -> int | None:
    if text == "unlimited":
        return None
    if not (text.isdecimal() and len(text) < 10):
        raise InvalidError(f"capacity is a number from 0 to 999999999, or `unlimited`: {text!r}")
    return int(text)


def _change_state(home: Path, grant_name: str | None, target: GrantState) -> None:
    with SiteDirectory(home).open_store() as store:
        _print_progress(worklists.change_grant_state(store, grant_name, target))


def _print_progress(grant: LocalGrant) -> None:
    readers_note = f", each needing {grant.readers} readers" if grant.readers > 1 else ""
    print(
        f"{grant.name} is {grant.state}: "
        f"{grant.charged:,} of {grant.size:,} cases done{readers_note}."
    )
