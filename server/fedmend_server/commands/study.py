"""The `fedmend study` commands."""

import sys
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from fedmend.access import DEFAULT_STATE_DIR
from fedmend.errors import FedmendError, InvalidError
from fedmend.terminal import JsonFlag, create_command_group, escape_control_characters, print_table
from fedmend_server.commands import results
from fedmend_server.commands.common import (
    AccessOption,
    ReasonOption,
    SiteArgument,
    StudyArgument,
    connect_operator,
    format_enum,
    format_timestamp,
    print_proto_json,
)
from fedmend_server.commands.status import format_member_notes, format_study_summary
lazy from fedmend.api import formats
lazy from fedmend.api.model import load_model
lazy from fedmend.data import Dataset, load_dataset
lazy from fedmend.data.patients import index_patients
lazy from fedmend.settings import read_settings_text
lazy from fedmend.study.spec import StudySpec
lazy from fedmend.v1.operator_pb2 import NoiseForecast, Study

app = create_command_group("Create, control and export studies.")


@app.command("create")
def create_study(
    study_path: Annotated[Path, typer.Argument(metavar="FILE", help="The study file.")],
    approve_grants: Annotated[
        bool, typer.Option("--approve-grants", help="Hold grants for `fedmend grant approve`.")
    ] = False,
    seed: Annotated[
        int | None, typer.Option(min=0, max=2**63 - 1, help="For a repeatable trial run only.")
    ] = None,
    patient_count: Annotated[
        int | None,
        typer.Option(
            "--patients", min=1, max=10**10, help="The total at all sites, for the noise forecast."
        ),
    ] = None,
    is_dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the file and forecast, but create nothing.")
    ] = False,
    as_json: JsonFlag = False,
    access_path: AccessOption = DEFAULT_STATE_DIR,
) -> None:
    """Offer a study to its sites. It starts when they have joined. Forecasts the noise's cost."""
    toml_text = read_settings_text(study_path)
    spec = StudySpec.from_toml(toml_text, str(study_path))
    test_set = test_patients = None
    if spec.data.test:
        dataset = _load_test_set(spec, study_path.parent / spec.data.test)
        test_set = dataset.features, dataset.labels
        test_patients = index_patients(dataset.patients) if dataset.patients else None
    with connect_operator(access_path) as operator:
        forecast = operator.forecast_noise(toml_text, patient_count or 0)
        if is_dry_run:
            _print_forecast(forecast, as_json)
            return
        study = operator.create_study(
            toml_text,
            test=test_set,
            test_patients=test_patients,
            seed=seed,
            needs_approval=approve_grants,
        )
    _print_study(study, as_json)
    if not as_json:
        print(
            f"Each site consents with `client_agent approve {study_path.name}`, or by its policy."
        )
        if spec.privacy.secure_aggregation and spec.privacy.adds_noise:
            print(
                "Sites share the noise only after they compare fingerprints and run "
                f"`client_agent peers {spec.name} --trust FINGERPRINT`."
            )
        _print_forecast(forecast)


@app.command("list")
def list_studies(as_json: JsonFlag = False, access_path: AccessOption = DEFAULT_STATE_DIR) -> None:
    """List the studies, one per line."""
    with connect_operator(access_path) as operator:
        studies = operator.status().studies
    if as_json:
        print_proto_json(studies)
        return
    columns = ["study", "state", "stage", "spent", "budget", "model", "created"]
    print_table(columns, map(_format_study_row, studies))


