"""Statistics of one metric of one arm over seeds, with a paired t-test against the baseline."""

import warnings
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from scipy.stats import ttest_rel

from fedmend.arrays import Floats

SIGNIFICANCE_LEVEL = 0.05
MIN_SEED_COUNT = 3
"""The fewest seeds on which a t-test is made."""
_DIFFERENCE_DECIMALS = 9
"""Differences are rounded to this, so that rounding error counts as equality."""
Verdict = Literal["better", "worse", "unclear"]


@dataclass(frozen=True)
class Series:
    """Each array has one entry per stage, which is NaN where the statistic is undefined."""

    mean: Floats
    standard_deviation: Floats
    """The sample standard deviation over seeds."""
    difference: Floats
    """The mean difference from the baseline."""
    margin_of_error: Floats
    """Half the width of the confidence interval of `difference`."""
    p_value: Floats

    @classmethod
    def from_values(cls, values: Floats, baseline_values: Floats) -> Self:
        """Summarise `values` and test them against `baseline_values`, both (seeds, stages)."""
        # NumPy and SciPy warn about one seed and about zero variance. Both are expected here.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            standard_deviation = values.std(axis=0, ddof=1)
            result = ttest_rel(values, baseline_values, axis=0)
            low, high = result.confidence_interval(1 - SIGNIFICANCE_LEVEL)
        # The t-test overstates a difference that happens to be the same on every seed, which two
        # seeds can easily give. The sign test then applies.
        differences = (values - baseline_values).round(_DIFFERENCE_DECIMALS)
        uses_signs = (np.ptp(differences, axis=0) == 0) | (len(values) < MIN_SEED_COUNT)
        is_unanimous = np.abs(np.sign(differences).sum(0)) == len(values)
        sign_p_values = np.where(is_unanimous, 0.5 ** (len(values) - 1), 1)
        is_testable = (np.abs(differences).sum(0) > 0) & (len(values) > 1)
        p_values = np.where(uses_signs, sign_p_values, result.pvalue)
        return cls(
            mean=values.mean(axis=0),
            standard_deviation=standard_deviation,
            difference=differences.mean(axis=0),
            margin_of_error=np.where(uses_signs, np.nan, (high - low) / 2),
            p_value=np.where(is_testable, p_values, np.nan),
        )

    def format_mean(self, stage: int, decimals: int) -> str:
        """Format the mean at `stage` and any non-zero standard deviation, or "-" if undefined."""
        mean, deviation = self.mean[stage], self.standard_deviation[stage]
        if np.isnan(mean):
            return "-"
        suffix = f" ± {deviation:,.{decimals}f}" if deviation > 1e-9 else ""
        return f"{mean:z,.{decimals}f}{suffix}"

    def format_difference(self, stage: int, decimals: int) -> str:
        """Format the difference at `stage` and its p-value, or "" if it is 0 on every seed."""
        difference, p_value = self.difference[stage], self.p_value[stage]
        text = f"{difference:+z,.{decimals}f}"
        if np.isnan(p_value):
            return text if abs(difference) > 0 else ""
        return f"{text} (p < 0.001)" if p_value < 0.001 else f"{text} (p = {p_value:.3f})"

    def get_verdict(self, stage: int) -> Verdict:
        """Classify the difference at `stage` by its sign, or as "unclear" if not significant."""
        if not self.p_value[stage] < SIGNIFICANCE_LEVEL:
            return "unclear"
        return "better" if self.difference[stage] > 0 else "worse"
