"""What the built-in selectors' scores mean, and why a site got no grant.

Both use only a stored `Selection`, so they also cover the stages of an earlier release. No text
names a site, so each may be shown to the site that it describes.
"""

from bisect import bisect_right
from collections.abc import Iterable, Mapping

from fedmend.selection.base import Selection

_DEFINITIONS = {
    "error_rate": "The estimated fraction of the site's training labels that are wrong.",
    "error_rate_low": "The lower end of the error rate's 90% interval.",
    "error_rate_high": "The upper end of the error rate's 90% interval.",
    "errors_left": "The estimated number of wrong labels.",
    "reviews_that_pay": "Unreviewed rows that are likely enough to be wrong to merit a review.",
    "granted": "The reviews that the selector proposed.",
    "random_slice": "How many of the proposed reviews are of random rows.",
    "grant_limit": "The most reviews that it could have had; verified corrections raise it.",
    "expected_fixes": "The corrections expected from the proposed reviews.",
    "standing": "The noise rate that confident predictions suggest, less the median site's.",
    "reviewed": "Earlier reviews whose result the site has reported.",
    "changes_claimed": "The labels that the site says those reviews changed.",
    "changes_shown": "The changes that show in its evidence; about 60% of them at an honest site.",
    "trust": "The probability that the site corrects what it reviews.",
    "barred": "1 if it gets no reviews because its reports cannot be trusted.",
    "excess_loss": "The model's loss beyond its own uncertainty. Wrong labels raise it.",
    "report_gap": "How far its reported loss is from the loss that its gradient implies.",
    "contradicted": "1 if the report gap is too large for an honest report.",
    "inconsistency": "How unlike the other sites' its gradients are.",
    "loss_residual": "Its reported loss, less the loss that the other sites' predict for it.",
    "diversity": "How unlike its gradients are to those of the sites picked before it.",
    "inconsistency_rank": "Its rank by inconsistency plus diversity; 1 is the largest.",
    "residual_rank": "Its rank by the size of its loss residual; 1 is the smallest.",
    "rank_sum": "The sum of its two ranks. The smallest sum is picked next.",
    "pick": "Its position in the order of the picks.",
    "tied_with": "The number of other sites that had the same rank sum.",
    "loss": "The model's mean loss on its labels, as the site reports it.",
    "entropy": "The model's mean uncertainty on its rows, as the site reports it.",
    "gradient_distance": "The distance of its gradient from the centre of all sites' gradients.",
    "random_draw": "A random number from 0 to 1. The highest goes first.",
    "share": "Its reviews in the even split.",
}
_RANKING_SCORES = ("loss", "entropy", "gradient_distance", "random_draw")
"""The only score of a selector that grants whole sites, highest first."""
_NO_ROOM = "It had no room for a grant: no rows were left to review, or it had no capacity."


def get_score_title(name: str) -> str:
    """Return the score `name` in words."""
    return name.replace("_", " ").capitalize()


def get_score_definition(name: str) -> str:
    """Return a sentence that defines the score `name`."""
    return _DEFINITIONS.get(name, "Defined by the selector's own documentation.")


def explain_missing_grants(selection: Selection, sites: Iterable[str]) -> dict[str, str]:
    """Return a sentence for each of `sites` that has no grant in `selection`."""
    granted_sites = {grant.site for grant in selection.grants}
    values = {
        site: scores[name]
        for site, scores in selection.scores.items()
        for name in _RANKING_SCORES
        if scores.keys() == {name}
    }
    ordered_values = sorted(values.values())
    cutoff = min((values[site] for site in granted_sites & values.keys()), default=0)

    def explain_site(site: str) -> str:
        if selection.scores and site not in selection.scores:
            return "It did not send this stage's evidence, so it was not considered."
        scores = selection.scores.get(site, {})
        if sentence := _explain_by_scores(scores):
            return sentence
        if not granted_sites:
            return "No site got reviews in this stage."
        if site not in values:
            return "The selector preferred other sites."
        if values[site] > cutoff:
            return _NO_ROOM
        rank = len(values) - bisect_right(ordered_values, values[site]) + 1
        return (
            f"Its {get_score_title(*scores).lower()}, {values[site]:.4g}, ranks {rank} of "
            f"{len(values)}, and the stage's reviews went to sites that rank higher."
        )

    return {site: explain_site(site) for site in sites if site not in granted_sites}


def _explain_by_scores(scores: Mapping[str, float]) -> str:
    """Return the reason that the `scores` of `audit`, `gpaec` or `uniform` give, or else ""."""
    if scores.get("contradicted"):
        return "Its reported loss contradicts its gradient, so it is barred."
    if scores.get("barred"):
        return "Its claimed corrections do not show in its evidence, so it is barred."
    if scores.get("reviews_that_pay") == 0:
        return "None of its unreviewed rows is likely enough to be wrong to merit a review."
    if scores.get("grant_limit") == 0:
        return "It could take no reviews: it had an open grant, no capacity or no rows left."
    if {"grant_limit", "error_rate"} <= scores.keys():
        return (
            f"About {scores['error_rate']:.0%} of its labels are estimated to be wrong, and "
            "reviews were expected to be worth more at other sites or in a later stage."
        )
    if "rank_sum" in scores:
        return (
            f"Its ranks by inconsistency and by loss residual sum to {scores['rank_sum']:g}, and "
            "the stage's reviews went to the sites with the smallest sums."
        )
    if "diversity" in scores:
        return "It was not ranked: the stage had no reviews, or the site had no room for them."
    if scores.get("share") == 0:
        return "The even split left it none: there were too few reviews, or it had no room."
    return ""
