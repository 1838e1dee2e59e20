"""`client_agent run`: apply the process-wide settings and start the agent."""

import asyncio
import logging
import os
import signal

from fedmend_agent.site_directory import DEFAULT_HOME, HomeOption, SiteDirectory
lazy from fedmend.allocator import configure_allocator
lazy from fedmend_agent import agent


def run_agent(home: HomeOption = DEFAULT_HOME) -> None:
    """Serve the coordinator's studies until stopped, reconnecting for as long as it takes."""
    # State is committed before it is acted on, so exiting need not wait for a running task.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: os._exit(0))
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("fedmend_agent").setLevel(logging.INFO)
    configure_allocator()

    asyncio.run(agent.run_agent(SiteDirectory(home)))
