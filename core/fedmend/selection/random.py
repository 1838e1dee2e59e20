"""The `random` selector."""

from fedmend.seeds import create_generator
from fedmend.selection.base import Selection, Selector, Situation
from fedmend.selection.whole_sites import highest_first


class Random(Selector):
    """Selects whole sites in uniformly random order."""

    def select(self, situation: Situation) -> Selection:
        rng = create_generator(situation.seed, situation.stage, "lots")
        return highest_first(situation, "random_draw", rng.random(len(situation.sites)))
