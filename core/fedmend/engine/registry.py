"""Lookup of selectors and learners by name: built-in ones first, then installed entry points."""

from collections.abc import Mapping
from inspect import isabstract
lazy from importlib import metadata

from fedmend.errors import InvalidError
from fedmend.learning import LEARNERS
from fedmend.learning.base import Learner
from fedmend.names import format_unknown_name
from fedmend.selection import SELECTORS
from fedmend.selection.base import Selector


def get_selector_class(name: str) -> type[Selector]:
    """Return the built-in selector `name`, or that entry point of "fedmend.selectors"."""
    return _get_class("selector", name, SELECTORS, Selector)


def get_learner_class(name: str) -> type[Learner]:
    """Return the built-in learner `name`, or that entry point of "fedmend.learners"."""
    return _get_class("learner", name, LEARNERS, Learner)


def _get_class[T](kind: str, name: str, built_ins: Mapping[str, type[T]], base: type) -> type[T]:
    """Import only the entry point `name`, so that a broken plug-in affects no other study."""
    if name in built_ins:
        return built_ins[name]
    entry_points = metadata.entry_points(group=f"fedmend.{kind}s")
    matches = {match.value: match for match in entry_points.select(name=name)}
    if not matches:
        raise InvalidError(format_unknown_name(kind, name, {*built_ins, *entry_points.names}))
    if len(matches) > 1:
        raise InvalidError(
            f"the {kind} {name!r} is registered more than once: {', '.join(sorted(matches))}; "
            "uninstall all but one"
        )
    ((target, entry_point),) = matches.items()
    try:
        plugin_class: type[T] = entry_point.load()
    except Exception as error:
        raise InvalidError(f"the {kind} {name!r} ({target}) failed to load: {error!r}") from error
    if not isinstance(plugin_class, type) or not issubclass(plugin_class, base):
        raise InvalidError(f"the {kind} {name!r} ({target}) is not a subclass of {base.__name__}")
    if isabstract(plugin_class):
        raise InvalidError(f"the {kind} {name!r} ({target}) has unimplemented abstract methods")
    return plugin_class
