"""The Helm chart, and the agent's systemd unit and compose file, validated by their own tools."""

import json
import os
import re
import shutil
import subprocess
import sysconfig
import tomllib
from pathlib import Path

import pytest
import typer
import yaml

from fedmend_workbench import cli

DEPLOY_DIRECTORY = Path(__file__).parents[2] / "deploy"
CHART_DIRECTORY = DEPLOY_DIRECTORY / "helm" / "fedmend"
REQUIRED_VALUES = "image=fedmend:test,host=fedmend.example.org,database.secret=postgres"
TLS_VALUES = "tls.secret=a,tls.authoritySecret=b,tls.clientAuthoritySecret=c"


def run_tool(program, *arguments, **environment):
    if not shutil.which(program):
        pytest.skip(f"needs {program}")
    command = [program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def render_chart(values):
    """Lint and render the chart with `values`. Return each manifest's spec by kind."""
    lint_result = run_tool("helm", "lint", "--strict", CHART_DIRECTORY, "--set", values)
    assert lint_result.returncode == 0, lint_result.stdout
    manifests = yaml.safe_load_all(
        run_tool("helm", "template", "trial", CHART_DIRECTORY, "--set", values).stdout
    )
    return {manifest["kind"]: manifest["spec"] for manifest in manifests}


def parse_serve_options(container, monkeypatch):
    """Return the options that `fedmend serve` parses from the `container` specification."""
    for variable in container["env"]:
        monkeypatch.setenv(variable["name"], variable.get("value", "from a secret"))
    assert container["command"] == ["fedmend", "serve"]
    serve = typer.main.get_command(cli.app).commands["serve"]
    return serve.make_context("serve", container["args"]).params


def assert_caches_are_in_site_directory(environment):
    for name in ("HF_HOME", "XDG_CACHE_HOME"):
        assert Path(environment[name]).is_relative_to(environment["FEDMEND_AGENT_HOME"])


def test_image_installs_the_extras_of_every_kind_of_data():
    extras = re.search("ARG EXTRAS=(.*)", (DEPLOY_DIRECTORY / "Dockerfile").read_text())[1]
    project = tomllib.loads((DEPLOY_DIRECTORY.parent / "pyproject.toml").read_text())["project"]
    required_extras = {"dicom", "encoders", "postgres", "volumes"}
    assert required_extras <= {*extras.split(",")} <= project["optional-dependencies"].keys()


def test_chart_runs_two_coordinators_on_one_database_and_volume(monkeypatch):
    specs = render_chart(f"{REQUIRED_VALUES},service.port=443")
    template = specs["Deployment"]["template"]
    (container,) = template["spec"]["containers"]
    options = parse_serve_options(container, monkeypatch)
    assert (specs["Deployment"]["replicas"], options["standby"]) == (2, True)
    assert (options["database"], *options["addresses"]) == (
        "from a secret",
        "fedmend.example.org:443",
    )

    assert specs["PersistentVolumeClaim"]["accessModes"] == ["ReadWriteMany"]
    assert template["spec"]["volumes"][0]["persistentVolumeClaim"] == {"claimName": "trial"}
    assert Path(options["state_dir"]).is_relative_to(container["volumeMounts"][0]["mountPath"])

    (initializer,) = template["spec"]["initContainers"]
    user_id = template["spec"]["securityContext"]["runAsUser"]
    assert {f"--owner={user_id}", str(options["state_dir"])} <= {*initializer["command"]}
    assert initializer["volumeMounts"] == container["volumeMounts"][:1]

    assert specs["Service"]["selector"] == template["metadata"]["labels"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    target_addresses = [
        f"0.0.0.0:{ports[port['targetPort']]}" for port in specs["Service"]["ports"]
    ]
    assert target_addresses == [options["listen"], options["dashboard"]]


def test_each_certificate_option_points_into_its_own_secret(monkeypatch):
    specs = render_chart(
        f"{REQUIRED_VALUES},{TLS_VALUES},state.existingClaim=mine,state.setOwner=false"
    )
    pod = specs["Deployment"]["template"]["spec"]
    (container,) = pod["containers"]
    options = parse_serve_options(container, monkeypatch)
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    volumes_by_path = {
        Path(mount["mountPath"]): volumes[mount["name"]] for mount in container["volumeMounts"]
    }
    paths = (Path(options[name]) for name in ("tls_cert", "tls_key", "tls_ca", "client_ca"))
    assert [volumes_by_path[path.parent]["secret"]["secretName"] for path in paths] == [*"aabc"]
    assert "tcpSocket" in container["readinessProbe"]  # A kubelet has no client certificate.
    assert "PersistentVolumeClaim" not in specs
    assert "initContainers" not in pod


@pytest.mark.parametrize("invalid_value", ["host=", "image=", "database.secret=", "replica=3"])
def test_missing_or_misspelt_chart_value_is_named_in_error(invalid_value):
    result = run_tool(
        "helm", "template", CHART_DIRECTORY, "--set", f"{REQUIRED_VALUES},{invalid_value}"
    )
    assert result.returncode
    assert invalid_value.partition("=")[0].rpartition(".")[2] in result.stderr


def test_systemd_accepts_the_agent_unit(tmp_path):
    unit_path = tmp_path / "fedmend-agent.service"
    text = (DEPLOY_DIRECTORY / "agent" / unit_path.name).read_text()
    unit_path.write_text(text.replace("/opt/fedmend/bin", sysconfig.get_path("scripts")))
    result = run_tool("systemd-analyze", "verify", unit_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert_caches_are_in_site_directory(dict(re.findall("^Environment=(.*?)=(.*)", text, re.M)))


def test_agent_container_opens_no_port_and_mounts_records_read_only(tmp_path):
    path = DEPLOY_DIRECTORY / "agent" / "compose.yaml"
    result = run_tool(
        "docker-compose", "-f", path, "config", "--format=json", RECORDS=str(tmp_path)
    )
    agent = json.loads(result.stdout)["services"]["agent"]
    assert Path(agent["build"]["context"], agent["build"]["dockerfile"]).is_file()
    assert "ports" not in agent
    assert_caches_are_in_site_directory(agent["environment"])
    writable_targets = [
        volume["target"] for volume in agent["volumes"] if not volume.get("read_only")
    ]
    assert writable_targets == [agent["environment"]["FEDMEND_AGENT_HOME"]]
