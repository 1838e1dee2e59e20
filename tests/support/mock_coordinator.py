"""A scriptable coordinator on the loopback interface, built on the generated protobuf stubs."""

import asyncio
import ipaddress
from datetime import UTC, datetime, timedelta

import grpc
import numpy as np
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedmend.v1 import site_pb2 as pb
from fedmend.v1 import site_pb2_grpc
from fedmend.wire.channels import SERVER_OPTIONS
from fedmend.wire.credentials import extract_secret, hash_secret
from fedmend.wire.invitation import Invitation

TIMEOUT_SECONDS = 120
CHUNK_BYTES = 1_000_003
"""An odd size, so that chunks end in the middle of array elements."""
PEM = serialization.Encoding.PEM


class MockAuthority:
    """A certificate authority whose own certificate is `pem`."""

    def __init__(self):
        self.key = ec.generate_private_key(ec.SECP256R1())
        self.name = x509.Name.from_rfc4514_string(f"CN=authority {x509.random_serial_number():x}")
        constraints = x509.BasicConstraints(ca=True, path_length=None)
        self.pem = self._sign_certificate(self.name, self.key, constraints, 365).decode()

    def issue_certificate(self, *hosts, days=90):
        """Return a key and a certificate for `hosts` that expires in `days`, both as PEM."""
        key = ec.generate_private_key(ec.SECP256R1())
        names = x509.SubjectAlternativeName(
            x509.IPAddress(ipaddress.ip_address(host)) if host[0].isdigit() else x509.DNSName(host)
            for host in hosts
        )
        subject = x509.Name.from_rfc4514_string("CN=leaf")
        key_format = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        certificate = self._sign_certificate(subject, key, names, days)
        return key.private_bytes(PEM, *key_format), certificate

    def _sign_certificate(self, subject, key, extension, days):
        now = datetime.now(UTC)
        validity = now - timedelta(days=7), now + timedelta(days=days)
        serial = x509.random_serial_number()
        builder = x509.CertificateBuilder(self.name, subject, key.public_key(), serial, *validity)
        builder = builder.add_extension(extension, critical=False)
        return builder.sign(self.key, hashes.SHA256()).public_bytes(PEM)


