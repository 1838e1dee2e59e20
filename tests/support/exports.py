"""Untrained model files, and a table to apply them to."""

import numpy as np
import pandas as pd

from fedmend.evaluation.decision import DecisionRule, pack_rules
from fedmend.models.architectures import build_network
from fedmend.models.export import ExportedModel

TABLE_DATA = {
    "kind": "table",
    "id": "patient",
    "features": ["smoker", "age", "pain", "pulse"],
    "categories": {"smoker": ["never", "former", "current"], "pain": ["1", "2", "4"]},
    "missing_by_column": {"pulse": ["0", "999"]},
}
PATIENTS = pd.DataFrame(
    {
        "patient": ["p1", "p2", "p3", "p4", "p5"],
        "age": [0.5, np.nan, 0, -1.25, 800],
        "pulse": [1, 2, 0, 999, -1],
        "smoker": ["never", "current", None, "former", "never"],
        "pain": [4, 1, 2, np.nan, 2],
    }
)


def export_model(path, spec, sources=None, **arrays):
    """Write a model whose weights, scaling and thresholds are arbitrary, unless in `arrays`."""
    network, rng = build_network(spec, sources or {}), np.random.default_rng(0)
    model = network.initialize_model(3)
    for key in ("weights", "buffers"):
        model[key] = model[key] + rng.uniform(-0.02, 0.02, model[key].shape).astype(np.float32)
    centre, spread = rng.uniform(0.3, 1, (2, spec.data.input_shape[0])).astype(np.float32)
    model |= network.fixed_scaling or {"centre": centre, "spread": spread}
    task = spec.label_task
    if task.label_shape:
        model |= pack_rules(DecisionRule(1, rng.uniform(0.3, 0.6)) for _ in spec.classes)
    elif task.class_count == 2:
        model |= DecisionRule(0, 0.4).to_arrays()
    exported = ExportedModel(spec, model | arrays, network)
    path.write_bytes(exported.to_bytes())
    return exported
