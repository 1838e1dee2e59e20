"""The coordinator and operator subcommands of `fedmend`.

These modules import gRPC, SQLAlchemy and torch lazily, to keep start-up fast.
"""

import typer

from fedmend_server.commands import dashboard, grant, serve, site, status, study, user


def add_commands(app: typer.Typer) -> None:
    """Register the subcommands on `app`, in the order that `--help` lists them."""
    app.command("serve")(serve.serve_coordinator)
    app.command("status")(status.show_status)
    app.command("dashboard")(dashboard.print_sign_in_links)
    app.command("report")(dashboard.write_reports)
    app.add_typer(study.app, name="study")
    app.add_typer(site.app, name="site")
    app.add_typer(grant.app, name="grant")
    app.add_typer(user.app, name="user")
    app.command("audit")(status.print_audit_log)
    app.command("backup")(serve.create_backup)
    app.command("restore")(serve.restore_backup)
