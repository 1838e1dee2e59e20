"""The `fedmend simulate` command."""

from pathlib import Path
from typing import Annotated

import typer
from platformdirs import user_cache_path

from fedmend.errors import InvalidError
from fedmend.names import format_unknown_name
from fedmend.settings import read_settings_text
from fedmend.terminal import JsonFlag, print_json, print_table
lazy from fedmend.allocator import configure_allocator
lazy from fedmend_workbench.api.simulation import simulate
lazy from fedmend_workbench.report.comparison import Comparison
lazy from fedmend_workbench.report.page import render_report
lazy from fedmend_workbench.scenario.spec import Scenario

DEFAULT_CACHE_DIRECTORY = user_cache_path("fedmend")
CacheOption = Annotated[
    Path,
    typer.Option(
        "--cache", envvar="FEDMEND_CACHE", help="Where finished runs and features are cached."
    ),
]


def run_simulation(
    scenario_file: Annotated[Path, typer.Argument(metavar="SCENARIO.toml")],
    seed_count: Annotated[
        int | None, typer.Option("--seeds", min=1, max=1_000, help="Run seeds 0 to N-1.")
    ] = None,
    arm_names: Annotated[
        list[str] | None, typer.Option("--arm", help="Run only this arm. Repeatable.")
    ] = None,
    baseline: Annotated[
        str | None, typer.Option(help="The arm to test against. [default: random, or the first]")
    ] = None,
    report_file: Annotated[
        Path | None, typer.Option("--report", help="Write an HTML report here.")
    ] = None,
    data_directory: Annotated[
        Path | None, typer.Option("--data-folder", help="Overrides `data.folder`.")
    ] = None,
    process_count: Annotated[
        int | None, typer.Option("--jobs", min=1, help="Parallel runs. [default: one per core]")
    ] = None,
    scheduler_address: Annotated[
        str | None, typer.Option("--scheduler", help="Run on this Dask scheduler.")
    ] = None,
    cache_directory: CacheOption = DEFAULT_CACHE_DIRECTORY,
    as_json: JsonFlag = False,
) -> None:
    """Simulate a study in memory, and compare selectors and learners."""
    scenario, scenario_text = Scenario.load(scenario_file), read_settings_text(scenario_file)
    arms = scenario.select_arms(arm_names or [])
    baseline = _resolve_baseline(baseline, [arm.name for arm in arms])
    if report_file and (report_file.is_dir() or not report_file.parent.is_dir()):
        raise InvalidError(f"--report: {report_file} is not a file in an existing directory")

    settings = scenario.data.model_copy(update={"folder": data_directory or scenario.data.folder})
    configure_allocator()  # With --jobs 1, or a single job, the runs execute in this process.
    summary = simulate(
        scenario.model_copy(update={"data": settings}),
        seed_count=seed_count,
        arm_names=arm_names or [],
        process_count=process_count,
        scheduler_address=scheduler_address,
        cache_directory=cache_directory,
        show_progress=True,
    )
    comparison = Comparison(summary, baseline)
    if as_json:
        print_json(summary)
    else:
        _print_comparison(comparison)
    if report_file:
        html = render_report(scenario_file.stem, scenario_text, comparison)
        report_file.write_text(html, encoding="utf-8")


def _print_comparison(comparison: Comparison) -> None:
    tables = [comparison.build_table(), comparison.build_model_table()]
    if comparison.estimating_arms:
        tables.append(comparison.build_error_table([comparison.stage_count]))
    if comparison.is_multilabel:
        tables.append(comparison.build_label_table())
    for table in tables:
        print_table(*table)
        print()
    metric = comparison.headline
    clean_value = comparison.clean_headline.format_mean(0, metric.decimals)
    print(f"{metric.title} on true labels: {clean_value}{metric.unit}.")
    for finding in comparison.list_findings():
        print(finding)


def _resolve_baseline(requested: str | None, arm_names: list[str]) -> str:
    if requested and requested not in arm_names:
        detail = format_unknown_name("arm", requested, arm_names)
        raise InvalidError(f"--baseline must be among the arms run: {detail}")
    return requested or ("random" if "random" in arm_names else arm_names[0])
