"""`client_agent review`: serve the local review page."""

import threading
import webbrowser
from pathlib import Path
from typing import Annotated

import typer

from fedmend_agent.commands.options import ShowLabelsFlag
from fedmend_agent.site_directory import DEFAULT_HOME, HomeOption, SiteDirectory
lazy from fedmend_agent.review.api import ReviewApi
lazy from fedmend_agent.review.server import ReviewServer


def serve_review_page(
    reader: Annotated[
        str | None,
        typer.Option(envvar="FEDMEND_READER", help="Your name. Otherwise the page asks."),
    ] = None,
    show_labels: ShowLabelsFlag = False,
    port: Annotated[int, typer.Option(min=0, max=65_535, help="By default, a free one.")] = 0,
    browser: Annotated[bool, typer.Option(help="Open the page in a browser.")] = True,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Answer grants in a browser, one case at a time. Only this machine can reach the page."""
    site_directory = SiteDirectory(home)
    with site_directory.open_store() as store:
        api = ReviewApi(site_directory, store, reader, show_labels)
        server = ReviewServer(api, port)
        print(f"Review at {server.url}", flush=True)
        print(
            "Anyone on this machine who has that link can see records. Stop with Ctrl-C.",
            flush=True,
        )
        if browser:
            _open_browser(server.url, home / "review.html")
        server.run()


def _open_browser(url: str, redirect_file: Path) -> None:
    """Open `url` through a private `redirect_file`: any account can read a command line."""
    redirect_file.touch(mode=0o600)
    redirect_file.write_text(
        f'<meta http-equiv="refresh" content="0; url={url}">', encoding="utf-8"
    )
    threading.Thread(
        target=webbrowser.open, args=[redirect_file.resolve().as_uri()], daemon=True
    ).start()
