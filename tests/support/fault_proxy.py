"""An HTTP CONNECT proxy to one loopback port, which emulates a link and injects faults."""

import math
import queue
import socket
import threading
import time
from contextlib import suppress

_PACKET_SECONDS = 0.01
"""One read takes at most this long on the link."""
_QUEUE_SECONDS = 0.05
"""Reads run this far ahead of the link, so that a late thread does not lower its rate."""


class FaultProxy:
    """A context manager that forwards connections from `self.address` to `target_address`.

    Each direction of each connection carries `bits_per_second`, and takes half of
    `round_trip_seconds`. The rate may be changed at any time.
    """

    def __init__(self, target_address, bits_per_second=math.inf, round_trip_seconds=0):
        self.bits_per_second, self._delay_seconds = bits_per_second, round_trip_seconds / 2
        self.forwarding = threading.Event()
        """While this is clear, no data passes in either direction and no connection is closed."""
        self.forwarding.set()
        self.cut_after_bytes = None
        """The next connection that uploads more than this many bytes is closed."""
        self.max_connection_bytes = math.inf
        """Every connection is closed once it has carried this many bytes in either direction."""
        self.cut_count = self.connection_count = 0
        self.uploaded_bytes = self.downloaded_bytes = 0
        """The totals from and to sites, over all connections."""
        self._target = ("127.0.0.1", int(target_address.rpartition(":")[2]))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        threading.Thread(target=self._accept_connections, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.forwarding.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self.connection_count += 1
                threading.Thread(target=self._run_tunnel, args=[client], daemon=True).start()

    def _run_tunnel(self, client):
        with suppress(OSError), client, socket.create_connection(self._target) as server:
            with client.makefile("rb", buffering=0) as request:
                while request.readline().strip():
                    pass
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            for connection in (client, server):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            download_thread = threading.Thread(
                target=self._forward_bytes, args=[server, client, False], daemon=True
            )
            download_thread.start()
            self._forward_bytes(client, server, is_upload=True)
            download_thread.join()

    def _forward_bytes(self, source, destination, is_upload):
        in_flight = queue.SimpleQueue()
        delivery_thread = threading.Thread(
            target=self._deliver_packets, args=[in_flight, destination], daemon=True
        )
        delivery_thread.start()
        with suppress(OSError):
            for packet in self._read_packets(source, is_upload):
                in_flight.put(packet)
        in_flight.put(None)
        delivery_thread.join()
        self.forwarding.wait()
        for connection in (source, destination):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _read_packets(self, source, is_upload):
        """Yield the time of arrival and the bytes of each read from `source`, until a cut."""
        byte_count = idle_time = 0
        while data := source.recv(int(min(self.bits_per_second / 8 * _PACKET_SECONDS, 1 << 18))):
            self.forwarding.wait()
            data = data[: min(len(data), self.max_connection_bytes - byte_count)]
            byte_count += len(data)
            if is_upload:
                self.uploaded_bytes += len(data)
            else:
                self.downloaded_bytes += len(data)
            if is_upload and self.cut_after_bytes and byte_count > self.cut_after_bytes:
                self.cut_after_bytes, self.cut_count = None, self.cut_count + 1
                return
            idle_time = max(idle_time, time.monotonic()) + 8 * len(data) / self.bits_per_second
            yield idle_time + self._delay_seconds, data
            if byte_count >= self.max_connection_bytes:
                self.cut_count += 1
                return
            _sleep_until(idle_time - _QUEUE_SECONDS)

    def _deliver_packets(self, in_flight, destination):
        with suppress(OSError):
            for arrival_time, data in iter(in_flight.get, None):
                _sleep_until(arrival_time)
                destination.sendall(data)


def _sleep_until(monotonic_time):
    if (seconds := monotonic_time - time.monotonic()) > 0:
        time.sleep(seconds)
