"""A study's computation and file I/O, on a dedicated thread so the event loop stays responsive."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from fedmend.arrays import Arrays
from fedmend.engine.components import StudyComponents
from fedmend.engine.state import State
from fedmend.engine.state_machine import Engine, StepResult
from fedmend.errors import ConflictError
from fedmend.models.card import describe_training
from fedmend.selection.base import Selection
from fedmend.study.tasks import Phase, Replies, StepPlan
from fedmend.user_code import ModelSource
from fedmend_server import clock
from fedmend_server.domain import lifecycle
from fedmend_server.domain.study import StageResult, Study
from fedmend_server.store.files import ArrayStore
from fedmend_server.store.situations import decode_situation, encode_situation

_RERUN_NOTE = "The last stage was run again, so the total ε of a site can exceed `epsilon`."
_EVIDENCE_KEYS = {"head_gradient": "excess_loss"}
"""The names in `Selector.needs` that have another key in `Situation.evidence`."""


@dataclass(frozen=True)
class PreparedStep:
    """The result of a step, with its arrays written to disk and ready to be committed."""

    state: State
    files: dict[str, str]
    """The file name of each array group in `state`."""
    stage_result: StageResult | None


def get_row_counts(state: State) -> dict[str, int]:
    """Return the training rows that each site reported in the stage of `state`."""
    return dict(zip(state.sites, map(round, state.groups["census"]["rows"].tolist()), strict=True))


class StudyExecutor:
    """Runs the engine for one study.

    Call the methods that take a study only through `run_on_thread`, unless they are thread-safe.
    """

    def __init__(self, array_store: ArrayStore, models: Mapping[str, ModelSource]) -> None:
        self.array_store = array_store
        self.round_count = 0
        """The number of training rounds per stage. Zero until the first step is planned."""
        self._models = models
        self._thread = ThreadPoolExecutor(1, "study")
        self._components: StudyComponents | None = None
        self._arrays_by_file: dict[str, Arrays] = {}
        self._owned_files: set[str] = set()

    async def run_on_thread[T](self, function: Callable[..., T], *arguments: object) -> T:
        """Call `function` with `arguments` on the study's thread, after all earlier calls."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    def schedule_on_thread(self, function: Callable[[], None]) -> None:
        """Queue `function` on the study's thread, after all earlier calls, without waiting."""
        self._thread.submit(function)

    def close(self) -> None:
        """Cancel queued calls, stop the thread and release the cached arrays."""
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._components, self._arrays_by_file = None, {}

    def plan_step(self, study: Study) -> StepPlan:
        """Return the task and sites of the current step, which must be one that needs replies."""
        plan = self._create_engine(study).plan_step(self._load_state(study), study.joined_sites)
        assert plan is not None
        return plan

    def plan_next_round(self, study: Study, result: StepResult) -> StepPlan | None:
        """Return the plan that follows the uncommitted `result`, if both steps are of training."""
        if not study.state.phase is result.state.phase is Phase.TRAIN:
            return None
        return self._create_engine(study).plan_step(result.state, study.joined_sites)

    def apply_replies(self, study: Study, replies: Sequence[Replies]) -> StepResult:
        """Compute the next state of `study` from `replies`."""
        state = self._load_state(study)
        return self._create_engine(study).apply_replies(state, replies, study.ledger)

    def write_step(self, study: Study, result: StepResult) -> PreparedStep:
        """Write the array groups of `study` that `result` has changed."""
        self.prune_files(study)  # Includes the files of a failed attempt, in case the disk is full.
        state = self._load_state(study)
        files = {}
        for group, arrays in result.state.groups.items():
            is_unchanged = arrays is state.groups.get(group)
            files[group] = study.files[group] if is_unchanged else self._write_arrays(arrays)
            self._arrays_by_file[files[group]] = arrays
        return PreparedStep(result.state, files, self._build_stage_result(study, result))

    def prune_files(self, study: Study) -> None:
        """Delete this study's files that the committed `study` does not reference."""
        referenced_files = study.get_file_names()
        self.array_store.remove_files(self._owned_files - referenced_files)
        self._owned_files = referenced_files

    def export_model(self, study: Study) -> bytes:
        """Return the latest trained model of `study` as a safetensors file. Thread-safe."""
        if study.spec.model.kind == "given":
            raise ConflictError(
                f'{study.name} has no model to export: with model.kind = "given", each site '
                "supplies its own predictions"
            )
        files = lifecycle.get_persistent_files(study)
        groups = {group: self.array_store.read_arrays(name) for group, name in files.items()}
        engine = Engine(self._create_components(study), study.seed)
        model = engine.export_model(replace(study.state, groups=groups))
        is_assessed = study.results and study.state.phase is not Phase.ASSESS
        training = describe_training(
            model.spec,
            study.results[-1].metrics if is_assessed else None,
            _RERUN_NOTE if study.rerun_count and study.spec.privacy.adds_noise else None,
        )
        return replace(model, training=training).to_bytes()

    def replay_selection(self, study: Study, result: StageResult) -> Selection:
        """Run the selector again on the stored situation of `result`. Thread-safe.

        Raises ConflictError if the selector needs evidence that was not collected or not stored.
        """
        assert result.situation_file
        situation = decode_situation(self.array_store.read_arrays(result.situation_file))
        if not situation.sites:
            return Selection(())
        components = self._create_components(study)
        if missing_names := [
            name
            for name in components.get_measure_names(result.stage)
            if _EVIDENCE_KEYS.get(name, name) not in situation.evidence
        ]:
            raise ConflictError(
                f"stage {result.stage} of {study.name} cannot be replayed: an earlier version of "
                f"the selector {study.spec.selector!r} decided it, and this version needs evidence "
                f"that was not collected ({', '.join(missing_names)}); the stored decision is "
                "unchanged, and `fedmend grant why` shows it without --replay"
            )
        has_sketches = situation.sketch_summary or "sketches" in situation.evidence
        if components.has_probes(result.stage) and not has_sketches:
            raise ConflictError(
                f"stage {result.stage} of {study.name} cannot be replayed: the selector "
                f"{study.spec.selector!r} needs sketches, which are not stored, and its "
                "`summarize_sketches` gave nothing to store instead; `fedmend grant why` shows "
                "the stored decision without --replay"
            )
        return components.selector.select(situation)

    def _create_components(self, study: Study) -> StudyComponents:
        return StudyComponents.from_spec(study.spec, models=self._models)

    def _create_engine(self, study: Study) -> Engine:
        components = self._components = self._components or self._create_components(study)
        architecture_file = study.files.get("architecture")
        architecture = self._read_arrays(architecture_file) if architecture_file else {}
        self.round_count = components.resolve_model(architecture).learner.round_count
        if study.test_file is None:
            return Engine(components, study.seed)
        test_set = self._read_arrays(study.test_file)
        rows = test_set["features"], test_set["labels"]
        return Engine(components, study.seed, rows, test_set.get("patients"))

    def _load_state(self, study: Study) -> State:
        """Return `study.state` with its array groups, and evict unreferenced cached arrays."""
        referenced_files = study.get_file_names()
        self._arrays_by_file = {
            name: arrays
            for name, arrays in self._arrays_by_file.items()
            if name in referenced_files
        }
        groups = {group: self._read_arrays(name) for group, name in study.files.items()}
        return replace(study.state, groups=groups)

    def _read_arrays(self, file_name: str) -> Arrays:
        if file_name not in self._arrays_by_file:
            self._arrays_by_file[file_name] = self.array_store.read_arrays(file_name)
        return self._arrays_by_file[file_name]

    def _write_arrays(self, arrays: Arrays) -> str:
        file_name = self.array_store.write_arrays(arrays)
        self._owned_files.add(file_name)
        return file_name

    def _build_stage_result(self, study: Study, result: StepResult) -> StageResult | None:
        if study.state.phase is not Phase.ASSESS:
            return None
        stage, situation_file = study.state.stage, None
        if result.situation:
            selector = self._create_engine(study).components.selector
            situation_file = self._write_arrays(encode_situation(result.situation, selector))
        return StageResult(
            stage=stage,
            at=clock.now(),
            spent=sum(grant.reviewed for grant in study.ledger.grants if grant.stage < stage),
            metrics=result.metrics,
            selection=result.selection,
            situation_file=situation_file,
            errors=result.errors,
            row_counts=get_row_counts(result.state) if result.errors else None,
        )
