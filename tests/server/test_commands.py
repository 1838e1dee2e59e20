"""The operator's commands, against a real coordinator."""

import json
import logging
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fedmend import load_model
from fedmend.client import Operator
from fedmend.errors import ConflictError
from fedmend.wire.invitation import Invitation
from fedmend_server import logs
from fedmend_server.commands import status
from tests.server.harness import make_study_toml
from tests.support import studies
from tests.support.coordinators import TIMEOUT_SECONDS


def test_status_prints_stage_budget_and_awaited_sites(sqlite_harness, run_command):
    output = run_command("status")
    assert output == "0 of 0 sites online\n\nNo studies. Use `fedmend study create`.\n"
    site_a, site_b = sqlite_harness.run_until_first_grants()
    site_a.report_grant(site_a.wait_for_grant())
    site_b.close_stream()
    sqlite_harness.wait_for_online_count(1)

    assert re.fullmatch(
        "1 of 2 sites online\n\n"
        "study: running, stage 1 of 2, correct\n"
        " reviews 6 spent, 6 reserved, 12 free, of 24\n"
        " privacy no noise, so no differential privacy\n"
        r" model Accuracy [\d.]+% \([\d.]+% to [\d.]+%\)\n"
        " after 0 reviews, on 20 held-out rows with unreviewed labels\n"
        " now waiting for reviews: 0 of 6 done in open grants\n"
        r" waits for b \(offline\)\n"
        " deadline .*Z\n",
        run_command("status"),
    )
    (study,) = json.loads(run_command("status study --json"))["studies"]
    assert (study["phase"], study["waiting_for"][0]["site"]) == ("CORRECT", "b")
    assert run_command("status other") == "error: no study is named 'other'"


def test_status_watch_survives_restart_and_exits_when_study_ends(
    sqlite_harness, run_command, monkeypatch
):
    sqlite_harness.create_study()
    actions = [
        sqlite_harness.stop,
        sqlite_harness.start,
        lambda: None,
        lambda: sqlite_harness.operator.cancel("study"),
    ]

    class FakeTime:
        sleep = staticmethod(lambda seconds: actions and actions.pop(0)())

    monkeypatch.setattr(status, "time", FakeTime)
    lines = [json.loads(line) for line in run_command("status study --watch --json").splitlines()]
    states = [line["studies"][0]["state"] if "studies" in line else line["error"] for line in lines]
    assert states[0::2] == ["JOINING", "JOINING"]
    assert "not available" in states[1]
    assert states[3:] == ["CANCELLED"]


def test_status_watch_on_terminal_clears_screen(sqlite_harness, run_command, monkeypatch):
    sqlite_harness.create_study()
    sqlite_harness.operator.cancel("study")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert run_command("status study --watch").startswith("\x1b[H\x1b[2J0 of 0 sites online")


def test_study_commands_run_from_study_file_to_exported_model(sqlite_harness, run_command):
    features, labels = studies.make_blobs(30, seed=5)
    Path("plans").mkdir()
    patients = np.arange(30) // 3
    np.savez("plans/test.npz", x=features, y=np.array(["a", "b", "c"])[labels], group=patients)
    data = {"kind": "arrays", "shape": [6], "test": "test.npz"}
    Path("plans/study.toml").write_text(make_study_toml(data=data))
    sites = sqlite_harness.connect_sites("ab")

    assert json.loads(run_command("study create plans/study.toml --json"))["name"] == "study"
    sqlite_harness.wait_for_grants(1)
    runner = sqlite_harness.coordinator.get_runner("study")
    test_set = runner.executor.array_store.read_arrays(runner.study.test_file)
    assert np.bincount(test_set["patients"]).tolist() == [3] * 10
    assert "study: paused" in run_command("study pause study")
    assert "study: running" in run_command("study resume study")
    assert "18 free, of 30" in run_command("study top-up study 6")
    sqlite_harness.complete_study(sites)
    output = run_command("study show study")
    assert re.search(r"after 30 reviews, on 30 rows of the test set\n", output)
    assert re.search(r"\n3 30 30 [\d.]+% [\d.]+% \(", output)
    assert "\nstudy completed 2 of 2 30 30 " in run_command("study list")
    assert json.loads(run_command("study list --json"))[0]["budget"]["spent"] == 30
    assert json.loads(run_command("study show study --json"))["results"][0]["rows"] == 30
    assert "Wrote m.safetensors" in run_command("study export study m.safetensors")
    assert run_command("audit").endswith("local model.export study during stage 3\n")
    card_accuracy = load_model("m.safetensors").card["metrics"]["measures"]["accuracy"]["value"]
    assert card_accuracy == pytest.approx(sqlite_harness.operator.stage_result("study").accuracy)
    assert run_command("study export study m.pt") == "Wrote m.pt and m.pt.json.\n"


