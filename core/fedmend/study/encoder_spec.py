"""The `[data.encoder]` table: a pretrained model, pinned so that all sites compute the same."""

import shlex
from typing import Annotated, Any, Literal

from pydantic import Field, StringConstraints, model_validator

from fedmend.settings import Settings

MAX_WIDTH = 16_384
PROBE_VALUE_COUNT = 4

Modality = Literal["image", "text"]


def format_pin_command(name: str = "NAME") -> str:
    """Return the command that appends the table of the encoder `name` to a study file."""
    return f"`fedmend encoder pin {shlex.quote(name)} >> study.toml`"


class EncoderFiles(Settings):
    """Identifies the files of a pretrained model."""

    name: Annotated[str, StringConstraints(min_length=1, max_length=1_000)]
    """A Hugging Face repository or, without a `revision`, the directory that was pinned."""
    revision: Annotated[str, StringConstraints(pattern="^[0-9a-f]{40}$")] | None = None
    """The repository's commit."""
    digest: Annotated[str, StringConstraints(pattern="^[0-9a-f]{64}$")]
    """The SHA-256 over the weights, the configuration and the preprocessing files."""


class EncoderSpec(EncoderFiles):
    """An encoder's files, and what they must compute."""

    modality: Modality
    width: int = Field(ge=1, le=MAX_WIDTH)
    """The number of features of one sample."""
    probe: tuple[float, ...] = Field(min_length=PROBE_VALUE_COUNT, max_length=PROBE_VALUE_COUNT)
    """Projections of a fixed input's features, which detect a library that preprocesses it
    differently."""

    @model_validator(mode="before")
    @classmethod
    def _require_pin(cls, values: Any) -> Any:
        match values:
            case str(name) | {"name": str(name)} if isinstance(values, str) or len(values) == 1:
                raise ValueError(
                    f"{name!r} is not pinned; remove it, and run {format_pin_command(name)}"
                )
        return values
