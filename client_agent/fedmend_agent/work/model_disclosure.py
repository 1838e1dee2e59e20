"""The sentences of a disclosure that depend on where the study's model comes from."""

from collections.abc import Sequence

from fedmend.engine.components import StudyComponents

_GIVEN_ASSUMPTION = """\
**The guarantee does not cover the model behind this site's predictions.** It assumes that each \
patient's predictions depend on that patient's own records, and on a model that is fixed. If the \
model was trained on this site's patients without differential privacy, even by cross-validation, \
one patient can move the others' predictions, and no noise is added for that."""
_PRETRAINED_ASSUMPTION = """\
The guarantee treats the pretrained weights as public. It does not cover what they hold of any \
patient whose records trained them."""


def describe_purpose(candidates: Sequence[StudyComponents]) -> str:
    """Return what a study does, given its components for each model that it may choose."""
    spec = candidates[0].spec
    class_count, stage_count = len(spec.classes), spec.budget.stages
    if not candidates[0].has_training:
        source = "the site's own" if spec.model.kind == "given" else "a frozen model's"
        return (
            f"The study trains no model. It ranks labels of {class_count} classes by {source} "
            f"predictions, which stay here, in {stage_count} stages of review."
        )
    models = "; or ".join(
        f"{spec.model.name or candidate.spec.model.kind}, "
        f"{candidate.network.weight_count:,} weights"
        for candidate in candidates
    )
    return (
        f"The study trains a model ({models}) to tell {class_count} classes apart, in "
        f"{stage_count} stages of review and a last training."
    )


def describe_model_sharing(components: StudyComponents) -> str:
    """Return who receives the model."""
    if not components.has_training:
        return "No weights are sent or received."
    return (
        "**Every other site in the study receives the model** in each round, and the operator can "
        "export it."
    )


def describe_model_assumption(components: StudyComponents) -> str:
    """Return a paragraph, with its leading blank line, on what the guarantee assumes; or ""."""
    if not components.privacy_plan:
        return ""
    if components.spec.model.kind == "given":
        return f"\n\n{_GIVEN_ASSUMPTION}"
    return f"\n\n{_PRETRAINED_ASSUMPTION}" if components.network.is_pretrained else ""
