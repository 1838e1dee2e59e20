"""Statistics that `audit` derives from the current evidence and from each site's past grants."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import entr, logit

from fedmend.arrays import Array, Bools, Floats, Ints
from fedmend.privacy.denoising import estimate_positive_mean
from fedmend.robust_statistics import clip_row_counts
from fedmend.selection.audit.denoising import denoise_histograms
from fedmend.selection.audit.outcomes import (
    Observation,
    predict_reviewed_rows,
    split_noisy_tally,
    split_tally,
)
from fedmend.selection.base import Situation
from fedmend.site.label_ranking import BIN_SCORES, compute_sampling_weights
from fedmend.site.measures import CONFIDENT_FRACTION
from fedmend.study.classes import estimate_prevalence, get_stratum_count
from fedmend.study.ledger import Grant, Tally

MAX_EXCESS_LOSS = 20.0
"""The clip on excess loss, in nats. A larger magnitude adds no information and dominates sums."""
INVERSION_RATIO_RANGE = (0.45, 0.7)
"""The ratios of second-class to first-class agreement at which `inversion_risk` is 0 and 1."""
AGREEMENT_CLIP_QUANTILES = (0.25, 0.75)
"""Agreement is winsorized at these quantiles over sites, so that no outlier sets that ratio."""
_MIN_AGREEMENT = 1e-9
"""A lower bound on the denominator of that ratio."""
MODEL_INFORMATION_RANGE = (0.1, 0.5)
"""The fractions of the labels' entropy that the model explains, at `model_strength` 0 and 1."""
NOISE_RATE_RANGE = (0.002, 0.95)
"""The clip on a site's apparent noise rate."""
NOISE_RATE_SHRINKAGE = 0.3
"""How far a site's rate is shrunk to the pooled one if its confident rows have the common class.
Disagreement there mixes errors with the overlap between classes."""
MAX_LABEL_EXCESS = 1.0
"""The clip on a site's excess of a label, in log-odds."""
LABEL_EXCESS_STD, STRATUM_VARIATION, DISAGREEMENT_VARIANCE = 0.4, 0.5, 0.1
"""How much sites differ in that excess and, relatively, in their rows of one label; and the
variance of one confident row's disagreement. These set the shrinkage of noisy reports."""
MIN_FINDING_Z_SCORE = 2.5
"""The standard deviations by which a noisy count of changes must exceed zero to show an error."""
_PRIOR_ROWS = 2
"""A pseudo-count that shrinks the statistics of small sites."""
_STORED_DECIMALS = 3
"""The precision of the values in the selector's memory."""


@dataclass(frozen=True)
class GrantBaseline:
    """A site's evidence at the time of a grant. The field names are keys in the stored memory."""

    excess: float
    """The site's `AuditHistory.relative_excess_loss`."""
    histogram: list[list[float]]
    """The site's (strata, bins) entry of `AuditHistory.score_histograms`."""
    reviewed: int
    """The reported number of reviewed rows."""
    disputed: int
    """The reported number of reviewed labels that the model disputes."""


@dataclass(frozen=True)
class GrantOutcome:
    """A grant that has a tally, with the `observations` into which the tally splits."""

    grant: Grant
    baseline: GrantBaseline
    observations: tuple[Observation, ...]

    @cached_property
    def reviewed_rows(self) -> Array:
        """The expected (strata, bins) counts of the rows that were reviewed."""
        return np.sum(
            [part.row_scale * part.reviewed * part.composition for part in self.observations],
            axis=0,
        )

    @cached_property
    def changed_rows(self) -> Array:
        """The same for the rows whose label was changed."""
        return np.sum(
            [part.row_scale * part.changed * part.composition for part in self.observations], axis=0
        )


