"""A study's data at the site, and the checks that it must pass before any work is done on it."""

import secrets
from dataclasses import dataclass, replace
from functools import cached_property

from fedmend.arrays import Array, Bools, Floats
from fedmend.data import Dataset, fingerprint_source
from fedmend.study.spec import StudySpec
from fedmend.user_code import get_script_path
from fedmend.v1.site_pb2 import Refusal
from fedmend_agent.labels.source_changes import SourceChange
from fedmend_agent.site_directory import SiteDirectory
from fedmend_agent.store import Store
from fedmend_agent.work import row_hashes
from fedmend_agent.work.given_predictions import load_site_predictions
from fedmend_agent.work.refusal import RefusalError, refuse_on_error
lazy from fedmend.data.images.listing import compute_file_stamp


@dataclass(frozen=True)
class StudyData:
    """The `dataset` of `spec`, with source labels. `fingerprint` is that of its files."""

    spec: StudySpec
    dataset: Dataset
    fingerprint: str = ""
    predictions: Floats | None = None
    """(rows, classes) probabilities, if the study takes the site's own."""
    prediction_stamp: bytes = b""
    """Changes whenever the source of `predictions` may have, whether or not they did."""

    @cached_property
    def holdout_mask(self) -> Bools:
        return row_hashes.get_holdout_mask(self.spec, self.dataset)

    @cached_property
    def row_keys(self) -> Array:
        return row_hashes.compute_row_keys(self.dataset)

    @property
    def training_row_count(self) -> int:
        return int((~self.holdout_mask).sum())


def load_study_data(
    site_directory: SiteDirectory, store: Store, spec: StudySpec, cached: StudyData | None = None
) -> StudyData:
    """Return the site's data for `spec`, which is `cached` unless its files have changed.

    Raises RefusalError if the data is invalid, or has lost too many rows or corrections.
    """
    with refuse_on_error(Refusal.DATA):
        fingerprint = fingerprint_source(
            spec,
            site_directory.get_data_path(spec.name),
            mapping=site_directory.get_mapping(spec.name),
        )
        if not cached or cached.fingerprint != fingerprint:
            cached = StudyData(spec, site_directory.load_dataset(spec), fingerprint)
        data_path = site_directory.get_data_path(spec.name)
        predictions = load_site_predictions(site_directory, spec, cached.dataset, data_path)
        if predictions is not None:  # They are read for every stage, as the site may replace them.
            stamp = fingerprint.encode() + _stamp_prediction_source(site_directory, spec)
            cached = replace(cached, predictions=predictions, prediction_stamp=stamp)
    change = SourceChange.from_dataset(store, spec, cached.dataset)
    check_source_change(change)
    change.record_data(store)
    return cached


def _stamp_prediction_source(site_directory: SiteDirectory, spec: StudySpec) -> bytes:
    if not (location := site_directory.load_config().predictions.get(spec.name)):
        return b""
    path = site_directory.resolve_path(location)
    # A function can read anything, so each call counts as a change.
    return secrets.token_bytes(16) if get_script_path(path) else compute_file_stamp(str(path))


def check_source_change(change: SourceChange) -> None:
    """Raise a RefusalError that holds the study if `change` needs the site's acceptance."""
    if change.needs_acceptance:
        raise RefusalError(
            Refusal.DATA_SHRANK if change.has_shrunk else Refusal.CORRECTIONS_UNMATCHED,
            f"{change.describe_losses()}; the study waits until the data is restored, or you run "
            f"`client_agent accept {change.study_name}`",
        )
