"""Find which files form each volume, reading at most one header per directory."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress

from fedmend.errors import InvalidError
lazy from fedmend.data.images import dicom_file, pixels

NIFTI_SUFFIXES = (".nii", ".nii.gz")
VOLUME_SUFFIXES = (*NIFTI_SUFFIXES, ".dcm", ".dicom")


def group_series(files: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """Yield the full and relative path of each volume, given those of its `files`.

    A NIfTI or multi-frame file is a volume. So is a directory of single-frame files.
    """
    files_by_directory = defaultdict(list)
    for path, relative_path in files:
        if path.lower().endswith(NIFTI_SUFFIXES):
            yield path, relative_path
        else:
            directory = os.path.dirname(path), relative_path.rpartition("/")[0]  # noqa: PTH120
            files_by_directory[directory].append((path, relative_path))
    for directory, members in files_by_directory.items():
        yield from members if _has_several_frames(min(members)[0]) else [directory]


def _has_several_frames(path: str) -> bool:
    with suppress(InvalidError), pixels.open_file(path) as file:  # Reading it reports the cause.
        return dicom_file.get_frame_count(dicom_file.read_header(file)) > 1
    return False
