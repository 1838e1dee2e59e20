"""Label noise. A confusion matrix's entry [i, j] is P(label j | true class i, label redrawn)."""

import numpy as np

from fedmend.arrays import Floats, Ints
from fedmend.errors import InvalidError
from fedmend_workbench.scenario.spec import NoiseSettings

# Bird to airplane, deer to horse, truck to automobile, and cat and dog to each other.
CIFAR10_PAIRS = ((2, 0), (4, 7), (9, 1), (3, 5), (5, 3))


def build_confusion_matrix(
    settings: NoiseSettings, class_count: int, rng: np.random.Generator
) -> Floats:
    """Return the (class_count, class_count) matrix of `settings.kind`, by default symmetric."""
    identity = np.eye(class_count)
    if settings.kind == "flip":
        return np.roll(identity, 1, axis=1)
    if settings.kind == "asymmetric":
        weights = np.zeros_like(identity)
        weights[tuple(zip(*_get_class_pairs(settings, class_count), strict=True))] = 1
        weights += np.diag(~weights.any(axis=1))
    elif settings.kind == "matrix":
        weights = rng.uniform(0.1, 1, identity.shape) * (1 - identity)
    else:
        weights = 1 - identity
    matrix: Floats = weights / weights.sum(axis=1, keepdims=True)
    return matrix


def corrupt_labels(
    labels: Ints, rates: Floats | float, confusion_matrix: Floats, rng: np.random.Generator
) -> Ints:
    """Redraw each of `labels` from its row of `confusion_matrix`, with probability `rates`.

    `rates` are by row, and apply to each known entry of a row with several labels.
    """
    is_redrawn = (rates > rng.random(labels.shape).T).T
    redrawn_labels = labels.copy()
    for label, probabilities in enumerate(confusion_matrix):
        has_label = labels == label
        redrawn_labels[has_label] = rng.choice(len(probabilities), has_label.sum(), p=probabilities)
    return np.where(is_redrawn, redrawn_labels, labels)


def _get_class_pairs(settings: NoiseSettings, class_count: int) -> tuple[tuple[int, int], ...]:
    if not settings.pairs and class_count != 10:
        raise InvalidError(
            f"noise.pairs: the default pairs are for 10 classes, and the data has {class_count}; "
            "list [true, wrong] class numbers, such as [[0, 1]]"
        )
    pairs = settings.pairs or CIFAR10_PAIRS
    if (highest_index := max(map(max, pairs))) >= class_count:
        raise InvalidError(
            f"noise.pairs: no class {highest_index}; the classes are 0 to {class_count - 1}"
        )
    return pairs
