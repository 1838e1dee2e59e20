"""The probability of an error in each part of the data, and the number of errors that remain."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import expit, softmax

from fedmend.arrays import Bools, Floats, Ints
from fedmend.seeds import create_generator
from fedmend.selection.audit import class_shares
from fedmend.selection.audit.error_prior import SHARPNESS_PRIOR, ErrorPrior
from fedmend.selection.audit.history import AuditHistory
from fedmend.selection.audit.posterior import DEGREES_OF_FREEDOM, Observations, Posterior
from fedmend.study.estimates import INTERVAL_PROBABILITY, CountEstimate, ErrorEstimate

DRAW_COUNT = 400
"""The number of posterior draws behind each estimate."""
MAX_EFFECTIVE_REVIEWS = 200
"""The regression is only approximately true, so no observation weighs more than this many rows."""
PRIVATE_MODEL_ERROR_STD = 0.2
"""The least `ErrorPrior.model_error_std` with privacy noise, which weakens the random slices."""
_QUANTILES = (0.5, (1 - INTERVAL_PROBABILITY) / 2, (1 + INTERVAL_PROBABILITY) / 2)
_CELLS_PER_BLOCK = 2_000
"""Bounds the memory of the draws, whatever the number of sites."""


@dataclass(frozen=True)
class ErrorForecast:
    """Summaries of the posterior."""

    yields: Floats
    """(sites, strata, bins) probability that a review finds an error."""
    max_yields: Floats
    """The upper end of the interval of each of `yields`."""
    errors: ErrorEstimate

    @classmethod
    def from_prior(cls, prior: ErrorPrior, is_trusted: Bools) -> Self:
        """Fit the error model to the tallies of the sites for which `is_trusted` holds."""
        history, situation = prior.history, prior.history.situation
        rng = create_generator(situation.seed, situation.stage, "errors")
        observed_sites, observations = _collect_observations(history, prior, is_trusted)
        sharpness, shared, observed_coefficients = _sample_posterior(observations, prior, rng)

        site_count, stratum_count, bin_count = history.score_histograms.shape
        row_counts = np.diff(history.score_histograms.cumsum(2).round(), prepend=0).astype(np.int64)
        scales = rng.lognormal(0, _compute_scale_std(prior), DRAW_COUNT)
        scales *= class_shares.draw_errors_per_row(history, is_trusted, DRAW_COUNT, rng)
        yields = np.empty((2, *row_counts.shape))
        site_quantiles = np.empty((len(_QUANTILES), site_count))
        class_draws = np.zeros((history.label_count or len(situation.classes), DRAW_COUNT))
        block_count = -(-row_counts.size // _CELLS_PER_BLOCK)
        for block in np.array_split(np.arange(site_count), min(block_count, site_count)):
            coefficients = rng.standard_normal(
                (len(block), prior.site_features.shape[1], DRAW_COUNT)
            )
            coefficients[:, 0] = rng.standard_t(DEGREES_OF_FREEDOM, (len(block), DRAW_COUNT))
            coefficients[np.isin(block, observed_sites)] = observed_coefficients[
                np.isin(observed_sites, block)
            ]
            log_odds = (
                prior.compute_shared_features(block) @ shared + prior.site_features @ coefficients
            )
            log_odds += prior.compute_offsets(block)[..., None]
            draws = expit(sharpness * log_odds).reshape(
                len(block), stratum_count, bin_count, DRAW_COUNT
            )
            yields[:, block] = draws.mean(3), np.quantile(draws, _QUANTILES[2], axis=3)
            error_counts = rng.binomial(row_counts[block, ..., None], draws).sum(2) * scales
            if (noise_stds := history.get_noise_stds("label_scores")[block]).any():
                cell_stds = np.minimum(noise_stds[:, None, None], row_counts[block])
                count_stds = np.linalg.norm(cell_stds[..., None] * draws, axis=2)
                error_counts = rng.normal(error_counts, count_stds)
            error_counts = error_counts.clip(0, row_counts[block].sum(2)[..., None])
            site_quantiles[:, block] = np.quantile(error_counts.sum(1), _QUANTILES, axis=1)
            class_draws += class_shares.sum_by_class(history, is_trusted, block, error_counts)
        total_draws = class_draws.sum(0)
        class_draws[:] = class_shares.perturb_shares(history, class_draws, rng)

        has_site_errors, has_class_errors, has_errors = history.find_confirmed_errors(is_trusted)
        if history.label_count:
            has_class_errors = class_shares.find_changed_labels(history, is_trusted)
        by_site = _build_estimates(site_quantiles, has_site_errors)
        (total,) = _build_estimates(np.quantile([total_draws], _QUANTILES, axis=1), has_errors)
        errors = ErrorEstimate(
            total,
            by_site=dict(zip(situation.sites, by_site, strict=True)),
            by_class=_build_estimates(
                np.quantile(class_draws, _QUANTILES, axis=1),
                has_class_errors,
            ),
            review_count=sum(
                outcome.grant.reviewed
                for index in observed_sites
                for outcome in history.outcomes_by_site[index]
            ),
        )
        return cls(yields[0], yields[1], errors)


def _compute_scale_std(prior: ErrorPrior) -> float:
    """Return the standard deviation of the logarithm of a factor on all counts of errors."""
    history = prior.history
    if not (noise_stds := history.get_noise_stds("label_scores")).any():
        return prior.model_error_std
    # The pooled histogram's noise relative to its total, by which its shape can be wrong.
    histograms = history.score_histograms
    noise_ratio = (
        np.linalg.norm(noise_stds) * math.sqrt(histograms[0].size) / max(histograms.sum(), 1)
    )
    row_count_std = history.get_noise_stds("log_scale").max()
    model_std = max(prior.model_error_std, PRIVATE_MODEL_ERROR_STD)
    return math.hypot(model_std, min(noise_ratio, 1), row_count_std)


def _sample_posterior(
    observations: Observations, prior: ErrorPrior, rng: np.random.Generator
) -> tuple[Floats, Floats, Floats]:
    """Return draws of the sharpness, the shared and the per-site coefficients, on the last axis."""
    posteriors, log_weights = [], []
    for sharpness, probability in SHARPNESS_PRIOR.items():
        data = replace(
            observations,
            offsets=sharpness * observations.offsets,
            shared_features=sharpness * observations.shared_features,
        )
        site_features = sharpness * prior.site_features
        posteriors.append(posterior := Posterior.fit(data, site_features))
        log_weights.append(
            np.log(probability) + posterior.compute_log_evidence(data, site_features)
        )
    counts = rng.multinomial(DRAW_COUNT, softmax(log_weights))
    draws = [
        posterior.sample_coefficients(count, rng)
        for posterior, count in zip(posteriors, counts, strict=True)
    ]
    shared, by_site = (np.concatenate(parts, axis=-1) for parts in zip(*draws, strict=True))
    return np.repeat([*SHARPNESS_PRIOR], counts), shared, by_site


def _collect_observations(
    history: AuditHistory, prior: ErrorPrior, is_trusted: Bools
) -> tuple[Ints, Observations]:
    """Return the ascending indices of the trusted sites that have outcomes, and those outcomes."""
    sites, compositions, counts = [], [], []
    for site_index, outcomes in history.outcomes_by_site.items():
        for outcome in outcomes if is_trusted[site_index] else ():
            # A model that has learned the errors changes as they are corrected, so old outcomes
            # say less about its scores.
            age = history.situation.stage - outcome.grant.stage - 1
            for observation in outcome.observations:
                weight = (1 - history.inversion_risk / 2) ** age
                weight /= 1 + observation.reviewed / MAX_EFFECTIVE_REVIEWS
                sites.append(site_index)
                compositions.append(observation.composition)
                counts.append(
                    weight
                    * np.array(
                        [observation.reviewed, observation.changed, observation.noise_variance]
                    )
                )
    site_indices = np.array(sites, np.int64)
    observed_sites, local_indices = np.unique(site_indices, return_inverse=True)
    offsets = prior.compute_offsets(site_indices)
    trial_counts, success_counts, noise_variances = np.reshape(counts, (-1, 3)).T
    return observed_sites, Observations(
        local_indices,
        np.reshape(compositions, offsets.shape),
        trial_counts,
        success_counts,
        noise_variances,
        offsets,
        prior.compute_shared_features(site_indices),
    )


def _build_estimates(quantiles: Floats, has_errors: Bools | bool) -> tuple[CountEstimate, ...]:
    """Convert (3, n) `_QUANTILES` to estimates. Only a review's finding can rule out zero."""
    medians, lows, highs = quantiles
    bounds = medians.round(), np.floor(lows) * has_errors, np.ceil(highs)
    return tuple(CountEstimate(*counts) for counts in np.transpose(bounds).tolist())