def test_study_commands_change_state_and_membership(sqlite_harness, run_command):
    site_a, *_ = sqlite_harness.connect_sites("abc")
    sqlite_harness.invite_site("d")
    site_a.hold_task("train")
    sqlite_harness.create_study(sites=["a", "b", "d"])
    sqlite_harness.wait_until_blocked_on("d")

    assert "running" in run_command("study start study")
    site_a.wait_for_held_task()
    assert "train, round 1 of 2" in run_command("status")
    for line in ("add study c", "remove study d --reason gone", "restart-stage study"):
        assert "study: running" in run_command(f"study {line}")
    assert "\nd removed not enrolled\n" in run_command("study show study")
    assert "study: cancelled" in run_command("study cancel study --reason 'no funds'")
    assert "local study.cancel study no funds\n" in run_command("audit --study study")
    assert json.loads(run_command("audit --site d --json"))[-1]["detail"] == "gone"


def test_grant_commands_explain_approve_extend_and_cancel(sqlite_harness, run_command):
    sqlite_harness.run_until_first_grants("abc", needs_approval=True)
    explanation = run_command("grant why study --replay")
    assert "a, 4 reviews: The stage's 12 reviews are split evenly" in explanation
    assert "\nsite a b c meaning\nreviews 4 4 4\n" in explanation
    assert "the choice and the scores are the same" in explanation
    verdicts = json.loads(run_command("grant why study b --json"))["verdicts"]
    assert [verdict["site"] for verdict in verdicts] == ["b"]

    assert run_command("grant approve study --set a=0") == "error: an override needs a reason"
    output = run_command("grant approve study --set a=0 --set b=6 --reason why")
    assert "\n1 b offered 6 0 " in output
    assert "local overrode a, stage 1: 4 -> 0 reviews: why\n" in run_command("grant why study a")
    run_command("grant extend study b 7d")
    grants = sqlite_harness.operator.grants("study").grants
    deadline_b, deadline_c = (grant.expire_time.ToDatetime() for grant in grants)
    assert (deadline_b - deadline_c).days == 7
    assert "\n1 c cancelled 4 0 " in run_command("grant cancel study c")
    assert run_command("grant list study").endswith("0 spent, 6 reserved, 18 free, of 24.\n")
    assert len(json.loads(run_command("grant list study --site b --json"))["grants"]) == 1


def test_site_and_user_commands_add_list_and_revoke_accounts(sqlite_harness, run_command):
    invitation = Invitation.decode(run_command("site invite a --expires 1h"))
    assert invitation.addresses == (sqlite_harness.address,)
    assert run_command("site invite b c --out sent") == "sent/b.invitation\nsent/c.invitation\n"
    assert not Path("sent/b.invitation").stat().st_mode & 0o077
    sqlite_harness.connect_sites("d")
    sqlite_harness.wait_for_online_count(1)
    run_command("site revoke b")
    output = run_command("site list")
    assert re.search(r"a invited .*\nb revoked .*\nc .*\nd enrolled online", output)
    assert [site["name"] for site in json.loads(run_command("site list --json"))] == [*"abcd"]

    run_command("user add vera vera.json")
    assert "1 of 3 sites online" in run_command("status --access vera.json")
    assert "not open to the viewer vera" in run_command("site revoke a --access vera.json")
    assert "vera.json exists" in run_command("user add otto vera.json --role operator")
    run_command("user revoke vera")
    assert run_command("status --access vera.json") == "error: vera has been revoked"
    assert run_command("user list").endswith("local operator enrolled\nvera viewer revoked\n")
    assert json.loads(run_command("user list --json"))[1]["role"] == "VIEWER"


