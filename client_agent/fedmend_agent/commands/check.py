"""`client_agent check`: report every problem that would keep the site out of a study."""

import asyncio
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from fedmend.errors import InvalidError
from fedmend.terminal import JsonFlag, escape_control_characters, print_json, print_table
from fedmend_agent.site_directory import DEFAULT_HOME, HomeOption, SiteDirectory
lazy from fedmend.data import SourceReport
lazy from fedmend.study.spec import StudySpec
lazy from fedmend_agent.connection.connection_check import check_connection
lazy from fedmend_agent.connection.diagnosis import LayerResult
lazy from fedmend_agent.work import data_questions, participations
lazy from fedmend_agent.work.study_check import check_offline, check_site_data


def check_site(
    data: Annotated[
        Path | None, typer.Argument(help="Check only this data, offline. Needs --study.")
    ] = None,
    study: Annotated[
        Path | None, typer.Option(help="The study file to check data against.")
    ] = None,
    home: HomeOption = DEFAULT_HOME,
    as_json: JsonFlag = False,
) -> None:
    """Check the connection, and the data of the site's studies. Exits with 1 if either fails."""
    if data and not study:
        raise InvalidError("data can only be checked against a study file; pass --study")
    site_directory = SiteDirectory(home)
    output: dict[str, Any] = {}
    passed = True
    if study:
        spec = StudySpec.load(study)
        report = (
            check_offline(site_directory, spec, data)
            if data
            else check_site_data(site_directory, spec)
        )
        output |= asdict(report)
        passed = not report.problems
        if not as_json:
            _print_data_report(report)
    else:
        reports = _check_served_studies(site_directory)
        output["studies"] = {name: asdict(report) for name, report in reports.items()}
        passed = not any(report.problems for report in reports.values())
        for name, report in () if as_json else reports.items():
            print(f"{name}: ", end="")
            _print_data_report(report)
    if not data:
        questions = data_questions.list_questions(site_directory)
        output["data_questions"] = questions
        for question in () if as_json else questions:
            print(f"data question: {escape_control_characters(question)}")
        results_by_address = asyncio.run(check_connection(site_directory))
        output["connection"] = {
            address: [asdict(result) for result in results]
            for address, results in results_by_address.items()
        }
        # A standby does not respond until it takes over, so one working address is enough.
        passed &= any(not results[-1].remedy for results in results_by_address.values())
        if not as_json:
            _print_connection_results(results_by_address)
    if as_json:
        print_json(output)
    raise typer.Exit(0 if passed else 1)


def _check_served_studies(site_directory: SiteDirectory) -> dict[str, SourceReport]:
    with site_directory.open_store() as store:
        specs = participations.list_served_specs(site_directory, store)
    return {spec.name: check_site_data(site_directory, spec) for spec in specs}


def _print_data_report(report: SourceReport) -> None:
    patients_text = "" if report.patients is None else f" of {report.patients:,} patients"
    print(
        f"{report.rows:,} rows{patients_text}"
        + (f", digest {report.digest}" if report.digest else "")
    )
    print_table(["class", "rows"], report.classes.items())
    for kind, lines in (("note", report.notes), ("problem", report.problems)):
        for line in lines:
            print(f"{kind}: {escape_control_characters(line)}")


def _print_connection_results(results_by_address: dict[str, list[LayerResult]]) -> None:
    rows = [
        (address, result.layer, "FAILED" if result.remedy else "ok", result)
        for address, results in results_by_address.items()
        for result in results
    ]
    print_table(["address", "layer", "result", "detail"], rows)
