"""Detection and removal of the sketches that format version 1 stored with each selection."""

import asyncio
from collections.abc import Iterable

from fedmend.engine.registry import get_selector_class
from fedmend.errors import InvalidError
from fedmend.selection.base import Selector
from fedmend.study.spec import StudySpec
from fedmend_server.domain import lifecycle
from fedmend_server.domain.study import Study
from fedmend_server.errors import StorageError
from fedmend_server.store.files import ArrayStore
from fedmend_server.store.situations import RAW_SKETCHES_KEY, decode_situation, encode_situation
from fedmend_server.studies.runner import StudyRunner


class RawEvidence:
    """The stored situations of `studies` that contain sketches. New situations never do."""

    def __init__(self, array_store: ArrayStore, studies: Iterable[Study]) -> None:
        """Read the header of every situation file. This blocks."""
        self.files_by_study: dict[str, dict[int, str]] = {}
        """By study name and stage, the files that have yet to be deleted."""
        self._array_store = array_store
        self._lock = asyncio.Lock()
        for study in studies:
            for result in study.results:
                name = result.situation_file
                if name and array_store.has_array(name, RAW_SKETCHES_KEY):
                    self.files_by_study.setdefault(study.name, {})[result.stage] = name

    def rename_study(self, old_name: str, new_name: str) -> None:
        """List the files of the study `old_name`, if it has any, under `new_name`."""
        if raw_files := self.files_by_study.pop(old_name, None):
            self.files_by_study[new_name] = raw_files

    async def purge_study(self, runner: StudyRunner, actor: str) -> int:
        """Replace the sketches of the study of `runner` by summaries. Return the stage count.

        A failed call can be repeated. After a crash, startup deletes the unreferenced files.
        """
        async with self._lock:
            if not (raw_files := self.files_by_study.get(runner.study.name)):
                return 0
            await runner.reload_if_uncertain()
            new_files = await asyncio.to_thread(self._write_copies, runner.study, raw_files)
            await runner.apply_rule(
                lambda study: lifecycle.replace_situation_files(study, actor, new_files)
            )
            try:
                await asyncio.to_thread(self._array_store.remove_files, raw_files.values())
            except OSError as error:
                raise StorageError(f"cannot delete {error.filename}: {error.strerror}") from error
            del self.files_by_study[runner.study.name]
            return len(raw_files)

    def _write_copies(self, study: Study, raw_files: dict[int, str]) -> dict[int, str]:
        """Copy each of `raw_files` that `study` references, without sketches. Return the names."""
        store, selector = self._array_store, _create_selector(study.spec)
        referenced_files = study.get_file_names()
        return {
            stage: store.write_arrays(
                encode_situation(decode_situation(store.read_arrays(name)), selector)
            )
            for stage, name in raw_files.items()
            if name in referenced_files
        }


def _create_selector(spec: StudySpec) -> Selector | None:
    """Return the selector of `spec`, or None if it is a plug-in that is no longer installed."""
    try:
        selector_class = get_selector_class(spec.selector)
    except InvalidError:
        return None
    keys = selector_class.Options.get_keys() & spec.options.keys()
    options = selector_class.Options.from_dict({key: spec.options[key] for key in keys}, "options")
    return selector_class(options)