@app.command("show")
def show_study(
    study_name: StudyArgument,
    stage: Annotated[
        int,
        typer.Option(min=0, max=1_000_000, show_default="the latest", help="Detail this stage."),
    ] = 0,
    as_json: JsonFlag = False,
    access_path: AccessOption = DEFAULT_STATE_DIR,
) -> None:
    """Show a study's sites, its results by stage, and one stage's figures by site and class."""
    with connect_operator(access_path) as operator:
        study = operator.study(study_name)
        detailed = None
        if study.results or stage:
            detailed = operator.stage_result(study_name, stage or study.results[-1].stage)
    for result in study.results:
        if detailed and result.stage == detailed.stage:
            result.CopyFrom(detailed)
    _print_study(study, as_json)
    if as_json:
        return
    print()
    _print_members(study)
    if study.results:
        print()
        results.print_stages(study.results)
    if detailed:
        if detailed.advice:
            advice = escape_control_characters(detailed.advice)
            print(f"\nAfter stage {detailed.stage}'s training: {advice}")
        results.print_result_details(detailed)


@app.command("start")
def start_study(study_name: StudyArgument, access_path: AccessOption = DEFAULT_STATE_DIR) -> None:
    """Start with the sites that have joined. Others can join at later stages."""
    with connect_operator(access_path) as operator:
        _print_study(operator.start(study_name))


@app.command("pause")
def pause_study(study_name: StudyArgument, access_path: AccessOption = DEFAULT_STATE_DIR) -> None:
    """Stop sending tasks, and suspend the deadline of every grant."""
    with connect_operator(access_path) as operator:
        _print_study(operator.pause(study_name))


@app.command("resume")
def resume_study(study_name: StudyArgument, access_path: AccessOption = DEFAULT_STATE_DIR) -> None:
    """Continue after a pause or a restore."""
    with connect_operator(access_path) as operator:
        _print_study(operator.resume(study_name))


@app.command("cancel")
def cancel_study(
    study_name: StudyArgument,
    reason: ReasonOption = "",
    access_path: AccessOption = DEFAULT_STATE_DIR,
) -> None:
    """End a study permanently, and cancel its open grants."""
    with connect_operator(access_path) as operator:
        _print_study(operator.cancel(study_name, reason))


@app.command("restart-stage")
def restart_stage(
    study_name: StudyArgument,
    reason: ReasonOption = "",
    access_path: AccessOption = DEFAULT_STATE_DIR,
) -> None:
    """Train the current stage again, or a completed study's last. No correction is lost."""
    with connect_operator(access_path) as operator:
        was_completed = format_enum(operator.study(study_name), "state") == "completed"
        study = operator.restart_stage(study_name, reason)
    _print_study(study)
    if was_completed and study.privacy.HasField("epsilon"):
        print(
            "This spends more than the study's ε. Each site that trained the last stage must run "
            f"`client_agent approve {study_name} --rerun`."
        )


@app.command("top-up")
def increase_budget(
    study_name: StudyArgument,
    review_count: Annotated[int, typer.Argument(metavar="REVIEWS", min=1, max=100_000_000)],
    access_path: AccessOption = DEFAULT_STATE_DIR,
) -> None:
    """Add reviews to the budget. The next selection may spend them."""
    with connect_operator(access_path) as operator:
        current_total = operator.study(study_name).budget.total
        study = operator.set_budget(study_name, current_total + review_count)
    _print_study(study)
    if len(study.results) >= study.stages:
        print("The last choice has been made, so no new grant will use these reviews.")


@app.command("add")
def add_member(
    study_name: StudyArgument, site: SiteArgument, access_path: AccessOption = DEFAULT_STATE_DIR
) -> None:
    """Open a study to another site, from the next stage."""
    with connect_operator(access_path) as operator:
        _print_study(operator.add_member(study_name, site))


@app.command("remove")
def remove_member(
    study_name: StudyArgument,
    site: SiteArgument,
    reason: ReasonOption = "",
    access_path: AccessOption = DEFAULT_STATE_DIR,
) -> None:
    """Remove a site from a study, and cancel its open grant."""
    with connect_operator(access_path) as operator:
        _print_study(operator.remove_member(study_name, site, reason))