class MockCoordinator(site_pb2_grpc.SiteServiceServicer):
    """Serves one site, "north". It sends what a test queues and records what it receives."""

    def __init__(self):
        self.authority = MockAuthority()
        self.trusted_authorities = self.authority.pem
        self.token, self.credential_digest, self.credential_expiry = "token", None, None
        self.port, self.addresses = 0, []
        self.notices = {}
        self.received_messages = []
        """Every stream message and unary request so far."""
        self.grant_reports = []
        self.reports_enabled = asyncio.Event()
        """ReportGrant blocks while this is clear."""
        self.reports_enabled.set()
        self.stream_count = self.serial = 0
        self.inbox, self.outbox = asyncio.Queue(), None

    async def start(self, *hosts, days=90, client_authority=None, options=SERVER_OPTIONS):
        """Listen with a certificate for `hosts`. A `client_authority` (PEM) requires mutual TLS."""
        self.server = grpc.aio.server(options=options)
        site_pb2_grpc.add_SiteServiceServicer_to_server(self, self.server)
        key_pair = self.authority.issue_certificate(*hosts or ["127.0.0.1"], days=days)
        credentials = grpc.ssl_server_credentials(
            [key_pair], client_authority and client_authority.encode(), bool(client_authority)
        )
        self.port = self.server.add_secure_port(f"127.0.0.1:{self.port}", credentials)
        await self.server.start()

    async def stop(self):
        """Stop at once. A later `start` reuses the port."""
        await self.server.stop(None)
        self.outbox = None

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    def make_invitation(self, *addresses):
        """Return an invitation to `addresses`, by default this coordinator's."""
        return Invitation(addresses or (self.address,), self.trusted_authorities, self.token)

    def make_membership(self):
        """Return the site's Membership under the current attributes."""
        return pb.Membership(
            site="north",
            addresses=self.addresses,
            authorities=self.trusted_authorities,
            credential_expire_time=self.credential_expiry,
        )

    def send_message(self, **fields):
        """Queue a CoordinatorMessage with `fields`, if a stream has been opened."""
        if self.outbox:
            self.outbox.put_nowait(pb.CoordinatorMessage(**fields))

    def close_stream(self):
        """End the current stream after the queued messages."""
        self.outbox.put_nowait(None)

    def announce_study(self, spec, *grants, state="ACTIVE", uid=None):
        """Send a notice of `spec` with `grants`, now and at the start of every later stream."""
        name = spec.name
        self.notices[name] = pb.StudyNotice(
            name=name,
            uid=uid or f"uid-{name}",
            definition=spec.to_toml(),
            state=state,
            grants=grants,
        )
        self.send_message(study=self.notices[name])

    async def receive_response(self):
        """Return True for the next join, the reason's name for a refusal, or a reply's arrays."""
        message = await self._receive_message()
        if message.HasField("join"):
            return True
        if message.HasField("refusal"):
            return pb.Refusal.Reason.Name(message.refusal.reason)
        headers, data = message.reply.arrays, message.data
        sizes = [int(np.prod(header.shape)) * np.dtype(header.dtype).itemsize for header in headers]
        while len(data) < sum(sizes):
            data += (await self._receive_message()).data
        ends = np.cumsum(sizes)
        return {
            header.name: np.frombuffer(data[end - size : end], header.dtype).reshape(header.shape)
            for header, size, end in zip(headers, sizes, ends, strict=True)
        }

    def send_task(self, study_name, task, serial=None, truncate=False):
        """Send `task` as `serial`, by default the next. `truncate` omits half of its bytes."""
        self.serial += serial is None
        header = pb.Task(
            study=study_name,
            serial=serial or self.serial,
            phase=task.phase.name,
            stage=task.stage,
            round=task.round,
            seed=task.seed,
            arrays=[
                {"name": name, "dtype": array.dtype.name, "shape": array.shape}
                for name, array in task.arrays.items()
            ],
        )
        self.send_message(task=header)
        data = b"".join(array.tobytes() for array in task.arrays.values())
        data = data[: len(data) // 2] if truncate else data
        for start in range(0, len(data), CHUNK_BYTES):
            self.send_message(data=data[start : start + CHUNK_BYTES])

    async def run_task(self, study_name, task, serial=None):
        """Send `task` and return the site's response, as `receive_response` does."""
        self.send_task(study_name, task, serial)
        return await self.receive_response()

    async def _receive_message(self):
        return await asyncio.wait_for(self.inbox.get(), TIMEOUT_SECONDS)

    async def _authenticate_request(self, request, context):
        self.received_messages.append(request)
        if hash_secret(extract_secret(context.invocation_metadata())) != self.credential_digest:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the credential is revoked")

    async def Enroll(self, request, context):
        self.received_messages.append(request)
        is_used = self.credential_digest not in (None, request.credential_digest)
        if request.token != self.token or is_used:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the invitation is used")
        self.credential_digest = request.credential_digest
        return self.make_membership()

    async def GetMembership(self, request, context):
        await self._authenticate_request(request, context)
        return self.make_membership()

    async def MeasureLink(self, request, context):
        return pb.MeasureLinkResponse(padding=bytes(request.response_bytes))

    async def RotateCredential(self, request, context):
        await self._authenticate_request(request, context)
        self.credential_digest, self.credential_expiry = request.credential_digest, None
        return self.make_membership()

    async def ReportGrant(self, request, context):
        await self._authenticate_request(request, context)
        await self.reports_enabled.wait()
        self.grant_reports.append(request.grant)
        return request.grant

    async def Attend(self, requests, context):
        await self._authenticate_request(pb.SiteMessage(), context)
        outbox = self.outbox = asyncio.Queue()
        self.stream_count += 1
        self.send_message(membership=self.make_membership())
        for notice in self.notices.values():
            self.send_message(study=notice)

        async def read_requests():
            async for message in requests:
                self.received_messages.append(message)
                if not message.HasField("grants_reported"):
                    self.inbox.put_nowait(message)

        reader_task = asyncio.create_task(read_requests())
        try:
            while message := await outbox.get():
                yield message
        finally:
            reader_task.cancel()
