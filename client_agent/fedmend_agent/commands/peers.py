"""`client_agent peers`: the sites with which this one forms a secure sum, and their keys."""

from typing import Annotated

import typer
from sqlalchemy import select, text

from fedmend.errors import InvalidError, NotFoundError
from fedmend.names import format_unknown_name
from fedmend.terminal import JsonFlag, print_json, print_table
from fedmend_agent.site_directory import DEFAULT_HOME, HomeOption, SiteDirectory
lazy from fedmend.secure_aggregation.identity import compute_fingerprint
lazy from fedmend.secure_aggregation.site_state import SiteState
lazy from fedmend_agent.store.outbound import AggregationState
lazy from fedmend_agent.work.trusted_rosters import is_roster_trusted, trust_roster


def show_peers(
    study: Annotated[str, typer.Argument(help="The name of a study with secure aggregation.")],
    trust: Annotated[
        str | None,
        typer.Option(
            metavar="FINGERPRINT",
            help="The fingerprint that the other sites show. If it matches, share the noise.",
        ),
    ] = None,
    forget: Annotated[
        str | None,
        typer.Option(metavar="SITE", help="Accept the next identity key that this site presents."),
    ] = None,
    home: HomeOption = DEFAULT_HOME,
    as_json: JsonFlag = False,
) -> None:
    """Show the roster's fingerprint, to compare with other sites outside the coordinator."""
    query = select(AggregationState).filter_by(name=study).order_by(text("rowid DESC"))
    site_directory = SiteDirectory(home)
    with site_directory.open_store() as store, store.write() as session:
        row = session.scalar(query)
        if not row or not (state := SiteState.model_validate_json(row.state)).members:
            raise NotFoundError(f"this site has seen no roster of a study named {study!r}")
        if forget is not None:
            if not state.pinned_keys.pop(forget, None):
                raise NotFoundError(format_unknown_name("peer", forget, state.pinned_keys))
            row.state = state.model_dump_json()
    fingerprint = compute_fingerprint(state.members, state.pinned_keys)
    if trust is not None:
        if trust.strip().lower() != fingerprint:
            raise InvalidError(
                f"--trust {trust!r} differs from this site's fingerprint, {fingerprint}; unless it "
                "is mistyped, the sites were shown different peers"
            )
        trust_roster(site_directory, fingerprint)
    listed = site_directory.load_config().policy.roster_fingerprints or ()
    is_trusted = fingerprint in listed or is_roster_trusted(site_directory, fingerprint)
    keys = {site: state.pinned_keys.get(site, b"").hex() or None for site in state.members}
    if as_json:
        print_json(
            {
                "study": study,
                "fingerprint": fingerprint,
                "trusted": is_trusted,
                "identity_keys": keys,
            }
        )
        return
    print_table(["site", "identity key"], [(site, key or "not seen") for site, key in keys.items()])
    print(f"\nFingerprint: {fingerprint}")
    if is_trusted:
        print("It is trusted, so this site adds only its part of the noise of training.")
    else:
        print("Ask every site above for theirs. If all are equal, pass it to --trust.")
