"""Read a dataset of images or volumes from class directories or a manifest."""

import functools
import hashlib
import math
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from fedmend.arrays import Array, Floats
from fedmend.data import limits
from fedmend.data.dataset import DIGEST_BYTES, Dataset, RowView, hash_sample
from fedmend.data.images.cache import NO_PATIENT, CacheBatch, CacheEntry, FeatureCache, open_cache
from fedmend.data.images.formats import EncodedImages, ResizedImages, SampleFormat
from fedmend.data.images.listing import ListedSample, compute_file_stamp, list_samples
from fedmend.data.images.pixels import DecodedSample
from fedmend.data.load_context import LoadContext, format_list
from fedmend.data.patients import normalize_patient_id
from fedmend.errors import InvalidError
from fedmend.progress import ProgressReporter
lazy from fedmend.data.volumes.format import EncodedVolumes

_MAX_DECODE_THREADS = 4
_MIN_THREADED_DECODE_SECONDS = 0.0005
"""Images that decode faster than this are bound by the GIL, so they are decoded serially."""
_MAX_DARK_LEVEL = 1 / 16
"""An image with no higher level is reported as nearly black: 12-bit data stored in 16 bits."""
_UNREADABLE_DIGEST = bytes(DIGEST_BYTES)
_UNDECODED_ENTRY: CacheEntry = _UNREADABLE_DIGEST, NO_PATIENT
_PLACEHOLDER_PATIENT_IDS = frozenset(("", "anon", "anonymous", "anonymized", "unknown", "removed"))


def read_sample_files(context: LoadContext) -> Dataset:
    """Read the samples of `context.source`, reusing cached features of unchanged files."""
    data_spec, sample_format = context.spec.data, _select_format(context)
    if not (listing := list_samples(context)):
        raise InvalidError(f"contains no {data_spec.kind}")
    feature_bytes = 4 * len(listing) * math.prod(data_spec.input_shape)
    limits.check_limit(feature_bytes, limits.MAX_FEATURE_BYTES, "bytes of features")
    stamps = [compute_file_stamp(sample.path) for sample in listing]
    decoder = _SampleDecoder(sample_format, listing)
    features = _load_features(context, decoder, stamps)
    digests = [digest for digest, _ in decoder.entries]

    def render_row(row_index: int) -> RowView:
        path = listing[row_index].path
        try:
            if compute_file_stamp(path) != stamps[row_index]:
                current_digest = hash_sample(sample_format.read_sample(path).pixels)
                if current_digest != digests[row_index]:
                    raise InvalidError("changed since it was read; start again")
            return sample_format.render_sample(path)
        except InvalidError as error:
            raise InvalidError(f"{listing[row_index].location}: {error}") from None

    @functools.cache
    def compute_former_digest(row_index: int) -> str | None:
        with suppress(InvalidError):
            return sample_format.compute_former_digest(listing[row_index].path)
        return None

    labels = context.make_unknown_labels(len(listing))
    if context.labelled:
        labels[:] = [sample.label for sample in listing]
    ids = _assign_ids(context, listing, digests)
    patients: list[str] | None = [sample.patient for sample in listing]
    is_manifest = listing[0].row_number > 0
    if not (is_manifest and context.group):
        patients = _group_by_file_patient(context, listing, decoder.entries, ids)
    return Dataset(
        ids,
        features,
        labels,
        render_row,
        np.frombuffer(b"".join(digests), np.uint8).reshape(-1, DIGEST_BYTES),
        patients,
        compute_former_digest,
        source_rows=np.array([sample.row_number for sample in listing]) if is_manifest else None,
    )


def _select_format(context: LoadContext) -> SampleFormat:
    if context.spec.data.kind == "volumes":
        return EncodedVolumes(context)
    return EncodedImages(context) if context.spec.data.encoder else ResizedImages(context)


def _group_by_file_patient(
    context: LoadContext, listing: list[ListedSample], entries: list[CacheEntry], ids: list[str]
) -> list[str] | None:
    """Return the patient keys of DICOM files. By default, any other image is its own patient."""
    if context.group == "" or context.problems:
        return None
    keys = [key for _, key in entries]
    if context.group:
        context.problems.add_rows(
            "missing patient ids",
            [index for index, key in enumerate(keys) if key == NO_PATIENT],
            lambda index: (
                f"{listing[index].location}: no DICOM patient id; list the images in a manifest "
                f"with the column {context.group!r}"
            ),
        )
    elif len(set(keys)) == 1:
        if keys[0] != NO_PATIENT and len(keys) > 1:
            context.notes.append("all images have the same DICOM patient id, so it is ignored")
        return None
    return [
        sample if key == NO_PATIENT else key.hex() for key, sample in zip(keys, ids, strict=True)
    ]


@functools.lru_cache(maxsize=16)
def _hash_patient(text: str) -> bytes:
    patient = normalize_patient_id(text)
    if patient in _PLACEHOLDER_PATIENT_IDS:
        return NO_PATIENT
    return hashlib.sha256(patient.encode()).digest()[:DIGEST_BYTES]


def _load_features(context: LoadContext, decoder: _SampleDecoder, stamps: list[bytes]) -> Floats:
    """Fill `decoder.entries` and return the features; none if validating, or on problems."""
    input_shape = context.spec.data.input_shape
    if context.validate_only or context.problems:
        _validate_samples(context, decoder)
    else:
        with open_cache(context.cache_directory, decoder.format.cache_key, input_shape) as cache:
            decoder.entries = [cache.get_entry(stamp) or _UNDECODED_ENTRY for stamp in stamps]
            if not cache.is_current(stamps):
                cache.write_generation(_iterate_cache_batches(context, decoder, cache, stamps))
            if not context.problems:
                return cache.finalize_generation()
    return np.empty((0, *input_shape), np.float32)


