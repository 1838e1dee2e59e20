"""gRPC channel options. The client's and server's are defined together because they must agree."""

import grpc

from fedmend.wire.limits import MAX_MESSAGE_BYTES, MAX_WINDOW_BYTES

ChannelOptions = tuple[tuple[str, int | str], ...]

_PING_INTERVAL_MS = 10_000
_PING_TIMEOUT_MS = 20_000

# Keepalive pings prevent firewall idle timeouts and detect unreachable peers. gRPC's own threads
# answer them, so a site that computes for hours is not disconnected.
_COMMON_OPTIONS: ChannelOptions = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", _PING_INTERVAL_MS),
    ("grpc.keepalive_timeout_ms", _PING_TIMEOUT_MS),
    ("grpc.http2.ping_timeout_ms", _PING_TIMEOUT_MS),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    # `flow_control` adapts to the link, so HTTP/2's window is only an upper bound. gRPC's own
    # adaptation has no bound, and adds 50% to the CPU cost of a small round.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", MAX_WINDOW_BYTES),
    ("grpc.http2.max_frame_size", MAX_MESSAGE_BYTES),
)

SERVER_OPTIONS: ChannelOptions = (
    *_COMMON_OPTIONS,
    # By default a server disconnects any peer that pings more often than every five minutes.
    ("grpc.http2.min_ping_interval_without_data_ms", _PING_INTERVAL_MS // 10),
    # By default a second server can bind a port that is in use.
    ("grpc.so_reuseport", 0),
)

CLIENT_OPTIONS: ChannelOptions = (
    *_COMMON_OPTIONS,
    # By default the channels of one process share a connection, and its backoff state.
    ("grpc.use_local_subchannel_pool", 1),
    # Callers retry. gRPC's own retries would buffer a copy of every message sent.
    ("grpc.enable_retries", 0),
    # By default each connection attempt also waits for a DNS TXT lookup.
    ("grpc.service_config_disable_resolution", 1),
)


def create_client_credentials(
    authorities: str, key: bytes | None = None, certificate: bytes | None = None
) -> grpc.ChannelCredentials:
    """Return TLS credentials that trust the PEM `authorities`, or gRPC's default roots if empty.

    `key` and `certificate` are the client's, in PEM, for mutual TLS.
    """
    return grpc.ssl_channel_credentials(authorities.encode() or None, key, certificate)
