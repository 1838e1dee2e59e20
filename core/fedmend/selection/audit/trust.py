"""Checks that a site's report is consistent, and that its evidence reflects its corrections.

An *honest* site makes the corrections that it claims, and an *idle* site makes none. The *observed
fraction* is the part of the claimed effect that appears in the site's next evidence.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import expit, logit

from fedmend.arrays import Array, Arrays, Bools, Floats
from fedmend.seeds import derive_seed
from fedmend.selection.audit.history import AuditHistory
from fedmend.selection.base import MapFunction, Situation
from fedmend.selection.inconsistency import gpaec_scores
from fedmend.site.label_ranking import BIN_SCORES
from fedmend.study.ledger import GrantState

PRIOR_TRUST = 0.85
"""The prior probability that a site is honest."""
MIN_TRUST = 0.2
"""A site whose probability of being honest is lower is barred from the stage."""
WARNING_LOG_ODDS = 2.0
"""The log-odds of trust that a site loses for each warning, a sign that is inconclusive alone."""

# The checks of the reported loss.
LOSS_TOLERANCE = 0.02
"""The absolute (nats) and relative tolerance of a reported loss: 10 times half precision error."""
MAX_REPORTED_MAGNITUDE = 1e30
"""The clip on reported loss and entropy, which keeps their difference from overflowing."""
MAX_LOSS_RATIO = 10
"""Losses are clipped to this multiple of the median before GPAEC's residuals are computed."""
MAX_RESIDUAL_Z_SCORE = 4.0
"""A loss residual this many robust standard deviations above the median is a warning."""
MIN_SITES_FOR_OUTLIERS = 8
"""With fewer sites, no loss residual is treated as an outlier."""
_MAD_TO_STD = 1.4826
"""The ratio of a normal distribution's standard deviation to its median absolute deviation."""

# The test of claimed corrections.
HONEST_OBSERVED_FRACTION = 0.6
"""The expected observed fraction at an honest site. It is below 1 as the model is imperfect."""
MAX_PRIVATE_OBSERVED_FRACTION = 0.9
"""With privacy noise the disputed count is the only check, so a site is held to the median site's
observed fraction up to this one."""
IDLE_OBSERVED_FRACTION = 0.1
"""The expected observed fraction at an idle site."""
OBSERVED_FRACTION_STD = 0.12
"""The standard deviation of the observed fraction between sites, at an inversion risk of 0."""
OBSERVED_FRACTION_STD_PER_RISK = 0.5
"""The increase of that standard deviation per unit of inversion risk."""
MIN_SIGNAL_TO_NOISE = 2
"""Only claims above this multiple of their noise enter the sites' median observed fraction."""
PRIOR_SITE_COUNT = 2
"""The number of pseudo-sites with the expected honest fraction that are added to that median."""
DISPUTE_VARIANCE_PER_REVIEW = 0.25
"""The variance that each review adds to the disputed count: the maximum for a Bernoulli trial."""
EXCESS_NOISE_FLOOR = 0.03
"""The constant term, in nats, of the standard deviation of excess loss between stages."""
EXCESS_NOISE_RATIO = 0.15
"""The coefficient of the term that is proportional to the site's relative excess loss."""
EXCESS_SAMPLING_NOISE = 2
"""The coefficient, in nats, of the term that shrinks with the site's row count."""
EXCESS_SAMPLING_EXPONENT = 1.5
"""That term is divided by the square root of the row count, raised to this power."""


