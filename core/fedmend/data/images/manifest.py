"""Read a manifest: a sheet with the path and the label of each image or volume."""

import os
from collections import defaultdict, deque
from collections.abc import Collection
from functools import cache, partial
from pathlib import Path

from fedmend.data.images.listing import ListedSample
from fedmend.data.load_context import LoadContext, format_list
from fedmend.data.names import NameIndex
from fedmend.data.sample_sheet import SampleSheet


def read_manifest(context: LoadContext, image_suffixes: tuple[str, ...]) -> list[ListedSample]:
    """Return the images of the manifest `context.source`, once each, in row order.

    A path that names no file is completed with one of `image_suffixes`.
    """
    data_spec, root = context.spec.data, context.source.absolute().parent
    file_column, id_column = map(context.mapping.get_column, (data_spec.file, data_spec.id or "id"))
    key_columns = [file_column, *filter(None, [context.group])]
    sheet = SampleSheet(context, [file_column], key_columns, [id_column])
    deque(sheet.read_blocks(), maxlen=0)
    row_indices = _select_first_rows(context, sheet, file_column, id_column)

    def format_location(index: int) -> str:
        return sheet.format_location(row_indices[index])

    keys = {name: [cells[index] for index in row_indices] for name, cells in sheet.keys.items()}
    ids = context.parse_ids(keys.get(id_column, []), format_location)
    patients = context.resolve_patients(keys.get(context.group or "", []), format_location)
    index_directory = cache(partial(_index_directory, root, image_suffixes))
    labels, entries = sheet.labels[row_indices].tolist(), []
    for index, cell in enumerate(keys.get(file_column, [])):
        if not (path := _normalize_path(cell)):
            context.problems.add_message("missing paths", f"{format_location(index)}: no path")
            continue
        if not path.lower().endswith(image_suffixes):
            directory, _, stem = path.rpartition("/")
            suffixes = index_directory(directory).get(stem, [""])
            if "" not in suffixes:
                path += suffixes[0]
                if len(suffixes) > 1:
                    message = f"{format_location(index)}: {cell} could be {format_list(suffixes)}"
                    context.problems.add_message("ambiguous paths", message)
        name = _strip_class_directory(path, context.class_index) if context.labelled else path
        entries.append(
            ListedSample(
                ids[index] if ids else name,
                os.path.join(root, path),  # noqa: PTH118 - a Path would cost more
                f"{format_location(index)} ({path})",
                labels[index],
                patients[index] if patients else "",
                int(sheet.row_numbers[row_indices[index]]),
            )
        )
    return entries


def _normalize_path(cell: str) -> str:
    return cell.replace("\\", "/").removeprefix("./").removesuffix("/")


def _select_first_rows(
    context: LoadContext, sheet: SampleSheet, file_column: str, id_column: str
) -> list[int]:
    """Return the first row of each image and id. Detection data has a row for each box."""
    paths = list(map(_normalize_path, sheet.keys.get(file_column, [])))
    first_index_by_key: dict[tuple[str, str], int] = {}
    repeat_indices = []
    for index, key in enumerate(zip(paths, sheet.keys.get(id_column, paths), strict=True)):
        if (first_index := first_index_by_key.setdefault(key, index)) == index:
            continue
        repeat_indices.append(index)
        if context.label_shape:  # A label is present if any of the rows marks it.
            sheet.labels[first_index] = sheet.labels[[first_index, index]].max(axis=0)
        elif sheet.labels[index] != sheet.labels[first_index]:
            context.problems.add_message(
                "images with several classes",
                f"{sheet.format_location(index)} ({paths[index]}): a sample has one class, but "
                f"{sheet.format_location(first_index)} gives this image another",
            )
    if repeat_indices:
        location = sheet.format_location(repeat_indices[0])
        context.note_omitted_rows(len(repeat_indices), "further rows of one image", location)
    return list(first_index_by_key.values())


def _index_directory(root: Path, suffixes: Collection[str], directory: str) -> dict[str, list[str]]:
    """Return, for each stem, the `suffixes` with which it names a file; "" if it does alone."""
    suffixes_by_stem = defaultdict(list)
    if (root / directory).is_dir():
        for name in sorted(os.listdir(root / directory)):  # noqa: PTH208 - Paths would cost more
            suffix_length = next((len(text) for text in suffixes if name.lower().endswith(text)), 0)
            stem = name[: len(name) - suffix_length]
            suffixes_by_stem[stem].append(name[len(stem) :])
    return suffixes_by_stem


def _strip_class_directory(relative_path: str, classes: NameIndex) -> str:
    """Remove from `relative_path` the first directory that is named after a class."""
    parts = relative_path.split("/")
    for index, directory in enumerate(parts[:-1]):
        if classes.find_index(directory) is not None:
            return "/".join(parts[:index] + parts[index + 1 :])
    return relative_path
