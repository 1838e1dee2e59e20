"""The `fedmend demo` command."""

import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from fedmend.errors import InvalidError
from fedmend.terminal import JsonFlag, print_json
from fedmend_workbench.commands.simulate import DEFAULT_CACHE_DIRECTORY, CacheOption
lazy from fedmend.allocator import configure_allocator
lazy from fedmend.client import Operator
lazy from fedmend_workbench.datasets.load import load_corpus
lazy from fedmend_workbench.demo import console
lazy from fedmend_workbench.demo.orchestrator import DemoOrchestrator, build_demo_spec
lazy from fedmend_workbench.demo.processes import launch_processes
lazy from fedmend_workbench.scenario.build import build_instance
lazy from fedmend_workbench.scenario.spec import DEMO_SCENARIO_FILE, Scenario
lazy from fedmend_workbench.simulation.jobs import Job, limit_to_one_thread
lazy from fedmend_workbench.simulation.results import summarize_runs

_RETRY_TIMEOUT_SECONDS = 60
"""How long a call is retried while the coordinator is unreachable."""


def run_demo(
    scenario_file: Annotated[Path | None, typer.Argument(metavar="[SCENARIO.toml]")] = None,
    access_path: Annotated[
        Path | None,
        typer.Option(
            "--coordinator", help="Use this running coordinator: its access file or directory."
        ),
    ] = None,
    sites_directory: Annotated[
        Path | None,
        typer.Option(
            "--sites", help="With --coordinator, set up the sites here. You start their agents."
        ),
    ] = None,
    cache_directory: CacheOption = DEFAULT_CACHE_DIRECTORY,
    as_json: JsonFlag = False,
) -> None:
    """Run a scenario's first arm over gRPC, with real agents and simulated reviewers."""
    if (access_path is None) != (sites_directory is None):
        raise InvalidError("--coordinator and --sites must be given together")
    scenario = Scenario.load(scenario_file or DEMO_SCENARIO_FILE)
    with ExitStack() as stack:
        processes = None
        if not (access_path and sites_directory):
            root = Path(stack.enter_context(TemporaryDirectory(prefix="fedmend-demo-")))
            access_path, sites_directory = root / "coordinator", root / "sites"
            processes = stack.enter_context(launch_processes(access_path))

        # Load after the launch, so that the launcher's imports overlap with this process's.
        corpus = load_corpus(scenario.data, cache_directory / "features")
        instance = build_instance(scenario, corpus, seed=0)
        spec = build_demo_spec(instance)
        print(console.format_introduction(instance, spec), file=sys.stderr)
        configure_allocator()
        limit_to_one_thread()  # So that the adversaries' responses equal the simulator's.
        _, clean_run = Job.from_instance(instance, None).run(corpus)

        if processes:
            processes.wait_for_coordinator()
        operator = stack.enter_context(Operator(access_path, patience=_RETRY_TIMEOUT_SECONDS))
        orchestrator = DemoOrchestrator(instance, spec, operator, sites_directory)
        orchestrator.set_up_study()
        if processes:
            processes.start_agents(
                [directory.path for directory in orchestrator.site_directories.values()]
            )
        check_processes = processes.check_running if processes else lambda: None
        with console.show_progress() as on_progress:
            run = orchestrator.run(on_progress, check_processes)
    if as_json:
        print_json(summarize_runs([clean_run], {scenario.arms[0].name: [run]}))
    else:
        console.print_results(run, clean_run)
