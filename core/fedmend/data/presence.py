"""The codes of one entry of a multi-label sample: absent, present or unknown."""

from collections.abc import Sequence

import numpy as np

from fedmend.arrays import Bools, Ints
from fedmend.data.load_context import LoadContext
from fedmend.data.mapping import PRESENCE_CODES
from fedmend.data.names import DEFAULT_MISSING_MARKERS, NameIndex
from fedmend.study.label_task import UNKNOWN

INVALID_PRESENCE_CAUSE = (
    "does not mean present (1), absent (0) or unknown (blank or -1); give the site's codes as "
    "`classes.present` and `classes.absent` in its mapping"
)
_UNCERTAIN_MARKERS = ("-1", "u", "uncertain", "unknown", "equivocal", "indeterminate")


def parse_presence(context: LoadContext, label: str, texts: Sequence[str]) -> tuple[Ints, Bools]:
    """Return 0, 1 or `UNKNOWN` for each of the `texts` of `label`, and a mask of invalid ones."""
    site_codes = context.mapping.classes
    site_values = NameIndex(list(PRESENCE_CODES), PRESENCE_CODES | site_codes)
    column_markers = NameIndex(context.mapping.missing.get(label, ()))
    markers = NameIndex([*context.spec.data.missing, *DEFAULT_MISSING_MARKERS, *_UNCERTAIN_MARKERS])

    def parse_text(text: str) -> int | None:
        if column_markers.find_index(text) is not None:
            return UNKNOWN
        if (value := site_values.find_index(text)) is not None:
            return value
        return None if markers.find_index(text) is None else UNKNOWN

    values = np.array(list(map(parse_text, texts)), float)
    return np.nan_to_num(values, nan=UNKNOWN).astype(np.int64), np.isnan(values)
