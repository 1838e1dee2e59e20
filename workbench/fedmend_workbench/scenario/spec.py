"""The scenario file. docs/simulate.md explains every key."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from fedmend.errors import InvalidError
from fedmend.names import format_unknown_name
from fedmend.settings import Name, Settings
from fedmend.study.model_spec import ModelSpec
from fedmend.study.spec import BudgetSpec, PrivacySpec, TaskName
from fedmend_workbench.datasets.settings import DataSettings

DEMO_SCENARIO_FILE = Path(__file__).with_name("demo.toml")
MAX_SEEDS = 1_000
MAX_SITES = 1_000_000

Fraction = Annotated[float, Field(ge=0, le=1)]


def _check_site_choice(value: Any) -> Any:
    """Raise one error, where pydantic would raise one for each member of the union."""
    is_count = type(value) is int and value >= 0
    is_list = isinstance(value, list | tuple) and all(type(site) in (int, str) for site in value)
    if not (is_count or is_list):
        raise ValueError(
            f"expected a number of sites to draw, or a list of site names or numbers, got {value!r}"
        )
    return value


SiteChoice = Annotated[int | tuple[int | str, ...], BeforeValidator(_check_site_choice)]


def _check_rate_range(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError(f"the lower rate comes first, got {list(bounds)}")
    return bounds


RateRange = Annotated[
    tuple[Fraction, Fraction],
    BeforeValidator(lambda rate: rate if isinstance(rate, list | tuple) else (rate, rate)),
    AfterValidator(_check_rate_range),
]


class SiteSettings(Settings):
    """The `[sites]` table: how the rows are partitioned."""

    partition: Literal["iid", "shards", "dirichlet", "file"] = "file"
    count: int | None = Field(default=None, ge=2, le=MAX_SITES)
    alpha: float = Field(default=0.5, ge=1e-3, le=1e6)
    capacity: PositiveInt | None = None

    @model_validator(mode="before")
    @classmethod
    def _default_to_iid(cls, values: Any) -> Any:
        if not isinstance(values, dict) or "partition" in values:
            return values
        if "alpha" in values:
            raise ValueError('`alpha` needs partition = "dirichlet"')
        return {"partition": "iid", **values} if "count" in values else values

    @model_validator(mode="after")
    def _check_count(self) -> Self:
        if self.partition != "file" and self.count is None:
            raise ValueError(f"the {self.partition} partition needs `count`, the number of sites")
        return self


class NoiseSettings(Settings):
    """The `[noise]` table: how the given labels differ from the true ones."""

    kind: Literal["none", "matrix", "flip", "symmetric", "asymmetric", "file"] = "none"
    rate: RateRange | None = None
    pairs: tuple[tuple[NonNegativeInt, NonNegativeInt], ...] = ()
    clean_sites: SiteChoice = 0

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        is_synthetic = self.kind not in ("none", "file")
        if is_synthetic and self.rate is None:
            raise ValueError(f"{self.kind} noise needs `rate`, such as 0.2 or [0.1, 0.5]")
        if self.rate and "kind" not in self.model_fields_set:
            raise ValueError('`rate` needs a `kind` of noise, such as "symmetric"')
        if self.pairs and self.kind != "asymmetric":
            raise ValueError(f"`pairs` applies to asymmetric noise only, not to {self.kind!r}")
        return self


class Behaviour(StrEnum):
    """What unreliable sites falsify, and whether they fix labels. See `adversaries`."""

    INFLATE = "inflate"
    INFLATE_AND_FIX = "inflate-and-fix"
    CONSISTENT = "consistent"
    FORGE = "forge"
    IDLE = "idle"


class UnreliableSettings(Settings):
    """The `[unreliable]` table: which sites are unreliable, and how they behave."""

    share: Fraction = 0
    sites: SiteChoice = 0
    behaviour: Behaviour = Behaviour.INFLATE

    @model_validator(mode="after")
    def _check_selection(self) -> Self:
        if self.share and self.sites:
            raise ValueError("give `share` or `sites`, not both")
        if self.model_fields_set == {"behaviour"}:
            raise ValueError("`behaviour` needs `share` or `sites`, to select the unreliable sites")
        return self


class UnusualSettings(Settings):
    """The `[unusual]` table: an extra honest site with true labels and another distribution."""

    rows: PositiveInt
    classes: tuple[NonNegativeInt, ...] = ()
    shift: float = Field(default=0, ge=0, le=100)


class ReviewerSettings(Settings):
    """The `[reviewers]` table: the probability that a review leaves a wrong label."""

    error_rate: Fraction = 0


class Arm(Settings):
    """One selector and learner to compare. None stands for that of the base study."""

    name: Name
    selector: str | None = None
    learner: str | None = None
    options: dict[str, JsonValue] = Field(default_factory=dict)


class Scenario(Settings):
    """A whole scenario file."""

    data: DataSettings
    seeds: int = Field(default=1, ge=1, le=MAX_SEEDS)
    sites: SiteSettings = SiteSettings()
    noise: NoiseSettings = NoiseSettings()
    unreliable: UnreliableSettings = UnreliableSettings()
    unusual: UnusualSettings | None = None
    reviewers: ReviewerSettings = ReviewerSettings()
    task: TaskName | None = None
    """None: the study file's, or else what the shape of the labels implies."""
    model: ModelSpec | None = None
    budget: BudgetSpec | None = None
    privacy: PrivacySpec | None = None
    options: dict[str, JsonValue] = Field(default_factory=dict)
    arms: tuple[Arm, ...] = Field(default=(Arm(name="default"),), min_length=1, max_length=200)

    @model_validator(mode="before")
    @classmethod
    def _expand_data_shorthand(cls, values: Any) -> Any:
        if "classes" in values:
            raise ValueError("this is a study file; name it as `data.study` in a scenario file")
        if isinstance(values.get("data"), str):
            return {**values, "data": {"source": values["data"]}}
        return values

    @model_validator(mode="after")
    def _check_budget_and_arms(self) -> Self:
        if self.budget is None and self.data.study is None:
            raise ValueError("a scenario needs a [budget]")
        names = [arm.name for arm in self.arms]
        if duplicate_names := {name for name in names if names.count(name) > 1}:
            raise ValueError(f"two arms are named {min(duplicate_names)!r}")
        return self

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read the scenario at `path`, resolving data paths against the file's directory."""
        scenario = super().load(path)
        return scenario.model_copy(update={"data": scenario.data.resolve_paths(path.parent)})

    def select_arms(self, names: list[str]) -> tuple[Arm, ...]:
        """Return the arms in `names`, in file order, or all arms if `names` is empty."""
        known_names = [arm.name for arm in self.arms]
        if unknown_names := [name for name in names if name not in known_names]:
            raise InvalidError(format_unknown_name("arm", unknown_names[0], known_names))
        return tuple(arm for arm in self.arms if not names or arm.name in names)
