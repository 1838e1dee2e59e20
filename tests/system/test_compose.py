"""Tests of docker-compose.yml without a Docker engine: its commands run as local processes."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.coordinators import TIMEOUT_SECONDS
from tests.support.polling import wait_until

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def services():
    if not shutil.which("docker-compose"):
        pytest.skip("docker-compose is not installed")
    config_json = subprocess.check_output(
        ["docker-compose", "config", "--format", "json"], cwd=ROOT
    )
    return json.loads(config_json)["services"]


def get_site_services(services):
    return {name: service for name, service in services.items() if name.startswith("site-")}


def test_agent_has_only_its_own_volume_and_no_database_network(services):
    sites = get_site_services(services)
    assert len(sites) == 8
    for name, site in sites.items():
        assert [volume["source"] for volume in site["volumes"]] == [name]
        assert not site["networks"].keys() & services["postgres"]["networks"].keys()


def test_one_service_builds_the_image_and_no_other_pulls_it(services):
    (builder,) = (service for service in services.values() if "build" in service)
    others = [service for name, service in services.items() if name not in ("secrets", "postgres")]
    assert {(other["image"], other["pull_policy"]) for other in others} == {
        (builder["image"], "never")
    }


def test_postgres_health_check_names_a_role_that_exists(services):
    role = services["postgres"]["environment"]["POSTGRES_USER"]
    assert services["postgres"]["healthcheck"]["test"][-2:] == ["--username", role]


class LocalServiceRunner:
    """Runs services as processes, with directories for volumes and 127.0.0.1 for host names."""

    def __init__(self, directory, database_url, stack):
        self.directory, self.database_url, self.stack = directory, database_url, stack
        self.ports = defaultdict(find_free_port)

    def start(self, name, service, command=None):
        root = self.mount_volumes(name, service)

        def localize_paths_and_hosts(text):
            text = re.sub(r"postgresql://\S+", self.database_url, text.replace("$$", "$"))
            text = re.sub(r"(?<![\w/])(?=/(secrets|state|sites?)\b)", str(root), text)
            return re.sub(
                r"(?:0\.0\.0\.0|coordinator):(\d+)",
                lambda match: f"127.0.0.1:{self.ports[match[1]]}",
                text,
            )

        environment = {
            key: localize_paths_and_hosts(value)
            for key, value in service.get("environment", {}).items()
        }
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        process = subprocess.Popen(
            [localize_paths_and_hosts(argument) for argument in command or service["command"]],
            env=os.environ | environment | {"PATH": path},
            cwd=root,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        return process

    def mount_volumes(self, name, service):
        """Return the service's root directory, in which each volume is a symbolic link."""
        root = self.directory / name
        for volume in service["volumes"] if not root.exists() else ():
            source = self.directory / "volumes" / volume["source"]
            target = root / volume["target"].lstrip("/")
            source.mkdir(parents=True, exist_ok=True)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.symlink_to(source)
        return root

    def is_healthy(self, name, service):
        return self.start(name, service, service["healthcheck"]["test"][1:]).wait() == 0


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.mark.timeout(600)
def test_services_run_the_demo_on_postgres(services, postgres_url, tmp_path):
    with ExitStack() as stack:
        runner = LocalServiceRunner(tmp_path, postgres_url, stack)
        assert runner.start("secrets", services["secrets"]).wait() == 0
        password = (tmp_path / "volumes/secrets/password").read_text()
        assert len(password) > 30
        assert (tmp_path / "volumes/secrets/pgpass").read_text() == f"*:*:*:fedmend:{password}"

        runner.start("coordinator", services["coordinator"])
        wait_until(
            lambda: runner.is_healthy("coordinator", services["coordinator"]), TIMEOUT_SECONDS
        )
        for name, site in get_site_services(services).items():
            runner.start(name, site)
        table = runner.start("director", services["director"]).communicate()[0]

        assert runner.is_healthy("site-0", services["site-0"])
        assert runner.start("director", services["director"]).communicate()[0] == table
        status = runner.start("coordinator", services["coordinator"], ["fedmend", "status"])
        assert "ε = 8, δ = 1e-05 for each patient; sites have spent" in status.communicate()[0]

    first_stage, *_, last_stage = re.findall(
        r"^\d +(\d+) +(\d+) +\d+ +\d+ \(\d+ to \d+\)\D+([\d.]+)%", table, re.MULTILINE
    )
    (_, _, first_accuracy), (reviewed_count, fixed_count, last_accuracy) = first_stage, last_stage
    assert int(fixed_count) > int(reviewed_count) / 2, "most reviews must fix a label"
    assert float(last_accuracy) > float(first_accuracy)
