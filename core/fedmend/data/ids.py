"""Undo the changes that programs make to ids when they treat them as numbers."""

import re
from collections.abc import Sequence
from decimal import Decimal

_INTEGER = re.compile(r"(-?\d+)([.,]0+)?")
_SCIENTIFIC = re.compile(r"\d(?:[.,](\d+))?([eE]\+|(?(1)E|(?!)))(\d\d?)")
_MAX_EXACT_INTEGER = 2**53
_FORMER_ID_PARTS = re.compile(r"_x000[9A-Fa-f]_|~[0-9a-f]{8}$")


def restore_integer(text: str) -> str | None:
    """Return "7" for "7.0" and "100000" for "1e+05", None if digits are lost, or else `text`."""
    if match := _INTEGER.fullmatch(text):
        return None if match[2] and abs(Decimal(match[1])) > _MAX_EXACT_INTEGER else match[1]
    if not (match := _SCIENTIFIC.fullmatch(text)):
        return text
    value, decimal_count = Decimal(text.replace(",", ".")), len(match[1] or "")
    # Excel ("E+") rounds to the column's width. R and Java omit only trailing zeros.
    omits_only_zeros = match[2] != "E+" and not 0 < decimal_count < 8
    if value >= 10**15 or not (omits_only_zeros or decimal_count >= int(match[3])):
        return None
    return str(int(value)) if value % 1 == 0 else text


def restore_integers(ids: Sequence[str]) -> Sequence[str | None]:
    """Apply `restore_integer` to `ids`, unless they are decimals such as 1.0, 1.1 and 1.2."""
    joined_ids = "".join(ids)
    if not any(character in joined_ids for character in ".,+"):
        return ids
    if any(re.fullmatch(r"\d+[.,]\d*[1-9]\d*", sample) for sample in ids):
        return ids
    return [restore_integer(sample) if sample[-1:].isdigit() else sample for sample in ids]


def get_id_stem(sample: str) -> str:
    """Return a key that is equal for a sample's id and the ids that earlier releases gave it."""
    stem = "".join(_FORMER_ID_PARTS.sub("", sample.replace("_x005F_", "_")).split())
    return str(int(Decimal(stem.replace(",", ".")))) if _is_number(stem) else stem


def _is_number(text: str) -> bool:
    return len(text) < 100 and bool(_INTEGER.fullmatch(text) or _SCIENTIFIC.fullmatch(text))
