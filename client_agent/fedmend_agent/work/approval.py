"""A site's consent to a study file. It covers the parsed content, not the text or the name."""

from collections.abc import Iterator
from typing import Any

from fedmend.study.spec import StudySpec
from fedmend_agent.config import SiteConfig
from fedmend_agent.site_directory import SiteDirectory


def describe_missing_approval(
    site_directory: SiteDirectory, config: SiteConfig, spec: StudySpec
) -> str | None:
    """Return why `spec` needs approval, or None if it is approved or `policy.studies` is set."""
    if config.policy.studies is not None:
        return None
    if (approved := site_directory.approved_studies.load_spec(spec.name)) is None:
        return "this site has not approved the study file"
    if changed_keys := list_changed_keys(approved, spec):
        return f"the study file differs from the approved one in {', '.join(changed_keys)}"
    return None


def list_changed_keys(first: StudySpec, second: StudySpec) -> list[str]:
    """Return the dotted keys, such as "data.features", whose values differ between two studies."""
    return list(_iter_changed_keys(first.model_dump(), second.model_dump(), prefix=""))


def _iter_changed_keys(first: dict[str, Any], second: dict[str, Any], prefix: str) -> Iterator[str]:
    for key in first | second:
        first_value, second_value = first.get(key), second.get(key)
        if isinstance(first_value, dict) and isinstance(second_value, dict):
            yield from _iter_changed_keys(first_value, second_value, f"{prefix}{key}.")
        elif first_value != second_value or (key in first) != (key in second):
            yield prefix + key
