"""A site's own column names, codes and units, mapped onto a study's."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints

from fedmend.names import format_unknown_name, normalize_name
from fedmend.settings import Settings
from fedmend.study.spec import StudySpec

PRESENCE_CODES: dict[str, Sequence[str]] = {
    "absent": ("0", "false", "no", "n", "absent", "negative", "unchecked"),
    "present": ("1", "true", "yes", "y", "present", "positive", "checked"),
}
"""The keys of `classes` in a multi-label study, in the order of their values, and default codes."""


def _parse_codes(value: Any) -> Any:
    """Accept one code or a list of codes, each text or a number."""
    codes = value if isinstance(value, list | tuple) else [value]
    return [str(code) if isinstance(code, int | float) else code for code in codes]


def _parse_conversion(value: Any) -> Any:
    return {"factor": value} if isinstance(value, int | float) else value


def _check_nonzero(factor: float) -> float:
    if not factor:
        raise ValueError("must not be 0")
    return factor


Codes = Annotated[tuple[str, ...], BeforeValidator(_parse_codes)]


class UnitConversion(Settings):
    """The study's value is `factor` times the site's value, plus `offset`."""

    factor: Annotated[float, AfterValidator(_check_nonzero)] = 1
    offset: float = 0


class SiteMapping(Settings):
    """A `[mapping.STUDY]` table of site.toml. Keys are the study's names; values are the site's."""

    columns: dict[str, Annotated[str, StringConstraints(min_length=1)]] = Field(
        default_factory=dict
    )
    classes: dict[str, Codes] = Field(default_factory=dict)
    categories: dict[str, dict[str, Codes]] = Field(default_factory=dict)
    """The codes of each category, by feature."""
    missing: dict[str, Codes] = Field(default_factory=dict)
    """Further cells that mean "unknown", by feature or label column."""
    units: dict[str, Annotated[UnitConversion, BeforeValidator(_parse_conversion)]] = Field(
        default_factory=dict
    )
    decimal: Literal[".", ","] | None = None
    """The decimal mark. None: detect it."""

    def get_column(self, name: str) -> str:
        """Return the site's name for the study's column `name`."""
        return self.columns.get(name, name)

    def find_problems(self, spec: StudySpec) -> Iterator[str]:
        """Yield a message for each key that `spec` lacks, and each value that is used twice."""
        data = spec.data
        is_multilabel = bool(spec.label_task.label_shape)
        label_columns = spec.classes if is_multilabel else [data.label]
        columns = [*data.features, *label_columns, *filter(None, [data.id, data.group, data.text])]
        columns += spec.model.get_probability_columns(spec.classes)
        columns += [data.file, data.id or "id"] if data.has_sample_files else []
        numeric_features = [name for name in data.features if name not in data.categories]
        site_columns = {name: [column] for name, column in self.columns.items()}
        yield from _check_codes("columns", site_columns, columns)
        if is_multilabel:
            yield from _check_codes("classes", PRESENCE_CODES | self.classes, list(PRESENCE_CODES))
        else:
            yield from _check_codes("classes", self.classes, spec.classes)
        yield from _check_keys("categories", self.categories, list(data.categories))
        yield from _check_keys("missing", self.missing, [*data.features, *label_columns])
        yield from _check_keys("units", self.units, numeric_features)
        for name, categories in data.categories.items():
            yield from _check_codes(f"categories.{name}", self.categories.get(name, {}), categories)


def _check_keys(table: str, keys: Iterable[str], names: Sequence[str]) -> Iterator[str]:
    for key in keys:
        if key not in names:
            cause = format_unknown_name("key", key, names) if names else f"{key!r} does not apply"
            yield f"mapping `{table}`: {cause}"


def _check_codes(
    table: str, codes: Mapping[str, Sequence[str]], names: Sequence[str]
) -> Iterator[str]:
    yield from _check_keys(table, codes, names)
    name_by_code: dict[str, str] = {}
    for name in names if codes else ():
        for code in codes.get(name, [name]):
            if (first_name := name_by_code.setdefault(normalize_name(code), name)) != name:
                yield f"mapping `{table}`: {code!r} stands for both {first_name!r} and {name!r}"
