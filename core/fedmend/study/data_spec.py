"""The `[data]` table of the study file, which docs/data.md describes."""

import math
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from fedmend.names import require_distinct_names
from fedmend.settings import Settings, Text
from fedmend.study.encoder_spec import EncoderSpec, format_pin_command

MAX_INPUT_VALUES = 1 << 22
BACKBONE_FEATURE_COUNT = 2_048
MAX_SLICES = 4_096

Plane = Literal["axial", "coronal", "sagittal"]

_KINDS_BY_KEY = {
    **dict.fromkeys(("features", "categories", "missing_by_column", "ranges", "text"), ("table",)),
    **dict.fromkeys(("plane", "slices", "pooling"), ("volumes",)),
    "backbone": ("images",),
    "window": ("images", "volumes"),
    "encoder": ("table", "images", "volumes"),
}


class DataSpec(Settings):
    """The `[data]` table: the format of a sample, which is the same at every site."""

    kind: Literal["table", "arrays", "images", "volumes"]
    id: Text | None = None
    label: Text = "label"
    group: Text | Literal[""] | None = None
    """The column that identifies the patient. None: the format's default, if any. "": no groups."""
    features: tuple[Text, ...] = ()
    text: Text | None = None
    """The column of free text, which `encoder` reads."""
    categories: dict[Text, tuple[Text, ...]] = Field(default_factory=dict)
    missing: tuple[str, ...] = ("", "?")
    missing_by_column: dict[Text, tuple[str, ...]] | None = None
    """Further cells that mean "unknown" in one feature."""
    ranges: dict[Text, tuple[float, float]] | None = None
    """The lowest and highest plausible value of a numeric feature."""
    shape: tuple[PositiveInt, ...] = ()
    file: Text = "file"
    window: tuple[float, float] | None = None
    backbone: Literal["resnet-50"] | None = None
    encoder: EncoderSpec | None = None
    plane: Plane | None = None
    """The plane of a volume's slices. None: axial."""
    slices: int | None = Field(default=None, ge=1, le=MAX_SLICES)
    """The most slices of a volume to encode, evenly spaced. None: all."""
    pooling: Literal["mean", "max"] | None = None
    """How the features of a volume's slices are combined. None: by their mean."""
    test: str | None = None
    holdout: float = Field(default=0.2, ge=0, le=0.5)

    @property
    def feature_slices(self) -> dict[str, slice]:
        """The model inputs of each table column. A categorical column is one-hot encoded."""
        slices, start = {}, 0
        for name in self.features:
            slices[name] = slice(start, start + (len(self.categories.get(name, ())) or 1))
            start = slices[name].stop
        return slices

    @property
    def text_slice(self) -> slice:
        """The model inputs that encode `text`, which follow the features. Empty without `text`."""
        start = max((columns.stop for columns in self.feature_slices.values()), default=0)
        return slice(start, start + (self.encoder.width if self.text and self.encoder else 0))

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one model input, after one-hot encoding, the encoder or the backbone."""
        if self.kind == "table":
            return (self.text_slice.stop,)
        if self.encoder:
            return (self.encoder.width,)
        return (BACKBONE_FEATURE_COUNT,) if self.backbone else self.shape

    @property
    def numeric_indices(self) -> list[int]:
        """The indices along the first axis of `input_shape` that are not one-hot columns."""
        slices, indices = self.feature_slices, range(self.input_shape[0])
        one_hot_indices = {index for name in self.categories for index in indices[slices[name]]}
        return [index for index in indices if index not in one_hot_indices]

    @property
    def has_sample_files(self) -> bool:
        """Whether a source is a directory or a manifest of images or volumes."""
        return self.kind in ("images", "volumes")

    @property
    def holdout_fraction(self) -> float:
        """The fraction of a site's rows held out for evaluation; zero if `test` is set."""
        return 0.0 if self.test else self.holdout

    @field_validator("backbone", mode="before")
    @classmethod
    def _reject_other_backbones(cls, name: Any) -> Any:
        if isinstance(name, str) and name != "resnet-50":
            command = format_pin_command(name)
            raise ValueError(f"must be 'resnet-50'; for {name!r}, remove it and run {command}")
        return name

    @model_validator(mode="after")
    def _validate(self) -> Self:
        for key, kinds in _KINDS_BY_KEY.items():
            if getattr(self, key) and self.kind not in kinds:
                kind_list = " or ".join(map(repr, kinds))
                raise ValueError(f"`{key}` applies to the kind {kind_list} only, not {self.kind!r}")
        if self.kind == "table":
            self._validate_table()
        if self.kind == "arrays" and not self.shape:
            raise ValueError("arrays need `shape`, the shape of one sample, such as [64]")
        if self.encoder or self.text or self.kind == "volumes":
            self._validate_encoder()
        elif self.kind == "images" and (len(self.shape) != 3 or self.shape[0] not in (1, 3)):
            raise ValueError(
                "images need `shape` = [channels, height, width], of 1 or 3 channels, "
                f"got {list(self.shape)}; or an encoder: run {format_pin_command()}"
            )
        if self.window and self.window[0] >= self.window[1]:
            raise ValueError(
                f"`window` is [black, white], the lower value first, got {list(self.window)}"
            )
        if max(math.prod(self.input_shape), math.prod(self.shape)) > MAX_INPUT_VALUES:
            raise ValueError(f"a sample may hold at most {MAX_INPUT_VALUES:,} values")
        return self

    def _validate_encoder(self) -> None:
        modality = "text" if self.kind == "table" else "image"
        if not self.encoder:
            subject = "`text` needs" if self.text else "volumes need"
            raise ValueError(f"{subject} an encoder: run {format_pin_command()}")
        if self.kind == "table" and not self.text:
            raise ValueError("a table's `encoder` needs `text`, the column that it reads")
        if self.encoder.modality != modality:
            raise ValueError(
                f"the kind {self.kind!r} needs an encoder of modality {modality!r}, but that of "
                f"{self.encoder.name!r} is {self.encoder.modality!r}"
            )
        if self.backbone:
            raise ValueError("`encoder` replaces `backbone`; remove one")
        if self.shape:
            raise ValueError("`encoder` resizes images with its own processor; remove `shape`")

    def _validate_table(self) -> None:
        if not self.features and not self.text:
            raise ValueError("a table needs `features`, the columns to learn from, or `text`")
        if self.shape:
            raise ValueError("a table takes its shape from `features`; remove `shape`")
        other_columns = filter(None, [self.id, self.text])
        require_distinct_names([*self.features, self.label, *other_columns], "columns")
        if self.group:
            require_distinct_names([*self.features, self.label, self.group], "columns")
        for column in (self.missing_by_column or {}).keys() - set(self.features):
            raise ValueError(f"`missing_by_column` names {column!r}, which is not in `features`")
        for column, (low, high) in (self.ranges or {}).items():
            if column not in self.features or column in self.categories:
                raise ValueError(f"`ranges` names {column!r}, which is not a numeric feature")
            if low >= high:
                raise ValueError(f"the range of {column!r} is [low, high], got {[low, high]}")
        for column, values in self.categories.items():
            if column not in self.features:
                raise ValueError(f"`categories` names {column!r}, which is not in `features`")
            if len(values) < 2:
                raise ValueError(f"{column!r} needs at least two categories")
            require_distinct_names(values, f"the categories of {column!r}")
