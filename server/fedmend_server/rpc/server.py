"""The gRPC server, which serves sites and operators on one TLS port."""

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from fedmend.errors import ConflictError
from fedmend.wire.channels import SERVER_OPTIONS
from fedmend_server.coordinator import Coordinator
from fedmend_server.dashboard import Dashboard
from fedmend_server.identity.certificates import CertificateManager, TlsMaterial
from fedmend_server.limits import MAX_CALLS_PER_CONNECTION
from fedmend_server.rpc import operator, site
from fedmend_server.rpc.handlers import register_service

_SERVICE_NAMES = (site.SERVICE.full_name, operator.SERVICE.full_name)


class RpcServer:
    """Serves SiteService, OperatorService, health checks and reflection on `port`."""

    def __init__(self, coordinator: Coordinator, dashboard: Dashboard) -> None:
        """Bind the listen address, or raise ConflictError. Calls are accepted after `start`."""
        options = (*SERVER_OPTIONS, ("grpc.max_concurrent_streams", MAX_CALLS_PER_CONNECTION))
        self._server = server = grpc.aio.server(options=options)
        self._health = health.aio.HealthServicer()
        for service, servicer in (
            (site.SERVICE, site.SiteServicer(coordinator)),
            (operator.SERVICE, operator.OperatorServicer(coordinator, dashboard)),
        ):
            register_service(server, service, servicer, coordinator.accounts)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        reflection.enable_server_reflection((*_SERVICE_NAMES, health.SERVICE_NAME), server)
        address = coordinator.config.listen
        try:
            credentials = _create_credentials(coordinator.certificates)
            self.port = server.add_secure_port(address, credentials)
        except RuntimeError:
            raise ConflictError(
                f"cannot listen on {address}: the port is in use, or the host is not this machine"
            ) from None

    async def start(self) -> None:
        """Start to accept calls."""
        await self.report_health(True)
        await self._server.start()

    async def stop(self) -> None:
        """Reject new calls, and cancel those that are still running after one second."""
        await self._health.enter_graceful_shutdown()
        await self._server.stop(grace=1)

    async def report_health(self, is_healthy: bool) -> None:
        """Set every service's health status to SERVING if `is_healthy`, else to NOT_SERVING."""
        response_type = health_pb2.HealthCheckResponse
        status = response_type.SERVING if is_healthy else response_type.NOT_SERVING
        for service_name in ("", *_SERVICE_NAMES):
            await self._health.set(service_name, status)


def _create_credentials(certificates: CertificateManager) -> grpc.ServerCredentials:
    """Use `certificates.current` for each new connection. Open connections are unaffected."""
    material = certificates.current

    def fetch_configuration() -> grpc.ServerCertificateConfiguration | None:
        nonlocal material
        if material is certificates.current:
            return None
        material = certificates.current
        return _create_configuration(material)

    return grpc.dynamic_ssl_server_credentials(
        _create_configuration(material),
        # gRPC documents a result of None as "unchanged", but its type stubs omit that.
        fetch_configuration,  # type: ignore[arg-type]
        require_client_authentication=material.client_authorities is not None,
    )


def _create_configuration(material: TlsMaterial) -> grpc.ServerCertificateConfiguration:
    return grpc.ssl_server_certificate_configuration(
        [(material.key, material.chain)], material.client_authorities
    )
