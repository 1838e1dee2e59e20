"""Tasks that the coordinator sends, and replies, which consist only of declared arrays."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, Self

import numpy as np

from fedmend.arrays import Array, Arrays
from fedmend.errors import InvalidError

MAX_COUNT = 1 << 40


class Phase(StrEnum):
    """The phases of a stage, in order. docs/architecture.md says what each exchanges."""

    DESCRIBE = "describe"
    PROBE = "probe"
    TRAIN = "train"
    ASSESS = "assess"
    CORRECT = "correct"
    DONE = "done"


@dataclass(frozen=True)
class Task:
    """One unit of work, identical for every site that receives it."""

    phase: Phase
    stage: int
    round: int
    """The training round, from 0. Zero in every other phase."""
    seed: int
    arrays: Arrays = field(default_factory=dict)


@dataclass(frozen=True)
class Mechanism:
    """The Gaussian mechanism that releases a field of a study with differential privacy."""

    sensitivity: float
    """The largest L2 norm by which adding or removing one patient can change the field."""
    budget_fraction: float
    """The fraction of the study's μ² that one release spends."""
    is_holdout: bool = False
    """Whether the field depends only on held-out patients, who have a budget of their own."""


PUBLIC = Mechanism(0, 0)
"""For a field that does not depend on any patient, and so is sent without noise."""


@dataclass(frozen=True)
class Field:
    """The declaration of one array in a site's reply. Integer fields are non-negative counts.

    It drives the site's output filter, the coordinator's validation and the site's disclosure.
    """

    shape: tuple[int, ...]
    dtype: Literal["float32", "float64", "int64", "uint8"]
    description: str
    """The text that the disclosure shows to a privacy officer."""
    support: str | None = None
    """The name of the field, possibly this one, that holds the row count behind each entry of
    the leading axes. The output filter zeroes the entries whose count is below `min_rows`."""
    mechanism: Mechanism | None = None
    """With differential privacy, the output filter refuses a field that has none."""
    is_update: bool = False
    """Whether it is a float32 vector that moves the weights, so that a rounding error can be made
    up for in the next round. A large one is then sent compressed."""

    def find_problem(self, values: Array) -> str | None:
        """Describe how `values`, of shape (sites, ...), violate the declaration, or return None."""
        if values.shape[1:] != self.shape or values.dtype != self.dtype:
            actual = f"{values.dtype}{list(values.shape[1:])}"
            return f"is {actual}, but must be {self.dtype}{list(self.shape)}"
        if values.dtype.kind == "f":
            # The dot product is a fast test, but it can overflow on finite values.
            is_finite = math.isfinite(np.vdot(values, values)) or np.isfinite(values).all()
            return None if is_finite else "holds NaN or infinity"
        if values.min(initial=0) < 0 or int(values.max(initial=0)) > MAX_COUNT:
            return f"holds a count outside 0 to {MAX_COUNT:,}"
        return None


Fields = Mapping[str, Field]


@dataclass(frozen=True)
class Replies:
    """A block of replies. Axis 0 of each array runs over `sites`; an agent sends a block of one."""

    sites: tuple[str, ...]
    arrays: Arrays

    @classmethod
    def concatenate(cls, blocks: Iterable[Self]) -> Self:
        """Join `blocks` along the site axis."""
        blocks = list(blocks)
        if len(blocks) == 1:
            return blocks[0]
        arrays = {
            name: np.concatenate([block.arrays[name] for block in blocks])
            for name in blocks[0].arrays
        }
        return cls(tuple(*block.sites for block in blocks), arrays)

    def select_sites(self, sites: tuple[str, ...]) -> Arrays:
        """Return the arrays restricted to `sites`, in that order."""
        if sites == self.sites:
            return self.arrays
        index_by_site = {site: index for index, site in enumerate(self.sites)}
        site_indices = [index_by_site[site] for site in sites]
        return {name: values[site_indices] for name, values in self.arrays.items()}


@dataclass(frozen=True)
class StepPlan:
    """A task, its recipients, and the declaration of a valid reply."""

    task: Task
    sites: tuple[str, ...]
    """The recipients, sorted by name."""
    fields: Fields
    expected: Arrays = field(default_factory=dict)
    """Fields whose value the coordinator knows already, such as the probe weights' digest."""
    min_reply_count: int = 0
    """The step cannot end with fewer replies, whatever the study's quorum."""
    weights_delta: Arrays | None = None
    """With compression, the quantized step from the last round's weights, if any, to the task's."""

    def validate_replies(self, replies: Replies) -> None:
        """Raise InvalidError unless `replies` match `fields` and `expected`."""
        if replies.arrays.keys() != self.fields.keys():
            raise InvalidError(
                f"a {self.task.phase} reply holds exactly {sorted(self.fields)}, "
                f"got {[name[:40] for name in sorted(replies.arrays)[:20]]}"
            )
        for name, values in replies.arrays.items():
            if problem := self.fields[name].find_problem(values):
                raise InvalidError(f"the reply's {name!r} {problem}")
        for name, values in self.expected.items():
            if (replies.arrays[name] != values).any():
                raise InvalidError(
                    f"the reply's {name!r} differs from the coordinator's; "
                    "the two must run the same model"
                )
