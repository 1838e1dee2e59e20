"""The base class of strictly validated TOML files: studies, scenarios and site settings."""

import codecs
import io
import re
import tomllib
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    model_validator,
)

from fedmend.errors import InvalidError, LimitError
from fedmend.names import describe_invalid_name, format_unknown_name

MAX_FILE_BYTES = 1 << 20
_DURATION_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


def parse_duration(value: Any) -> Any:
    """Convert "90s", "10m", "12h" or "14d" to a timedelta, and return any other `value` as is.

    Pydantic parses plain seconds and ISO 8601 durations itself.
    """
    if isinstance(value, str) and (match := re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([smhd])", value)):
        return timedelta(**{_DURATION_UNITS[match[2]]: float(match[1])})
    return value


def check_name(name: str) -> str:
    """Return `name`, or raise ValueError if it cannot name a study, site or user."""
    if problem := describe_invalid_name(name):
        raise ValueError(problem)
    return name


Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]
Name = Annotated[str, AfterValidator(check_name)]
Duration = Annotated[
    timedelta, BeforeValidator(parse_duration), Field(gt=timedelta(0), le=timedelta(days=3650))
]


class Settings(BaseModel):
    """An immutable pydantic model that rejects unknown keys and suggests the closest one."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def get_keys(cls) -> set[str]:
        """Return the TOML keys that the model accepts."""
        return {field.alias or name for name, field in cls.model_fields.items()}

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping) and (unknown_keys := sorted(values.keys() - cls.get_keys())):
            raise ValueError(
                "; ".join(format_unknown_name("key", key, cls.get_keys()) for key in unknown_keys)
            )
        return values

    @classmethod
    def from_dict(cls, values: Mapping[str, Any], source: str) -> Self:
        """Validate `values`, or raise one InvalidError with each problem prefixed by `source`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = [
                (".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, "))
                for problem in error.errors()
            ]
            lines = [": ".join(filter(None, (source, *problem))) for problem in problems]
            raise InvalidError("\n".join(lines)) from None

    @classmethod
    def from_toml(cls, text: str, source: str) -> Self:
        """Parse and validate `text`. Error messages name `source` as its origin."""
        if len(text) > MAX_FILE_BYTES:
            raise LimitError(f"{source}: larger than the limit of {MAX_FILE_BYTES:,} bytes")
        try:
            return cls.from_dict(tomllib.loads(text), source)
        except tomllib.TOMLDecodeError as error:
            raise InvalidError(f"{source}: not valid TOML: {error}") from None
        except RecursionError:
            raise LimitError(f"{source}: values are nested too deeply") from None

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read and validate the TOML file at `path`."""
        return cls.from_toml(read_settings_text(path), str(path))


def read_settings_text(path: Path) -> str:
    """Read `path`, up to one character past the limit so that `from_toml` can reject it."""
    try:
        with path.open("rb") as file:
            is_utf_16 = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            with io.TextIOWrapper(file, "utf-16" if is_utf_16 else "utf-8-sig") as text_file:
                return text_file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidError(f"{path}: not UTF-8 text; save it as UTF-8") from None
