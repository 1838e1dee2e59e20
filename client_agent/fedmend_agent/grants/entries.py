"""The rows of exported and imported worklists, independent of the file format."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fedmend.names import normalize_name

COLUMNS = ("case", "id", "answer", "reader", "grant")
INTEGER_PATTERN = re.compile(r"0*(\d{1,100}?)(?:[.,]0{1,2})?")


class ExportRow(NamedTuple):
    """One case to write to a worklist file."""

    number: int
    sample: str
    record: dict[str, str]
    """Text by column name."""
    images: list[str]
    """The paths of an image, or of a volume's slices, relative to the file's directory."""
    link: str
    hints: str


class ImportRow(NamedTuple):
    """One unvalidated answer from a file. A value that the file omits is empty."""

    location: str
    """The position in the file, for error messages: "row 3" or "task 3"."""
    case: str
    sample: str
    answer: tuple[str, ...]
    """The chosen names. Only a multi-label case may have several."""
    reader: str = ""
    grant_code: str = ""
    decides: bool = False
    problem: str = ""
    """Why the row's check boxes are not an answer."""


def normalize_cell(text: str) -> str:
    """Return a form of `text` that survives a spreadsheet: "007" and "7.0" both become "7"."""
    return match[1] if (match := INTEGER_PATTERN.fullmatch(text)) else normalize_name(text)


def rename_duplicates(names: Iterable[str], reserved_names: Sequence[str]) -> list[str]:
    """Return `names`, with " (data)" added to any that repeats an earlier or a reserved name."""
    used_names, distinct_names = set(map(normalize_name, reserved_names)), []
    for name in names:
        while normalize_name(name) in used_names:
            name += " (data)"
        used_names.add(normalize_name(name))
        distinct_names.append(name)
    return distinct_names
