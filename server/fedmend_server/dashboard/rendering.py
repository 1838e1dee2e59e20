"""The Jinja environment. A page inlines its style and script, so it loads no other resource."""

import base64
import hashlib
import re
from datetime import datetime, timedelta
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from fedmend.selection import explanations
from fedmend_server import clock, measures
from fedmend_server.dashboard import charts, evaluations, overrides, records
from fedmend_server.domain import privacy

_MISSING_VALUE = "–"
_STYLE, _SCRIPT = (
    files(__package__).joinpath("templates", name).read_text(encoding="utf-8")
    for name in ("style.css", "live.js")
)


def _compute_hash_source(text: str) -> str:
    """Return the Content Security Policy source expression that allows the inline `text`."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


CONTENT_SECURITY_POLICY = (
    f"default-src 'none'; style-src {_compute_hash_source(_STYLE)}; "
    f"script-src {_compute_hash_source(_SCRIPT)}; "
    "connect-src 'self'; img-src data:; form-action 'self'; base-uri 'none'"
)


class Page:
    """A template and its `values`, which are never mutated, so any thread can render it."""

    def __init__(self, template_name: str, **values: Any) -> None:
        self._template_name, self._values = template_name, values

    def render_html(self, **extra_values: Any) -> str:
        """Render the template with the page's values and `extra_values`."""
        template = _environment.get_template(f"{self._template_name}.html")
        return template.render(self._values | extra_values)


def _format_count(value: float | None, is_noisy: bool = False) -> str:
    return _MISSING_VALUE if value is None else measures.format_count(value, is_noisy)


def _format_percent(value: float | None, decimal_count: int = 1) -> str:
    return _MISSING_VALUE if value is None else f"{value:.{decimal_count}%}"


def _format_score(value: float | None) -> str:
    """Format `value` as a count if it is whole or large, else to 3 significant digits."""
    if value is None or value % 1 == 0 or value >= 1000:
        return _format_count(value)
    return f"{value:.3g}"


def _format_timestamp(value: datetime | None) -> str:
    return f"{value:%Y-%m-%d %H:%M} UTC" if value else _MISSING_VALUE


def _format_duration(value: timedelta) -> str:
    seconds = value.total_seconds()
    durations = (
        f"{abs(seconds) / unit_seconds:.0f} {unit}"
        for unit, unit_seconds in (("days", 86_400), ("hours", 3_600), ("minutes", 60))
        if abs(seconds) > 1.5 * unit_seconds
    )
    return next(durations, "a minute")


def _format_relative_time(value: datetime) -> str:
    duration = _format_duration(offset := value - clock.now())
    return f"in {duration}" if offset > timedelta() else f"{duration} ago"


def _mark_code(text: str) -> Markup:
    """Escape `text`, and set each command between backticks as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def _capitalize_first(text: str) -> str:
    """Upper-case the first character. Unlike Jinja's `capitalize`, leave the rest unchanged."""
    return text[:1].upper() + text[1:]


_environment = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    auto_reload=False,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.globals.update(
    charts=charts,
    privacy=privacy,
    list_evaluations=evaluations.list_evaluations,
    group_by_test_rows=evaluations.group_by_test_rows,
    list_label_parts=records.list_label_parts,
    count_label_changes=records.count_label_changes,
    list_deadlines=records.list_deadlines,
    list_stage_overrides=overrides.list_stage_overrides,
    get_score_title=explanations.get_score_title,
    get_score_definition=explanations.get_score_definition,
    sort_classes=records.sort_classes,
    format_interval=measures.format_interval,
    content_security_policy=CONTENT_SECURITY_POLICY,
    style=Markup(_STYLE),
    script=Markup(_SCRIPT),
    now=clock.now,
)
_environment.filters.update(
    format_measure=measures.format_measure,
    format_change=measures.format_change,
    format_baseline=measures.format_baseline,
    format_count=_format_count,
    format_percent=_format_percent,
    format_score=_format_score,
    format_timestamp=_format_timestamp,
    format_duration=_format_duration,
    format_relative_time=_format_relative_time,
    mark_code=_mark_code,
    capitalize_first=_capitalize_first,
)
