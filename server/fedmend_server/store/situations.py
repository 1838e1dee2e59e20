"""Serialization of a selector's input as one array file, so that a selection can be replayed."""

import json
from dataclasses import fields, replace
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from fedmend.arrays import Arrays
from fedmend.selection.base import Selector, Situation
from fedmend.study.ledger import Grant

_GROUP_FIELDS = ("evidence", "noise_stds", "sketch_summary")
"""The fields that are dictionaries of arrays. An entry is stored as the array FIELD.KEY."""
_HEADER_KEY = "header"
RAW_SKETCHES_KEY = "evidence.sketches"
"""Only a situation of format version 1 has this array."""
_GRANTS_ADAPTER = TypeAdapter(tuple[Grant, ...])


def encode_situation(situation: Situation, selector: Selector | None) -> Arrays:
    """Return the arrays of `situation`, plus its other fields as JSON in a uint8 array.

    Sketches are replaced by the summary that `selector` makes of them, or by none if it is None.
    """
    if selector and situation.sites and "sketches" in situation.evidence:
        situation = replace(situation, sketch_summary=selector.summarize_sketches(situation))
    values = {field.name: getattr(situation, field.name) for field in fields(situation)}
    arrays = {
        f"{group}.{name}": np.asarray(array)
        for group in _GROUP_FIELDS
        for name, array in values.pop(group).items()
    }
    arrays.pop(RAW_SKETCHES_KEY, None)
    arrays |= {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    header = {name: value for name, value in values.items() if name not in arrays}
    grants = tuple(replace(grant, deadline=None) for grant in situation.grants)
    header["grants"] = _GRANTS_ADAPTER.dump_python(grants, mode="json")
    return arrays | {_HEADER_KEY: np.frombuffer(json.dumps(header).encode(), np.uint8)}


def decode_situation(arrays: Arrays) -> Situation:
    """Rebuild a situation from the `arrays` of `encode_situation`. Its grants have no deadlines."""
    values: dict[str, Any] = json.loads(arrays[_HEADER_KEY].tobytes())
    grants = _GRANTS_ADAPTER.validate_python(values["grants"])
    values.update(sites=tuple(values["sites"]), grants=grants)
    values |= {group: {} for group in _GROUP_FIELDS}
    values["classes"] = tuple(values.get("classes", ()))
    for name, array in arrays.items():
        group, _, key = name.partition(".")
        if group in _GROUP_FIELDS:
            values[group][key] = array
        elif name != _HEADER_KEY:
            values[name] = array
    return Situation(**values)
