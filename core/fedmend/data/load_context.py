"""The state of one load of one source: its options, and the problems found so far."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fedmend.arrays import Bools, Floats, Ints
from fedmend.data import limits
from fedmend.data.dataset import UNLABELLED
from fedmend.data.ids import restore_integers
from fedmend.data.mapping import SiteMapping
from fedmend.data.names import DEFAULT_MISSING_MARKERS, NameIndex, suggest_names
from fedmend.data.patients import normalize_patient_id
from fedmend.errors import FedmendError, InvalidError
from fedmend.models.encoders.store import EncoderStore
from fedmend.study.spec import StudySpec
lazy from fedmend.data.images import backbone
lazy from fedmend.models.encoders import loading

MAX_EXAMPLES = 20
"""The maximum number of problems reported per kind, and of names listed in one message."""

_ROUNDED_INTEGER = re.compile(r"\d{15}0+")

LocationFormatter = Callable[[int], str]
"""Maps a row index to the sample's location in its source, such as "row 12"."""
_POSITIONAL_IDS_NOTE = (
    "samples have no ids and are identified by position: if rows are inserted, removed or "
    "sorted, corrections to those that moved are not applied"
)


class DataError(InvalidError):
    """A source has `problems`. The message quotes cells and file names: keep it at the site."""

    def __init__(self, source: Path, problems: list[str]) -> None:
        super().__init__("\n".join(f"{source}: {problem}" for problem in problems))
        self.problems = problems


def quote_text(text: str) -> str:
    """Return the `repr` of `text`, truncated to 60 characters."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def format_list(names: Sequence[str]) -> str:
    """Join the first `MAX_EXAMPLES` of `names` with commas."""
    return ", ".join(names[:MAX_EXAMPLES]) + (", ..." if len(names) > MAX_EXAMPLES else "")


def _format_key(key: str) -> str:
    """Return `key` as one part of a dotted TOML key."""
    return key if re.fullmatch(r"[\w-]+", key, re.ASCII) else json.dumps(key, ensure_ascii=False)


class ProblemCollector:
    """Keeps `MAX_EXAMPLES` messages per kind, so that a frequent problem hides no other."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._examples: defaultdict[str, list[str]] = defaultdict(list)

    def __bool__(self) -> bool:
        return bool(self._examples)

    def add_message(self, kind: str, message: str) -> None:
        """Record one problem. `kind` is a plural noun phrase, such as "duplicate ids"."""
        self.add_rows(kind, [0], lambda _: message)

    def add_rows(
        self, kind: str, row_indices: Sequence[int] | Ints, format_message: Callable[[int], str]
    ) -> None:
        """Record a problem for each of `row_indices`. `format_message` runs only for those kept."""
        for row_index in row_indices[: max(0, MAX_EXAMPLES - self._counts[kind])]:
            self._examples[kind].append(format_message(int(row_index)))
        self._counts[kind] += len(row_indices)

    def format_lines(self) -> list[str]:
        """Return the messages grouped by kind, each group followed by the number omitted."""
        lines = []
        for kind, examples in self._examples.items():
            lines += examples
            if omitted_count := self._counts[kind] - len(examples):
                lines.append(f"and {omitted_count:,} more {kind}")
        return lines


