"""Reply fields with one row per class. The output filter zeroes classes with too few rows."""

import numpy as np

from fedmend.arrays import Array, Arrays, Floats
from fedmend.site.task_context import TaskContext
from fedmend.study.tasks import Field, Fields

SUPPORT_FIELD = "class_rows"
"""The field that counts the distinct rows behind each class's statistic."""


def get_reply_fields(name: str, shape: tuple[int, int], description: str) -> Fields:
    """Declare the float32 field `name`, whose `shape` is (classes, columns), and its support."""
    support_description = (
        f"For each class, whether {name!r} rests on the fewest rows that the site allows."
    )
    return {
        SUPPORT_FIELD: Field(shape[:1], "int64", support_description, SUPPORT_FIELD),
        name: Field(shape, "float32", description, SUPPORT_FIELD),
    }


def compute_support(
    context: TaskContext, class_row_counts: Array, sampled_row_count: int | Array
) -> Arrays:
    """Return the support field: a lower bound on each class's distinct rows, capped at `min_rows`.

    Without the cap, a withheld count could be recovered from the others by subtraction.

    Args:
        context: The sites that reply.
        class_row_counts: (sites, classes) sampled rows of each class, counting repeats.
        sampled_row_count: The rows sampled in the round, as a scalar or (sites,). A site with
            fewer training rows than this repeats them.
    """
    repeat_counts = np.ceil(sampled_row_count / context.row_counts)[:, None]
    distinct_row_counts = class_row_counts // repeat_counts
    return {SUPPORT_FIELD: np.minimum(distinct_row_counts, context.site_data.min_rows)}


def build_proportion_reply(
    context: TaskContext,
    name: str,
    counts: Array,
    class_row_counts: Array,
    sampled_row_count: int | Array,
) -> Arrays:
    """Return the field `name` and its support, for (sites, classes, classes) `counts`.

    `counts` are divided by the total rows of the classes that pass the output filter. The last two
    parameters are those of `compute_support`.
    """
    support = compute_support(context, class_row_counts, sampled_row_count)
    is_released = support[SUPPORT_FIELD] >= context.site_data.min_rows
    released_row_counts = class_row_counts.sum(1, where=is_released)
    return support | {name: counts / np.maximum(released_row_counts, 1)[:, None, None]}


def normalize_rows(matrix: Array) -> Floats:
    """Scale each row of the (..., classes, classes) `matrix` to sum to 1.

    An all-zero row becomes the identity's: a class without data is assumed to have correct labels.
    """
    identity = np.eye(matrix.shape[-1], dtype=matrix.dtype)
    matrix = matrix + identity * ~matrix.any(-1, keepdims=True)
    return np.asarray(matrix / matrix.sum(-1, keepdims=True))
