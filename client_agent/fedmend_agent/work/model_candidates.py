"""The models that a study may train. The policy and the disclosure must cover all of them."""

import numpy as np

from fedmend.engine.components import StudyComponents
from fedmend.study.spec import StudySpec


def get_candidate_kinds(spec: StudySpec) -> tuple[str, ...]:
    """Return the values that `spec.model.kind` may resolve to."""
    return ("linear", "mlp") if spec.model.kind == "auto" else (spec.model.kind,)


def resolve_candidates(components: StudyComponents) -> list[StudyComponents]:
    """Return `components` resolved to each candidate kind.

    Either may be the larger: with many classes, a linear model has more weights than an MLP.
    """
    return [
        components.resolve_model({"is_linear": np.array([kind == "linear"], np.uint8)})
        for kind in get_candidate_kinds(components.spec)
    ]
