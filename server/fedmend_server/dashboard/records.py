"""A study's history, grouped by site and by stage. Pure functions of the stored study."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property, lru_cache
from typing import ClassVar

lazy from scipy.stats import binomtest

from fedmend.selection.explanations import explain_missing_grants
from fedmend.study.estimates import CountEstimate
from fedmend.study.ledger import Grant, GrantState, LabelTally
from fedmend_server.domain.study import StageResult, Study

_CONFIDENCE_LEVEL = 0.9
"""The confidence level of sampled intervals, equal to that of the `audit` selector's."""
_ESTIMATE_SCORE_NAMES = ("error_rate", "error_rate_low", "error_rate_high")
"""A selector without `Selection.errors` supplies an estimate by reporting all of these scores."""


@dataclass(frozen=True)
class SelectorEstimate:
    """A selector's error rate for a site before the reviews of `stage`, with its interval."""

    stage: int
    rate: float
    low: float
    high: float
    count: CountEstimate | None = None
    """The same as a number of labels, if the selector gave `Selection.errors`."""
    is_guess: bool = False
    """Whether no review supports the estimate."""
    is_final: bool = False
    """Whether `stage` is the final training, which follows all reviews."""
    is_sampled: ClassVar[bool] = False


@dataclass(frozen=True)
class SampledEstimate:
    """The error rate among a site's random reviews in `stage`, with its Wilson interval.

    The interval is computed on access, so SciPy runs on the rendering thread and not on the
    coordinator's event loop, and only for the sites that a page shows.
    """

    stage: int
    changed_count: int
    reviewed_count: int
    count: ClassVar[None] = None
    is_guess: ClassVar[bool] = False
    is_final: ClassVar[bool] = False
    is_sampled: ClassVar[bool] = True

    @property
    def rate(self) -> float:
        return self.changed_count / self.reviewed_count

    @property
    def low(self) -> float:
        return _compute_wilson_interval(self.changed_count, self.reviewed_count)[0]

    @property
    def high(self) -> float:
        return _compute_wilson_interval(self.changed_count, self.reviewed_count)[1]


type ErrorRateEstimate = SelectorEstimate | SampledEstimate


@dataclass(frozen=True)
class GrantTotals:
    """Review counts summed over `grants`."""

    grants: Sequence[Grant]

    @property
    def granted_count(self) -> int:
        """The reviews granted, excluding proposals that await approval."""
        return sum(grant.reviews for grant in self.grants if grant.state is not GrantState.PROPOSED)

    @property
    def reviewed_count(self) -> int:
        return sum(grant.reviewed for grant in self.grants)

    @property
    def changed_count(self) -> int | None:
        """The labels changed, or None if no grant has a tally. Open and tiny grants have none."""
        counts = [grant.tally.changed for grant in self.grants if grant.tally]
        return sum(counts) if counts else None

    @property
    def is_noisy(self) -> bool:
        """Whether `changed_count` includes privacy noise."""
        return any(grant.tally.noisy_counts for grant in self.grants if grant.tally)

    @property
    def tallied_count(self) -> int:
        """The reviews of training rows in grants with a tally: the basis of `changed_count`."""
        tallied = (grant for grant in self.grants if grant.tally)
        return sum(max(grant.reviewed - grant.holdout_reviews, 0) for grant in tallied)


