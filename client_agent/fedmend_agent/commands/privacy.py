"""`client_agent privacy`: what each study, and all of them together, have spent."""

from dataclasses import asdict

from fedmend.terminal import JsonFlag, print_json, print_table
from fedmend_agent.site_directory import DEFAULT_HOME, HomeOption, SiteDirectory
lazy from fedmend_agent.privacy.summary import PrivacySummary, summarize_ledger
lazy from fedmend_agent.recovery.runs import find_restore_time


def show_privacy(home: HomeOption = DEFAULT_HOME, as_json: JsonFlag = False) -> None:
    """Show the privacy budget spent, for each study and in total."""
    site_directory = SiteDirectory(home)
    policy = site_directory.load_config().policy
    with site_directory.open_store() as store, store.read() as session:
        summary, restored_at = summarize_ledger(session, policy), find_restore_time(store)
    if as_json:
        restore_time = restored_at and restored_at.isoformat(timespec="seconds")
        print_json(asdict(summary) | {"restored_at": restore_time})
        return
    _print_summary(summary)
    if restored_at:
        print(
            f"On {restored_at.astimezone():%Y-%m-%d} this directory was found to be a copy, a "
            "restored backup or a replacement. What another directory sent is counted only as the "
            "coordinator reports it to `client_agent recover`."
        )


def _print_summary(summary: PrivacySummary) -> None:
    if summary.studies:
        rows = [
            (
                study.name,
                study.opened_at[:10],
                f"{study.epsilon_spent:.2f}",
                f"{study.epsilon:g}",
                f"{study.delta:g}",
                f"{study.fraction_spent:.0%}",
            )
            for study in summary.studies
        ]
        print_table(["study", "since", "epsilon spent", "limit", "delta", "budget used"], rows)
        total = summary.total
        limit_text = f"of at most {total.max_epsilon:g}" if total.max_epsilon else "with no limit"
        print(
            f"\nTotal for a patient in all of these: epsilon {total.epsilon_spent:.2f} "
            f"{limit_text}, at delta {total.delta:g}."
        )
    else:
        print("This site has joined no study with noise.")
    if names := summary.studies_without_noise:
        print(f"These studies add no noise, so no epsilon bounds them: {', '.join(names)}.")
