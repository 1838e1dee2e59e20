"""The selector interface: `Selector.select` maps a `Situation` to a `Selection`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from fedmend.arrays import Array, Arrays, Floats, Ints
from fedmend.settings import Settings
from fedmend.study.estimates import ErrorEstimate
from fedmend.study.ledger import Grant

MapFunction = Callable[..., Iterable[Any]]
"""A callable with the signature of the built-in `map`, such as `Executor.map`."""


@dataclass(frozen=True)
class Situation:
    """The complete input of one selection. The coordinator stores it, so it can be replayed.

    The stored copy has `sketch_summary` in place of the "sketches" evidence. The first axis of
    every other array follows `sites`. A selector must not modify any of the values.
    """

    stage: int
    """The stage number, starting at 1."""
    seed: int
    """The seed for all of the selector's randomness. It differs from stage to stage."""
    sites: tuple[str, ...]
    """The names of the sites that sent all the evidence: sorted, and never empty.

    The set can change between stages. A missing site is unscored, not free of errors.
    """
    rows: Ints
    """(sites,) training row counts, as reported by the sites."""
    room: Ints
    """(sites,) maximum grant size: the rows not yet reviewed or reserved, capped by capacity."""
    evidence: Arrays
    """The arrays that `Selector.needs` requests, by name. See there for their shapes.

    Sites report these values, so they can be false or extreme. Replies are validated only for
    shape, finiteness and the range of counts.
    """
    reviews: int
    """The number of reviews that this stage may grant, including those left by earlier stages."""
    later_reviews: int = 0
    """The number of reviews budgeted for later stages. It is 0 in the last stage."""
    max_sites: int | None = None
    """The study's `budget.max_sites_per_stage`, or None for no limit."""
    grants: tuple[Grant, ...] = ()
    """The grants of all earlier stages, with their current state, progress and tally."""
    memory: dict[str, Any] = field(default_factory=dict)
    """The previous stage's `Selection.memory`. It is empty in the first stage."""
    classes: tuple[str, ...] = ()
    """The study's class names or, if it is multi-label, its `LabelTask.review_classes`."""
    class_counts: Array = field(default_factory=lambda: np.zeros((0, 0)))
    """(sites, classes) label counts, which the sites round."""
    error_values: Floats = field(default_factory=lambda: np.zeros(0))
    """(classes,) value of correcting an error, by its true class."""
    label_prevalence: Floats = field(default_factory=lambda: np.zeros((0, 2)))
    """In a multi-label study, the (labels, 2) fractions that lack and that have each label."""
    noise_stds: Arrays = field(default_factory=dict)
    """By name, the (sites,) standard deviation of the privacy noise in each entry of `evidence`.

    Empty without noise. With it, counts are floats and may be negative. There are also "rows",
    "class_counts", "tally" for `Tally.noisy_counts`, and "log_scale" for the logarithm of the
    factor that converted counts of patients to counts of rows.
    """
    sketch_summary: Arrays = field(default_factory=dict)
    """In a replay, the stored result of `Selector.summarize_sketches`. Otherwise empty."""

    def tabulate_scores(self, score_arrays: Arrays) -> dict[str, dict[str, float]]:
        """Convert `score_arrays`, (sites,) arrays by score name, to `Selection.scores`.

        Non-finite values are omitted, so NaN marks a score that does not apply to a site.
        """
        columns = (values.astype(float).tolist() for values in score_arrays.values())
        return {
            site: {
                name: value
                for name, value in zip(score_arrays, values, strict=True)
                if math.isfinite(value)
            }
            for site, *values in zip(self.sites, *columns, strict=True)
        }


@dataclass(frozen=True)
class Selection:
    """A selector's decision for one stage."""

    grants: tuple[Grant, ...]
    """At most one `Grant(situation.stage, site, reviews, random_slice, reason)` per site.

    `random_slice` of the `reviews` rows are sampled at random, and the rest follow the site's own
    ranking. `reason` is a sentence that explains the grant to the operator.
    """
    scores: dict[str, dict[str, float]] = field(default_factory=dict)
    """{site: {score name: finite value}}, also for sites without a grant. Shown to the operator.

    `Situation.tabulate_scores` builds it from arrays.
    """
    memory: dict[str, Any] = field(default_factory=dict)
    """JSON-serializable state, which becomes the next stage's `Situation.memory`."""
    advice: str = ""
    """Text for the operator about the study as a whole."""
    errors: ErrorEstimate | None = None
    """The wrong labels that remain before these grants, if the selector estimates them."""


