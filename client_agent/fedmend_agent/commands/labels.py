"""`client_agent labels`: list, undo and export the site's corrections."""

from pathlib import Path
from typing import Annotated

import typer

from fedmend.errors import InvalidError
from fedmend.terminal import JsonFlag, print_table
from fedmend_agent.commands.options import (
    ForceFlag,
    ReaderOption,
    check_export_path,
    has_subcommand,
    print_rows,
)
from fedmend_agent.grants import answers
from fedmend_agent.site_directory import DEFAULT_HOME, HomeOption, SiteDirectory
from fedmend_agent.store.tables import Answer, Case
lazy from fedmend.data.sheets import write_sheet
lazy from fedmend_agent.grants import label_history

app = typer.Typer(rich_markup_mode=None)

SampleOption = Annotated[str | None, typer.Option("--id", help="Only this sample.")]
StudyOption = Annotated[str | None, typer.Option(help="Needed if there are several.")]


@app.callback(invoke_without_command=True)
def show_history(
    context: typer.Context,
    sample: SampleOption = None,
    home: HomeOption = DEFAULT_HOME,
    as_json: JsonFlag = False,
) -> None:
    """Show who changed which label and when; undo or export corrections."""
    if has_subcommand(context):
        return
    with SiteDirectory(home).open_store() as store, store.read() as session:
        rows = label_history.list_corrections(session, sample)
    columns = ["version", "time", "id", "old", "new", "reader", "grant"]
    print_rows(columns, rows, as_json, "No review has settled a label.")


@app.command("answers")
def show_answers(
    sample: SampleOption = None, home: HomeOption = DEFAULT_HOME, as_json: JsonFlag = False
) -> None:
    """Show every answer that each reader gave, including those that changed no label."""
    with SiteDirectory(home).open_store() as store, store.read() as session:
        rows = label_history.list_answers(session, sample)
    columns = ["batch", "time", "grant", "case", "id", "answer", "reader", "decides", "undone_by"]
    print_rows(columns, rows, as_json, "No answer has been given.")


@app.command("undo")
def undo_answers(
    sample: Annotated[str | None, typer.Argument(metavar="[ID]", help="A sample's id.")] = None,
    batch: Annotated[int | None, typer.Option(min=1, max=1 << 62, help="A whole import.")] = None,
    grant: Annotated[str | None, typer.Option(help="Look only in this grant.")] = None,
    reader: ReaderOption = None,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Undo the last answer about a sample, or a whole import. The history records the undo."""
    if (sample is None) == (batch is None):
        raise InvalidError("give either a sample's id or --batch")
    condition = Case.sample == sample if batch is None else Answer.batch == batch
    if grant:
        condition &= Case.grant == grant
    with SiteDirectory(home).open_store() as store:
        cases = answers.undo_answers(store, reader, condition, last_only=batch is None)
        with store.read() as session:
            tasks = label_history.get_tasks_by_grant(session)
    rows = (
        [
            *(case.grant, case.number, case.sample, case.status),
            tasks[case.grant].describe_label(case.verdict or case.old),
        ]
        for case in cases
    )
    print_table(["grant", "case", "id", "status", "label now"], rows)


@app.command("export")
def export_labels(
    file: Annotated[Path, typer.Argument(help=".csv, .tsv or .xlsx.")],
    study: StudyOption = None,
    changed: Annotated[bool, typer.Option("--changed", help="Only corrected samples.")] = False,
    force: ForceFlag = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Write every sample's label, with corrections applied, for the hospital's own systems."""
    site_directory = SiteDirectory(home)
    with site_directory.open_store() as store:
        spec = label_history.get_study_spec(site_directory, store, study)
        check_export_path(file, force, site_directory.get_data_path(spec.name))
        dataset = site_directory.load_dataset(spec)
        table = label_history.LabelTable(store, spec, dataset)
        unapplied = label_history.list_unapplied_corrections(store, spec, dataset)
    write_sheet(file, table.columns, table.iter_rows(changed_only=changed))
    counts = table.count_reviewed_samples()
    print(
        f"Wrote {file}. Of {len(dataset):,} samples, {counts['corrected']:,} are corrected "
        f"and {counts['confirmed']:,} confirmed."
    )
    if unapplied:
        print(f"Held and not applied: {len(unapplied):,}. See `client_agent labels held`.")


@app.command("held")
def show_unapplied_corrections(
    study: StudyOption = None, home: HomeOption = DEFAULT_HOME, as_json: JsonFlag = False
) -> None:
    """List the corrections that are not applied because their samples have changed."""
    site_directory = SiteDirectory(home)
    with site_directory.open_store() as store:
        spec = label_history.get_study_spec(site_directory, store, study)
        dataset = site_directory.load_dataset(spec)
        unapplied = label_history.list_unapplied_corrections(store, spec, dataset)
    rows = [
        [entry.sample, spec.label_task.describe_label(entry.label), entry.reader, entry.mismatch]
        for entry in unapplied
    ]
    print_rows(
        ["id", "label", "reader", "why"], rows, as_json, "Every correction matches the data."
    )
