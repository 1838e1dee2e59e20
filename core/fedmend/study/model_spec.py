"""The `[model]` table of the study file."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from fedmend.names import require_distinct_names
from fedmend.settings import Name, Settings, Text
from fedmend.study.encoder_spec import EncoderSpec

ModelKind = Literal["linear", "mlp", "cnn", "custom", "encoder", "given"]
RANDOM_WEIGHTS = "random"

_IMPLIED_KINDS = {"encoder": "encoder", "hidden": "mlp", "batch_norm": "mlp"}
"""The `kind` that each key implies if the table states none."""
_LAYERED_KINDS = ("linear", "mlp", "cnn", "custom")
_KINDS_BY_KEY = {
    "probability_columns": ("given",),
    "weights": _LAYERED_KINDS,
    "train": _LAYERED_KINDS,
    "standardize": (*_LAYERED_KINDS, "encoder"),
    "train_blocks": ("encoder",),
}
"""The kinds to which each optional key applies."""


def _check_weights(text: str) -> str:
    text = text.lower().removeprefix("sha256:")
    if text != RANDOM_WEIGHTS and not re.fullmatch(r"[0-9a-f]{64}", text):
        raise ValueError(
            f"expected the 64 digits that `sha256sum FILE.safetensors` prints, got {text[:80]!r}"
        )
    return text


class ModelSpec(Settings):
    """The `[model]` table. Each machine maps a custom model's `name` to its own code."""

    kind: Literal["auto", ModelKind] = "auto"
    """The kind "auto" becomes "linear" or "mlp" once the amount of data is known. With "given",
    each site supplies predictions, and nothing is trained."""
    hidden: tuple[Annotated[int, Field(ge=1, le=65_536)], ...] = Field((128,), max_length=16)
    batch_norm: bool = False
    name: Name | None = None
    probability_columns: tuple[Text, ...] | None = None
    """For the kind "given": the column of each class, in the order of `classes`."""
    weights: Annotated[str, AfterValidator(_check_weights)] | None = None
    """The SHA-256 of a file of pretrained weights. None keeps those that a custom model's own code
    loads, and `RANDOM_WEIGHTS` replaces its trainable ones."""
    train: tuple[Text, ...] | None = None
    """The pretrained layers to train. None: all that a custom model's code does not freeze."""
    standardize: bool | None = None
    """Whether the sites' statistics scale the inputs. None: unless the weights have a digest."""
    encoder: EncoderSpec | None = None
    train_blocks: Annotated[int, Field(ge=0)] | Literal["all"] | None = None
    """How many of the last blocks of `encoder` are trained. None: one."""

    @property
    def weights_digest(self) -> str | None:
        return None if self.weights == RANDOM_WEIGHTS else self.weights

    def get_probability_columns(self, classes: Sequence[str]) -> tuple[str, ...]:
        """Return the column of each of `classes`, or () unless the kind is "given"."""
        if self.kind != "given":
            return ()
        return self.probability_columns or tuple(f"p_{name}" for name in classes)

    @model_validator(mode="before")
    @classmethod
    def _infer_kind(cls, values: Any) -> Any:
        keys = values if isinstance(values, dict) else {}
        kinds = [kind for key, kind in _IMPLIED_KINDS.items() if keys.get(key) is not None]
        return {"kind": kinds[0], **values} if kinds else values

    @model_validator(mode="after")
    def _validate(self) -> Self:
        for key, kind in (("name", "custom"), ("encoder", "encoder")):
            if (self.kind == kind) != (getattr(self, key) is not None):
                raise ValueError(f'`{key}` and kind = "{kind}" go together')
        for key, kinds in _KINDS_BY_KEY.items():
            if getattr(self, key) is not None and self.kind not in kinds:
                raise ValueError(
                    f"`{key}` needs `kind` to be {' or '.join(map(repr, kinds))}, not {self.kind!r}"
                )
        if self.encoder and self.encoder.modality != "image":
            raise ValueError("`encoder` must read images; use [data.encoder] for text")
        require_distinct_names(self.probability_columns or (), "probability columns")
        return self
