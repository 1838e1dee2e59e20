"""The change in a model's measures between two stages, over the same test rows only."""

from dataclasses import dataclass, field

from fedmend.study.metrics import MEASURE_TITLES, Metrics, SiteMetrics


@dataclass(frozen=True)
class StageComparison:
    """The result of `compare_stages`."""

    changes: dict[str, float] = field(default_factory=dict)
    """The later value minus the earlier one, by measure. Empty if they cannot be compared."""
    sites: tuple[str, ...] = ()
    """The sites whose held-out rows were compared. Empty for a trusted test file."""
    rows: int = 0
    note: str = ""
    """Why the stages cannot be compared, or which rows were. Empty if all rows were."""


def compare_stages(before: Metrics, after: Metrics) -> StageComparison:
    """Return the change from `before` to `after` over the test rows that both have.

    If only some sites have the same held-out rows in both, each change is the mean of those sites'
    own changes, weighted by their row counts.
    """
    if before.trusted or after.trusted:
        checksums = {before.version, after.version} - {None}
        if (before.trusted, before.rows) != (after.trusted, after.rows) or len(checksums) > 1:
            return StageComparison(note="Not comparable: the test file changed between the stages.")
        return StageComparison(_subtract_pooled(before, after), rows=after.rows)
    if not (before.sites and after.sites):
        return StageComparison(note="Not comparable: a stage has no record of its test rows.")
    pairs = {
        site: (old, new)
        for site, new in sorted(after.sites.items())
        if (old := before.sites.get(site)) and _has_same_rows(old, new)
    }
    if not pairs:
        return StageComparison(
            note="Not comparable: no site has the same held-out rows in both stages."
        )
    site_count = len(before.sites.keys() | after.sites.keys())
    is_private = not any(new.version for _, new in pairs.values())
    caveat = "Privacy noise hides whether a site's held-out rows changed." if is_private else ""
    if len(pairs) == site_count:
        return StageComparison(_subtract_pooled(before, after), tuple(pairs), after.rows, caveat)
    changes = {}
    for name in MEASURE_TITLES:
        weighted_changes = [
            (new.rows, new.measures[name].value - old.measures[name].value)
            for old, new in pairs.values()
            if name in old.measures and name in new.measures
        ]
        if row_count := sum(rows for rows, _ in weighted_changes):
            changes[name] = sum(rows * change for rows, change in weighted_changes) / row_count
    return StageComparison(
        changes,
        tuple(pairs),
        sum(new.rows for _, new in pairs.values()),
        f"Compared within the {len(pairs):,} of {site_count:,} sites that have the same held-out "
        f"rows in both stages. {caveat}".rstrip(),
    )


def _has_same_rows(old: SiteMetrics, new: SiteMetrics) -> bool:
    return old.version == new.version and (old.rows == new.rows or not new.version)


def _subtract_pooled(before: Metrics, after: Metrics) -> dict[str, float]:
    return {
        name: new - old
        for name in MEASURE_TITLES
        if (old := before.get_value(name)) is not None
        and (new := after.get_value(name)) is not None
    }
