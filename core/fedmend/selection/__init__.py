"""Selectors allocate each stage's reviews to sites. `SELECTORS` has the built-in ones by name.

To write a selector, start at `fedmend.selection.base.Selector`.
"""

from fedmend.selection.audit import Audit
from fedmend.selection.base import Selector
from fedmend.selection.distance import MeanDistance, MedianDistance
from fedmend.selection.gpaec import Gpaec
from fedmend.selection.inconsistency import gpaec_scores
from fedmend.selection.random import Random
from fedmend.selection.reported import HighestEntropy, HighestLoss
from fedmend.selection.uniform import Uniform

__all__ = ["SELECTORS", "gpaec_scores"]

SELECTORS: dict[str, type[Selector]] = {
    "audit": Audit,
    "gpaec": Gpaec,
    "random": Random,
    "uniform": Uniform,
    "loss": HighestLoss,
    "entropy": HighestEntropy,
    "mean-distance": MeanDistance,
    "median-distance": MedianDistance,
}