@dataclass(frozen=True)
class TrustAssessment:
    """The results of the checks. Each array has shape (sites,)."""

    report_gap: Floats
    """Reported loss minus reported entropy, minus the excess loss that the gradient implies."""
    is_contradicted: Bools
    """True where `report_gap` exceeds LOSS_TOLERANCE."""
    loss_residual: Floats
    inconsistency: Floats
    observed_changes: Floats
    """The change, since they were reviewed, in the number of reviewed labels that are disputed."""
    verifiable_changes: Floats
    """What `observed_changes` would be if every claimed correction showed."""
    honest_probability: Floats
    """The probability that the site corrects the errors that it reviews."""
    completion_rate: Floats
    """The fraction of a grant that the site is expected to complete and report."""
    memory: dict[str, Any]
    """The entries to store in `Selection.memory`."""

    @classmethod
    def from_history(cls, history: AuditHistory, map_groups: MapFunction) -> Self:
        """Run all checks on `history`. `map_groups` is the `map` of `gpaec_scores`."""
        situation = history.situation
        report_gap, is_contradicted = _compare_loss_with_gradient(situation)
        # A loss and an entropy that are inflated equally pass that comparison, but not this one.
        loss_residual = inconsistency = np.full(len(situation.sites), np.nan)
        if scores := situation.sketch_summary or score_sketches(situation, map_groups):
            loss_residual, inconsistency = scores["loss_residual"], scores["inconsistency"]

        contradicted_sites = {*situation.memory.get("contradicted", ())}
        contradicted_sites |= {situation.sites[index] for index in np.flatnonzero(is_contradicted)}
        warning_counts = np.isin(situation.sites, [*contradicted_sites]).astype(np.int64)
        warning_counts += _find_high_outliers(loss_residual)

        observed_changes, verifiable_changes, dispute_log_odds = _check_disputed_counts(history)
        excess_log_odds_by_site = dict(situation.memory.get("movement", {}))
        for site, log_odds in _check_excess_loss_decrease(history).items():
            excess_log_odds_by_site[site] = excess_log_odds_by_site.get(site, 0) + log_odds
        excess_log_odds = np.array([excess_log_odds_by_site.get(s, 0) for s in situation.sites])
        # A count is easier to forge than a gradient, so it cannot outweigh an unchanged gradient.
        correction_log_odds = np.where(
            excess_log_odds < -WARNING_LOG_ODDS,
            np.minimum(dispute_log_odds, excess_log_odds),
            dispute_log_odds,
        )
        prior_log_odds = logit(PRIOR_TRUST) - WARNING_LOG_ODDS * warning_counts
        return cls(
            report_gap,
            is_contradicted,
            loss_residual,
            inconsistency,
            observed_changes,
            verifiable_changes,
            honest_probability=expit(prior_log_odds + correction_log_odds),
            completion_rate=_estimate_completion_rates(history),
            memory={
                "contradicted": sorted(contradicted_sites),
                "movement": excess_log_odds_by_site,
            },
        )

    @property
    def relative_trust(self) -> Floats:
        """`honest_probability` over its prior, capped at 1 so that new sites stay competitive."""
        return np.asarray(np.minimum(self.honest_probability / PRIOR_TRUST, 1))

    @property
    def is_barred(self) -> Bools:
        """True for the sites that get no grant in this stage and whose outcomes are ignored."""
        return self.is_contradicted | (self.honest_probability < MIN_TRUST)


def score_sketches(situation: Situation, map_groups: MapFunction) -> Arrays:
    """Return GPAEC's (sites,) "inconsistency" and "loss_residual", or {} without sketches."""
    if (sketches := situation.evidence.get("sketches")) is None:
        return {}
    # The clip keeps one inflated loss from dominating the other sites' residuals.
    loss = situation.evidence["loss"].clip(-MAX_REPORTED_MAGNITUDE, MAX_REPORTED_MAGNITUDE)
    loss = loss.clip(0, MAX_LOSS_RATIO * np.median(np.abs(loss)))
    seed = derive_seed(situation.seed, situation.stage)
    return vars(gpaec_scores(sketches.swapaxes(0, 1), loss, seed, map_groups))


def _compare_loss_with_gradient(situation: Situation) -> tuple[Floats, Bools]:
    """Return `report_gap` and `is_contradicted`. The gap is NaN if no gradient was requested."""
    if (excess_loss := situation.evidence.get("excess_loss")) is None:
        return np.full(len(situation.sites), np.nan), np.zeros(len(situation.sites), bool)
    loss, entropy = (
        situation.evidence[name].clip(-MAX_REPORTED_MAGNITUDE, MAX_REPORTED_MAGNITUDE)
        for name in ("loss", "entropy")
    )
    report_gap = loss - entropy - excess_loss
    return report_gap, np.abs(report_gap) > LOSS_TOLERANCE * (1 + np.abs(excess_loss))


def _find_high_outliers(residuals: Floats) -> Bools:
    deviations = residuals - np.median(residuals)
    robust_std = _MAD_TO_STD * float(np.median(np.abs(deviations)))
    threshold = max(MAX_RESIDUAL_Z_SCORE * robust_std, LOSS_TOLERANCE)
    return np.asarray((deviations > threshold) & (len(residuals) >= MIN_SITES_FOR_OUTLIERS))


def _check_disputed_counts(history: AuditHistory) -> tuple[Floats, Floats, Floats]:
    """Return `observed_changes`, `verifiable_changes` and the log-odds of honest to idle.

    Correcting a disputed label ends the dispute, and correcting an undisputed one starts one. A
    model that has learned the errors reverses both, so a change in either direction counts.
    """
    is_disputed = BIN_SCORES > 0
    observed_changes, verifiable_changes = np.zeros((2, len(history.situation.sites)))
    for site_index, outcomes in history.outcomes_by_site.items():
        reviewed_rows = np.sum([outcome.reviewed_rows for outcome in outcomes], axis=(0, 1))
        changed_rows = np.sum([outcome.changed_rows for outcome in outcomes], axis=(0, 1))
        verifiable_changes[site_index] = abs(changed_rows @ np.where(is_disputed, 1, -1))
        disputed_before = reviewed_rows @ is_disputed
        first_baseline = outcomes[0].baseline
        # Rows that the evidence does not count as reviewed cannot show a change.
        newly_reviewed = history.reported_reviewed_counts[site_index] - first_baseline.reviewed
        coverage = newly_reviewed / reviewed_rows.sum()
        newly_disputed = max(
            np.mean(history.disputed_reports[site_index]) - first_baseline.disputed, 0
        )
        disputed_now = newly_disputed / max(coverage, 1)
        observed_changes[site_index] = abs(disputed_before * np.clip(coverage, 0, 1) - disputed_now)
    noise_std = np.sqrt(1 + DISPUTE_VARIANCE_PER_REVIEW * history.reviewed_counts)
    privacy_stds = history.get_noise_stds("disputed") / np.sqrt(
        [*map(len, history.disputed_reports)]
    )
    log_odds = _compute_honest_log_odds(
        observed_changes,
        verifiable_changes,
        np.hypot(noise_std, privacy_stds),
        history.inversion_risk,
        MAX_PRIVATE_OBSERVED_FRACTION if privacy_stds.any() else HONEST_OBSERVED_FRACTION,
    )
    return observed_changes, verifiable_changes, log_odds


