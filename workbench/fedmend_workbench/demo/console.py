"""The demo's terminal output: an introduction, progress and a table of results."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from fedmend.study.spec import StudySpec
from fedmend.terminal import print_table
from fedmend.v1.operator_pb2 import Study
from fedmend_server.domain.privacy import describe_guarantee
from fedmend_workbench.scenario.instance import ScenarioInstance
from fedmend_workbench.simulation.results import Run, StageRecord

_MAX_LISTED_SITES = 8
_PHASE_DESCRIPTIONS = {
    Study.DESCRIBE: "collecting site summaries",
    Study.PROBE: "probing",
    Study.TRAIN: "training",
    Study.ASSESS: "assessing",
    Study.CORRECT: "reviewing labels",
    Study.DONE: "done",
}


def format_introduction(instance: ScenarioInstance, spec: StudySpec) -> str:
    """Describe the sites and label errors of `instance`, and the methods and budget of `spec`."""
    error_count = int(
        spec.label_task.find_changes(instance.given_labels, instance.true_labels).sum()
    )
    lines = [
        f"{len(instance.sites):,} sites hold {len(instance.true_labels):,} rows, "
        f"{error_count:,} with wrong labels.",
        f"`{spec.selector}` spends {spec.budget.total:,} simulated reviews "
        f"over {spec.budget.stages} stages, and `{spec.learner}` trains.",
        f"Privacy: {describe_guarantee(spec.privacy)}.",
    ]
    if instance.unreliable_sites:
        behaviour = instance.scenario.unreliable.behaviour
        site_list = _format_site_list(sorted(instance.unreliable_sites))
        lines.append(f"Unreliable ({behaviour}): {site_list}.")
    return "\n".join(lines)


@contextmanager
def show_progress() -> Iterator[Callable[[Study], None]]:
    """Yield a callback that updates a progress bar or, without a terminal, prints each phase."""
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task_id = bar.add_task("starting", total=None)
    printed_phases: set[tuple[int, int]] = set()

    def update_progress(study: Study) -> None:
        stage_fraction = float(study.phase > Study.TRAIN)
        if study.phase == Study.TRAIN:
            stage_fraction = study.round / (study.rounds or 1)
        status = study.problem or _PHASE_DESCRIPTIONS[study.phase]
        description = f"stage {study.stage} of {study.stages + 1}: {status}"
        completed = study.stage - 1 + stage_fraction
        bar.update(task_id, description=description, completed=completed, total=study.stages + 1)
        if bar.disable and (study.stage, study.phase) not in printed_phases:
            printed_phases.add((study.stage, study.phase))
            console.print(description)

    with bar:
        yield update_progress


def print_results(run: Run, clean_run: Run) -> None:
    """Print a row for each stage of `run`, and the accuracy of `clean_run` on true labels."""
    columns = {
        "after stage": [str(stage) for stage in range(len(run))],
        "reviews": [str(record["reviewed"]) for record in run],
        "labels fixed": [str(record["fixed"]) for record in run],
        "still wrong": [str(record["errors"]) for record in run],
        "estimated": list(map(_format_error_estimate, run)),
        "AUROC": list(map(_format_binary_auroc, run)),
        "accuracy": [f"{record['accuracy']:.1%}" for record in run],
        "grants": [
            _format_site_list([f"{site}: {count}" for site, count in record["grants"].items()])
            for record in run
        ],
    }
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    print()
    print_table(list(columns), zip(*columns.values(), strict=True))
    print(f"\nWith every label right, accuracy would be {clean_run[0]['accuracy']:.1%}.")


def _format_error_estimate(record: StageRecord) -> str:
    if record["errors_estimate"] is None:
        return ""
    text = "{errors_estimate:.0f} ({errors_low:.0f} to {errors_high:.0f})".format_map(record)
    return text if record["reviewed"] else f"{text}, a guess"


def _format_binary_auroc(record: StageRecord) -> str:
    auroc = record["auroc"] if len(record["recall"]) == 2 else None
    return "" if auroc is None else f"{auroc:.3f}"


def _format_site_list(entries: list[str]) -> str:
    omitted_count = len(entries) - _MAX_LISTED_SITES
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(entries[:_MAX_LISTED_SITES]) + suffix
