"""The connection check: each network layer of each address, then the credential and the link."""

import asyncio

from fedmend.errors import FedmendError
from fedmend.wire.status import UnauthenticatedError
from fedmend_agent.connection.coordinator_client import CoordinatorClient, get_credential_expiry
from fedmend_agent.connection.diagnosis import LayerResult, diagnose_route
from fedmend_agent.connection.identity import SiteIdentity
from fedmend_agent.connection.link_measurement import MIN_BITS_PER_SECOND, format_rate, measure_link
from fedmend_agent.connection.route import Route
from fedmend_agent.site_directory import SiteDirectory


async def check_connection(site_directory: SiteDirectory) -> dict[str, list[LayerResult]]:
    """Return, for each coordinator address, the result of each layer up to the first failure."""
    identity = SiteIdentity.load(site_directory.identity_file)
    routes = [
        Route.from_config(site_directory, address, identity.authorities)
        for address in identity.addresses
    ]
    results = await asyncio.gather(*(_check_route(site_directory, route) for route in routes))
    return dict(zip(identity.addresses, results, strict=True))


async def _check_route(site_directory: SiteDirectory, route: Route) -> list[LayerResult]:
    results = await asyncio.to_thread(diagnose_route, route)
    if results[-1].remedy:
        return results
    async with route.open_channel() as channel:
        client = CoordinatorClient(site_directory, route.address, channel)
        results.append(await _check_credential(client))
        if not results[-1].remedy:
            results.append(await _check_link(client))
    return results


async def _check_credential(client: CoordinatorClient) -> LayerResult:
    try:
        membership = await client.authenticate()
    except UnauthenticatedError as error:
        detail, _, remedy = str(error).rpartition("\n")
        return LayerResult("credential", detail, remedy)
    except FedmendError as error:
        return LayerResult("credential", str(error), "unless this is a standby, tell the operator")
    expiry = get_credential_expiry(membership)
    expiry_note = f" until {expiry:%Y-%m-%d}" if expiry else ""
    return LayerResult("credential", f"accepted as {membership.site}{expiry_note}")


async def _check_link(client: CoordinatorClient) -> LayerResult:
    remedy = f"ask IT for at least {format_rate(MIN_BITS_PER_SECOND)} in each direction"
    try:
        link = await measure_link(client)
    except FedmendError as error:
        return LayerResult("link", f"a test transfer failed: {error}", remedy)
    return LayerResult("link", str(link), remedy if link.is_too_slow else "")