def _check_excess_loss_decrease(history: AuditHistory) -> dict[str, float]:
    """Return the log-likelihood ratio of honest to idle, by site, for the previous stage's claims.

    A correction subtracts its label's margin from the site's summed excess loss.
    """
    situation, excess_loss = history.situation, history.relative_excess_loss
    claimed_decrease, observed_decrease = np.zeros((2, len(situation.sites)))
    min_excess_loss = float(excess_loss.min())
    margins = BIN_SCORES - logit(history.stratum_prevalence)[:, None]
    for site_index, (*_, outcome) in history.outcomes_by_site.items():
        margin_sum = (outcome.changed_rows * margins).sum()
        if outcome.grant.stage == situation.stage - 1 and margin_sum > 0:
            decrease = margin_sum / max(situation.rows[site_index], 1)
            # A memorized label added no excess loss, so correcting it cannot remove any.
            max_decrease = max(outcome.baseline.excess - min_excess_loss, 0)
            claimed_decrease[site_index] = min(decrease, max_decrease)
            observed_decrease[site_index] = outcome.baseline.excess - excess_loss[site_index]
    # Excess loss is relative to the median site's, which has decreased as well.
    observed_decrease += HONEST_OBSERVED_FRACTION * np.median(claimed_decrease)
    noise_std = (
        EXCESS_NOISE_FLOOR
        + EXCESS_NOISE_RATIO * np.abs(excess_loss)
        + EXCESS_SAMPLING_NOISE / np.sqrt(situation.rows + 1) ** EXCESS_SAMPLING_EXPONENT
    )
    log_odds = _compute_honest_log_odds(
        observed_decrease, claimed_decrease, noise_std, history.inversion_risk
    )
    site_indices = np.flatnonzero(claimed_decrease)
    return {situation.sites[index]: float(log_odds[index]) for index in site_indices}


def _compute_honest_log_odds(
    observed: Array,
    claimed: Array,
    noise_std: Array,
    inversion_risk: float,
    max_fraction: float = HONEST_OBSERVED_FRACTION,
) -> Floats:
    """Return the Gaussian log-likelihood ratio of `observed` at an honest site to an idle one.

    `observed`, `claimed` and `noise_std` are (sites,) arrays in one unit. If the median site's
    observed fraction is low too, the model is the cause, and the ratio shrinks to 0 for all sites.
    """
    is_measurable = claimed > MIN_SIGNAL_TO_NOISE * noise_std
    prior_fraction = HONEST_OBSERVED_FRACTION * (1 - inversion_risk)
    fractions = observed[is_measurable] / claimed[is_measurable]
    median_fraction = np.median([*fractions, *[prior_fraction] * PRIOR_SITE_COUNT])
    honest_fraction = max(
        min(median_fraction, max_fraction * (1 - inversion_risk)), IDLE_OBSERVED_FRACTION
    )
    separation = claimed * (honest_fraction - IDLE_OBSERVED_FRACTION)
    midpoint = claimed * (honest_fraction + IDLE_OBSERVED_FRACTION) / 2
    fraction_std = OBSERVED_FRACTION_STD + OBSERVED_FRACTION_STD_PER_RISK * inversion_risk
    variance = noise_std**2 + (fraction_std * claimed) ** 2
    return np.asarray(separation * (observed - midpoint) / variance)


def _estimate_completion_rates(history: AuditHistory) -> Floats:
    """Return each site's mean completed fraction of a grant, with a prior of one completed grant.

    A grant without a tally counts as 0. Otherwise a site that never reports would keep getting
    pilot grants.
    """
    completed_counts, offered_counts = np.ones((2, len(history.situation.sites)))
    for site_index, grant in history.past_grants:
        if grant.state not in (GrantState.CANCELLED, GrantState.PROPOSED):
            offered_counts[site_index] += 1
            if grant.tally:
                completed_counts[site_index] += grant.reviewed / max(grant.reviews, 1)
    return np.asarray(completed_counts / offered_counts)
