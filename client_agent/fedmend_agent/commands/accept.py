"""`client_agent accept`: go on with data that has lost rows or corrections."""

from typing import Annotated

import typer

from fedmend.errors import NotFoundError
from fedmend.names import format_unknown_name
from fedmend_agent.commands.options import YesFlag, require_confirmation
from fedmend_agent.site_directory import DEFAULT_HOME, HomeOption, SiteDirectory
lazy from fedmend_agent.labels.source_changes import SourceChange
lazy from fedmend_agent.work import participations


def accept_source_change(
    study: Annotated[
        str | None, typer.Argument(help="The study's name. By default, every study.")
    ] = None,
    yes: YesFlag = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Let a study go on although its data has shrunk, or no longer matches its corrections."""
    site_directory = SiteDirectory(home)
    with site_directory.open_store() as store:
        specs = {
            spec.name: spec for spec in participations.list_served_specs(site_directory, store)
        }
        if study and study not in specs:
            raise NotFoundError(format_unknown_name("study", study, specs))
        changes = [
            SourceChange.from_dataset(store, spec, site_directory.load_dataset(spec))
            for spec in ([specs[study]] if study else specs.values())
        ]
        if not (changes := [change for change in changes if change.describe_losses()]):
            print("No rows or corrections are lost, so there is nothing to accept.")
            return
        for change in changes:
            print(f"{change.study_name}: {change.describe_losses()}.")
        print("A correction that does not match is kept, and applies again if its sample returns.")
        require_confirmation("Go on with the data as it is?", yes)
        for change in changes:
            change.record_data(store, is_accepted=True)
    print("Accepted. A running agent needs no restart.")
