"""What a site shows its reviewers beside a study's features. None of it leaves the site."""

import re
from collections.abc import Mapping
from typing import Annotated
from urllib.parse import quote

from pydantic import AfterValidator

from fedmend.settings import Settings, Text

ID_PLACEHOLDER = "id"
_PLACEHOLDER_PATTERN = re.compile(r"\{([^{}]+)\}")
_SCHEME_PATTERN = re.compile(r"([a-z][a-z0-9+.-]*):", re.IGNORECASE)
_REFUSED_SCHEMES = ("blob", "data", "file", "javascript", "vbscript")
"""A browser runs these as code, or refuses to open them from a web page."""


def _check_link(link: str) -> str:
    scheme = _SCHEME_PATTERN.match(link)
    if not scheme or scheme[1].lower() in _REFUSED_SCHEMES:
        raise ValueError(f"must start with https://, http:// or a viewer's scheme; got {link!r}")
    fixed_text, placeholder_count = _PLACEHOLDER_PATTERN.subn("", link)
    if not placeholder_count or "{" in fixed_text or "}" in fixed_text:
        raise ValueError(f"must identify the case with {{id}} or {{COLUMN}}; got {link!r}")
    return link


class ViewConfig(Settings):
    """A `[review.STUDY]` table of site.toml. Column names are the site's own."""

    columns: tuple[Text, ...] = ()
    """Further columns to show with each case."""
    link: Annotated[str, AfterValidator(_check_link)] | None = None
    """The URL of a case in the site's own system, with `{id}` or `{COLUMN}` placeholders."""
    table: Text | None = None
    """The sheet that has those columns. None: the study's own table or manifest."""
    id_column: Text = "id"
    """The column of `table` that holds each sample's id."""

    @property
    def required_columns(self) -> list[str]:
        """The distinct columns that `columns` and `link` name."""
        placeholders = _PLACEHOLDER_PATTERN.findall(self.link or "")
        names = [*self.columns, *(name for name in placeholders if name != ID_PLACEHOLDER)]
        return list(dict.fromkeys(names))

    def format_link(self, sample: str, cells: Mapping[str, str]) -> str:
        """Return `link` filled with the id `sample` and `cells`, or "" if a value is missing."""
        values = {**cells, ID_PLACEHOLDER: sample}
        if not self.link or not all(map(values.get, _PLACEHOLDER_PATTERN.findall(self.link))):
            return ""
        return _PLACEHOLDER_PATTERN.sub(lambda match: quote(values[match[1]], safe=""), self.link)
