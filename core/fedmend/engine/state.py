"""The engine's state: a small JSON header, and named groups of arrays."""

import json
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from fedmend.arrays import Arrays
from fedmend.study.tasks import Phase

STAGE_GROUPS = ("training", "probe", "early", "describe", "secure", "broadcast")
"""The groups that are dropped when a stage ends."""


@dataclass(frozen=True, eq=False)
class State:
    """The progress of one study. The field names and group names are a stored format."""

    serial: int = 0
    """Incremented by every step, so it identifies a task."""
    stage: int = 1
    """From 1. One more stage follows the budget's last, to train the final model."""
    phase: Phase = Phase.DESCRIBE
    round: int = 0
    sites: tuple[str, ...] = ()
    """The stage's participants. Axis 0 of the "census" group's arrays runs over them."""
    probed: tuple[str, ...] = ()
    """The sites that answered the probe task. Axis 0 of the "probe" group runs over them."""
    full_noise_sites: tuple[str, ...] = ()
    """Under secure aggregation, the sites that have said that they do not share the noise."""
    questioned_sites: tuple[str, ...] = ()
    """The sites whose latest assessment shows a feature far from the consortium's."""
    path_length: float = 0
    """The sum of the lengths of the weights' steps in this stage, if it may end early."""
    memory: dict[str, Any] = field(default_factory=dict)
    """The `Selection.memory` of the previous stage."""
    groups: dict[str, Arrays] = field(default_factory=dict)
    """Arrays by group name: "census" (each site's counts), "scaling", "architecture", "probe"
    (sketches), "training" (the learner's state), "carried" (the same, from the last stage),
    "describe" (between Describe steps), "secure" (between exchanges of secure aggregation),
    "ranges", "broadcast" (with compression, the weights that sites hold), "early" and "model". A
    group that a step does not change remains the same object, so the store need not write it again.
    """

    def advance_to(self, phase: Phase, groups: dict[str, Arrays], **changes: Any) -> Self:
        """Return the next state, in `phase`, with `groups` replaced. An empty group is dropped."""
        merged = {name: group for name, group in (self.groups | groups).items() if group}
        return replace(self, serial=self.serial + 1, phase=phase, groups=merged, **changes)

    def restart_stage(self) -> Self:
        """Return to the start of the stage. Use a new seed if labels may have changed."""
        return self.advance_to(
            Phase.DESCRIBE, {name: {} for name in STAGE_GROUPS}, round=0, probed=()
        )

    def serialize_header(self) -> str:
        """Return every field except `groups`, as JSON."""
        return json.dumps(
            {f.name: getattr(self, f.name) for f in fields(self) if f.name != "groups"}
        )

    @classmethod
    def from_header(cls, header: str, groups: dict[str, Arrays]) -> Self:
        """Rebuild a state from the output of `serialize_header` and its `groups`."""
        saved = json.loads(header)
        saved.update(
            phase=Phase(saved["phase"]), sites=tuple(saved["sites"]), probed=tuple(saved["probed"])
        )
        saved |= {
            key: tuple(saved.get(key, ())) for key in ("full_noise_sites", "questioned_sites")
        }
        return cls(**saved, groups=groups)
