"""A selector's estimate of the wrong labels that remain. The field names are a stored format."""

from dataclasses import dataclass

INTERVAL_PROBABILITY = 0.9


@dataclass(frozen=True)
class CountEstimate:
    """A count with an interval of probability `INTERVAL_PROBABILITY`."""

    estimate: float
    low: float
    high: float


@dataclass(frozen=True)
class ErrorEstimate:
    """The wrong labels among the training rows of the sites that took part in a stage.

    Each estimate is a median, so those of the parts need not sum to `total`.
    """

    total: CountEstimate
    by_site: dict[str, CountEstimate]
    by_class: tuple[CountEstimate, ...]
    """By the label that the rows have now, in the order of the study's classes."""
    review_count: int
    """The reviews that the estimate rests on. If zero, it is only the model's guess."""

    def describe(self) -> str:
        """Return a sentence that states `total` and what supports it."""
        total = self.total
        errors = f"{total.estimate:,.0f} wrong label{'' if total.estimate == 1 else 's'}"
        interval = f"likely {total.low:,.0f} to {total.high:,.0f}"
        if not self.review_count:
            return f"No review has checked this yet: the model's guess is {errors} ({interval})."
        verb = "remains" if total.estimate == 1 else "remain"
        return f"From {self.review_count:,} reviews, about {errors} {verb} ({interval})."
