"""Validation of probabilities that come from a model outside fedmend."""

from collections.abc import Callable

import numpy as np

from fedmend.arrays import Bools, Floats
from fedmend.errors import InvalidError
from fedmend.study.label_task import LabelTask

_SUM_TOLERANCE_PER_CLASS = 0.0051
"""Accepts probabilities that were rounded to two decimals."""
_MAX_SUM_TOLERANCE = 0.05


def check_probabilities(
    values: object,
    label_task: LabelTask,
    row_count: int | None = None,
    format_row: Callable[[int], str] = "row {}".format,
) -> Floats:
    """Return `values` as float32 (rows, classes) probabilities, or raise InvalidError.

    Args:
        values: Anything that NumPy converts, with one column for each of `label_task.classes`.
        label_task: Each row must sum to 1, unless it has several labels.
        row_count: The expected number of rows, if it is known.
        format_row: Names the row at an index in an error message.
    """
    classes = label_task.classes
    try:
        with np.errstate(over="ignore"):
            probabilities: Floats = np.array(values, np.float32, order="C")
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidError(f"the probabilities are not an array of numbers: {error}") from None
    shape = probabilities.shape
    if shape[1:] != (len(classes),) or row_count not in (None, shape[0]):
        raise InvalidError(
            f"the probabilities have shape {list(shape)}; expected "
            f"[{'rows' if row_count is None else row_count}, {len(classes)}], "
            "with one column for each class"
        )

    def refuse_cells(is_invalid: Bools, cause: str) -> None:
        if len(row_indices := np.flatnonzero(is_invalid.any(1))):
            row_index = int(row_indices[0])
            class_index = is_invalid[row_index].argmax()
            raise InvalidError(
                f"{len(row_indices):,} rows have a probability that is {cause}, such as "
                f"{format_row(row_index)}: {probabilities[row_index, class_index]:g} "
                f"for the class {classes[class_index]!r}"
            )

    refuse_cells(np.isnan(probabilities), "missing or NaN")
    refuse_cells(
        (probabilities < 0) | (probabilities > 1 + 1e-6),
        "outside 0 to 1 (a logit or a percentage?)",
    )
    if not label_task.label_shape:
        sums = probabilities.sum(1)
        tolerance = min(_SUM_TOLERANCE_PER_CLASS * len(classes), _MAX_SUM_TOLERANCE)
        if len(row_indices := np.flatnonzero(np.abs(sums - 1) > tolerance)):
            raise InvalidError(
                f"the probabilities of {len(row_indices):,} rows do not sum to 1, such as "
                f"{format_row(int(row_indices[0]))}: {sums[row_indices[0]]:.4g}"
            )
    return probabilities