@dataclass(frozen=True)
class AuditHistory:
    """Cached statistics of `situation`. The first axis of each array follows `situation.sites`."""

    situation: Situation

    def get_noise_stds(self, name: str) -> Floats:
        """Return the (sites,) standard deviation of the privacy noise in `name`, or zeros."""
        return np.asarray(self.situation.noise_stds.get(name, np.zeros(len(self.situation.sites))))

    @cached_property
    def reported_reviewed_counts(self) -> Array:
        """The rows that each site reports as reviewed or, if it is not asked, has tallied."""
        return self.situation.evidence.get("reviewed", self.reviewed_counts)

    @cached_property
    def disputed_reports(self) -> list[list[float]]:
        """Each site's counts of disputed reviewed labels, since its last review.

        With privacy noise there is one for each stage, so that the noise averages out and a site
        cannot wait for a lucky draw. Without noise there is only the current one.
        """
        stored = self.situation.memory.get("disputed_reports", {})
        counts = self.situation.evidence["disputed"].tolist()
        reports = []
        for site, reviewed, count in zip(
            self.situation.sites, self.reported_reviewed_counts, counts, strict=True
        ):
            earlier_reviewed, earlier_counts = stored.get(site, (0, []))
            reports.append([*(earlier_counts if reviewed == earlier_reviewed > 0 else ()), count])
        return reports

    @cached_property
    def relative_excess_loss(self) -> Floats:
        """Excess loss minus the median site's. Its level depends more on the model than labels."""
        excess_loss = self.situation.evidence.get(
            "excess_loss", np.zeros(len(self.situation.sites))
        )
        excess_loss = excess_loss.clip(-MAX_EXCESS_LOSS, MAX_EXCESS_LOSS)
        return np.asarray(excess_loss - np.median(excess_loss))

    @cached_property
    def prevalence(self) -> Floats:
        """(classes,) fractions of the labels."""
        return estimate_prevalence(self.situation.class_counts)

    @property
    def label_count(self) -> int:
        """The number of labels of a multi-label study, and otherwise 0."""
        return len(self.situation.label_prevalence)

    @property
    def stratum_count(self) -> int:
        return get_stratum_count(len(self.situation.classes))

    @cached_property
    def stratum_prevalence(self) -> Floats:
        """(strata,) prevalence of a typical label of each stratum."""
        return self.prevalence if self.stratum_count > 1 else self.prevalence.mean(keepdims=True)

    @cached_property
    def sampling_weights(self) -> Floats:
        """(strata, bins) relative chances that a random slice draws a row."""
        return compute_sampling_weights(BIN_SCORES, self.stratum_prevalence[:, None])

    @cached_property
    def model_strength(self) -> float:
        """From 0, if the features say little about the label, to 1. Fixed in the first stage."""
        information = (
            1 - np.median(self.situation.evidence["entropy"]) / entr(self.prevalence).sum()
        )
        strength = np.interp(information, MODEL_INFORMATION_RANGE, [0, 1])
        return float(self.situation.memory.get("model_strength", round(strength, _STORED_DECIMALS)))

    @cached_property
    def apparent_noise_rates(self) -> Floats:
        """Each site's noise rate, as its most confident predictions showed it at first."""
        observed, exposure = self.situation.evidence["confident_disagreement"].clip(-1, 1).T
        if (noise_stds := self.get_noise_stds("confident_disagreement")).any():
            observed = estimate_positive_mean(observed, noise_stds)
        observed, exposure = observed.clip(0, 1), exposure.clip(0)
        row_counts = CONFIDENT_FRACTION * clip_row_counts(self.situation.rows)
        # Noise makes a mean as uncertain as an exact one over fewer rows.
        row_counts = row_counts / (1 + row_counts * noise_stds**2 / DISAGREEMENT_VARIANCE)
        pooled_rate = (row_counts @ observed + 0.5) / (row_counts @ exposure + _PRIOR_ROWS)
        prior_counts = NOISE_RATE_SHRINKAGE * (1 - exposure) ** 2 * row_counts + _PRIOR_ROWS
        rates = (row_counts * observed + prior_counts * pooled_rate) / (
            row_counts * exposure + prior_counts
        )
        return self._keep_first_values("noise_rates", rates.clip(*NOISE_RATE_RANGE))

    @cached_property
    def label_excess(self) -> Floats:
        """(sites, strata) log-odds by which a site at first gave a label more often than predicted.

        The cause may be the site's patients or its errors. Reviews tell the two apart.
        """
        situation = self.situation
        if self.stratum_count == 1:
            return np.zeros((len(situation.sites), 1))
        class_counts = situation.class_counts.clip(0)
        totals = class_counts.sum(1, keepdims=True)
        predicted_counts = totals * situation.evidence["mean_prediction"].clip(0, 1)
        given, predicted = (
            logit((counts + _PRIOR_ROWS) / (totals + 2 * _PRIOR_ROWS))
            for counts in (class_counts, predicted_counts)
        )
        excess = (given - predicted).clip(-MAX_LABEL_EXCESS, MAX_LABEL_EXCESS)
        fraction_stds = np.hypot(
            self.get_noise_stds("class_counts") / situation.rows.clip(1),
            self.get_noise_stds("mean_prediction"),
        )
        excess_stds = fraction_stds[:, None] / (self.prevalence * (1 - self.prevalence))
        return self._keep_first_values(
            "label_excess", excess / (1 + (excess_stds / LABEL_EXCESS_STD) ** 2)
        )

    def _keep_first_values(self, key: str, current_values: Floats) -> Floats:
        """Return each site's value under `key` in the memory, or else its current one.

        Reviews remove the most visible errors, so later values would describe the rest wrongly.
        """
        stored = self.situation.memory.get(key, {})
        pairs = zip(self.situation.sites, current_values.round(_STORED_DECIMALS), strict=True)
        return np.array([stored.get(site, value) for site, value in pairs])

    @cached_property
    def unreviewed_counts(self) -> Ints:
        situation = self.situation
        return np.maximum(situation.rows - self.reported_reviewed_counts, situation.room).astype(
            np.int64
        )

    @cached_property
    def score_histograms(self) -> Floats:
        """(sites, strata, bins) counts that sum to `unreviewed_counts`. Uniform if all are zero."""
        counts = self.situation.evidence["label_scores"].astype(float)
        if (noise_stds := self.get_noise_stds("label_scores")).any():
            remainders = {
                site_index: (outcome.baseline.histogram - outcome.reviewed_rows).clip(0)
                for site_index, (*_, outcome) in self.outcomes_by_site.items()
            }
            totals = self._estimate_stratum_totals()
            counts = denoise_histograms(counts, noise_stds, totals, remainders)
        counts[~counts.any((1, 2))] = 1
        return np.asarray(counts * (self.unreviewed_counts / counts.sum((1, 2)))[:, None, None])

    def _estimate_stratum_totals(self) -> Floats:
        """Return the (sites, strata) unreviewed rows, from noisy counts and the prevalence."""
        totals = self.unreviewed_counts[:, None]
        expected = totals * self.prevalence.reshape(self.stratum_count, -1).sum(1)
        observed = self.situation.evidence["label_scores"].sum(2).clip(0, totals)
        noise_variances = len(BIN_SCORES) * self.get_noise_stds("label_scores")[:, None] ** 2
        prior_variances = (STRATUM_VARIATION * expected) ** 2
        gains = prior_variances / (prior_variances + noise_variances)
        return np.asarray(expected + gains * (observed - expected))

    @cached_property
    def agreement(self) -> Floats:
        """(sites, 2) fractions of labels that are the model's first and second class."""
        return np.asarray(self.situation.evidence["agreement"].clip(0, 1))

    @cached_property
    def inversion_risk(self) -> float:
        """The risk, from 0 to 1, that the model has learned the errors and disputes true labels.

        That happens where one wrong class is about as frequent as the true one. Labels then match
        the model's second class nearly as often as its first.
        """
        bounds = np.quantile(self.agreement, AGREEMENT_CLIP_QUANTILES, axis=0)
        first_agreement, second_agreement = self.agreement.clip(*bounds).mean(axis=0)
        ratio = second_agreement / max(first_agreement, _MIN_AGREEMENT)
        return float(np.interp(ratio, INVERSION_RATIO_RANGE, [0, 1]))

    @cached_property
    def past_grants(self) -> list[tuple[int, Grant]]:
        """(site index, grant) for every earlier grant to one of `situation.sites`, oldest first."""
        index_by_site = {site: index for index, site in enumerate(self.situation.sites)}
        grants = sorted(self.situation.grants, key=lambda grant: grant.stage)
        return [
            (index_by_site[grant.site], grant) for grant in grants if grant.site in index_by_site
        ]

    @cached_property
    def outcomes_by_site(self) -> dict[int, list[GrantOutcome]]:
        """The outcomes by site index, oldest first. A site without any has no entry."""
        baselines = self.situation.memory.get("designs", {})
        outcomes = defaultdict(list)
        for site_index, grant in self.past_grants:
            stored = baselines.get(_format_baseline_key(grant))
            if stored and grant.tally and grant.reviewed:
                baseline = GrantBaseline(**stored)
                rows = predict_reviewed_rows(
                    np.array(baseline.histogram), self.sampling_weights, grant, grant.reviewed
                )
                observations = split_tally(grant, *rows)
                if grant.tally.noisy_counts:
                    noise_std = self.get_noise_stds("tally")[site_index]
                    has_repeats = bool(self.get_noise_stds("log_scale").any())
                    observations = split_noisy_tally(grant.tally, *rows, noise_std, has_repeats)
                if parts := tuple(observations):
                    outcomes[site_index].append(GrantOutcome(grant, baseline, parts))
        return dict(outcomes)

    @cached_property
    def reviewed_counts(self) -> Floats:
        """The number of reviews in each site's tallies."""
        return self._sum_tallies(lambda grant, _: grant.reviewed)

    @cached_property
    def changed_counts(self) -> Floats:
        """The number of label changes that each site claims in its tallies."""
        return self._sum_tallies(lambda _, tally: tally.changed)

    def find_confirmed_errors(self, is_included: Bools) -> tuple[Bools, Bools, bool]:
        """Return whether reviews have found an error: at each site, for each label, and at all.

        Only the sites in `is_included` count. A change whose label is not known counts for every
        label that it may have had, and a noisy count must stand out from its noise.
        """
        class_count = len(self.situation.classes)
        # The count and its noise variance, by site and label. The last label is the total.
        table = np.zeros((2, len(is_included), class_count + 1))
        for site_index, grant in self.past_grants:
            if (tally := grant.tally) and is_included[site_index]:
                listed = {part.label: part.changed for part in tally.by_label}
                other_count = tally.changed - sum(listed.values())
                counts = [listed.get(label, other_count) for label in range(class_count)]
                table[0, site_index] += 0 if tally.noisy_counts else [*counts, tally.changed]
        for site_index, outcomes in self.outcomes_by_site.items():
            for part in (part for outcome in outcomes for part in outcome.observations):
                if part.noise_variance and is_included[site_index]:
                    has_label = [*np.resize(part.composition.any(1), class_count), True]
                    table[:, site_index] += np.outer((part.changed, part.noise_variance), has_label)
        by_site, by_label = (
            counts > MIN_FINDING_Z_SCORE * np.sqrt(variances)
            for counts, variances in (table[..., -1], table.sum(1))
        )
        return by_site, by_label[:-1], bool(by_label[-1])

    @cached_property
    def has_open_grant(self) -> Bools:
        site_indices = [index for index, grant in self.past_grants if grant.state.is_open]
        return np.isin(np.arange(len(self.situation.sites)), site_indices)

    def build_memory(self, new_grants: dict[int, Grant]) -> dict[str, Any]:
        """Return the values to store for the next stage, given `new_grants` by site index."""
        situation = self.situation
        memory, evidence = situation.memory, situation.evidence
        baselines = dict(memory.get("designs", {}))
        for site_index, grant in new_grants.items():
            baseline = GrantBaseline(
                excess=float(self.relative_excess_loss[site_index]),
                histogram=self.score_histograms[site_index].round(_STORED_DECIMALS).tolist(),
                reviewed=int(self.reported_reviewed_counts[site_index]),
                disputed=int(
                    evidence["disputed"][site_index].clip(
                        0, self.reported_reviewed_counts[site_index]
                    )
                ),
            )
            baselines[_format_baseline_key(grant)] = asdict(baseline)
        first_values = {"noise_rates": self.apparent_noise_rates, "label_excess": self.label_excess}
        values = {"designs": baselines, "model_strength": self.model_strength}
        if self.get_noise_stds("disputed").any():
            reports = zip(
                self.reported_reviewed_counts.tolist(), self.disputed_reports, strict=True
            )
            values["disputed_reports"] = dict(zip(situation.sites, map(list, reports), strict=True))
        return values | {
            key: memory.get(key, {}) | dict(zip(situation.sites, array.tolist(), strict=True))
            for key, array in first_values.items()
        }

    def _sum_tallies(self, get_count: Callable[[Grant, Tally], int]) -> Floats:
        totals = np.zeros(len(self.situation.sites))
        for site_index, grant in self.past_grants:
            if grant.tally:
                totals[site_index] += get_count(grant, grant.tally)
        return totals


def _format_baseline_key(grant: Grant) -> str:
    return f"{grant.stage}/{grant.site}"
