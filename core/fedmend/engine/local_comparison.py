"""A site's own comparison of the shared model with one trained on its rows alone."""

import math
from dataclasses import dataclass, replace

import numpy as np

from fedmend.arrays import Arrays
from fedmend.engine.assessment import count_test_rows
from fedmend.engine.components import StudyComponents
from fedmend.engine.state_machine import Engine
from fedmend.engine.task_execution import execute_task
from fedmend.errors import ConflictError
from fedmend.evaluation.decision import get_rules
from fedmend.evaluation.measures import compute_metrics
from fedmend.evaluation.multilabel import merge_metrics
from fedmend.evaluation.threshold import select_sensitive_rule
from fedmend.learning import LEARNERS
from fedmend.learning.private.base import PrivateLearner
from fedmend.learning.task_learners import get_task_learner_class
from fedmend.models.export import ExportedModel
from fedmend.selection.uniform import Uniform
from fedmend.site.site_data import SiteData
from fedmend.study.ledger import Ledger
from fedmend.study.metrics import Metrics
from fedmend.study.spec import DEFAULT_LEARNER, BudgetSpec, PrivacySpec


@dataclass(frozen=True)
class LocalComparison:
    """Two models' metrics on one site's held-out rows. They are exact, so must not be sent."""

    shared: Metrics
    local: Metrics


def compare_with_local_model(
    components: StudyComponents, site_data: SiteData, shared: Arrays, seed: int = 0
) -> LocalComparison | None:
    """Train the study's kind of model on `site_data` alone, and evaluate it beside `shared`.

    `site_data` holds one site and is not modified. `shared` is the arrays of an Assess task or of
    an `ExportedModel`. If the study states a sensitivity, both thresholds are set for it on the
    site's held-out rows. Return None if the site has none.
    """
    if not components.has_training:
        raise ConflictError(f"{components.spec.name} trains no model, so there is none to compare")
    rows = np.flatnonzero(site_data.held_out)
    if not len(rows):
        return None
    components = components.resolve_model(shared)
    spec = components.spec
    shared_model = ExportedModel(spec, shared, components.network)
    local_model = _train_local_model(components, replace(site_data, memory={}), shared, seed)
    features, labels = site_data.features[rows], site_data.labels[rows]
    patients = None if site_data.patients is None else site_data.patients[rows]

    def evaluate_model(model: ExportedModel) -> Metrics:
        parts = []
        for counts in count_test_rows(model, features, labels, patients):
            rule = counts.bins.rule
            if sensitivity := spec.evaluation.sensitivity:
                rule = select_sensitive_rule(counts.bins, counts.score_counts, sensitivity) or rule
            parts.append(compute_metrics(0, counts, rule, trusted=False))
        metrics = merge_metrics(spec.label_task, parts)
        assert metrics
        return metrics

    return LocalComparison(evaluate_model(shared_model), evaluate_model(local_model))


def _train_local_model(
    components: StudyComponents, site_data: SiteData, shared: Arrays, seed: int
) -> ExportedModel:
    """Run a study with no reviews or noise on `site_data`, with the positive class of `shared`."""
    spec = components.spec
    evaluation = spec.evaluation
    if not spec.label_task.label_shape and (rule := get_rules(spec.label_task, shared)[0]):
        evaluation = evaluation.model_copy(
            update={"positive_class": spec.classes[rule.positive_class]}
        )
    changes = {"budget": BudgetSpec(stages=0), "privacy": PrivacySpec(epsilon=math.inf)}
    spec = spec.model_copy(update=changes | {"evaluation": evaluation})
    learner = components.learner
    if isinstance(learner, PrivateLearner):
        # A site needs no protection from itself. The private learner's options do not carry over.
        learner_class = get_task_learner_class(
            spec, LEARNERS.get(spec.learner, LEARNERS[DEFAULT_LEARNER])
        )
        learner = learner_class(components.network, learner_class.Options())
    components = StudyComponents(spec, components.network, learner, Uniform(Uniform.Options()))
    engine = Engine(components, seed)
    state = engine.initialize_state()
    while plan := engine.plan_step(state, site_data.sites):
        replies = list(execute_task(components, site_data, plan.task, site_data.sites))
        state = engine.apply_replies(state, replies, Ledger(0)).state
    return engine.export_model(state)
