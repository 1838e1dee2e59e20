"""A real coordinator on a thread of the test process, listening on a free loopback port."""

import asyncio
import concurrent.futures
import contextlib
import threading

from fedmend.access import Access
from fedmend.client import Operator
from fedmend_server import service
from fedmend_server.config import CoordinatorConfig
from tests.support.polling import wait_until

TIMEOUT_SECONDS = 120


class LocalCoordinator:
    """A context manager that runs a coordinator. `settings` are fields of CoordinatorConfig."""

    def __init__(self, state_dir, **settings):
        self.state_dir = state_dir
        self.settings = {"listen": "127.0.0.1:0"} | settings
        self.operator = Operator(state_dir)
        self._thread = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def start(self, wait=True):
        """Start the coordinator, on its previous port if it has run before.

        If `wait` is true, also call `wait_until_leading`. `exit_future` resolves when it exits.
        """
        self._ready_future = concurrent.futures.Future()
        self.exit_future = concurrent.futures.Future()
        config = CoordinatorConfig(self.state_dir, **self.settings)
        loop_started = threading.Event()

        async def run_service():
            self._loop, self._task = asyncio.get_running_loop(), asyncio.current_task()
            loop_started.set()
            try:
                await service.serve(config, self._on_ready)
            except asyncio.CancelledError:
                self.exit_future.set_result(None)
            except Exception as error:
                self.exit_future.set_exception(error)

        self._thread = threading.Thread(target=lambda: asyncio.run(run_service()), daemon=True)
        self._thread.start()
        loop_started.wait()
        return self.wait_until_leading() if wait else self

    def wait_until_leading(self):
        """Wait for leadership and set `coordinator` and `address`, or raise the startup error."""
        wait_until(lambda: self._ready_future.done() or self.exit_future.done(), TIMEOUT_SECONDS)
        if not self._ready_future.done():
            self.exit_future.result()
        self.coordinator = self._ready_future.result(0)
        self.address = self.settings["listen"] = Access.load(self.state_dir).addresses[0]
        return self

    def stop(self):
        """Cancel the service and wait for its thread to exit."""
        self.operator.close()
        with contextlib.suppress(RuntimeError):  # The loop is closed if the service has exited.
            self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join(TIMEOUT_SECONDS)

    def restart(self):
        self.stop()
        return self.start()

    def call_on_loop(self, function):
        """Call `function(coordinator)` on the coordinator's event loop, and return its result."""

        async def run():
            return function(self.coordinator)

        return asyncio.run_coroutine_threadsafe(run(), self._loop).result(TIMEOUT_SECONDS)

    def _on_ready(self, coordinator):
        if not self._ready_future.done():
            self._ready_future.set_result(coordinator)
