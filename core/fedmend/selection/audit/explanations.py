"""The text of `audit`'s grant reasons and advice."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fedmend.arrays import Arrays
from fedmend.selection.audit.sizing import MIN_GRANT_SIZE
from fedmend.selection.base import Situation
from fedmend.study.estimates import ErrorEstimate
from fedmend.study.ledger import Grant

MAX_LISTED_SITES = 5
"""The maximum number of site names in one sentence. Further sites are only counted."""


def format_reason(situation: Situation, grant: Grant, scores: Mapping[str, float]) -> str:
    """Return one sentence, suitable for the site, that explains `grant` from its `scores`."""
    estimate = (
        f"about {scores['error_rate']:.0%} of its labels are wrong "
        f"(likely {scores['error_rate_low']:.0%} to {scores['error_rate_high']:.0%})"
    )
    if scores["reviewed"]:
        premise = (
            f"Its {scores['reviewed']:,.0f} earlier reviews changed "
            f"{scores['changes_claimed']:,.0f} labels, and now {estimate}"
        )
    else:
        premise = f"No review has checked this site yet; the model's guess is that {estimate}"
    rows = f"{grant.reviews:,} in random order"
    if ranked_count := grant.reviews - grant.random_slice:
        rows = f"{grant.random_slice:,} at random and the most suspect {ranked_count:,}"
    quotas = zip(situation.classes, grant.label_quotas, strict=False)
    if labels := ", ".join(f"{quota:,} labelled {name}" for name, quota in quotas if quota):
        rows += f" ({labels})"
    verb = "should" if scores["reviewed"] else "might"
    return f"{premise}, so reviewing {rows} {verb} correct about {scores['expected_fixes']:,.0f}."


def format_advice(
    situation: Situation,
    score_arrays: Arrays,
    errors: ErrorEstimate,
    min_yield: float,
    is_yield_low: bool,
) -> str:
    """Describe the remaining `errors`, whether review still pays, and the barred sites.

    `score_arrays` maps each score name to a (sites,) array. `is_yield_low` says whether reviews
    have shown a yield below `min_yield`; only then may the text advise stopping.
    """
    sentences = [errors.describe()]
    granted_count = score_arrays["granted"].sum()
    if granted_count and errors.review_count:
        fix_count = score_arrays["expected_fixes"].sum()
        sentences.append(
            f"This stage's {granted_count:,} reviews should correct about {fix_count:,.0f}."
        )
    elif granted_count:
        sentences.append(f"This stage's {granted_count:,} reviews will test that guess.")
    if is_yield_low:
        sentences.append(f"Fewer than {min_yield:.0%} of the latest reviews found an error.")
    paying_count = score_arrays["reviews_that_pay"] @ ~score_arrays["barred"]
    if is_yield_low and not paying_count:
        sentences.append("More review no longer pays, so only spot checks are granted.")
    elif (unspent_count := situation.reviews - granted_count) >= MIN_GRANT_SIZE:
        verb = "roll over" if situation.later_reviews else "are unspent"
        sentences.append(
            f"{unspent_count:,} reviews {verb}, as the sites worth reviewing can take no more now."
        )
    return " ".join([*sentences, *_describe_barred_sites(situation, score_arrays)])


def _describe_barred_sites(situation: Situation, score_arrays: Arrays) -> Iterator[str]:
    is_contradicted = score_arrays["contradicted"]
    is_unverified = score_arrays["barred"] & ~is_contradicted
    for site_mask, cause in (
        (is_contradicted, "the reported loss and entropy contradict the gradient"),
        (is_unverified, "the corrections claimed do not show in the evidence"),
    ):
        if site_mask.any():
            names = [situation.sites[index] for index in np.flatnonzero(site_mask)]
            yield f"No reviews go to {format_site_names(names)}: {cause}."


def format_site_names(names: Sequence[str]) -> str:
    """Join the first `MAX_LISTED_SITES` of `names`, and count the rest."""
    omitted_count = len(names) - MAX_LISTED_SITES
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(names[:MAX_LISTED_SITES]) + suffix
