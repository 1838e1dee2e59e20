"""The `[data]` table of a scenario file."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from fedmend.settings import Name, Settings


class DataSettings(Settings):
    """The source of the data and its preprocessing. docs/simulate.md explains every key."""

    source: str | None = None
    folder: Path | None = None
    study: Path | None = None
    sites: dict[Name, Path] = Field(default_factory=dict)
    predictions: Path | None = None
    """FILE.py:FUNCTION, which supplies each stage's predictions if `model.kind` is "given"."""
    rows: PositiveInt | None = None
    backbone: Literal["resnet-50"] | None = None
    image_size: int | None = Field(default=None, ge=8, le=1_024)
    components: PositiveInt | None = None
    validation: float = Field(default=0, ge=0, le=0.5)

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if (self.source is None) == (self.study is None):
            raise ValueError("give either `source`, or `study` with `sites`")
        if bool(self.sites) != (self.study is not None):
            raise ValueError("`study` and `sites` (each site's data path) must be given together")
        if self.study and (self.folder or self.backbone or self.image_size):
            raise ValueError("`folder`, `backbone` and `image_size` cannot be used with `study`")
        return self

    def resolve_paths(self, base_directory: Path) -> Self:
        """Return a copy whose relative paths are resolved against `base_directory`."""

        def resolve_path(path: Path | str) -> Path:
            return (base_directory / Path(path).expanduser()).resolve()

        updates: dict[str, object] = {
            key: resolve_path(path)
            for key in ("folder", "study", "predictions")
            if (path := getattr(self, key))
        }
        updates["sites"] = {site: resolve_path(path) for site, path in self.sites.items()}
        if self.source and self.source.lower().endswith(".npz"):
            updates["source"] = str(resolve_path(self.source))
        return self.model_copy(update=updates)
