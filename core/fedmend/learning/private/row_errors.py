"""The gradient of each row's loss at its logits, under the noise model that a task carries."""

from fedmend.arrays import Floats, Ints
from fedmend.learning.likelihood import compute_logit_gradients
from fedmend.site.task_context import TaskContext


def compute_row_errors(
    context: TaskContext, logits: Floats, row_indices: Ints
) -> tuple[Floats, Floats]:
    """Return `compute_logit_gradients` for `row_indices`, whose bounds hold for any task arrays."""
    arrays, site_data = context.task.arrays, context.site_data
    return compute_logit_gradients(
        context.network.label_task,
        logits,
        site_data.labels[row_indices],
        arrays["error_rate"].clip(0, 1) * ~site_data.reviewed[row_indices],
        arrays["label_prevalence"].clip(0, 1),
    )
