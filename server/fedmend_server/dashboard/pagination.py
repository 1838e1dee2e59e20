"""Search, filtering and pagination of tables, which bound a page's size in any study."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlencode

from fedmend.errors import InvalidError

PAGE_SIZE = 100
"""The number of table rows on one page."""


def parse_positive_integer(text: str, parameter_name: str) -> int:
    """Parse `text`, the value of the URL parameter `parameter_name`, or raise InvalidError."""
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text):
        raise InvalidError(
            f"the {parameter_name} must be a number from 1 to 999999999, got {text[:80]!r}"
        )
    return int(text)


@dataclass(frozen=True)
class TableQuery:
    """The rows that a URL requests, with its parameters `find`, `show` and `page`."""

    search_text: str = ""
    """A case-insensitive substring of the site's name, or in the audit log of any text."""
    category: str = ""
    """The category of the rows, or "" for all categories."""
    page_number: int = 1

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, str]) -> Self:
        """Parse the URL's query `parameters`. Raise InvalidError for an invalid page number."""
        page_number = parse_positive_integer(parameters.get("page", "1"), "page")
        search_text = parameters.get("find", "").replace("\0", "").strip()  # Postgres refuses NUL.
        return cls(search_text, parameters.get("show", ""), page_number)

    def build_url(self, page_number: int = 1, category: str | None = None) -> str:
        """Return the relative URL of `page_number` in `category`, by default the current one."""
        parameters = {
            "find": self.search_text,
            "show": self.category if category is None else category,
            "page": page_number if page_number != 1 else None,
        }
        return "?" + urlencode({name: value for name, value in parameters.items() if value})


@dataclass(frozen=True)
class PaginatedTable[Row]:
    """The `rows` on the page that `query` requests."""

    query: TableQuery
    rows: list[Row]
    total_row_count: int
    """The number of matching rows on all pages."""
    category_counts: Mapping[str, int]
    """The number of rows in each category that match the search text."""

    @classmethod
    def from_rows(
        cls,
        rows: Iterable[Row],
        query: TableQuery,
        get_site: Callable[[Row], str],
        get_category: Callable[[Row], str],
    ) -> Self:
        """Apply `query` to `rows`, searching in `get_site` and filtering on `get_category`."""
        search_text = query.search_text.lower()
        matches = [(get_category(row), row) for row in rows if search_text in get_site(row).lower()]
        category_counts = dict(sorted(Counter(category for category, _ in matches).items()))
        filtered = [row for category, row in matches if query.category in ("", category)]
        start = (query.page_number - 1) * PAGE_SIZE
        return cls(query, filtered[start : start + PAGE_SIZE], len(filtered), category_counts)

    @property
    def page_count(self) -> int:
        return max(math.ceil(self.total_row_count / PAGE_SIZE), 1)
