"""What `audit` assumes before any review, in a multi-label study.

Most entries are plainly absent, so a model's confident predictions say nothing of a site's noise
rate. The prior is therefore the same at every site, and reviews alone move it.
"""

from functools import cached_property

import numpy as np
from scipy.special import expit, logit
lazy from scipy.optimize import brentq

from fedmend.arrays import Floats, Ints
from fedmend.selection.audit.error_prior import ErrorPrior
from fedmend.selection.audit.history import AuditHistory
from fedmend.site.label_ranking import BIN_SCORES

WRONG_ROW_FRACTION = 0.12
"""The prior's fraction of rows with a wrong label, in the first stage."""
SLOPE, MAX_YIELD = 1.25, 0.7
"""The log-odds of an error per unit of score, and the chance at which it levels off. A rare label
is learnt from few rows, so even the strongest dispute is often the model's own error."""
_LEVEL_RANGE = (-30, 30)


class MultilabelHistory(AuditHistory):
    """An `AuditHistory` that needs none of the measures of a single label."""

    @cached_property
    def model_strength(self) -> float:
        return 0.0

    @cached_property
    def inversion_risk(self) -> float:
        return 0.0

    @cached_property
    def label_excess(self) -> Floats:
        return np.zeros((len(self.situation.sites), self.stratum_count))

    @cached_property
    def apparent_noise_rates(self) -> Floats:
        """The rate at which the first stage's scores give `WRONG_ROW_FRACTION`."""
        # Sites count equally, so that none sets the level by the size that it claims.
        totals = self.score_histograms.sum((1, 2), keepdims=True)
        weights = (self.score_histograms / totals.clip(1)).sum(0) + 1e-9

        def compute_excess(level: float) -> float:
            probabilities = self.predict_yields(level)
            return float(np.average(probabilities, weights=weights) - WRONG_ROW_FRACTION)

        rate = np.clip(expit(brentq(compute_excess, *_LEVEL_RANGE)), 0.001, 0.999)
        return self._keep_first_values("noise_rates", np.full(len(totals), rate))

    def predict_yields(self, level: float) -> Floats:
        """Return the prior's (strata, bins) chance of an error, at the log-odds `level`."""
        scores = np.log1p(-self.stratum_prevalence)[:, None] + BIN_SCORES
        return np.asarray(MAX_YIELD * expit(level + SLOPE * scores))


class MultilabelErrorPrior(ErrorPrior):
    """The prior for a `MultilabelHistory`."""

    history: MultilabelHistory
    model_error_std = 0.35

    def compute_offsets(self, site_indices: Ints) -> Floats:
        level = float(logit(np.median(self.history.apparent_noise_rates)))
        offsets: Floats = logit(self.history.predict_yields(level)).ravel()
        return np.tile(offsets, (len(site_indices), 1))