def test_backup_and_restore_print_next_steps(sqlite_harness, run_command):
    sqlite_harness.run_until_first_grants()
    assert run_command("backup saved.zip") == "Wrote saved.zip.\n"
    assert not Path("saved.zip").stat().st_mode & 0o077
    assert "has been used" in run_command("restore saved.zip")
    assert "fedmend study resume study" in run_command("restore saved.zip --state-dir new")


def test_commands_replace_only_their_own_kind_of_file(sqlite_harness, run_command):
    sqlite_harness.run_until_first_grants()
    paths_by_command = {
        "backup saved": Path("saved"),
        "study export study model": Path("model"),
        "report study .": Path("report.html"),
        "site invite c --out .": Path("c.invitation"),
        "user add vera vera --replace": Path("vera"),
    }
    other_content = b"id,label\n1,a\n"
    for line, path in paths_by_command.items():
        path.write_bytes(other_content)
        assert run_command(line).startswith(f"error: {path} exists and is not a")
        assert path.read_bytes() == other_content
        path.unlink()
        for _ in range(2):
            assert not run_command(line).startswith("error")
        other_content = path.read_bytes()


def test_new_study_takes_the_name_of_a_cancelled_one(sqlite_harness, run_command):
    sites = sqlite_harness.run_until_first_grants()
    sites[0].report_grant(sites[0].wait_for_grant())
    for _ in range(2):
        with pytest.raises(ConflictError, match="already a study named study"):
            sqlite_harness.create_study()
        run_command("study cancel study")
        sqlite_harness.create_study()
    sites[0].wait_for_notice("study.cancelled-2")
    assert sqlite_harness.complete_study(sites).budget.spent == 24

    studies = sqlite_harness.restart().operator.status().studies
    assert [study.name for study in studies] == ["study.cancelled-1", "study.cancelled-2", "study"]
    assert studies[0].budget.spent == 6
    assert run_command("study export study.cancelled-1 model").startswith("Wrote")


def test_invalid_arguments_print_one_line_error(sqlite_harness, run_command):
    sqlite_harness.run_until_first_grants()
    Path("bad.toml").write_text("selecter = 'gpaec'")
    for line, expected_error in [
        ("study create bad.toml", "bad.toml: unknown key 'selecter'; did you mean 'selector'?"),
        ("study create none.toml", "none.toml: No such file"),
        ("study show nothing", "no study is named 'nothing'"),
        ("study export study no/directory/m.safetensors", "there is no directory no/directory"),
        ("site invite x y", "to invite 2 sites, set an output directory with --out"),
        ("site invite x --expires soon", "'soon' is not a duration"),
        ("site revoke local", "no site is named 'local'"),
        ("user add otto no/directory/otto.json", "cannot write"),
        ("grant approve study", "no grants of study await approval"),
        ("grant approve study --set a", "--set takes SITE=REVIEWS"),
        ("grant cancel study z", "z has no open grant"),
        ("grant why study z", "z was neither scored nor chosen"),
        ("status --access elsewhere", "no access file at elsewhere"),
        ("serve --model net.py", "--model takes NAME=FILE.py:FUNCTION"),
        ("serve --model ours=absent.py:build", "absent.py does not exist"),
    ]:
        assert re.fullmatch(f"error: .*{re.escape(expected_error)}.*", run_command(line))


def test_serve_logs_json_and_exits_with_zero_on_sigint(tmp_path):
    command = [Path(sys.executable).with_name("fedmend"), "serve", "--log-json"]
    command += ["--state-dir", tmp_path, "--listen", "127.0.0.1:0"]
    pipe_options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipe_options) as process:
        try:
            assert process.stdout.readline().startswith("Serving at 127.0.0.1:")
            with Operator(tmp_path) as operator:
                operator.invite("a")
                assert operator.dashboard().urls[0].startswith("https://127.0.0.1:")
        finally:
            process.send_signal(signal.SIGINT)
        _, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == 0
    entries = [json.loads(line) for line in stderr.splitlines()]
    entry = next(entry for entry in entries if entry["event"] == "site.invite")
    assert (entry["level"], entry["actor"], entry["site"]) == ("info", "local", "a")


def test_newline_in_log_field_is_escaped():
    record = logging.makeLogRecord({"msg": "study.cancel", "fields": {"detail": "a\ninfo forged"}})
    record.levelname = "INFO"
    line = logs._EventFormatter(as_json=False).format(record)
    assert line.endswith(r' info study.cancel detail="a\ninfo forged"')
