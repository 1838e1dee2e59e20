"""Load a site's samples from any supported format into the form that a study declares.

Readers are imported lazily, so an agent imports only the libraries that its format needs.
"""

import hashlib
import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

from fedmend.data.dataset import Dataset
from fedmend.data.load_context import DataError, LoadContext, ProblemCollector
from fedmend.data.mapping import SiteMapping
from fedmend.data.report import SourceReport
from fedmend.errors import InvalidError
from fedmend.models.encoders.store import EncoderStore
from fedmend.study.spec import StudySpec
from fedmend.user_code import get_script_path
lazy from fedmend.data import tables
lazy from fedmend.data.arrays import npz, torch_dataset
lazy from fedmend.data.images import listing, reader

__all__ = [
    "DataError",
    "Dataset",
    "SiteMapping",
    "SourceReport",
    "fingerprint_source",
    "inspect_dataset",
    "inspect_source",
    "load_dataset",
]


def load_dataset(
    spec: StudySpec,
    source: Path,
    *,
    cache_directory: Path | None = None,
    labelled: bool = True,
    is_test_set: bool = False,
    mapping: SiteMapping | None = None,
    encoders: EncoderStore | None = None,
) -> Dataset:
    """Load every sample of `source`.

    Args:
        spec: The study that declares the classes and the form of a sample.
        source: A file, a directory of images, volumes or Parquet files, or `FILE.py:FUNCTION`.
        cache_directory: Holds encoded samples between calls, and features too large for memory.
            If None, temporary files are used.
        labelled: If False, labels and patient ids are not read, and all rows are `UNLABELLED`.
        is_test_set: If True, patient ids are not read, and MedMNIST's test split is.
        mapping: The site's own column names, codes and units.
        encoders: Where the study's encoder or backbone is found. If None, it may be fetched.

    Raises:
        DataError: Lists the problems found in `source`.
    """
    mapping = mapping or SiteMapping()
    context = LoadContext(
        spec,
        source,
        cache_directory,
        labelled,
        is_test_set=is_test_set,
        mapping=mapping,
        encoders=encoders or EncoderStore(),
    )
    dataset = _read_source(context)
    if dataset is None or context.problems:
        raise DataError(source, context.problems.format_lines())
    return dataset


def inspect_dataset(
    spec: StudySpec, source: Path, *, mapping: SiteMapping | None = None
) -> tuple[SourceReport, Dataset | None]:
    """Validate `source` against `spec`, without running an encoder or caching any sample.

    Returns:
        The report and, unless it has problems, the dataset that `load_dataset` would return, except
        that its `features` omit images, volumes and text.
    """
    context = LoadContext(spec, source, validate_only=True, mapping=mapping or SiteMapping())
    dataset = _read_source(context)
    return SourceReport.from_dataset(context, dataset), None if context.problems else dataset


def inspect_source(
    spec: StudySpec, source: Path, *, mapping: SiteMapping | None = None
) -> SourceReport:
    """Return the report of `inspect_dataset`."""
    return inspect_dataset(spec, source, mapping=mapping)[0]


def fingerprint_source(spec: StudySpec, source: Path, *, mapping: SiteMapping | None = None) -> str:
    """Return a hash that changes with `mapping` or any file of `source`. No sample is read."""
    context = LoadContext(spec, source, mapping=mapping or SiteMapping())
    paths = [os.fspath((get_script_path(source) or source).absolute())]
    with context.record_failure():
        if spec.data.has_sample_files and not get_script_path(source):
            paths += [sample.path for sample in listing.list_samples(context)]
        elif source.is_dir():
            paths += sorted(map(os.fspath, source.absolute().rglob("*")))
    stamps = b"".join(map(listing.compute_file_stamp, paths))
    return hashlib.sha256(stamps + context.mapping.model_dump_json().encode()).hexdigest()


def _make_unconverted_digests(
    context: LoadContext, dataset: Dataset
) -> Callable[[int], str | None]:
    """Return a function for each row's digest without the mapping's `units` and `missing`.

    Corrections made before the site added those keys therefore still apply.
    """

    @cache
    def read_unconverted() -> Dataset | None:
        mapping = context.mapping.model_copy(update={"units": {}, "missing": {}})
        return _read_source(
            replace(context, mapping=mapping, problems=ProblemCollector(), validate_only=True)
        )

    def compute_digest(row_index: int) -> str | None:
        former = read_unconverted()
        if not former or (index := former.row_index_by_id.get(dataset.ids[row_index])) is None:
            return None
        return former.compute_row_digest(index)

    return compute_digest


def _read_source(context: LoadContext) -> Dataset | None:
    """Run the source's reader. Return None if it failed; `context.problems` has the cause."""
    for message in context.mapping.find_problems(context.spec):
        context.problems.add_message("mapping errors", message)
    if context.problems:
        return None
    with context.record_failure():
        if get_script_path(context.source):
            dataset = torch_dataset.read_torch_dataset(context)
        elif context.spec.data.kind == "arrays":
            dataset = npz.read_npz(context)
        elif context.spec.data.kind == "table":
            dataset = tables.read_table(context)
        else:
            dataset = reader.read_sample_files(context)
        if not len(dataset) and not context.problems:
            raise InvalidError("contains no samples")
        if context.spec.data.kind == "table" and (context.mapping.units or context.mapping.missing):
            compute_digest = _make_unconverted_digests(context, dataset)
            dataset = replace(dataset, compute_former_digest=compute_digest)
        return replace(dataset, has_positional_ids=context.has_positional_ids)
    return None