class Selector(ABC):
    """The base class of policies that allocate each stage's reviews to sites.

    A subclass lists the evidence that it requires in `needs`, and implements `select`. One that
    only ranks sites can delegate to `fedmend.selection.whole_sites.highest_first`:

        class LeastAgreement(Selector):
            needs = ("agreement",)

            def select(self, situation: Situation) -> Selection:
                disagreement = 1 - situation.evidence["agreement"][:, 0]
                return highest_first(situation, "disagreement", disagreement)

    Register the class in the entry point group "fedmend.selectors", and install its package at the
    coordinator and at every site. A study names the entry point in its `selector` key.
    """

    Options: ClassVar[type[Settings]] = Settings
    """A `Settings` subclass whose fields are the selector's keys in the study's `[options]`."""
    needs: ClassVar[tuple[str, ...]] = ()
    """The evidence to request from sites: "sketches", and keys of `site.evidence.MEASURES`.

    Sites send no other evidence. Each name adds one array to `Situation.evidence`:

    - "sketches": (sites, probes, indices) entries of the mean gradient at random weights. They
      are not stored; see `summarize_sketches`.
    - "loss", "entropy": (sites,) means under the trained model, in nats.
    - "head_gradient": arrives as "excess_loss", the (sites,) loss minus entropy that it implies.
    - "agreement": (sites, 2) fractions of labels that are the model's first and second class.
    - "mean_prediction": (sites, classes) mean predicted probabilities.
    - "confident_disagreement": (sites, 2) fractions whose ratio estimates the noise rate.
    - "label_scores": (sites, strata, bins) counts of unreviewed rows by label stratum and by
      `site.label_ranking.BIN_SCORES`. Requesting it makes sites weight their random slices.
    - "disputed_by_label": (sites, classes) counts of unreviewed rows that the model disputes.
      In a multi-label study they are (sites, labels), by each row's most doubtful label.
    - "suspects": (sites, bins) counts of unreviewed rows by `site.label_ranking.BIN_MARGINS`.
    - "reviewed": (sites,) counts of reviewed rows.
    - "disputed": (sites,) counts of reviewed labels that the model disputes. Requires "reviewed".
    """
    private_needs: ClassVar[tuple[str, ...] | None] = None
    """Replaces `needs` in a study with privacy noise, where each request dilutes the others."""
    single_label_needs: ClassVar[tuple[str, ...]] = ()
    """Those of `needs` that a multi-label study does not request."""
    estimates_errors: ClassVar[bool] = False
    """If True, `select` is called once more after the final training, with no reviews to grant and
    no "sketches", and only its `Selection.errors` is used."""
    map: MapFunction = map
    """Runs parallelizable work. The simulator replaces it on the instance to use a cluster."""

    def __init__(self, options: Settings) -> None:
        """Store `options`, a validated instance of `Options`."""
        self.options = options

    def summarize_sketches(self, situation: Situation) -> Arrays:
        """Return what `select` derives from the "sketches" of `situation`, such as their scores.

        Records can be reconstructed from sketches, so the coordinator stores only this result, and
        a replay receives it as `Situation.sketch_summary`. If it is empty, as by default, a
        selector that needs "sketches" cannot be replayed.
        """
        return {}

    @abstractmethod
    def select(self, situation: Situation) -> Selection:
        """Return the grants for `situation.stage`. Called once per stage, after training.

        The grants must total at most `situation.reviews`; the remainder carries over to the next
        stage. Each should fit its site's `situation.room`, and their number `situation.max_sites`.

        The result must be a pure function of `situation` and `self.options`, because a restart or a
        replay repeats the call on a new instance. Derive randomness from `situation.seed`, and keep
        state in `Selection.memory`, never on `self`.
        """