@dataclass(frozen=True)
class LoadContext:
    """The arguments of one load, and the problems and notes that its reader records."""

    spec: StudySpec
    source: Path
    cache_directory: Path | None = None
    labelled: bool = True
    validate_only: bool = False
    """If true, only problems and digests are needed, so readers may omit encoded features."""
    is_test_set: bool = False
    mapping: SiteMapping = field(default_factory=SiteMapping)
    encoders: EncoderStore = field(default_factory=EncoderStore)
    problems: ProblemCollector = field(default_factory=ProblemCollector)
    notes: list[str] = field(default_factory=list)
    """Warnings that do not fail the load."""
    unused_columns: dict[str, list[str]] = field(default_factory=dict)
    """The leading cells of a sheet's other columns, if `seeks_patient_column`."""

    @property
    def has_positional_ids(self) -> bool:
        """Whether the reader has called `make_positional_ids`."""
        return _POSITIONAL_IDS_NOTE in self.notes

    @property
    def group(self) -> str | None:
        """The site's name for `data.group`, or "" if this load reads no patient ids."""
        group = self.spec.data.group if self.labelled and not self.is_test_set else ""
        return group and self.mapping.get_column(group)

    @cached_property
    def label_shape(self) -> tuple[int, ...]:
        """The shape of one sample's label: empty unless the study is multi-label."""
        return self.spec.label_task.label_shape

    def make_unknown_labels(self, row_count: int) -> Ints:
        """Return `row_count` labels whose entries are all `UNLABELLED`."""
        return np.full((row_count, *self.label_shape), UNLABELLED)

    @cached_property
    def class_index(self) -> NameIndex:
        """Maps the site's text for a class to its index."""
        return NameIndex(self.spec.classes, self.mapping.classes)

    def get_missing_markers(self, name: str) -> list[str]:
        """Return the study's and the site's codes for no value in the study's column `name`."""
        column_markers = (self.spec.data.missing_by_column or {}).get(name, ())
        return [*self.spec.data.missing, *column_markers, *self.mapping.missing.get(name, ())]

    def suggest_mapping(self, keys: Sequence[str], value_by_name: Mapping[str, str]) -> None:
        """Note the entries that the table at `keys` of the site's mapping may need."""
        for name, value in value_by_name.items():
            path = ".".join(map(_format_key, [*keys, name]))
            table = _format_key(self.spec.name)
            entry = f"{path} = {json.dumps(value, ensure_ascii=False)}"
            note = f"if it is right, add to [mapping.{table}] in site.toml: {entry}"
            if note not in self.notes:
                self.notes.append(note)

    def suggest_codes(
        self, keys: Sequence[str], names: Sequence[str], unknown_texts: Sequence[str]
    ) -> None:
        """Suggest which of the classes or categories `names` each of `unknown_texts` stands for."""
        texts = list(filter(None, unknown_texts))
        if not 0 < len(texts) <= MAX_EXAMPLES:
            return
        if len(texts) == len(names) and all(map(str.isdecimal, texts)):
            codes = suggest_names(names, texts)
            if len(codes) < len(names):
                codes = dict(zip(names, sorted(texts, key=int), strict=True))
        else:
            codes = suggest_names(names, texts)
        self.suggest_mapping(keys, codes)

    @property
    def seeks_patient_column(self) -> bool:
        """Whether the report will suggest a column for `data.group`."""
        return self.validate_only and self.group is None

    @contextmanager
    def record_failure(self) -> Iterator[None]:
        """Suppress a FedmendError or OSError, and append it to the problems already recorded."""
        try:
            yield
        except FedmendError as error:
            self.problems.add_message("failures", str(error))
        except OSError as error:
            is_other_file = (
                error.filename and Path(error.filename).absolute() != self.source.absolute()
            )
            cause = str(error) if is_other_file else error.strerror or str(error)
            self.problems.add_message("failures", cause)

    def resolve_labels(
        self, label_texts: Sequence[str], codes: Ints, format_location: LocationFormatter
    ) -> Ints:
        """Return each row's class index, where row i has the label `label_texts[codes[i]]`.

        A label that matches no class is reported as a problem and becomes `UNLABELLED`.
        """
        class_indices = [self.class_index.find_index(text) for text in label_texts]
        label_by_code = [UNLABELLED if index is None else index for index in class_indices]
        labels = np.array(label_by_code, np.int64)[codes]

        def format_message(row_index: int) -> str:
            text = label_texts[codes[row_index]]
            cause = f"unknown class {quote_text(text)}" if text else "no label"
            class_list = format_list(self.spec.classes)
            return f"{format_location(row_index)}: {cause}; the classes are {class_list}"

        unknown_indices = np.flatnonzero(labels == UNLABELLED)
        self.problems.add_rows("unknown labels", unknown_indices, format_message)
        unknown_texts = [label_texts[code] for code in np.unique(codes[unknown_indices]).tolist()]
        self.suggest_codes(["classes"], self.spec.classes, unknown_texts)
        return labels

    def mask_blank_labels(self, label_texts: Sequence[str]) -> Bools:
        """Return a mask of the `label_texts` that are not a class, and mean no value."""
        markers = self.get_missing_markers(self.spec.data.label)
        blanks = NameIndex([*markers, *DEFAULT_MISSING_MARKERS])
        is_blank = [
            self.class_index.find_index(text) is None and blanks.find_index(text) is not None
            for text in label_texts
        ]
        return np.array(is_blank, bool)

    def note_omitted_rows(self, row_count: int, description: str, first_location: str) -> None:
        """Note that `row_count` rows, which `description` characterizes, are not samples."""
        self.notes.append(f"{description} left out: {row_count:,}, the first at {first_location}")

    def parse_ids(self, texts: list[str], format_location: LocationFormatter) -> list[str]:
        """Return `texts` as ids, and report those that are empty, duplicate or rounded.

        Raises LimitError if one is too long.
        """
        max_length = max(map(len, texts), default=0)
        limits.check_limit(max_length, limits.MAX_ID_CHARACTERS, "characters per id")
        ids = self._restore_integers(texts, format_location)
        if max_length > 15 and len(ids) > 4 and all(map(_ROUNDED_INTEGER.fullmatch, ids)):
            self.notes.append(
                f"every id has only zeros after its 15th digit, such as {ids[0]}; "
                "a spreadsheet program may have rounded them"
            )
        unique_ids = set(ids)
        if len(unique_ids) < len(ids) or "" in unique_ids:
            self._report_invalid_ids(ids, format_location)
        return ids

    def _restore_integers(self, texts: list[str], format_location: LocationFormatter) -> list[str]:
        if (ids := restore_integers(texts)) is texts:
            return texts
        self.problems.add_rows(
            "rounded ids",
            [index for index, sample in enumerate(ids) if sample is None],
            lambda index: (
                f"{format_location(index)}: the id {quote_text(texts[index])} was rounded and has "
                "lost digits; export the column again as text"
            ),
        )
        return [sample or text for sample, text in zip(ids, texts, strict=True)]

    def _report_invalid_ids(self, ids: Sequence[str], format_location: LocationFormatter) -> None:
        first_index_by_id: dict[str, int] = {}
        empty_indices = [index for index, sample_id in enumerate(ids) if not sample_id]
        duplicate_indices = [
            index
            for index, sample_id in enumerate(ids)
            if sample_id and first_index_by_id.setdefault(sample_id, index) != index
        ]
        self.problems.add_rows(
            "missing ids", empty_indices, lambda index: f"{format_location(index)}: no id"
        )
        self.problems.add_rows(
            "duplicate ids",
            duplicate_indices,
            lambda index: (
                f"{format_location(index)}: duplicate id {quote_text(ids[index])}, "
                f"first at {format_location(first_index_by_id[ids[index]])}"
            ),
        )

    def resolve_patients(self, texts: list[str], format_location: LocationFormatter) -> list[str]:
        """Return `texts` as normalized patient ids, and report those that are blank or rounded."""
        texts = self._restore_integers(texts, format_location)
        patient_by_text = {text: normalize_patient_id(text) for text in set(texts)}
        patients = list(map(patient_by_text.__getitem__, texts))
        self.problems.add_rows(
            "missing patient ids",
            [index for index, patient in enumerate(patients) if not patient],
            lambda index: f"{format_location(index)}: no patient id in {self.group or 'group'!r}",
        )
        return patients

    def apply_backbone(self, samples: Floats) -> Floats:
        """Return the backbone features of `samples`, or `samples` if the study has no backbone."""
        if not self.spec.data.backbone:
            return samples
        return backbone.embed_images(samples, self.encoders)

    @cached_property
    def encoder(self) -> Any:
        """The study's encoder, loaded on first use. Cached samples never need it."""
        assert self.spec.data.encoder
        return loading.load_encoder(self.spec.data.encoder, self.encoders)

    def make_positional_ids(self, positions: Iterable[int]) -> list[str]:
        """Return `positions` as ids, and add a note that such ids are unstable."""
        self.notes.append(_POSITIONAL_IDS_NOTE)
        return list(map(str, positions))
