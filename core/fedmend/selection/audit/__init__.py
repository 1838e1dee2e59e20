"""The `audit` selector. docs/audit.md describes the method.

`history` and `outcomes` derive statistics from the evidence and from past grants, and `trust`
verifies each site's claims. `error_prior`, `posterior` and `error_model` estimate the errors.
`allocation`, `grant_limits` and `sizing` allocate the reviews, and `explanations` words them.
"""

from dataclasses import replace

import numpy as np
from pydantic import Field

from fedmend.arrays import Arrays
from fedmend.selection.audit import explanations
from fedmend.selection.audit.allocation import Allocation
from fedmend.selection.audit.error_model import ErrorForecast
from fedmend.selection.audit.error_prior import ErrorPrior
from fedmend.selection.audit.history import AuditHistory
from fedmend.selection.audit.multilabel import MultilabelErrorPrior, MultilabelHistory
from fedmend.selection.audit.trust import TrustAssessment, score_sketches
from fedmend.selection.base import Selection, Selector, Situation
from fedmend.settings import Settings
from fedmend.study.estimates import ErrorEstimate


class AuditOptions(Settings):
    """The `[options]` keys of the `audit` selector."""

    min_yield: float = Field(default=0.03, ge=0, le=1)
    """Review stops once reviews have shown that fewer than this fraction find an error."""


class Audit(Selector):
    """Grants reviews where they are worth most, within limits that grow with verified work."""

    Options = AuditOptions
    options: AuditOptions
    single_label_needs = ("agreement", "mean_prediction", "confident_disagreement")
    needs = (
        *("sketches", "loss", "entropy", "head_gradient", "reviewed", "disputed"),
        *single_label_needs,
        *("label_scores", "disputed_by_label"),
    )
    # The comparison of loss and gradient needs more precision than noise leaves.
    private_needs = tuple(
        name for name in needs if name not in ("sketches", "loss", "head_gradient", "reviewed")
    )
    estimates_errors = True

    def summarize_sketches(self, situation: Situation) -> Arrays:
        return score_sketches(situation, self.map)

    def select(self, situation: Situation) -> Selection:
        is_multilabel = bool(situation.label_prevalence.size)
        history = (MultilabelHistory if is_multilabel else AuditHistory)(situation)
        prior = (MultilabelErrorPrior if is_multilabel else ErrorPrior)(history)
        trust = TrustAssessment.from_history(history, self.map)
        forecast = ErrorForecast.from_prior(prior, is_trusted=~trust.is_barred)
        allocation = Allocation.from_forecast(history, trust, forecast, self.options.min_yield)
        score_arrays = _collect_site_scores(history, trust, forecast.errors) | allocation.scores
        scores = situation.tabulate_scores(score_arrays)
        grants = {
            index: replace(
                grant, reason=explanations.format_reason(situation, grant, scores[grant.site])
            )
            for index, grant in allocation.grants.items()
        }
        advice = explanations.format_advice(
            situation,
            score_arrays,
            forecast.errors,
            self.options.min_yield,
            allocation.is_yield_low,
        )
        memory = trust.memory | history.build_memory(grants)
        return Selection(tuple(grants.values()), scores, memory, advice, forecast.errors)


def _collect_site_scores(
    history: AuditHistory, trust: TrustAssessment, errors: ErrorEstimate
) -> Arrays:
    """Return the scores that do not depend on the grants, under their names in docs/audit.md."""
    label_counts = history.situation.rows.clip(1) * max(history.label_count, 1)
    counts, lower_counts, upper_counts = np.transpose(
        [(count.estimate, count.low, count.high) for count in errors.by_site.values()]
    )
    return {
        "error_rate": counts / label_counts,
        "error_rate_low": lower_counts / label_counts,
        "error_rate_high": upper_counts / label_counts,
        "errors_left": counts,
        "excess_loss": history.situation.evidence.get("excess_loss", np.full(len(counts), np.nan)),
        "standing": history.apparent_noise_rates - np.median(history.apparent_noise_rates),
        "report_gap": trust.report_gap,
        "contradicted": trust.is_contradicted,
        "inconsistency": trust.inconsistency,
        "loss_residual": trust.loss_residual,
        "reviewed": history.reviewed_counts,
        "changes_claimed": history.changed_counts,
        "changes_shown": trust.observed_changes,
        "trust": trust.honest_probability,
        "barred": trust.is_barred,
    }
