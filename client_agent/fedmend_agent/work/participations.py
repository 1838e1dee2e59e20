"""The studies that the site has joined."""

from sqlalchemy import select, update

from fedmend.study.spec import StudySpec
from fedmend_agent.site_directory import SiteDirectory
from fedmend_agent.store import Store
from fedmend_agent.store.outbound import Participation
from fedmend_agent.work.approval import describe_missing_approval


def list_served_specs(site_directory: SiteDirectory, store: Store) -> list[StudySpec]:
    """Return the joined studies that have not ended, and the approved offers not yet joined."""
    query = select(Participation).filter_by(has_ended=False).order_by(Participation.joined_at)
    with store.read() as session:
        specs = {row.name: _parse_spec(row) for row in session.scalars(query)}
    offered_studies, config = site_directory.offered_studies, site_directory.load_config()
    for spec in filter(None, map(offered_studies.load_spec, offered_studies.list_names())):
        if not describe_missing_approval(site_directory, config, spec):
            specs[spec.name] = spec
    return list(specs.values())


def find_joined_spec(store: Store, study_uid: str) -> StudySpec | None:
    """Return `study_uid` as the site joined it, or None. A notice may define it otherwise."""
    with store.read() as session:
        participation = session.get(Participation, study_uid)
    return _parse_spec(participation) if participation else None


def record_study_state(store: Store, study_uid: str, *, has_ended: bool) -> None:
    """Store whether `study_uid` has ended, if the site has joined it."""
    statement = update(Participation).filter_by(study=study_uid, has_ended=not has_ended)
    with store.write() as session:
        session.execute(statement.values(has_ended=has_ended))


def _parse_spec(participation: Participation) -> StudySpec:
    return StudySpec.from_definition(participation.definition, "the study as joined")
