"""The proxy and TLS settings for connecting to one coordinator address."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from urllib.parse import SplitResult, urlsplit
from urllib.request import getproxies, proxy_bypass

import grpc

from fedmend.errors import InvalidError
from fedmend.wire.channels import CLIENT_OPTIONS, create_client_credentials
from fedmend_agent.site_directory import SiteDirectory


@dataclass(frozen=True)
class Route:
    """A HOST:PORT address, its trusted authorities (PEM), and any proxy and client certificate."""

    address: str
    authorities: str
    proxy: SplitResult | None = field(default=None, repr=False)
    certificate: Path | None = None
    key: Path | None = None

    @classmethod
    def from_config(cls, site_directory: SiteDirectory, address: str, authorities: str) -> Self:
        """Return the route to `address` under the `[network]` settings of `site_directory`."""
        config = site_directory.load_config().network
        proxy = _get_environment_proxy(address) if config.proxy is None else config.proxy
        certificate, key = (
            site_directory.resolve_path(location) if location else None
            for location in (config.certificate, config.key or config.certificate)
        )
        return cls(address, authorities, _parse_proxy(proxy) if proxy else None, certificate, key)

    def open_channel(self) -> grpc.aio.Channel:
        """Return a TLS channel, which connects on its first call. The caller closes it."""
        key, certificate = (
            path.read_bytes() if path else None for path in (self.key, self.certificate)
        )
        proxy_option: tuple[str, int | str] = (
            ("grpc.http_proxy", self.proxy.geturl())
            if self.proxy
            else ("grpc.enable_http_proxy", 0)
        )
        return grpc.aio.secure_channel(
            f"dns:///{self.address}",
            create_client_credentials(self.authorities, key, certificate),
            (*CLIENT_OPTIONS, proxy_option),
        )


def _get_environment_proxy(address: str) -> str:
    # gRPC would miss HTTPS_PROXY: it reads only the lower-case names.
    proxies = getproxies()
    candidates = (proxies[scheme] for scheme in ("grpc", "https", "http") if scheme in proxies)
    return "" if proxy_bypass(address) else next(candidates, "")


def _parse_proxy(text: str) -> SplitResult:
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        if url.scheme == "http" and url.hostname:
            return url if url.port else url._replace(netloc=f"{url.netloc}:80")
    except ValueError:
        pass
    # The message omits `text`, which may contain a password.
    raise InvalidError(
        "the proxy in `network.proxy` or the environment is not http://[USER:PASSWORD@]HOST:PORT"
    )
