"""The subcommands of `client_agent`."""

from fedmend import terminal
from fedmend_agent.commands import (
    accept,
    approve,
    check,
    compare,
    enroll,
    grants,
    labels,
    outbound,
    peers,
    privacy,
    recovery,
    review,
    run,
    study,
)

app = terminal.create_command_group(
    "A hospital's side of a fedmend study. No record is ever sent.", version=True
)
app.command("enroll")(enroll.enroll_site)
app.command("approve")(approve.approve_study)
app.command("check")(check.check_site)
app.command("accept")(accept.accept_source_change)
app.command("run")(run.run_agent)
app.command("review")(review.serve_review_page)
app.add_typer(grants.app, name="grants")
app.add_typer(labels.app, name="labels")
app.command("disclose")(outbound.print_disclosure)
app.command("privacy")(privacy.show_privacy)
app.command("sent")(outbound.list_sent_messages)
app.command("peers")(peers.show_peers)
app.command("compare")(compare.compare_models)
app.command("scores")(study.show_scores)
app.command("withdraw")(study.withdraw_from_study)
app.command("backup")(recovery.back_up_site)
app.command("recover")(recovery.recover_site)
app.command("rotate")(enroll.rotate_credential)
