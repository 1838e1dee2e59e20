"""Match text to a declared class, category or column name, tolerating spelling variants."""

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence

from fedmend.names import normalize_name

DEFAULT_MISSING_MARKERS = ("", ".", "na", "n/a", "#n/a", "nan", "null")
"""Cells that denote a missing value in every study, in lowercase."""
_INTEGER_WITH_DECIMALS = re.compile(r"(-?\d+)(?:[.,](?!000$)0+|(?:[.,]0+)?e\+0+)")
"""As in 1.0, or 1.000e+00 from numpy.savetxt. 1.000 may be a thousand."""
_SYNONYMS = (
    {"yes", "y", "true", "1", "positive", "pos", "present"},
    {"no", "n", "false", "0", "negative", "neg", "absent"},
    {"sex", "gender"},
)


def _normalize_loosely(name: str) -> str:
    """Also equate "1.0" with "1", "chest_pain" with "chest pain", and Unicode normal forms."""
    text = normalize_name(unicodedata.normalize("NFKC", name).replace("_", " ").replace("−", "-"))
    return match[1] if (match := _INTEGER_WITH_DECIMALS.fullmatch(text)) else text


class NameIndex:
    """Looks up text in `names`: first by `normalize_name`, then by a looser, unambiguous match.

    A name that is a key of `codes` is matched by its codes instead of by its own spelling.
    """

    def __init__(
        self, names: Sequence[str], codes: Mapping[str, Sequence[str]] | None = None
    ) -> None:
        entries = [
            (text, index)
            for index, name in enumerate(names)
            for text in (codes or {}).get(name, [name])
        ]
        self._index_by_name = {normalize_name(text): index for text, index in entries}
        loose_entries = {(_normalize_loosely(text), index) for text, index in entries}
        counts = Counter(text for text, _ in loose_entries)
        self._index_by_loose_name = {
            text: index for text, index in loose_entries if counts[text] == 1
        }

    def find_index(self, text: str) -> int | None:
        """Return the index of the one name that `text` matches, or None."""
        index = self._index_by_name.get(normalize_name(text))
        return self._index_by_loose_name.get(_normalize_loosely(text)) if index is None else index


def suggest_names(names: Sequence[str], texts: Sequence[str]) -> dict[str, str]:
    """Pair `names` one to one with the `texts` that abbreviate, translate or resemble them."""
    scored_pairs = [(_score_similarity(name, text), name, text) for name in names for text in texts]
    text_by_name: dict[str, str] = {}
    for score, name, text in sorted(scored_pairs, reverse=True):
        if score >= 0.7 and name not in text_by_name and text not in text_by_name.values():
            text_by_name[name] = text
    return text_by_name


def _score_similarity(name: str, text: str) -> float:
    name, text = _normalize_loosely(name), _normalize_loosely(text)
    if any({name, text} <= synonyms for synonyms in _SYNONYMS):
        return 0.9
    first_word = re.split(r"\W", text)[0]
    is_prefix = first_word and (name.startswith(first_word) or text.startswith(name))
    matcher = difflib.SequenceMatcher(None, name, text)
    ratio = matcher.ratio() if is_prefix or matcher.quick_ratio() >= 0.7 else 0
    return 0.7 + 0.3 * ratio if is_prefix else ratio
