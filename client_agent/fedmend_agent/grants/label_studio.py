"""Writes Label Studio's tasks and labelling interface, and reads its JSON and JSON-MIN exports."""

import codecs
import html
import json
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from pydantic import (
    AliasChoices,
    AwareDatetime,
    BaseModel,
    FailFast,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from fedmend.errors import InvalidError, LimitError
from fedmend.files import write_atomically
from fedmend_agent.grants.answer_formats import AnswerFormat
from fedmend_agent.grants.entries import ExportRow, ImportRow

MAX_FILE_BYTES = 1 << 28
CONTROL_NAME = "choice"
"""The name of the interface's Choices tag, under which Label Studio exports the answers."""
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_TAG_BY_KEY = {
    "image": ("Image", {"value": "$image", "zoomControl": "true"}),
    "slices": ("Image", {"valueList": "$slices", "zoomControl": "true"}),
    "text": ("Text", {"value": "$text"}),
    "record": ("Table", {"value": "$record"}),
    "link": ("HyperText", {"value": "$link", "inline": "true", "clickableLinks": "true"}),
    "hints": ("Text", {"value": "$hints"}),
}
"""The interface's tag and attributes for each key of a task's data, in display order."""


def is_label_studio_file(path: Path) -> bool:
    """Return whether the suffix of `path` selects Label Studio's format."""
    return path.suffix.lower() == ".json"


def get_interface_path(tasks_path: Path) -> Path:
    """Return the path of the labelling interface that accompanies `tasks_path`."""
    return tasks_path.with_suffix(".xml")


def write_tasks(
    path: Path,
    grant_code: str,
    answer_format: AnswerFormat,
    rows: Sequence[ExportRow],
    text_column: str | None,
) -> None:
    """Write `rows` to `path` as tasks, and write the labelling interface next to it.

    The `text_column` of a record is shown as a paragraph. No label is written as an annotation or
    a prediction, which would look like a finished review.
    """
    has_volumes = any(len(row.images) > 1 for row in rows)
    contents = [_build_content(row, text_column, has_volumes) for row in rows]
    keys = [key for key in _TAG_BY_KEY if any(content.get(key) for content in contents)]
    tasks = [
        {"case": row.number, "sample_id": row.sample, "grant_id": grant_code}
        | {key: content[key] for key in keys}
        for row, content in zip(rows, contents, strict=True)
    ]
    get_interface_path(path).write_text(_render_interface(answer_format, keys), encoding="utf-8")
    with write_atomically(path) as file:
        file.write(json.dumps([{"data": task} for task in tasks]).encode())


def _build_content(row: ExportRow, text_column: str | None, is_volume: bool) -> dict[str, object]:
    """Return what a task shows, by its key in `_TAG_BY_KEY`."""
    urls = [f"/data/local-files/?d={quote(image_path)}" for image_path in row.images]
    anchor = f'<a href="{html.escape(row.link)}" target="_blank" rel="noreferrer">Open</a>'
    return {
        "slices" if is_volume else "image": urls if is_volume else "".join(urls),
        "text": (row.record[text_column] or "(missing)") if text_column else "",
        "record": {name: text for name, text in row.record.items() if name != text_column},
        "link": anchor if row.link else "",
        "hints": row.hints,
    }


def _render_interface(answer_format: AnswerFormat, keys: Sequence[str]) -> str:
    view = Element("View")
    if keys[0] in ("text", "record"):  # An image's file name often reveals its label.
        SubElement(view, "Text", name="sample", value="$sample_id")
    for key in keys:
        tag, attributes = _TAG_BY_KEY[key]
        SubElement(view, tag, attributes, name="shown" if key == keys[0] else key)
    control = SubElement(view, "Choices", name=CONTROL_NAME, toName="shown", required="true")
    control.set("choice", "multiple" if answer_format.has_check_boxes else "single")
    for choice in answer_format.choices:
        SubElement(control, "Choice", value=choice)
    indent(view)
    return tostring(view, encoding="unicode") + "\n"


class _TaskData(BaseModel, coerce_numbers_to_str=True):
    case: str = ""
    sample_id: str
    grant_id: str


class _ResultValue(BaseModel):
    choices: list[str] = []


class _AnnotationResult(BaseModel):
    from_name: str = ""
    value: _ResultValue = _ResultValue()


class _Annotator(BaseModel):
    id: int


class _Annotation(BaseModel):
    completed_by: int | _Annotator | None = None
    result: list[_AnnotationResult] | None = None
    skipped: bool = Field(False, validation_alias=AliasChoices("was_cancelled", "skipped"))
    ground_truth: bool | None = False
    """None if the export's format omits it."""
    updated_at: AwareDatetime = _EPOCH


class _AnnotatedTask(BaseModel):
    data: _TaskData
    annotations: list[_Annotation] = Field(
        [], validation_alias=AliasChoices("annotations", "completions")
    )

    @model_validator(mode="before")
    @classmethod
    def _convert_json_min(cls, task: Any) -> Any:
        """Convert JSON-MIN, which has one flat object per annotation, to the nested format."""
        if not isinstance(task, dict) or "data" in task:
            return task
        choice = task.get(CONTROL_NAME) or {}
        value = {"choices": [str(choice)]} if isinstance(choice, str | int) else choice
        result = [{"from_name": CONTROL_NAME, "value": value}]
        annotation = {"completed_by": task.get("annotator") or None, "result": result}
        return {"data": task, "annotations": [{"ground_truth": None} | task | annotation]}


def read_annotations(path: Path) -> list[ImportRow]:
    """Return each annotator's latest answer to each task in the export at `path`.

    Skips, drafts and predictions are ignored, and a task with no answer gives one empty row. An
    annotator's ground truth takes precedence over their later annotations.
    """
    if path.stat().st_size > MAX_FILE_BYTES:
        raise LimitError(f"{path}: larger than the limit of {MAX_FILE_BYTES:,} bytes")
    try:
        text = path.read_bytes().removeprefix(codecs.BOM_UTF8)
        tasks = TypeAdapter(Annotated[list[_AnnotatedTask], FailFast()]).validate_json(text)
    except ValidationError as error:
        problem = error.errors()[0]
        location = ".".join(map(str, problem["loc"])) or "the file"
        raise InvalidError(
            f"{path} is not Label Studio's JSON export of a worklist: {location}: {problem['msg']}"
        ) from None
    annotated_rows = list(_iter_annotated_rows(tasks))
    _check_ground_truth_is_known(path, annotated_rows)
    annotated_rows.sort(key=lambda pair: (pair[1].decides, pair[0].updated_at))
    return list(
        {(row.grant_code, row.sample, row.reader): row for _, row in annotated_rows}.values()
    )


def _check_ground_truth_is_known(
    path: Path, annotated_rows: Sequence[tuple[_Annotation, ImportRow]]
) -> None:
    """Raise InvalidError if a task's answers differ, and the file cannot say which one decides."""
    first_answers: dict[tuple[str, str], set[str]] = {}
    for annotation, row in annotated_rows:
        if annotation.ground_truth is None:
            answer = set(row.answer)
            if first_answers.setdefault((row.grant_code, row.sample), answer) != answer:
                raise InvalidError(
                    f"{path}: case {row.case or row.sample} has different annotations, and "
                    "JSON-MIN omits which is the ground truth; export as JSON. Nothing was imported"
                )


def _iter_annotated_rows(
    tasks: Sequence[_AnnotatedTask],
) -> Iterator[tuple[_Annotation, ImportRow]]:
    """Yield each annotation in `tasks` that has an answer, or a task's empty one, with its row."""
    for task_number, task in enumerate(tasks, 1):
        location = f"task {task_number}"
        answered = [entry for entry in task.annotations if _get_choices(entry, location)]
        for annotation in answered or [_Annotation(skipped=True)]:
            annotator = annotation.completed_by
            annotator_id = annotator.id if isinstance(annotator, _Annotator) else annotator
            row = ImportRow(
                location=location,
                case=task.data.case,
                sample=task.data.sample_id,
                answer=_get_choices(annotation, location),
                reader="" if annotator_id is None else f"Label Studio user {annotator_id}",
                grant_code=task.data.grant_id,
                decides=bool(annotation.ground_truth),
            )
            yield annotation, row


def _get_choices(annotation: _Annotation, location: str) -> tuple[str, ...]:
    """Return the chosen names. Raises InvalidError if only another control has any."""
    results = [] if annotation.skipped else annotation.result or []
    choices_by_control = {
        result.from_name: result.value.choices for result in results if result.value.choices
    }
    if choices_by_control and CONTROL_NAME not in choices_by_control:
        raise InvalidError(
            f"{location} is answered under {next(iter(choices_by_control))!r}; in the "
            f"labelling interface, the Choices tag must keep the name {CONTROL_NAME!r}"
        )
    return tuple(choices_by_control.get(CONTROL_NAME, ()))
