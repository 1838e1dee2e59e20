"""Options that the coordinator and the agents must agree on, passed as the docs describe."""

import json

import pytest
from typer.testing import CliRunner

from fedmend.client import Operator
from fedmend.errors import ConflictError
from fedmend.wire.status import UnavailableError
from fedmend_workbench import cli
from tests.support.certificates import write_client_certificate
from tests.support.consortia import Consortium
from tests.support.processes import TIMEOUT_SECONDS

MODEL_SOURCE = """\
from torch import nn

def build(shape, classes):
    return nn.Sequential(nn.Linear(shape[0], 32), nn.GELU(), nn.Linear(32, classes))
"""


def test_custom_model_configured_on_each_machine_trains_and_predicts(tmp_path):
    (tmp_path / "net.py").write_text(MODEL_SOURCE)
    model_option = ["--model", f"ours={tmp_path}/net.py:build"]
    model = {"kind": "custom", "name": "ours"}
    with Consortium(tmp_path, site_count=2, model=model, options={"rounds": 10}) as consortium:
        consortium.coordinator.command += model_option
        for site in consortium.enroll_sites().sites:
            (site.directory / "net.py").write_text(MODEL_SOURCE)
            config = site.directory / "site.toml"
            config.write_text(config.read_text().replace('# my-net = "my_', 'ours = "'))
        consortium.start_study().complete_study()

        predict_arguments = ["predict", tmp_path / "model.safetensors", site.data_path]
        predictions = json.loads(
            consortium.run_command("fedmend", *predict_arguments, *model_option, "--json")
        )["predictions"]
    is_correct = [entry["prediction"] == site.true_labels[entry["id"]] for entry in predictions]
    assert sum(is_correct) > 0.8 * len(site.true_labels)


def test_client_ca_requires_certificates_from_operators_and_sites(tmp_path):
    certificate = write_client_certificate(tmp_path / "client.pem")
    with Consortium(tmp_path, site_count=2, budget={"stages": 0}, privacy={}) as consortium:
        consortium.coordinator.command += ["--client-ca", str(certificate)]
        consortium.coordinator.start()
        operator = Operator(consortium.state_dir, patience=TIMEOUT_SECONDS, certificate=certificate)
        consortium.operator = consortium.enter_context(operator)
        for site in consortium.sites:
            enroll_arguments = "enroll", operator.invite(site.name), "--data", site.data_path
            with pytest.raises(UnavailableError, match="certificate"):
                site.run_command(*enroll_arguments)
            config, line = site.directory / "site.toml", f"certificate = '{certificate}'"
            config.write_text(config.read_text().replace('# certificate = "client.pem"', line))
            site.run_command(*enroll_arguments)
        consortium.start_study().complete_study()

        def run_status_command(path):
            command = ["status", *map(str, consortium.access_options)]
            return CliRunner().invoke(cli.app, command, env={"FEDMEND_CLIENT_CERT": path})

        assert "trial: completed" in run_status_command(str(certificate)).output
        assert isinstance(run_status_command(None).exception, UnavailableError)


def test_reenrolled_site_keeps_its_grant_and_answers(tmp_path):
    with Consortium(tmp_path, site_count=2) as consortium:
        site, *_ = consortium.enroll_sites().start_study().wait_for_grants()
        site.wait_and_review_cases(max_cases=3)

        invite_command = "fedmend", "site", "invite", site.name, *consortium.access_options
        consortium.run_command(*invite_command, "--replace", "--out", tmp_path)
        assert site.agent.wait_for_exit() == 1
        assert "client_agent enroll --replace" in site.agent.output

        invitation = tmp_path / f"{site.name}.invitation"
        with pytest.raises(ConflictError, match="already enrolled"):
            site.run_command("enroll", invitation)
        site.run_command("enroll", invitation, "--replace")
        site.agent.start()
        consortium.complete_study()
