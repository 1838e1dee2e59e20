"""The prior probability that a label is wrong, by site, label stratum and score bin.

The mean is the noise model of `label_ranking`, at each site's apparent noise rate. Everything
that could be wrong with that model is a regression feature, scaled by its prior standard deviation
in log-odds, so that reviews can overrule it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
from scipy.special import logit

from fedmend.arrays import Floats, Ints
from fedmend.selection.audit.history import AuditHistory
from fedmend.site.label_ranking import BIN_SCORES

SLOPE_RANGE = (1.0, 1.25)
"""The log-odds of an error per unit of score, under a weak and under a strong model. Where classes
overlap, a dispute is usually the model's own error."""
STRONG_MODEL_LEVEL = 1.2
"""The additional log-odds under a strong model, whose errors concentrate on confusable classes."""
WEAK_MODEL_MAX_NOISE_RATE = 0.2
"""Under a weak model even the most confident predictions are often wrong, so it limits the rate."""
LABEL_EXCESS_WEIGHT = 0.7
"""The log-odds of an error per unit of `AuditHistory.label_excess`."""

SHARPNESS_PRIOR = {1.0: 0.4, 2.0: 0.3, 4.0: 0.3}
"""The probabilities of a factor on all log-odds. Errors that are independent of the case flatten
the model, so its scores separate them far more sharply than those of ambiguous cases."""
LEVEL_STD, SLOPE_STD, CURVE_STD = 1.0, 0.35, 0.4
"""The uncertainty of the level, of the slope, and of each local bump in the curve over scores."""
NOISE_RATE_WEIGHT_STD, LABEL_EXCESS_WEIGHT_STD = 0.3, 0.7
"""The uncertainty of the coefficients of the two site-level predictors."""
STRATUM_LEVEL_STD, STRATUM_SLOPE_STD, STRATUM_CURVE_STD = 0.7, 0.15, 0.2
"""How much the curve of one label may differ from the shared one."""
RARITY_WEIGHT_STD = 0.5
"""The uncertainty of how errors grow with a label's rarity, -log(prevalence). They do if wrong
labels are drawn evenly from the classes, and not in proportion to them."""
SITE_LEVEL_STD, SITE_STRATUM_STD, SITE_SLOPE_STD = 0.55, 0.45, 0.15
"""How much one site may differ: overall, for one label, and in its slope."""
_BUMP_CENTRES, _BUMP_WIDTH = np.arange(-7, 8, 2), 1.5
"""The positions and the standard deviation of the bumps, in units of score."""


@dataclass(frozen=True)
class ErrorPrior:
    """The inputs of the regression in `posterior`. A cell is a (stratum, bin) pair, flattened."""

    history: AuditHistory
    model_error_std: ClassVar[float] = 0.1
    """The regression is only approximately true. This is the uncertainty of the logarithm of every
    count that no review removes."""

    @cached_property
    def site_features(self) -> Floats:
        """(cells, per-site coefficients)."""
        return np.column_stack(
            [
                np.full(len(self._scores), SITE_LEVEL_STD),
                SITE_STRATUM_STD * self._stratum_indicators,
                SITE_SLOPE_STD * self._scores,
            ]
        )

    def compute_offsets(self, site_indices: Ints) -> Floats:
        """Return the (sites, cells) prior mean log-odds at `site_indices`."""
        history, reliability = self.history, 1 - self.history.inversion_risk
        slope = reliability * np.interp(history.model_strength, [0, 1], SLOPE_RANGE)
        level = np.median(self._noise_log_odds) + STRONG_MODEL_LEVEL * history.model_strength
        curve = level + np.log1p(-history.stratum_prevalence)[self._strata] + slope * self._scores
        relative_noise, label_excess = self._get_site_predictors(site_indices)
        return np.asarray(curve + reliability * relative_noise + LABEL_EXCESS_WEIGHT * label_excess)

    def compute_shared_features(self, site_indices: Ints) -> Floats:
        """Return the (sites, cells, shared coefficients) features at `site_indices`."""
        relative_noise, label_excess = self._get_site_predictors(site_indices)
        predictors = [
            (NOISE_RATE_WEIGHT_STD + self.history.inversion_risk) * relative_noise,
            LABEL_EXCESS_WEIGHT_STD * label_excess,
        ]
        curve = np.broadcast_to(
            self._curve_features, (len(site_indices), *self._curve_features.shape)
        )
        return np.dstack([curve, *np.broadcast_arrays(*predictors)])

    def _get_site_predictors(self, site_indices: Ints) -> tuple[Floats, Floats]:
        relative_noise = self._noise_log_odds - np.median(self._noise_log_odds)
        label_excess = self.history.label_excess[site_indices][:, self._strata]
        return relative_noise[site_indices, None], label_excess

    @cached_property
    def _noise_log_odds(self) -> Floats:
        rates, strength = self.history.apparent_noise_rates, self.history.model_strength
        weak_log_odds = np.log(np.minimum(rates, WEAK_MODEL_MAX_NOISE_RATE))
        return np.asarray(strength * logit(rates) + (1 - strength) * weak_log_odds)

    @cached_property
    def _curve_features(self) -> Floats:
        scores, indicators = self._scores[:, None], self._stratum_indicators
        rarity = -np.log(self.history.stratum_prevalence)
        bumps = np.exp(-0.5 * ((scores - _BUMP_CENTRES) / _BUMP_WIDTH) ** 2)
        return np.hstack(
            [
                np.full_like(scores, LEVEL_STD),
                (SLOPE_STD + self.history.inversion_risk) * scores,
                CURVE_STD * bumps,
                RARITY_WEIGHT_STD * (rarity - rarity.mean())[self._strata, None],
                STRATUM_LEVEL_STD * indicators,
                STRATUM_SLOPE_STD * indicators * scores,
                *(STRATUM_CURVE_STD * indicator[:, None] * bumps for indicator in indicators.T),
            ]
        )

    @cached_property
    def _strata(self) -> Ints:
        return np.repeat(np.arange(self.history.stratum_count), len(BIN_SCORES))

    @cached_property
    def _scores(self) -> Floats:
        return np.tile(BIN_SCORES, self.history.stratum_count)

    @cached_property
    def _stratum_indicators(self) -> Floats:
        """(cells, strata), or (cells, 0) if there is only one stratum."""
        count = self.history.stratum_count
        return np.eye(count, count if count > 1 else 0)[self._strata]
