"""The `gpaec` selector: the published algorithm.

Kim, "Client-level Active Error Correction in Distributed Learning", AAAI 2026, equations 9 and 10.
Where the paper is ambiguous, the probes' kernels are averaged and scored once (section 4.3), and
the site with the smallest rank sum is selected (Algorithm 1).
"""

from collections.abc import Iterable, Iterator
from dataclasses import fields

import numpy as np

from fedmend.arrays import Arrays, Floats, Ints
from fedmend.seeds import derive_seed
from fedmend.selection.base import Selection, Selector, Situation
from fedmend.selection.inconsistency import NOISE_VARIANCE, GroupScores, score_groups
from fedmend.selection.whole_sites import grant_in_order

SCORE_NAMES = (
    *("inconsistency", "diversity", "loss_residual"),
    *("inconsistency_rank", "residual_rank", "rank_sum", "tied_with", "pick"),
)
TIE_DECIMALS = 12
"""Values that are equal to this many decimals share a rank, so rounding cannot break a tie."""


class Gpaec(Selector):
    """Selects whole sites whose gradients are unlike the others' and explain their loss."""

    needs = ("sketches", "loss")

    def select(self, situation: Situation) -> Selection:
        summary = situation.sketch_summary
        groups = _iterate_stored_groups(summary) if summary else self.score_groups(situation)
        ranking = SiteRanking(situation, groups)
        grants = grant_in_order(situation, ranking.iterate_picks())
        return Selection(grants, situation.tabulate_scores(ranking.scores))

    def summarize_sketches(self, situation: Situation) -> Arrays:
        """Return each group's site indices, scores and kernel, under the keys GROUP.NAME."""
        return {
            f"{group_index}.{name}": values
            for group_index, (site_indices, scores) in enumerate(self.score_groups(situation))
            for name, values in {"site_indices": site_indices, **vars(scores)}.items()
        }

    def score_groups(self, situation: Situation) -> Iterable[tuple[Ints, GroupScores]]:
        """Return the ascending site indices and the scores of each group of `situation.sites`."""
        sketches = situation.evidence["sketches"].swapaxes(0, 1)
        seed = derive_seed(situation.seed, situation.stage)
        noise_stds = situation.noise_stds.get("sketches")
        return score_groups(sketches, situation.evidence["loss"], seed, self.map, noise_stds)


def _iterate_stored_groups(summary: Arrays) -> Iterator[tuple[Ints, GroupScores]]:
    """Yield the groups of `Gpaec.score_groups` from the result of `Gpaec.summarize_sketches`."""
    for group in dict.fromkeys(key.partition(".")[0] for key in summary):
        scores = (summary[f"{group}.{field.name}"] for field in fields(GroupScores))
        yield summary[f"{group}.site_indices"], GroupScores(*scores)


class GroupDiversity:
    """The predictive `variance` of each of a group's sites, given those already picked from it."""

    def __init__(self, site_indices: Ints, kernel: Floats) -> None:
        self.site_indices = site_indices
        self.kernel = kernel
        self.cholesky_factor = np.empty((0, len(site_indices)))
        self.variance = np.ones(len(site_indices))

    def condition_on_site(self, site_index: int) -> None:
        """Update `variance` by one step of a Cholesky factorization, pivoted on `site_index`."""
        pivot = int(np.searchsorted(self.site_indices, site_index))
        column = np.concatenate([self.kernel[pivot, :pivot], self.kernel[pivot:, pivot]])
        row = column - self.cholesky_factor[:, pivot] @ self.cholesky_factor
        row /= np.sqrt(self.variance[pivot] + NOISE_VARIANCE)
        self.cholesky_factor = np.vstack([self.cholesky_factor, row])
        self.variance = np.maximum(self.variance - row**2, 0)


class SiteRanking:
    """GPAEC's greedy ordering of sites.

    `scores` maps each of SCORE_NAMES to a (sites,) array, which holds each site's value as of the
    last pick that the site was eligible for.
    """

    def __init__(self, situation: Situation, groups: Iterable[tuple[Ints, GroupScores]]) -> None:
        self.scores = {name: np.full(len(situation.sites), np.nan) for name in SCORE_NAMES}
        self.eligible_indices = np.flatnonzero(situation.room > 0)
        self.group_by_site: dict[int, GroupDiversity] = {}
        for site_indices, group_scores in groups:
            self.scores["inconsistency"][site_indices] = group_scores.inconsistency
            self.scores["loss_residual"][site_indices] = group_scores.loss_residual
            self.scores["diversity"][site_indices] = 1
            group = GroupDiversity(site_indices, group_scores.kernel)
            self.group_by_site |= dict.fromkeys(site_indices.tolist(), group)

    def iterate_picks(self) -> Iterator[tuple[int, str]]:
        """Yield (site index, reason) for each eligible site, best first, and update `scores`."""
        for pick_number in range(1, len(self.eligible_indices) + 1):
            site_index = self._pick_next_site()
            self.scores["pick"][site_index] = pick_number
            yield site_index, self._format_reason(site_index)
            self.eligible_indices = self.eligible_indices[self.eligible_indices != site_index]
            group = self.group_by_site[site_index]
            group.condition_on_site(site_index)
            is_unpicked = np.isnan(self.scores["pick"][group.site_indices])
            self.scores["diversity"][group.site_indices[is_unpicked]] = group.variance[is_unpicked]

    def _pick_next_site(self) -> int:
        """Rank the eligible sites, and return the index of the first with the smallest rank sum."""
        scores, indices = self.scores, self.eligible_indices
        variances = scores["inconsistency"][indices] + scores["diversity"][indices]
        variance_ranks = compute_mean_ranks(-variances)
        residual_ranks = compute_mean_ranks(np.abs(scores["loss_residual"][indices]))
        scores["inconsistency_rank"][indices] = variance_ranks
        scores["residual_rank"][indices] = residual_ranks
        scores["rank_sum"][indices] = rank_sums = variance_ranks + residual_ranks
        best_index, *tied_indices = indices[rank_sums == rank_sums.min()].tolist()
        scores["tied_with"][best_index] = len(tied_indices)
        return int(best_index)

    def _format_reason(self, site_index: int) -> str:
        scores = {name: values[site_index] for name, values in self.scores.items()}
        tie_break = f", and its name sorts first of the {scores['tied_with'] + 1:g} with that sum"
        return (
            f"Pick {scores['pick']:g}: of the {len(self.eligible_indices)} sites left, it ranks "
            f"{scores['inconsistency_rank']:g} for how unlike the others its gradients are and "
            f"{scores['residual_rank']:g} for how well they bear out its reported loss; "
            f"{scores['rank_sum']:g} is the smallest rank sum"
            f"{tie_break if scores['tied_with'] else ''}."
        )


def compute_mean_ranks(values: Floats) -> Floats:
    """Rank `values` in ascending order, starting at 1. Tied values get their mean rank."""
    _, unique_indices, counts = np.unique(
        values.round(TIE_DECIMALS), return_inverse=True, return_counts=True
    )
    return np.asarray((np.cumsum(counts) - (counts - 1) / 2)[unique_indices])
