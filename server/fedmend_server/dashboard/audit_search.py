"""The audit log's table: a search of every text column, and a filter by the kind of action."""

from collections import Counter

from sqlalchemy import Connection, func, or_, select

from fedmend_server.dashboard.pagination import PAGE_SIZE, PaginatedTable, TableQuery
from fedmend_server.domain.events import Event
from fedmend_server.store.schema import audit_log


def read_event_table(connection: Connection, query: TableQuery) -> PaginatedTable[Event]:
    """Return the events that match `query`, newest first. A category is an action's prefix."""
    events, conditions = audit_log.c, []
    if query.search_text:
        columns = events.actor, events.action, events.study, events.site, events.detail
        matches = (column.icontains(query.search_text, autoescape=True) for column in columns)
        conditions.append(or_(*matches))
    count_query = select(events.action, func.count()).where(*conditions).group_by(events.action)
    counts: Counter[str] = Counter()
    actions = []
    for action, count in connection.execute(count_query):
        category = action.partition(".")[0]
        counts[category] += count
        if query.category in ("", category):
            actions.append(action)
    page_query = (
        select(audit_log)
        .where(*conditions, events.action.in_(actions))
        .order_by(events.id.desc())
        .offset((query.page_number - 1) * PAGE_SIZE)
        .limit(PAGE_SIZE)
    )
    rows = [Event(**row) for row in connection.execute(page_query).mappings()]
    total_count = counts[query.category] if query.category else counts.total()
    return PaginatedTable(query, rows, total_count, dict(sorted(counts.items())))
