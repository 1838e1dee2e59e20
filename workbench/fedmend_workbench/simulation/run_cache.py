"""Finished runs on disk, each keyed by a digest of everything that it was computed from."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from fedmend.engine.components import StudyComponents
from fedmend.files import write_atomically
from fedmend_workbench.scenario.instance import ScenarioInstance
from fedmend_workbench.simulation.results import Run
from fedmend_workbench.simulation.source_digest import compute_code_digest


@dataclass(frozen=True)
class RunCache:
    """One JSON file per run in `directory`, which concurrent commands may share."""

    directory: Path

    def __post_init__(self) -> None:
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)

    def load_run(self, key: str) -> Run | None:
        """Return the run saved under `key`, or None if its file is missing or corrupt."""
        try:
            run: Run = json.loads(self._get_path(key).read_bytes())
        except FileNotFoundError, ValueError:
            return None
        return run

    def save_run(self, key: str, run: Run) -> None:
        """Write `run` under `key`, atomically."""
        with write_atomically(self._get_path(key)) as file:
            file.write(json.dumps(run).encode())

    def _get_path(self, key: str) -> Path:
        return self.directory / f"{key}.json"


def compute_run_key(instance: ScenarioInstance, components: StudyComponents) -> str:
    """Return a digest of `instance`, the study of `components`, and the code that runs it."""
    classes = type(components.selector), type(components.learner)
    class_names = [f"{cls.__module__}.{cls.__qualname__}" for cls in classes]
    spec = components.spec.model_dump(mode="json")
    inputs = instance.digest, spec, class_names, compute_code_digest(classes)
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:32]
