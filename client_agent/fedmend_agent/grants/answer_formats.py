"""How a person states a label: one class, or a check box for each label of a multi-label study."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import ClassVar

from fedmend.arrays import Ints
from fedmend.data.load_context import format_list, quote_text
from fedmend.data.names import NameIndex
from fedmend.errors import InvalidError
from fedmend.names import normalize_name
from fedmend.study.label_task import UNKNOWN, LabelTask
from fedmend_agent.grants.answers import CANNOT_TELL
from fedmend_agent.grants.entries import normalize_cell

CANNOT_TELL_SPELLINGS = (CANNOT_TELL, "?", "can't tell", "can’t tell")
NO_LABEL_SPELLINGS = ("none", "none of these", "no box applies")
EMPTY_BOX, CHECKED_BOX = "☐", "☑"
_CHECKED, _ABSENT, _UNTOUCHED = range(3)
_BOX_STATES = NameIndex(
    ["checked", "absent", "untouched"],
    {
        "checked": [CHECKED_BOX, "☒", "✓", "✔", "x", "1", "y", "yes", "true"],
        "absent": ["0", "n", "no"],
        # A spreadsheet's own check box is saved as FALSE even in a row that nobody has read.
        "untouched": [EMPTY_BOX, "", "false"],
    },
)


class AnswerFormat:
    """The answers of a study in which each sample has one of `task.classes`."""

    has_check_boxes: ClassVar[bool] = False

    def __init__(self, task: LabelTask) -> None:
        self.task = task
        self._class_index = NameIndex(task.classes)
        self._indices_by_normalized_class = defaultdict(list)
        for index, name in enumerate(task.classes):
            self._indices_by_normalized_class[normalize_cell(name)].append(index)

    @property
    def choices(self) -> list[str]:
        """Everything that a reader may choose."""
        return [*self.task.classes, *self._select_spelling(CANNOT_TELL_SPELLINGS)]

    @property
    def box_columns(self) -> list[str]:
        """A sheet's check box columns, in the order of `task.classes`."""
        return []

    @property
    def choices_by_column(self) -> dict[str, list[str]]:
        """The columns of a sheet that a reader fills, with the cells that each may hold."""
        return {"answer": self.choices}

    @property
    def sheet_instructions(self) -> str:
        return f"Fill the `answer` column with: {', '.join(self.choices)}."

    @property
    def label_columns(self) -> list[str]:
        """The columns that `format_label_cells` fills."""
        return ["label", "source_label"]

    def format_label_cells(self, label: Ints, source_label: Ints) -> list[str | int | None]:
        """Return one sample's current `label` and its `source_label` as table cells."""
        return [self.task.format_label(label), self.task.format_label(source_label)]

    def read_boxes(self, cells: Mapping[str, str]) -> list[str]:
        """Return the choices that the `box_columns` of a row make, or raise InvalidError."""
        return []

    def parse_choices(self, names: Sequence[str]) -> str | None:
        """Return the stored form of the chosen `names`, or None for "cannot tell".

        Raises InvalidError if they are not an answer.
        """
        if len(names) != 1:
            raise InvalidError(f"a case has one class, but {len(names)} are chosen")
        if (class_index := self._find_class_index(names[0])) is not None:
            return self.task.classes[class_index]
        if normalize_name(names[0]) in CANNOT_TELL_SPELLINGS:
            return None
        raise self._create_unknown_class_error(names[0])

    def _find_class_index(self, name: str) -> int | None:
        if (class_index := self._class_index.find_index(name)) is not None:
            return class_index
        candidates = self._indices_by_normalized_class.get(normalize_cell(name), [])
        return candidates[0] if len(candidates) == 1 else None

    def _select_spelling(self, spellings: Sequence[str]) -> list[str]:
        """Return, as a list, the first of `spellings` that is not a class name."""
        return [text for text in spellings if self._class_index.find_index(text) is None][:1]

    def _create_unknown_class_error(self, name: str) -> InvalidError:
        choices = format_list(self.choices)
        return InvalidError(f"{quote_text(name)} is not a class; the answers are {choices}")


class CheckBoxFormat(AnswerFormat):
    """The answers of a multi-label study. A label that is not chosen is absent."""

    has_check_boxes = True

    @property
    def choices(self) -> list[str]:
        return [*self.task.classes, *self.choices_by_column["answer"]]

    @property
    def box_columns(self) -> list[str]:
        return [f"{name}?" for name in self.task.classes]

    @property
    def choices_by_column(self) -> dict[str, list[str]]:
        answers = self._select_spelling(NO_LABEL_SPELLINGS)
        answers += self._select_spelling(CANNOT_TELL_SPELLINGS)
        return {"answer": answers} | {name: [EMPTY_BOX, CHECKED_BOX] for name in self.box_columns}

    @property
    def sheet_instructions(self) -> str:
        answers = ", ".join(self.choices_by_column["answer"])
        return f"Put an x under each label that applies, or fill `answer` with: {answers}."

    @property
    def label_columns(self) -> list[str]:
        return [*self.task.classes, *(f"source_{name}" for name in self.task.classes)]

    def format_label_cells(self, label: Ints, source_label: Ints) -> list[str | int | None]:
        values = [*label.tolist(), *source_label.tolist()]
        return [None if value == UNKNOWN else value for value in values]

    def read_boxes(self, cells: Mapping[str, str]) -> list[str]:
        states = [_BOX_STATES.find_index(cells[column]) for column in self.box_columns]
        if None in states:
            column = self.box_columns[states.index(None)]
            raise InvalidError(
                f"column {column!r}: {quote_text(cells[column])} is not x, 1, 0 or empty"
            )
        no_label = self._select_spelling(NO_LABEL_SPELLINGS)
        if set(states) == {_ABSENT}:
            return [] if cells["answer"] else no_label
        if _ABSENT in states and _CHECKED not in states and not cells["answer"]:
            raise InvalidError(f"is partly filled; if no label applies, answer {no_label[0]!r}")
        pairs = zip(self.task.classes, states, strict=True)
        return [name for name, state in pairs if state == _CHECKED]

    def parse_choices(self, names: Sequence[str]) -> str | None:
        class_indices = [self._find_class_index(name) for name in names]
        if None in class_indices:
            name = names[class_indices.index(None)]
            if normalize_name(name) not in CANNOT_TELL_SPELLINGS + NO_LABEL_SPELLINGS:
                raise self._create_unknown_class_error(name)
            if len(names) > 1:
                raise InvalidError(f"{name!r} excludes other choices; got {format_list(names)}")
            if normalize_name(name) in CANNOT_TELL_SPELLINGS:
                return None
        class_count = len(self.task.classes)
        return self.task.format_label([index in class_indices for index in range(class_count)])


def create_answer_format(task: LabelTask) -> AnswerFormat:
    """Return the format in which readers answer `task`."""
    return CheckBoxFormat(task) if task.label_shape else AnswerFormat(task)
