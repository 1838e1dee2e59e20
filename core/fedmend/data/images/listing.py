"""List the images or volumes of a directory or a manifest, without decoding them."""

import hashlib
import io
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fedmend.data import limits
from fedmend.data.dataset import DIGEST_BYTES, UNLABELLED
from fedmend.data.load_context import LoadContext, format_list, quote_text
from fedmend.data.volumes import discovery
from fedmend.errors import InvalidError
lazy from fedmend.data.images import manifest

_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".dcm", ".dicom")
_DICOM_FIRST_GROUPS = (b"\x02\x00", b"\x08\x00", b"\x00\x08")
"""Group 2 or 8 in little-endian order, or group 8 in big-endian order."""
_SYSTEM_FILE_NAMES = {"thumbs.db", "desktop.ini", "dicomdir", "__macosx", "@eadir"}
_DOCUMENT_SUFFIXES = (
    ".txt",
    ".md",
    ".csv",
    ".csv.gz",
    ".tsv",
    ".xlsx",
    ".json",
    ".xml",
    ".pdf",
    ".docx",
)


class ListedSample(NamedTuple):
    """The file or directory of one image or volume. Samples sort by name, then by path."""

    name: str
    """A manifest's id, or the relative path without the class directory, which may repeat."""
    path: str
    location: str
    """The text that identifies the sample in an error message."""
    label: int | list[int] = UNLABELLED
    patient: str = ""
    """Empty unless a manifest has the column `data.group`."""
    row_number: int = 0
    """The sample's first row in a manifest."""


def compute_file_stamp(path: str) -> bytes:
    """Return `DIGEST_BYTES` that change when the file at `path` is written, replaced or moved.

    The stamp of a directory covers the files directly in it.
    """
    try:
        status = os.stat(path)  # noqa: PTH116 - a Path would double the cost
        metadata = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        member_paths = list_series_files(path) if stat.S_ISDIR(status.st_mode) else []
    except OSError, ValueError:
        metadata, member_paths = (0, 0, 0), []
    content = b"%s\0%d %d %d" % (os.fsencode(path), *metadata)
    content += b"".join(map(compute_file_stamp, member_paths))
    return hashlib.sha256(content).digest()[:DIGEST_BYTES]


def list_series_files(directory: str) -> list[str]:
    """Return the files directly in `directory` that may be slices of a DICOM series, sorted."""
    with os.scandir(directory) as entries:
        paths = [entry.path for entry in entries if not (entry.is_dir() or _is_hidden(entry.name))]
    other_suffixes = (*_DOCUMENT_SUFFIXES, *discovery.NIFTI_SUFFIXES)
    return sorted(path for path in paths if not path.lower().endswith(other_suffixes))


def list_samples(context: LoadContext) -> list[ListedSample]:
    """List `context.source`: a directory, a manifest or, if labels are not read, one sample."""
    source, is_volumes = context.source.absolute(), context.spec.data.kind == "volumes"
    suffixes = discovery.VOLUME_SUFFIXES if is_volumes else _IMAGE_SUFFIXES
    if source.is_dir():
        return sorted(_list_directory(context, source))
    with source.open("rb") as file:
        is_sample = source.name.lower().endswith(suffixes) or is_dicom(file)
    if is_sample and context.labelled:
        raise InvalidError(
            f"is a single {'volume' if is_volumes else 'image'}; expected a manifest, or a "
            "directory with one subdirectory per class"
        )
    if is_sample:
        return [ListedSample(source.name, str(source), source.name)]
    if source.suffix.lower() == ".npz":
        raise InvalidError('a NumPy archive needs a study with `data.kind = "arrays"`')
    samples = manifest.read_manifest(context, suffixes)
    return sorted(samples) if context.labelled else samples


def is_dicom(file: io.BufferedReader) -> bool:
    """Return whether `file` has DICOM's prefix or, without a preamble, starts with a first tag."""
    start = file.peek(132)
    return start[128:132] == b"DICM" or start.startswith(_DICOM_FIRST_GROUPS)


def _list_directory(context: LoadContext, root: Path) -> list[ListedSample]:
    if context.labelled and context.label_shape:
        raise InvalidError("a multi-label study needs a manifest, with a column for each label")
    samples, documents, files = [], [], []
    label_by_directory: dict[str, int | None] = {}
    for path, relative_path in _walk_files(str(root), "", ()):
        if relative_path.lower().endswith(_DOCUMENT_SUFFIXES):
            documents.append(relative_path)
        else:
            files.append((path, relative_path))
        limits.check_limit(len(files), limits.MAX_ROWS, "files")
    is_volumes = context.spec.data.kind == "volumes"
    for path, relative_path in discovery.group_series(files) if is_volumes else files:
        directory, _, name = relative_path.partition("/")
        location = relative_path or root.name
        if not context.labelled:
            samples.append(ListedSample(location, path, location))
        elif not name:
            layout = "; a series needs a directory of its own within one" if is_volumes else ""
            context.problems.add_message(
                "files outside class directories", f"{location}: not in a class directory{layout}"
            )
        else:
            if directory not in label_by_directory:
                label_by_directory[directory] = context.class_index.find_index(directory)
            label = label_by_directory[directory]
            samples.append(
                ListedSample(name, path, location, UNLABELLED if label is None else label)
            )
    unknown_names = sorted(name for name, label in label_by_directory.items() if label is None)
    context.suggest_codes(["classes"], context.spec.classes, unknown_names)
    for directory in unknown_names:
        context.problems.add_message(
            "unknown directories",
            f"directory {quote_text(directory)} is not a class; "
            f"the classes are {format_list(context.spec.classes)}",
        )
    if documents:
        context.notes.append(f"skipped files that are not images: {format_list(sorted(documents))}")
    return samples


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FILE_NAMES


def _walk_files(
    directory: str, prefix: str, ancestors: tuple[str, ...]
) -> Iterator[tuple[str, str]]:
    """Yield the full and relative path of each file below `directory`, following symlinks.

    `prefix` is the relative path of `directory`; `ancestors` are the real paths above it.
    """
    real_path = os.path.realpath(directory)
    if real_path in ancestors:
        raise InvalidError(f"{prefix} links to a directory that contains it")
    limits.check_limit(len(ancestors), limits.MAX_DIRECTORY_DEPTH, "levels of directories")
    with os.scandir(directory) as entries:
        for entry in entries:
            if _is_hidden(entry.name):
                continue
            # Escape a name that is not UTF-8, so that the id derived from it can be stored.
            relative_path = prefix + os.fsencode(entry.name).decode(errors="backslashreplace")
            if entry.is_dir():
                yield from _walk_files(entry.path, relative_path + "/", (*ancestors, real_path))
            else:
                yield entry.path, relative_path
