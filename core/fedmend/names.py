"""Comparison and validation of names. It avoids pydantic, so that commands start quickly."""

import difflib
import re
from collections import Counter
from collections.abc import Iterable


def normalize_name(name: str) -> str:
    """Fold the case and whitespace of a class, category or column `name`, for comparison."""
    return " ".join(name.split()).casefold()


def describe_invalid_name(name: str) -> str:
    """Return an error message if `name` cannot name a study, site or user, and otherwise ""."""
    if re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}", name):
        return ""
    return (
        f"{name[:80]!r} is not a name: use up to 63 letters from A to Z, digits, '-', '_' and '.', "
        "starting with a letter or digit"
    )


def format_unknown_name(kind: str, name: str, known_names: Iterable[str]) -> str:
    """Return an error message that suggests the closest of `known_names`, or lists them all."""
    choices = sorted(known_names)
    if matches := difflib.get_close_matches(name.lower(), choices, n=1):
        return f"unknown {kind} {name!r}; did you mean {matches[0]!r}?"
    return f"unknown {kind} {name!r}; choose from {', '.join(choices)}"


def require_distinct_names(names: Iterable[str], description: str) -> None:
    """Raise `ValueError` if two `names` are equal once normalized."""
    if repeated := [
        name for name, count in Counter(map(normalize_name, names)).items() if count > 1
    ]:
        raise ValueError(
            f"{description} must differ in more than case or spacing: {', '.join(repeated)}"
        )
