"""Federated training as a scikit-learn estimator."""

import math
import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from fedmend.api.arguments import ArgumentError
from fedmend.api.model import Model
from fedmend.arrays import Array, Floats
from fedmend.engine.components import StudyComponents
from fedmend.engine.state_machine import Engine
from fedmend.engine.task_execution import execute_task
from fedmend.models.card import describe_training
from fedmend.models.export import ExportedModel
from fedmend.privacy.noise import SECRET_BYTES, NoiseSource
from fedmend.seeds import create_generator, derive_seed
from fedmend.site.output_filter import MIN_ROWS
from fedmend.site.site_data import UNLIMITED, SiteData
from fedmend.study.ledger import Ledger
from fedmend.study.spec import DEFAULT_LEARNER, PrivacySpec, StudySpec
from fedmend.study.tasks import Phase
from fedmend.user_code import ModelSource
from fedmend_workbench.api.rows import LabelledRows

_PRIVACY_NOTE = (
    "Trained in one process that held all rows, with classes and categories read from them and "
    "noise derived from one seed. It shows what the noise costs, and is no guarantee."
)
_DEFAULT_PRIVACY = PrivacySpec()


class FederatedClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Trains in this process as a study's first stage would, with each site's rows kept apart.

    Args:
        site_column: The column of X that names each row's site, unless `fit` is given `sites`.
        group_column: The column of X that names each row's patient, if a patient has several.
        model: A kind such as "linear", or the study file's `[model]` table.
        learner: The study file's `learner`.
        options: The learner's options.
        epsilon: The privacy budget, as in a study. `math.inf` adds no noise.
        delta: The guarantee's δ.
        models: By name, a custom model's function, and the path of pretrained weights.
        random_state: An integer seed. None draws a new one for each fit.

    Attributes:
        classes_: The classes, in the order of the columns of `predict_proba`.
        model_: The trained `Model`, which can be saved and exported.
    """

    def __init__(
        self,
        site_column: str = "site",
        *,
        group_column: str | None = None,
        model: str | Mapping[str, Any] = "auto",
        learner: str = DEFAULT_LEARNER,
        options: Mapping[str, Any] | None = None,
        epsilon: float = _DEFAULT_PRIVACY.epsilon,
        delta: float = _DEFAULT_PRIVACY.delta,
        models: Mapping[str, ModelSource] | None = None,
        random_state: int | None = None,
    ) -> None:
        self.site_column = site_column
        self.group_column = group_column
        self.model = model
        self.learner = learner
        self.options = options
        self.epsilon = epsilon
        self.delta = delta
        self.models = models
        self.random_state = random_state

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sites: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Train on the rows of `X`.

        Args:
            X: A data frame, whose non-numeric columns are categories, or a (rows, ...) array. NaN
                means missing.
            y: (rows,) classes, or (rows, labels) of 0 and 1 with NaN or -1 where unknown.
            sites: (rows,) each row's site, in place of `site_column`.
            groups: (rows,) each row's patient, in place of `group_column`.
        """
        columns = getattr(X, "columns", ())
        if sites is None and self.site_column not in columns:
            raise ArgumentError(f"X has no column {self.site_column!r}; add it, or give `sites`")
        if sites is not None and self.site_column in columns:
            raise ArgumentError(f"give `sites` or the column {self.site_column!r} of X, not both")
        rows = LabelledRows.from_arguments(
            ("X", "y"),
            X,
            y,
            self.site_column if sites is None else sites,
            self.group_column if groups is None else groups,
        )
        seed = secrets.randbits(63) if self.random_state is None else int(self.random_state)
        components = StudyComponents.from_spec(self._build_spec(rows), models=self.models or {})
        exported = _train_model(components, _build_site_data(rows), seed)
        note = _PRIVACY_NOTE if math.isfinite(self.epsilon) else None
        training = describe_training(exported.spec, None, note)
        self.model_ = Model(replace(exported, training=training))
        self.classes_ = np.array(rows.classes)
        return self

    def predict_proba(self, X: ArrayLike) -> Floats:
        """Return the (rows, classes) probabilities of `X`, which needs no site column."""
        check_is_fitted(self)
        return self.model_.predict_proba(X)

    def predict(self, X: ArrayLike) -> Array:
        """Return labels in the form of `y`. Two classes are split at the model's threshold."""
        probabilities = self.predict_proba(X)
        labels = self.model_.exported.predict_classes(probabilities)
        return labels if labels.ndim > 1 else self.classes_[labels]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.categorical = True
        tags.classifier_tags.multi_label = True
        return tags

    def _build_spec(self, rows: LabelledRows) -> StudySpec:
        settings = {
            "model": {"kind": self.model} if isinstance(self.model, str) else self.model,
            "learner": self.learner,
            "selector": "random",  # It needs no evidence.
            "options": self.options or {},
            "privacy": {"epsilon": self.epsilon, "delta": self.delta},
        }
        return StudySpec.from_dict(rows.spec.model_dump() | settings, type(self).__name__)


def _build_site_data(rows: LabelledRows) -> SiteData:
    row_counts = np.bincount(rows.site_indices)
    for site, row_count in zip(rows.sites, row_counts, strict=True):
        if row_count < MIN_ROWS:
            raise ArgumentError(f"the site {site!r} has {row_count} rows, and needs {MIN_ROWS}")
    order = np.argsort(rows.site_indices, kind="stable")
    return SiteData(
        sites=tuple(f"site-{index:07}" for index in range(len(row_counts))),
        total_row_counts=row_counts,
        features=rows.features[order],
        labels=rows.labels[order],
        reviewed=np.zeros(len(order), bool),
        held_out=np.zeros(len(order), bool),
        capacity=np.full(len(row_counts), UNLIMITED),
        patients=None if rows.patients is None else rows.patients[order],
    )


def _train_model(components: StudyComponents, site_data: SiteData, seed: int) -> ExportedModel:
    engine = Engine(components, derive_seed(seed, "study"))
    noise = NoiseSource(
        {
            site: create_generator(seed, "secret", site).bytes(SECRET_BYTES)
            for site in site_data.sites
        }
    )
    state = engine.initialize_state()
    while state.phase is not Phase.ASSESS:
        plan = engine.plan_step(state, site_data.sites)
        assert plan
        replies = list(execute_task(components, site_data, plan.task, plan.sites, noise))
        state = engine.apply_replies(state, replies, Ledger(0)).state
    return engine.export_model(state)
