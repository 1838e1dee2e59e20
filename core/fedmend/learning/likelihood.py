"""The likelihood of a label under the simplest noise model, for any `LabelTask`.

With probability ε, the *error rate*, an unreviewed label is drawn from the class prevalence π
instead of being the true class. For predictions p and a label y, that happened with probability

    r = ε·π[y] / (ε·π[y] + (1 - ε)·p[y])

and the gradient of the negative log-likelihood at the logits is (1 - r)·(p - one_hot(y)). At ε = 0
this is the cross-entropy. Any ε keeps the labels' prevalence equal to the mean of p.
"""

import numpy as np

from fedmend.arrays import Floats, Ints
from fedmend.study.label_task import UNKNOWN, LabelTask


def compute_logit_gradients(
    task: LabelTask, logits: Floats, labels: Ints, error_rates: Floats, prevalence: Floats
) -> tuple[Floats, Floats]:
    """Return the gradient at the (rows, outputs) `logits`, and the (rows,) sum of r - ε.

    The latter is minus the gradient at logit(ε). `error_rates` holds each row's ε, which is 0 for a
    reviewed row, and `prevalence` is (*label_shape, classes). Each entry of a label adds a gradient
    of L2 norm at most √2, and an r - ε between -1 and 1.
    """
    errors = task.to_probabilities(logits)
    label_cells = *np.indices(labels.shape, sparse=True), labels
    rates = error_rates.reshape(-1, *[1] * len(task.label_shape))
    drawn = rates * prevalence[label_cells[1:]]
    posteriors = drawn / (drawn + (1 - rates) * errors[label_cells])
    is_known = labels != UNKNOWN
    errors[label_cells] -= 1
    errors *= ((1 - posteriors) * is_known)[..., None]
    excess_rates = (posteriors - rates) * is_known
    return task.select_outputs(errors), excess_rates.reshape(len(labels), -1).sum(1)
