"""`client_agent approve`: the site's consent to one study file."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from fedmend.errors import FedmendError, InvalidError, NotFoundError
from fedmend.terminal import escape_control_characters
from fedmend_agent.commands.options import YesFlag, print_rows, require_confirmation
from fedmend_agent.site_directory import DEFAULT_HOME, HomeOption, SiteDirectory
lazy from fedmend.privacy.ledger import convert_to_epsilon
lazy from fedmend.study.spec import StudySpec
lazy from fedmend_agent.privacy import accounts, reruns
lazy from fedmend_agent.work import approval, policy
lazy from fedmend_agent.work.disclosure import render_disclosure


def approve_study(
    study: Annotated[
        str | None,
        typer.Argument(
            help="A study file, or the name of an offered study. Omit it to list the studies."
        ),
    ] = None,
    yes: YesFlag = False,
    renew: Annotated[
        bool,
        typer.Option("--renew", help="Give the next study of this name a new privacy budget."),
    ] = False,
    rerun: Annotated[
        bool,
        typer.Option("--rerun", help="Allow the privacy cost of repeating the last training."),
    ] = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Show what a study takes from this site, and allow the agent to serve it."""
    site_directory = SiteDirectory(home)
    config = site_directory.load_config()
    if study is None:
        if renew or rerun:
            option = "--renew" if renew else "--rerun"
            raise InvalidError(f"{option} needs a study file or the name of a study")
        _list_studies(site_directory)
        return
    is_file = Path(study).is_file()
    spec = StudySpec.load(Path(study)) if is_file else _get_named_spec(site_directory, study)
    if rerun:
        _approve_rerun(site_directory, spec.name, yes)
        return
    try:
        policy.check_study(config.policy, spec)
    except FedmendError as error:
        raise InvalidError(f"the site would refuse {spec.name} even if approved: {error}") from None
    components = site_directory.load_components(spec)
    print(render_disclosure(components, config.policy), end="\n\n")
    if previous_spec := site_directory.approved_studies.load_spec(spec.name):
        _print_changed_keys("It differs from the file approved before", previous_spec, spec)
    if offered_spec := site_directory.offered_studies.load_spec(spec.name):
        _print_changed_keys(
            "It does not cover the offered study, which differs", offered_spec, spec
        )
    _print_budget_note(site_directory, spec, renew)
    if not yes and sys.stdin.isatty():
        typer.confirm(f"Approve {spec.name}?", abort=True)
    elif not yes and not is_file:  # The content comes from the coordinator, so it must be read.
        raise InvalidError(f"{spec.name} is not approved yet; to confirm, pass --yes")
    site_directory.approve_study(spec)
    if renew:
        with site_directory.open_store() as store, store.write() as session:
            if account := accounts.find_latest_account(session, spec.name):
                account.is_superseded = True
    print(f"Approved {spec.name}. A running agent needs no restart.")


def _approve_rerun(site_directory: SiteDirectory, study_name: str, is_confirmed: bool) -> None:
    """Raise the limit of the latest account of `study_name`, to cover its last stage once more."""
    with site_directory.open_store() as store:
        with store.read() as session:
            account = accounts.find_latest_account(session, study_name)
        if not account:
            raise NotFoundError(f"this site has joined no study with noise named {study_name}")
        spec = accounts.parse_spec(account)
        components = site_directory.load_components(spec)
        if not reruns.needs_approval(account, components):
            print(f"The budget of {study_name} already covers its last stage.")
            return
        limit = reruns.compute_rerun_limit(account, components)
        epsilon = convert_to_epsilon(limit, spec.privacy.delta)
        print(
            f"Training the last stage of {study_name} again raises its epsilon from "
            f"{spec.privacy.epsilon:g} to at most {epsilon:.2f}."
        )
        require_confirmation("Approve the rerun?", is_confirmed)
        with store.write() as session:
            session.add(account)
            account.extra_limit = limit - accounts.get_limit(spec)
    print("Approved. A running agent needs no restart.")


def _get_named_spec(site_directory: SiteDirectory, study_name: str) -> StudySpec:
    spec = site_directory.offered_studies.load_spec(study_name)
    if spec := spec or site_directory.approved_studies.load_spec(study_name):
        return spec
    # Under `policy.studies`, a study that is due for `--renew` is in neither directory.
    with site_directory.open_store() as store, store.read() as session:
        if account := accounts.find_latest_account(session, study_name):
            return accounts.parse_spec(account)
    raise NotFoundError(
        f"{study_name} is neither a study file nor a study that awaits approval; "
        "offers arrive while `client_agent run` is connected"
    )


def _print_budget_note(site_directory: SiteDirectory, spec: StudySpec, renew: bool) -> None:
    """Say whether a new study of `spec` shares the budget of an earlier one, if there is one."""
    with site_directory.open_store() as store, store.read() as session:
        account = accounts.find_latest_account(session, spec.name)
    if not (spec.privacy.adds_noise and account and accounts.get_spending(account).total):
        return
    is_approved = site_directory.load_config().policy.studies is None
    if renew or not accounts.can_share_account(account, spec, is_approved=is_approved):
        print(
            f"A new study named {spec.name} gets a new privacy budget, which adds to what the "
            "earlier one spent; see `client_agent privacy`."
        )
    else:
        print(
            f"A new study named {spec.name} gets only the privacy budget that the earlier one "
            "left, unless you pass --renew."
        )


def _print_changed_keys(subject: str, first: StudySpec, second: StudySpec) -> None:
    if changed_keys := approval.list_changed_keys(first, second):
        print(escape_control_characters(f"{subject} in {', '.join(changed_keys)}."))


def _list_studies(site_directory: SiteDirectory) -> None:
    approved, offered = site_directory.approved_studies, site_directory.offered_studies
    states = dict.fromkeys(approved.list_names(), "approved")
    needs_approval = site_directory.load_config().policy.studies is None
    for name in offered.list_names() if needs_approval else ():
        if offered.load_spec(name) != approved.load_spec(name):
            states[name] = "awaits approval"
    empty_message = "No study is approved or awaits approval."
    print_rows(["study", "state"], sorted(states.items()), False, empty_message)
