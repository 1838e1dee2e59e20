"""The `fedmend dashboard` and `fedmend report` commands."""

from pathlib import Path
from typing import Annotated

import typer

from fedmend.access import DEFAULT_STATE_DIR
from fedmend.files import check_output_file, write_atomically
from fedmend.terminal import JsonFlag, escape_control_characters
from fedmend_server.commands.common import (
    AccessOption,
    StudyArgument,
    connect_operator,
    print_proto_json,
)

_HTML_HEAD_BYTES = 4096
"""A report's title lies within this many bytes of its start."""


def print_sign_in_links(
    as_json: JsonFlag = False, access_path: AccessOption = DEFAULT_STATE_DIR
) -> None:
    """Print a link that signs you in to the dashboard."""
    with connect_operator(access_path) as operator:
        link = operator.dashboard()
    if as_json:
        print_proto_json(link)
        return
    print("Open this within 10 minutes. It works once, and signs you in as yourself.\n")
    for url in link.urls:
        print(f"  {escape_control_characters(url)}")
    print("\nIf the browser does not know the certificate, check its SHA-256 fingerprint:")
    print(f"  {escape_control_characters(link.fingerprint)}")


def write_reports(
    study_name: StudyArgument,
    output_directory: Annotated[
        Path, typer.Argument(metavar="DIRECTORY", help="Output directory. Created if missing.")
    ],
    site: Annotated[str, typer.Option(help="Write only this site's statement.")] = "",
    access_path: AccessOption = DEFAULT_STATE_DIR,
) -> None:
    """Write the study's report, and a statement for each site, as HTML files."""
    with connect_operator(access_path) as operator:
        if site:
            path = _write_html(operator.report(study_name, site), output_directory, site)
            print(f"Wrote {path}.")
            return
        path = _write_html(operator.report(study_name), output_directory)
        members = operator.study(study_name).members
        for member in members:
            _write_html(operator.report(study_name, member.site), output_directory, member.site)
    print(f"Wrote {path}, and {len(members):,} statements beside it.")


def _is_report_file(path: Path) -> bool:
    with path.open("rb") as file:
        return " · fedmend</title>".encode() in file.read(_HTML_HEAD_BYTES)


def _write_html(html: str, output_directory: Path, site: str = "") -> Path:
    """Write `html` as the statement of `site`, or as the report, and return the path."""
    output_directory.mkdir(parents=True, exist_ok=True)
    path = output_directory / "report.html"
    if site:
        # Unlike the `/` operator, with_name rejects a name that contains a path separator.
        path = path.with_name(f"statement-{site}.html")
    check_output_file(path, "a report from `fedmend report`", _is_report_file)
    with write_atomically(path) as file:
        file.write(html.encode())
    return path