def _validate_samples(context: LoadContext, decoder: _SampleDecoder) -> None:
    """Decode every sample to record its digest or its error, and note what is suspicious."""
    indices_by_finding = defaultdict(list)
    for row_indices in decoder.iterate_batch_indices():
        for index, findings in decoder.decode_batch(row_indices, _list_findings).items():
            for finding in findings:
                indices_by_finding[finding].append(index)
    context.notes.extend(
        f"{len(indices):,} {context.spec.data.kind} {predicate}, "
        f"such as {decoder.listing[indices[0]].location}{cause}"
        for (predicate, cause), indices in indices_by_finding.items()
    )


def _list_findings(sample: DecodedSample) -> list[tuple[str, str]]:
    """Return the predicate and the cause of each note that applies to `sample`."""
    findings = [(warning, "") for warning in sample.warnings]
    white_level = 255 if sample.pixels.dtype == np.uint8 else 1
    if sample.pixels.max() <= _MAX_DARK_LEVEL * white_level:
        findings.append(("are nearly black", f": {sample.level_cause}"))
    elif sample.pixels.min() >= (1 - _MAX_DARK_LEVEL) * white_level:
        findings.append(("are nearly white", f": {sample.level_cause}"))
    return findings


class _SampleDecoder:
    """Decodes a listing's samples in batches and records their pixel digests."""

    def __init__(self, sample_format: SampleFormat, listing: list[ListedSample]) -> None:
        self.format, self.listing = sample_format, listing
        self.entries = [_UNDECODED_ENTRY] * len(listing)

    def iterate_batch_indices(self) -> Iterator[range]:
        """Yield the row indices of each batch, and report progress."""
        row_indices, batch_size = range(len(self.listing)), self.format.batch_size
        progress = ProgressReporter(self.format.data_spec.kind, len(row_indices))
        for start in row_indices[::batch_size]:
            yield (batch := row_indices[start : start + batch_size])
            progress.advance(len(batch))

    def decode_batch[T](
        self, row_indices: Sequence[int], convert: Callable[[DecodedSample], T]
    ) -> dict[int, T]:
        """Return `convert` of each sample by index. Unreadable samples are reported instead."""

        def decode_sample(row_index: int) -> T | InvalidError:
            try:
                sample = self.format.read_sample(self.listing[row_index].path)
            except InvalidError as error:
                return InvalidError(f"{self.listing[row_index].location}: {error}")
            self.entries[row_index] = hash_sample(sample.pixels), _hash_patient(sample.patient)
            return convert(sample)

        # The first two samples are timed to decide whether threads would help.
        start_time = time.thread_time()
        results = list(map(decode_sample, row_indices[:2]))
        if time.thread_time() - start_time > 2 * _MIN_THREADED_DECODE_SECONDS:
            with ThreadPoolExecutor(min(_MAX_DECODE_THREADS, os.cpu_count() or 1)) as executor:
                results += executor.map(decode_sample, row_indices[2:])
        else:
            results += map(decode_sample, row_indices[2:])
        converted = {}
        for row_index, result in zip(row_indices, results, strict=True):
            if isinstance(result, InvalidError):
                kind = f"unreadable {self.format.data_spec.kind}"
                self.format.context.problems.add_message(kind, str(result))
            else:
                converted[row_index] = result
        return converted


def _iterate_cache_batches(
    context: LoadContext, decoder: _SampleDecoder, cache: FeatureCache, stamps: list[bytes]
) -> Iterator[CacheBatch]:
    """Yield batches until a problem is found, then only validate the remaining samples."""

    def compute_features(inputs: dict[int, Array], row_indices: list[int]) -> Floats:
        return decoder.format.compute_features([inputs[index] for index in row_indices])

    for row_indices in decoder.iterate_batch_indices():
        inputs = decoder.decode_batch(
            [index for index in row_indices if decoder.entries[index] is _UNDECODED_ENTRY],
            lambda sample: decoder.format.prepare_input(sample.pixels),
        )
        if context.problems:
            continue
        entries = decoder.entries[row_indices.start : row_indices.stop]
        digests = [digest for digest, _ in entries]
        compute_batch = functools.partial(compute_features, inputs)
        features = cache.build_batch(row_indices.start, digests, compute_batch)
        yield stamps[row_indices.start : row_indices.stop], entries, features


def _assign_ids(
    context: LoadContext, listing: list[ListedSample], digests: list[bytes]
) -> list[str]:
    """Return each image's id, and report duplicate images.

    A name that occurs in several class directories gets a suffix from the image's pixel digest,
    so the id is unchanged when the image moves to another class.
    """
    ids = [sample.name for sample in listing]
    name_counts = Counter(ids)
    indices_by_digest = defaultdict(list)
    for row_index, name in enumerate(ids):
        if (digest := digests[row_index]) == _UNREADABLE_DIGEST:
            continue
        indices_by_digest[digest].append(row_index)
        if name_counts[name] > 1:
            ids[row_index] = f"{name}~{digest[:4].hex()}"

    def format_locations(row_indices: list[int]) -> str:
        return format_list([listing[index].location for index in row_indices])

    duplicate_groups = [indices for indices in indices_by_digest.values() if len(indices) > 1]
    for row_indices in duplicate_groups:
        if len({ids[index] for index in row_indices}) < len(row_indices):
            context.problems.add_message(
                "duplicate images", f"duplicate image and name: {format_locations(row_indices)}"
            )
    if duplicate_groups:
        context.notes.append(
            f"{len(duplicate_groups):,} {context.spec.data.kind} occur more than once, "
            f"such as {format_locations(duplicate_groups[0])}"
        )
    return ids
