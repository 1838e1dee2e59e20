"""Which sites have a feature far from the consortium's, and the limit on their reviews.

A misread feature makes the model dispute correct labels, which a selector takes for label noise.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedmend.arrays import Arrays
from fedmend.engine.private_scheme import get_noise_scales
from fedmend.engine.state import State
from fedmend.robust_statistics import clip_row_counts
from fedmend.selection.audit.explanations import format_site_names
from fedmend.selection.base import Selection, Situation
from fedmend.site.feature_ranges import MARGIN_FIELD, MIN_MARGIN, RANGES_KEY
from fedmend.study.tasks import MAX_COUNT, Replies

QUESTIONED_ROW_WEIGHT = 0.25
"""The weight of a questioned site's rows in its share of a stage's reviews."""
_MIN_Z_SCORE = 3.0
"""A noisy margin must exceed `MIN_MARGIN` by this many standard deviations."""


def record_questions(state: State, assessments: Replies, noise_stds: Mapping[str, float]) -> State:
    """Return `state` with the `questioned_sites` that `assessments` show.

    `noise_stds` has the planned noise by field name. A site that is absent keeps its question. Once
    all sites fit one side of a tie, as after one has corrected its unit, the other is dropped.
    """
    if MARGIN_FIELD not in assessments.arrays or "ranges" not in state.groups:
        return state
    margins = assessments.arrays[MARGIN_FIELD].clip(-MAX_COUNT, MAX_COUNT)
    ranges, groups = state.groups["ranges"][RANGES_KEY], state.groups
    stds = noise_stds.get(MARGIN_FIELD, 0) * get_noise_scales(assessments)
    if np.array_equal(*ranges):
        margins, stds = margins.mean(1, keepdims=True), stds / np.sqrt(2)
    ratios = margins / (MIN_MARGIN + _MIN_Z_SCORE * stds[:, None])
    side = int(ratios.max(0).argmin())
    is_complete = {*state.questioned_sites} <= {*assessments.sites} and len(assessments.sites) > 1
    if is_complete and ratios[:, side].max() < 0.5 and ratios.max() >= 1:
        settled: Arrays = {RANGES_KEY: ranges[[side, side]]}
        ratios, groups = ratios[:, [side]], groups | {"ranges": settled}
    sites = {*state.questioned_sites} - {*assessments.sites}
    sites |= {assessments.sites[index] for index in np.flatnonzero(ratios.max(1) >= 1)}
    return replace(state, questioned_sites=tuple(sorted(sites)), groups=groups)


def limit_reviews(situation: Situation, questioned_sites: Sequence[str]) -> Situation:
    """Return `situation` with the room of `questioned_sites` cut to their weighted share by rows.

    If every site is questioned, each can still get its whole share.
    """
    is_questioned = np.array([site in questioned_sites for site in situation.sites], bool)
    if not is_questioned.any():
        return situation
    weights = clip_row_counts(situation.rows) * np.where(is_questioned, QUESTIONED_ROW_WEIGHT, 1)
    shares = np.ceil(situation.reviews * weights / weights.sum()).astype(np.int64)
    limited_room = np.minimum(situation.room, shares)
    return replace(situation, room=np.where(is_questioned, limited_room, situation.room))


def add_advice(selection: Selection, questioned_sites: Sequence[str]) -> Selection:
    """Return `selection` with a sentence on `questioned_sites`, if there are any."""
    if not questioned_sites:
        return selection
    sentence = (
        f"Reviews are limited at {format_site_names(questioned_sites)}, where a feature is far "
        "from other sites' values, and a wrong unit would look like wrong labels."
    )
    return replace(selection, advice=f"{selection.advice} {sentence}".lstrip())
