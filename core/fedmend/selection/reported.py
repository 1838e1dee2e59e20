"""The `loss` and `entropy` selectors, which rank sites by a reported value without verifying it."""

from fedmend.selection.base import Selection, Selector, Situation
from fedmend.selection.whole_sites import highest_first


class HighestLoss(Selector):
    """Selects whole sites by descending mean loss."""

    needs = ("loss",)

    def select(self, situation: Situation) -> Selection:
        return highest_first(situation, "loss", situation.evidence["loss"])


class HighestEntropy(Selector):
    """Selects whole sites by descending mean prediction entropy."""

    needs = ("entropy",)

    def select(self, situation: Situation) -> Selection:
        return highest_first(situation, "entropy", situation.evidence["entropy"])
