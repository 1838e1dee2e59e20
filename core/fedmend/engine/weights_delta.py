"""A training task as quantized steps from weights that a site already holds."""

from collections.abc import Sequence

from fedmend.arrays import Arrays
from fedmend.engine.quantization import CODES_SUFFIX, add_decoded

_PREFIX = "delta."
"""Starts the name of each array of a step. The step's index and a dot follow."""


def select_weights(arrays: Arrays) -> Arrays:
    """Return those of a task's `arrays` that are compressed, such as "peer.weights", by name."""
    return {
        name: values
        for name, values in sorted(arrays.items())
        if name.rpartition(".")[2] == "weights" and values.ndim == 1 and values.dtype == "float32"
    }


def replace_with_deltas(arrays: Arrays, deltas: Sequence[Arrays]) -> Arrays:
    """Return a task's `arrays` with `deltas`, each a `StepPlan.weights_delta`, for the weights."""
    weights = select_weights(arrays)
    return {name: values for name, values in arrays.items() if name not in weights} | {
        f"{_PREFIX}{index}.{key}": values
        for index, delta in enumerate(deltas)
        for key, values in delta.items()
    }


def apply_deltas(weights: Arrays, arrays: Arrays) -> Arrays:
    """Invert `replace_with_deltas`, by updating the earlier task's `weights` in place."""
    for key in arrays:
        if key.startswith(_PREFIX) and key.endswith(CODES_SUFFIX):
            step_name = key.removesuffix(CODES_SUFFIX)
            if (name := step_name.split(".", 2)[-1]) in weights:
                add_decoded(weights[name], arrays, step_name)
    return weights | {key: values for key, values in arrays.items() if not key.startswith(_PREFIX)}