@dataclass(frozen=True)
class SiteRecord(GrantTotals):
    """The `grants` of `site`, and its scores in the results of `study`."""

    site: str
    study: Study
    get_missing_reasons: Callable[[int], Mapping[str, str]]
    """From a stage to its `explain_missing_grants`. Records share it, so it runs once for all."""

    def iter_missing_grants(self) -> Iterator[tuple[int, str]]:
        """Yield (stage, reason) for each stage that made a selection and gave the site no grant."""
        granted_stages = {grant.stage for grant in self.grants}
        for result in self.study.results:
            if result.selection and result.stage not in granted_stages:
                reasons = self.get_missing_reasons(result.stage)
                yield result.stage, reasons.get(self.site, "The selector's grant was withdrawn.")

    def iter_scores(self) -> Iterator[tuple[int, dict[str, float]]]:
        """Yield (stage, scores), latest first. The scores are empty if the site was absent."""
        for result in reversed(self.study.results):
            if result.selection:
                yield result.stage, result.selection.scores.get(self.site, {})

    def iter_estimates(self) -> Iterator[ErrorRateEstimate]:
        """Yield each stage's estimate, latest first: the selector's, or else a sampled one."""
        tallies = {grant.stage: grant.tally for grant in self.grants}
        for result in reversed(self.study.results):
            if estimate := self._get_selector_estimate(result):
                yield estimate
            elif (tally := tallies.get(result.stage)) and tally.random_reviewed:
                yield SampledEstimate(result.stage, tally.random_changed, tally.random_reviewed)

    def _get_selector_estimate(self, result: StageResult) -> SelectorEstimate | None:
        errors = result.errors
        if errors and result.row_counts and (count := errors.by_site.get(self.site)):
            label_count = max(result.row_counts.get(self.site, 0), 1) * self._labels_per_row
            return SelectorEstimate(
                result.stage,
                rate=count.estimate / label_count,
                low=count.low / label_count,
                high=count.high / label_count,
                count=count,
                is_guess=not errors.review_count,
                is_final=result.selection is None,
            )
        scores = result.selection.scores.get(self.site, {}) if result.selection else {}
        rate, low, high = values = [scores.get(name, math.nan) for name in _ESTIMATE_SCORE_NAMES]
        is_complete = all(map(math.isfinite, values))
        return SelectorEstimate(result.stage, rate, low, high) if is_complete else None

    @cached_property
    def _labels_per_row(self) -> int:
        return math.prod(self.study.spec.label_task.label_shape)

    @cached_property
    def latest_estimate(self) -> ErrorRateEstimate | None:
        return next(self.iter_estimates(), None)

    @property
    def warning(self) -> str:
        """The anomaly that an operator should investigate, or ""."""
        if self.site in self.study.state.questioned_sites:
            return (
                "data question: a feature is far from other sites' values, which can look like "
                "wrong labels; `client_agent check` at the site names it"
            )
        latest_scores = next((scores for _, scores in self.iter_scores() if scores), {})
        if latest_scores.get("contradicted"):
            return "its reported loss contradicts its gradient"
        return "its corrections do not show in its evidence" if latest_scores.get("barred") else ""


@dataclass(frozen=True)
class StageRecord(GrantTotals):
    """The `grants` and the `result` of one stage."""

    result: StageResult


def list_label_parts(
    grant: Grant, classes: Sequence[str]
) -> list[tuple[str, int, LabelTally | None]]:
    """Return the class name, quota and tally of each label that has a quota or a tally."""
    tallies = {part.label: part for part in grant.tally.by_label} if grant.tally else {}
    return [
        (name, quota, tallies.get(label))
        for label, (name, quota) in enumerate(zip(classes, grant.label_quotas, strict=False))
        if quota or label in tallies
    ]


def count_label_changes(study: Study, result: StageResult) -> list[int]:
    """Return the changes to each label before `result`, or nothing if no tally has them."""
    tallies = (grant.tally for grant in study.ledger.grants if grant.stage < result.stage)
    counts = [tally.label_changes for tally in tallies if tally and tally.label_changes]
    return [sum(label_counts) for label_counts in zip(*counts, strict=False)]


def list_deadlines(study: Study) -> list[datetime]:
    """Return the sorted deadlines of the open grants that can expire now."""
    grants = (grant for grant in study.ledger.grants if grant.site not in study.blocking_sites)
    return sorted(grant.deadline for grant in grants if grant.state.is_open and grant.deadline)


def sort_classes(result: StageResult, class_count: int) -> list[int]:
    """Return the class indices by descending wrong labels in `result`, or else in order."""
    counts = dict(enumerate(result.errors.by_class)) if result.errors else {}
    return sorted(range(class_count), key=lambda i: -counts[i].estimate if i in counts else 0)


def build_site_records(study: Study, sites: Sequence[str]) -> list[SiteRecord]:
    """Return a record for each of `sites`, by descending error rate, those without one last."""
    grants_by_site: dict[str, list[Grant]] = {site: [] for site in sites}
    grants = (grant for grant in study.ledger.grants if grant.site in grants_by_site)
    for grant in sorted(grants, key=lambda grant: grant.key):
        grants_by_site[grant.site].append(grant)

    def get_sort_key(record: SiteRecord) -> tuple[float, str]:
        estimate = record.latest_estimate
        return -estimate.rate if estimate else math.inf, record.site

    @cache
    def get_missing_reasons(stage: int) -> dict[str, str]:
        return explain_missing_grants(study.get_selection(stage)[1], sites)

    records = (SiteRecord(grants_by_site[site], site, study, get_missing_reasons) for site in sites)
    return sorted(records, key=get_sort_key)


def build_stage_records(study: Study) -> list[StageRecord]:
    """Return a record for each stage of `study` that has a result, in stage order."""
    grants_by_stage = defaultdict(list)
    for grant in study.ledger.grants:
        grants_by_stage[grant.stage].append(grant)
    return [StageRecord(grants_by_stage[result.stage], result) for result in study.results]


# binomtest also computes a p-value, which would dominate a page of 1,000 sites on every refresh.
@lru_cache(maxsize=16_384)
def _compute_wilson_interval(changed_count: int, reviewed_count: int) -> tuple[float, float]:
    result = binomtest(changed_count, reviewed_count)
    low, high = result.proportion_ci(_CONFIDENCE_LEVEL, method="wilson")
    return float(low), float(high)
