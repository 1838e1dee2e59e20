"""The counts from which every measure is computed, and their score bins.

A *stratum* is one binary problem. Two classes give one: the positive class against the other. More
classes give one each, against the rest, or else a single one that pools those problems.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from fedmend.arrays import Array, Floats, Ints
from fedmend.evaluation.decision import DecisionRule, predict_classes

_LOGIT_SCALE = 0.7
"""The distance in logits from the central edge beyond which bins widen geometrically."""


@dataclass(frozen=True)
class ScoreBins:
    """The binning of predicted probabilities, and the model's `rule` if it has two classes."""

    rule: DecisionRule | None
    stratum_count: int
    bin_count: int
    """An even number."""
    logit_span: float
    """The distance in logits from the central edge to the outermost ones."""

    @cached_property
    def edges(self) -> Floats:
        """The (bin_count + 1,) edges from 0 to 1. The central one is the rule's threshold."""
        centre = self.rule.threshold if self.rule else 0.5
        limit = np.arcsinh(self.logit_span / _LOGIT_SCALE)
        odds_ratios = np.exp(_LOGIT_SCALE * np.sinh(np.linspace(-limit, limit, self.bin_count - 1)))
        edges = np.r_[0, centre * odds_ratios / (centre * odds_ratios + 1 - centre), 1]
        edges[self.bin_count // 2] = centre
        return np.asarray(edges)

    @cached_property
    def midpoints(self) -> Floats:
        """The (bin_count,) probability that represents each bin."""
        low, high = self.edges[:-1], self.edges[1:]
        # Inner bins use the midpoint in logits, as scores are roughly symmetric on that scale.
        weights = np.sqrt([low * high, (1 - low) * (1 - high)])
        weights[:, [0, -1]] = np.array([low + high, 2 - low - high])[:, [0, -1]]
        return np.asarray(weights[0] / weights.sum(0))

    @property
    def table_shape(self) -> tuple[int, int, int]:
        """(strata, negative or positive, bins). An extra last bin is for withheld scores."""
        return self.stratum_count, 2, self.bin_count + 1

    def find_cells(self, probabilities: Array, labels: Ints) -> Ints:
        """Return each row's flat indices into `table_shape`: (rows, 1), or else (rows, classes)."""
        classes = np.arange(probabilities.shape[1])
        if self.rule:
            classes = np.array([self.rule.positive_class])
        # An invalid threshold gives unsorted edges, with which one row could affect another's bin.
        bins = np.searchsorted(np.sort(self.edges[1:-1]), probabilities[:, classes], side="right")
        strata = classes % self.stratum_count
        return np.asarray((2 * strata + (labels[:, None] == classes)) * (self.bin_count + 1) + bins)


def sum_one_hot(cells: Ints, shape: tuple[int, ...], row_weights: Floats | None = None) -> Floats:
    """Sum per-row one-hot tables of `shape`, each multiplied by its entry in `row_weights`.

    `cells` is (rows,) or (rows, n): the flat indices at which each row's table is 1. Every
    evaluation count that a site sends is such a sum.
    """
    if row_weights is not None:
        row_weights = np.repeat(row_weights, cells[:1].size)
    sums = np.bincount(cells.ravel(), row_weights, minlength=int(np.prod(shape)))
    return sums.reshape(shape).astype(np.float64)


def count_confusions(
    probabilities: Array, labels: Ints, row_weights: Floats | None = None
) -> Floats:
    """Return the (classes, classes) sum of `row_weights` by most probable class and by label."""
    class_count = probabilities.shape[1]
    cells = probabilities.argmax(1) * class_count + labels
    return sum_one_hot(cells, (class_count, class_count), row_weights)


@dataclass(frozen=True)
class EvaluationCounts:
    """The sums over some evaluation rows. They need not be integers."""

    bins: ScoreBins
    row_counts: Floats
    """(classes + 1,) rows by label. The last entry counts rows whose label was withheld."""
    correct_counts: Floats
    """(classes + 1,) correct predictions among those."""
    score_counts: Floats
    """The score histograms, of shape `bins.table_shape`."""
    rows_per_patient: float = 1.0
    score_variance: float = 0.0
    """The variance that rounding adds to a sum of `score_counts`."""
    decision_variance: float = 0.0
    """The same for `correct_counts`."""
    noise_variance: float = 0.0
    """The variance of the privacy noise in each cell of the table that the counts come from."""
    confusion_counts: Floats | None = None
    """For ordered classes, the (classes, classes) rows by prediction and by label."""

    @classmethod
    def from_predictions(
        cls,
        probabilities: Array,
        labels: Ints,
        rule: DecisionRule | None,
        patients: Ints | None = None,
        *,
        is_ordered: bool = False,
    ) -> Self:
        """Count (rows, classes) `probabilities` exactly, in fine bins. Not for sending."""
        class_count = probabilities.shape[1]
        bins = ScoreBins(rule, 1 if rule else class_count, 4096 if class_count <= 64 else 512, 30)
        is_correct = predict_classes(probabilities, rule) == labels
        return cls(
            bins,
            sum_one_hot(labels, (class_count + 1,)),
            sum_one_hot(labels[is_correct], (class_count + 1,)),
            sum_one_hot(bins.find_cells(probabilities, labels), bins.table_shape),
            1.0 if patients is None else len(labels) / max(len(np.unique(patients)), 1),
            confusion_counts=count_confusions(probabilities, labels) if is_ordered else None,
        )

    def apply_rule(self, rule: DecisionRule | None) -> Self:
        """Return the counts at `rule`, interpolating if its threshold lies inside a bin."""
        if rule is None or rule == self.bins.rule:
            return self
        negatives, positives = self.score_counts[0, :, :-1]
        edges = self.bins.edges
        positive_fractions = (edges[1:] - rule.threshold) / np.maximum(np.diff(edges), 1e-300)
        positive_fractions = positive_fractions.clip(0, 1)
        correct_counts = np.zeros(3)
        row_counts = np.r_[self.row_counts[:2], 0]
        for label, histogram, correct_fractions in (
            (rule.positive_class, positives, positive_fractions),
            (1 - rule.positive_class, negatives, 1 - positive_fractions),
        ):
            if histogram.any():
                correct_counts[label] = (
                    row_counts[label] * (histogram @ correct_fractions) / histogram.sum()
                )
            else:
                row_counts[label] = 0
        return replace(
            self,
            row_counts=row_counts,
            correct_counts=correct_counts,
            decision_variance=self.score_variance,
        )


def impute_withheld_scores(score_counts: Floats) -> Floats | None:
    """Distribute the last bin of `score_counts` like the other rows with the same label.

    Return (strata, 2, bins) histograms, or None if a label has only withheld scores.
    """
    known, withheld = score_counts[..., :-1], score_counts[..., -1:]
    reference = np.where(known.any(2, keepdims=True), known, known.sum(0))
    totals = reference.sum(2, keepdims=True)
    if not known.any() or withheld[totals == 0].any():
        return None
    return np.asarray(known + withheld * reference / np.where(totals, totals, 1))
