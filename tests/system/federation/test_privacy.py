"""A fictitious patient name in any file name, cell, tag or error message never leaves the site."""

import asyncio
import logging
import socket
import ssl
from contextlib import suppress

import pytest

from fedmend.engine.task_execution import execute_task
from fedmend_agent.work.extensions import Extensions
from tests.support.hospital import FLIPPED_LABELS, make_table_lines, make_table_study
from tests.support.mock_coordinator import TIMEOUT_SECONDS, MockAuthority
from tests.support.polling import wait_until_async
from tests.support.samples import make_noise, save_dicom

pytestmark = pytest.mark.anyio
PATIENT_NAME = "Zebulon Quixwold"
STUDY_SETTINGS = {
    "selector": "audit",
    "options": {"rounds": 2},
    "budget": {"stages": 1, "reviews_per_stage": 24},
    "privacy": {"epsilon": 8},
}


def find_name_parts(content):
    """Return the parts of PATIENT_NAME that occur in `content`, in any case and encoding."""
    forms = [
        (part, encoding)
        for part in PATIENT_NAME.lower().split()
        for encoding in ("ascii", "utf-16le", "utf-32le")
    ]
    return [part for part, encoding in forms if part.encode(encoding) in content.lower()]


class RecordingProxy:
    """A TLS proxy with the coordinator's key, which records the plaintext that sites send.

    `settings` configures the coordinator to run behind it.
    """

    def __init__(self, directory):
        self.uploads = {}
        authority = MockAuthority()
        self.settings = {
            name: directory / f"{name}.pem" for name in ("tls_key", "tls_cert", "tls_ca")
        }
        contents = *authority.issue_certificate("127.0.0.1"), authority.pem.encode()
        for path, content in zip(self.settings.values(), contents, strict=True):
            path.write_bytes(content)
        self._server_context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self._server_context.load_cert_chain(self.settings["tls_cert"], self.settings["tls_key"])
        self._client_context = ssl.create_default_context(cadata=authority.pem)
        # MockAuthority's certificates have no key identifiers, which strict mode requires.
        self._client_context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        for context in (self._server_context, self._client_context):
            context.set_alpn_protocols(["h2"])

    async def start(self):
        server = await asyncio.start_server(
            self._handle_connection, "127.0.0.1", 0, ssl=self._server_context
        )
        with socket.create_server(("127.0.0.1", 0)) as placeholder:
            self._port = placeholder.getsockname()[1]
        self.settings["listen"] = f"127.0.0.1:{self._port}"
        self.settings["addresses"] = (f"127.0.0.1:{server.sockets[0].getsockname()[1]}",)
        return server

    async def _handle_connection(self, site_reader, site_writer):
        async def forward_bytes(reader, writer, buffer):
            with suppress(OSError):
                while data := await reader.read(1 << 16):
                    buffer += data
                    writer.write(data)
            writer.close()

        # The key keeps the task alive: the event loop holds only a weak reference to it.
        upload = self.uploads[asyncio.current_task()] = bytearray()
        reader, writer = await asyncio.open_connection(
            "127.0.0.1", self._port, ssl=self._client_context
        )
        await asyncio.gather(
            forward_bytes(site_reader, writer, upload),
            forward_bytes(reader, site_writer, bytearray()),
        )


def write_table_with_name(directory):
    """Return a study, a CSV file with one invalid row, and a function that removes that row."""
    header, *lines = make_table_lines()
    lines = [f"{header},patient", *(f"{PATIENT_NAME} {line},{PATIENT_NAME}" for line in lines)]
    path = directory / f"{PATIENT_NAME}.csv"
    path.write_text("\n".join([*lines, ",".join([PATIENT_NAME] * 6)]))
    return make_table_study(**STUDY_SETTINGS), path, lambda: path.write_text("\n".join(lines))


def write_dicoms_with_name(directory):
    """Return a study, a DICOM directory with one invalid file, and a function that deletes it."""
    data_path = directory / PATIENT_NAME
    for index in range(40):
        tags = {
            "PatientName": PATIENT_NAME.replace(" ", "^"),
            "PatientID": f"{PATIENT_NAME} {index}",
            "ImageComments": PATIENT_NAME,
        }
        path = data_path / ("no", "yes")[index % 2] / f"{PATIENT_NAME} {index}.dcm"
        save_dicom(path, make_noise(index), bits=8, **tags)
    (invalid_path := data_path / "no" / f"{PATIENT_NAME}.dcm").write_text(PATIENT_NAME)
    return (
        make_table_study(data={"kind": "images", "shape": [1, 8, 8]}, **STUDY_SETTINGS),
        data_path,
        invalid_path.unlink,
    )


@pytest.mark.parametrize("write_data", [write_table_with_name, write_dicoms_with_name])
async def test_patient_name_is_absent_from_traffic_and_coordinator_state_and_logs(
    federation, tmp_path, caplog, write_data
):
    caplog.set_level(logging.DEBUG, "fedmend_server")
    caplog.set_level(logging.DEBUG, "fedmend")
    failures = [ValueError(f"cannot compute on {PATIENT_NAME}")]

    def execute_task_failing_once(*arguments):
        if failures:
            raise failures.pop()
        return execute_task(*arguments)

    def format_logs(*, from_agents):
        records = [
            record
            for record in caplog.records
            if record.name.startswith("fedmend_agent") == from_agents
        ]
        return "\n".join(
            f"{logging.Formatter().format(record)} {vars(record)}" for record in records
        )

    spec, data_path, remove_invalid_sample = write_data(tmp_path)
    proxy = RecordingProxy(tmp_path)
    async with await proxy.start():
        federation.settings = proxy.settings
        await federation.start_coordinator()
        for site in ("north", "south"):
            await federation.enroll_site(site, data_path, max_epsilon=None)
        federation.start_agents(Extensions(execute_task=execute_task_failing_once))
        await federation.create_study(spec)
        await wait_until_async(
            lambda: format_logs(from_agents=False).count("msg': 'member.decline") == 2,
            TIMEOUT_SECONDS,
        )
        assert PATIENT_NAME in format_logs(from_agents=True)
        remove_invalid_sample()
        await federation.complete_study(
            spec.name, lambda _, label: FLIPPED_LABELS[label], reader=PATIENT_NAME
        )
        grants = await federation.call_operator("grants", spec.name)
        coordinator_files = [
            path.read_bytes() for path in federation.state_dir.rglob("*") if path.is_file()
        ]
        await federation.stop()

    assert not failures
    assert sum(grant.reviewed for grant in grants.grants) > 0
    assert any(grant.noisy for grant in grants.grants)
    agent_bytes = b"".join(path.read_bytes() for path in tmp_path.glob("*/agent.db*"))
    assert find_name_parts(agent_bytes), (
        "the search must find the name in the agents' own databases"
    )
    for content, expected_marker in [
        (b"".join(proxy.uploads.values()), b"capacity"),
        (b"".join(coordinator_files), b"north"),
        (format_logs(from_agents=False).encode(), b"north"),
    ]:
        assert expected_marker in content
        assert not find_name_parts(content)
