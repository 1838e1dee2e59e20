"""Every arm on every seed. Cached runs are loaded, and the others are run and cached."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from fedmend_workbench.datasets.corpus import Corpus
from fedmend_workbench.scenario.build import build_instance
from fedmend_workbench.scenario.instance import ScenarioInstance
from fedmend_workbench.scenario.spec import Arm, Scenario
from fedmend_workbench.simulation.jobs import Job, JobResult, run_jobs_locally
from fedmend_workbench.simulation.results import summarize_runs
from fedmend_workbench.simulation.run_cache import RunCache
lazy from fedmend_workbench.simulation.cluster import run_jobs_on_cluster

TRUE_LABELS_ARM = "true labels"
"""The name of the reference runs. It contains a space, so no scenario's arm can have it."""


@dataclass(frozen=True)
class Sweep:
    """The jobs of a simulation, and the corpus that they run on."""

    corpus: Corpus
    jobs_by_arm: dict[str, list[Job]]
    """Each list has one job per seed."""
    setting: dict[str, Any]
    """The "setting" entry of the JSON summary."""

    @classmethod
    def from_scenario(
        cls, scenario: Scenario, corpus: Corpus, arms: Sequence[Arm], seed_count: int
    ) -> Self:
        """Create the jobs of `arms` for seeds 0 to `seed_count` - 1.

        Every instance and arm is built here, so any InvalidError is raised before training starts.
        """
        arms_by_name = {arm.name: arm for arm in arms} | {TRUE_LABELS_ARM: None}
        jobs_by_arm: dict[str, list[Job]] = {name: [] for name in arms_by_name}
        for seed in range(seed_count):
            instance = build_instance(scenario, corpus, seed)
            for name, arm in arms_by_name.items():
                jobs_by_arm[name].append(Job.from_instance(instance, arm))
        return cls(corpus, jobs_by_arm, _describe_setting(instance, arms))

    def run(
        self,
        run_cache: RunCache,
        process_count: int | None,
        scheduler_address: str | None,
        show_progress: bool = True,
    ) -> dict[str, Any]:
        """Run the jobs that `run_cache` lacks, and return the JSON summary of all jobs.

        They run on the Dask scheduler at `scheduler_address` if it is given, and otherwise in
        `process_count` local processes (None: one per core).
        """
        # Order the jobs by seed, and run those with equal keys only once.
        jobs_by_seed = zip(*self.jobs_by_arm.values(), strict=True)
        jobs_by_key = {job.key: job for jobs in jobs_by_seed for job in jobs}
        runs = {key: run for key in jobs_by_key if (run := run_cache.load_run(key))}
        if pending_jobs := [job for key, job in jobs_by_key.items() if key not in runs]:
            with _SweepProgress(self.jobs_by_arm, runs, is_quiet=not show_progress) as progress:
                for key, run in self._run_jobs(pending_jobs, process_count, scheduler_address):
                    run_cache.save_run(key, run)
                    runs[key] = run
                    progress.update_counts(runs)
        runs_by_arm = {
            name: [runs[job.key] for job in jobs] for name, jobs in self.jobs_by_arm.items()
        }
        clean_runs = runs_by_arm.pop(TRUE_LABELS_ARM)
        return {"setting": self.setting, **summarize_runs(clean_runs, runs_by_arm)}

    def _run_jobs(
        self, jobs: list[Job], process_count: int | None, scheduler_address: str | None
    ) -> Iterator[JobResult]:
        if scheduler_address is None:
            return run_jobs_locally(jobs, self.corpus, process_count)
        return run_jobs_on_cluster(scheduler_address, jobs, self.corpus)


def _describe_setting(instance: ScenarioInstance, arms: Sequence[Arm]) -> dict[str, Any]:
    """Return the values that all seeds have in common, with defaults resolved."""
    return {
        "sites": len(instance.sites),
        "unreliable_sites": len(instance.unreliable_sites),
        "rows": len(instance.true_labels),
        "test_rows": len(instance.test_set.labels),
        "classes": len(instance.base_study.classes),
        "class_names": list(instance.base_study.classes),
        "task": instance.base_study.task,
        "budget": instance.base_study.budget.total,
        "clean_learner": instance.build_study_spec(instance.scenario.arms[0]).learner,
        "methods": {
            arm.name: instance.build_study_spec(arm).model_dump(include={"selector", "learner"})
            for arm in arms
        },
    }


class _SweepProgress(Progress):
    """A progress bar for each arm or, without a terminal, a line for each finished run."""

    def __init__(
        self, jobs_by_arm: dict[str, list[Job]], finished_keys: Container[str], *, is_quiet: bool
    ) -> None:
        console = Console(stderr=True, quiet=is_quiet)
        columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn()
        super().__init__(*columns, TimeElapsedColumn(), console=console, transient=True)
        self.disable = is_quiet or not console.is_terminal
        self._jobs_by_task = {
            self.add_task(name, total=len(jobs)): jobs for name, jobs in jobs_by_arm.items()
        }
        self.update_counts(finished_keys)

    def update_counts(self, finished_keys: Container[str]) -> None:
        """Show how many of each arm's jobs have a key in `finished_keys`."""
        for task_id, jobs in self._jobs_by_task.items():
            self.update(task_id, completed=sum(job.key in finished_keys for job in jobs))
        if self.disable:
            finished_count = sum(task.completed for task in self.tasks)
            job_count = sum(map(len, self._jobs_by_task.values()))
            self.console.print(f"{finished_count} of {job_count} runs done")
