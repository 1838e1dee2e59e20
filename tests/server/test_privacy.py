"""What the commands and pages show of a study's privacy."""

import json
import math
import re
import threading

import pytest
from scipy.optimize import brentq
from scipy.stats import norm

from fedmend.study.tasks import Phase
from fedmend.v1 import site_pb2
from fedmend.v1.operator_pb2 import Study
from fedmend_server.domain import privacy
from tests.server.harness import extract_text, make_study_toml
from tests.support.polling import wait_until

PRIVATE = {"epsilon": 8}
GUARANTEE = "ε = 8, δ = 1e-05 for each patient"


def compute_expected_epsilon(spent_fraction):
    """Return the ε at δ = 1e-5 of a fraction of μ² for ε = 8, from Dong, Roth and Su's formula."""

    def compute_excess_delta(epsilon, mu):
        tails = norm.cdf([-epsilon / mu + mu / 2, -epsilon / mu - mu / 2])
        return tails[0] - math.exp(epsilon) * tails[1] - 1e-5

    mu = brentq(lambda mu: compute_excess_delta(8, mu), 0.1, 10) * math.sqrt(spent_fraction)
    return brentq(compute_excess_delta, 0, 20, args=(mu,))


def get_spent_epsilons(harness):
    return {member.site: member.epsilon_spent for member in harness.operator.study("study").members}


def test_spending_is_shown_as_epsilon_and_survives_a_restart(harness, monkeypatch):
    threads, compute_epsilon = set(), privacy.compute_epsilon

    def record_thread(*arguments):
        threads.add(threading.current_thread())
        return compute_epsilon(*arguments)

    monkeypatch.setattr(privacy, "compute_epsilon", record_thread)
    for site, fraction in zip(harness.connect_sites("abcd"), (0.25, 1, math.nan, 7), strict=True):
        site.budget_spent = fraction
    harness.create_study(privacy=PRIVATE)
    harness.wait_for_grants(1)
    spent = get_spent_epsilons(harness)
    expected = {"a": compute_expected_epsilon(0.25), "b": 8, "c": 0, "d": 0}
    assert spent == pytest.approx(expected, abs=0.03)
    assert harness.operator.status().studies[0].privacy.max_epsilon_spent == spent["b"] <= 8

    report = extract_text(harness.operator.report("study"))
    assert GUARANTEE in report
    assert "Privacy spent ε = 8.00 of 8" in report
    assert f"{spent['a']:.2f}" in report
    statement = extract_text(harness.operator.report("study", "a"))
    assert GUARANTEE in statement
    assert f"Privacy spent ε = {spent['a']:.2f} of 8" in statement
    assert harness.call_on_loop(lambda _: threading.current_thread()) not in threads
    harness.restart()
    assert get_spent_epsilons(harness) == spent


def test_noisy_counts_are_marked_in_commands_and_reports(sqlite_harness, run_command):
    site, _ = sqlite_harness.connect_sites("ab", row_count=400)
    site.budget_spent = 0.25
    sqlite_harness.create_study(privacy=PRIVATE)
    site.report_grant(site.wait_for_grant(), tally={"noisy_counts": [3.5, -1.5, 4, 0.5]})
    output = run_command("study show study")
    spent = f"{get_spent_epsilons(sqlite_harness)['a']:.2f}"
    assert f"privacy {GUARANTEE}; sites have spent up to ε = {spent}" in output
    assert re.search(rf"a\W+joined\W+{spent}", output)
    assert re.search(r"on ≈\d+ held-out rows .*privacy noise", output)
    assert "≈0" in run_command("grant list study")
    report = extract_text(sqlite_harness.operator.report("study"))
    assert "Labels changed ≈0" in report
    assert "changed no label" not in report


def test_study_without_noise_is_shown_as_such(sqlite_harness, run_command, tmp_path):
    sqlite_harness.connect_sites("ab")[0].budget_spent = 0.5
    (tmp_path / "study.toml").write_text(make_study_toml())
    assert "`max_epsilon = inf`" in run_command("study create study.toml")
    sqlite_harness.wait_for_grants(1)
    pages = (sqlite_harness.operator.report("study", site) for site in ("", "a"))
    for text in (run_command("study show study"), *map(extract_text, pages)):
        assert "no noise" in text
        assert not {"ε", "≈"} & {*text}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, "`max_epsilon = inf`"), ({"privacy": {"epsilon": 20}}, "`policy.max_epsilon` requires")],
)
def test_status_names_refusing_sites_before_and_after_the_start(
    sqlite_harness, run_command, settings, expected
):
    first, _, strict, undecided = sqlite_harness.connect_sites("abcd")
    first.hold_task(Phase.DESCRIBE)
    strict.auto_join = undecided.auto_join = False
    sqlite_harness.create_study(**settings)
    for site, reason in ((strict, "EPSILON_TOO_HIGH"), (undecided, "NOT_APPROVED")):
        site.send_message(refusal=site_pb2.Refusal(study="study", reason=reason))
    notes = rf"c \(.*{expected}.*\), d \(.*client_agent approve"
    wait_until(lambda: re.search(f"waits for {notes}", run_command("status")))
    assert sqlite_harness.operator.study("study").state == Study.JOINING

    sqlite_harness.operator.start("study")
    assert re.search(f"absent {notes}", run_command("status"))
    strict.send_message(join=site_pb2.Join(study="study"))
    wait_until(lambda: "absent d (" in run_command("status"))


def test_create_forecasts_the_noise_of_the_default_guarantee(sqlite_harness, run_command, tmp_path):
    text = make_study_toml(shape=(500,), model={"hidden": [256]}, sites=list("abcdefgh"))
    (tmp_path / "study.toml").write_text(text.replace("epsilon = inf\n", ""))
    entries = json.loads(run_command("study create study.toml --dry-run --json"))["entries"]
    losses = [entry["accuracy_loss"] for entry in entries]
    assert losses[0] > losses[1] > losses[2] > 0
    assert entries[0]["secure_aggregation_helps"]
    assert entries[0]["smaller_model_helps"]
    assert not sqlite_harness.operator.status().studies

    output = run_command("study create study.toml --patients 1000")
    assert f"Forecast at {GUARANTEE}, with 8 sites" in output
    assert all(sentence in output for sentence in entries[0]["sentences"])
    assert "10,000 patients" not in output
    assert sqlite_harness.operator.study("study").privacy.epsilon == 8


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"learner": "dividemix", "options": {}}, "'dividemix' cannot be made private"),
        ({"model": {"hidden": [8], "batch_norm": True}}, "BatchNorm"),
    ],
)
def test_create_refuses_what_cannot_be_private_with_the_line_that_allows_it(
    sqlite_harness, run_command, tmp_path, settings, cause
):
    (path := tmp_path / "study.toml").write_text(make_study_toml(**settings, privacy=PRIVATE))
    error = run_command("study create study.toml")
    assert cause in error
    assert not sqlite_harness.operator.status().studies
    line = re.search(r"`(epsilon = inf)` under `\[privacy\]`", error)[1]
    path.write_text(path.read_text().replace("epsilon = 8.0", line))
    assert "study: joining" in run_command("study create study.toml")