@app.command("export")
def export_model(
    study_name: StudyArgument,
    output_path: Annotated[
        Path, typer.Argument(metavar="OUT", help="A .safetensors, .onnx or .pt file.")
    ],
    access_path: AccessOption = DEFAULT_STATE_DIR,
) -> None:
    """Save the latest model, with its classes and preprocessing."""
    if not formats.is_portable_path(output_path):
        with connect_operator(access_path) as operator:
            operator.export(study_name, output_path)
        print(f"Wrote {output_path}. Use it with `fedmend predict`.")
        return
    formats.check_model_path(output_path)
    with connect_operator(access_path) as operator, TemporaryDirectory() as directory:
        operator.export(study_name, native_path := Path(directory, "model.safetensors"))
        try:
            model = load_model(native_path)
        except FedmendError as error:  # A custom model's code or pretrained weights are missing.
            hint = "export a .safetensors file, and run `fedmend convert` on it with --model"
            raise InvalidError(f"{error}; {hint}") from None
    print(f"Wrote {' and '.join(map(str, model.save(output_path)))}.")


@app.command("purge-evidence")
def purge_evidence(access_path: AccessOption = DEFAULT_STATE_DIR) -> None:
    """Delete the gradient sketches that an earlier release stored, in all studies."""
    with connect_operator(access_path) as operator:
        stage_count = operator.purge_evidence()
    if stage_count:
        print(f"Deleted the sketches of {stage_count} {'stage' if stage_count == 1 else 'stages'}.")
        print("Earlier backups still hold them: make a new backup, and delete those.")
    else:
        print("No sketches are stored.")


def _load_test_set(spec: StudySpec, path: Path) -> Dataset:
    """Load the test set at `path`, with its patient ids if it has valid ones."""
    try:
        dataset = load_dataset(spec, path)
    except InvalidError:
        dataset = load_dataset(spec, path, is_test_set=True)
        print(
            f"note: {path} has no usable patient ids, so intervals treat each row as one patient",
            file=sys.stderr,
        )
        return dataset
    if spec.data.kind == "arrays" and not dataset.patients:
        return load_dataset(spec, path, is_test_set=True)  # A MedMNIST file has a test split.
    return dataset


def _print_study(study: Study, as_json: bool = False) -> None:
    if as_json:
        print_proto_json(study)
    else:
        print(format_study_summary(study))


def _print_members(study: Study) -> None:
    members = study.members
    columns = {
        "site": [member.site for member in members],
        "standing": [format_enum(member, "standing") for member in members],
    }
    if study.privacy.HasField("epsilon"):
        columns["ε spent"] = [f"{member.epsilon_spent:.2f}" for member in members]
    columns["note"] = list(map(format_member_notes, members))
    print_table(list(columns), zip(*columns.values(), strict=True))


def _print_forecast(forecast: NoiseForecast, as_json: bool = False) -> None:
    if as_json:
        print_proto_json(forecast)
    elif not forecast.entries:
        print(
            "\nThe study adds no noise, so records may be reconstructed from what sites send. "
            "A site serves it only with `max_epsilon = inf` under `[policy]` in its site.toml."
        )
    else:
        print(f"\nForecast at {forecast.guarantee}, with {forecast.sites:,} sites:")
        for sentences, entries in groupby(forecast.entries, lambda entry: list(entry.sentences)):
            print(f"  {' or '.join(f'{entry.patients:,}' for entry in entries)} patients in all")
            for sentence in sentences:
                print(f"    {escape_control_characters(sentence)}")
        if len(forecast.entries) > 1:
            print("For your own size, pass --patients. With --dry-run, nothing is created.")


def _format_study_row(study: Study) -> list[object]:
    return [
        study.name,
        format_enum(study, "state"),
        f"{min(study.stage, study.stages)} of {study.stages}",
        study.budget.spent,
        study.budget.total,
        results.format_headline(study.results[-1]) if study.results else "",
        format_timestamp(study, "create_time"),
    ]
