"""A coordinator and its agents as separate processes, with a simulated reviewer at each site."""

import csv
import itertools
import json
import math
import tempfile
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tomli_w
from safetensors.numpy import load_file
from typer.testing import CliRunner

from fedmend.client import Operator, to_dict
from fedmend.errors import FedmendError
from fedmend.privacy.noise import SECRET_BYTES
from fedmend.study.spec import StudySpec
from fedmend.v1.operator_pb2 import Grant, Study
from fedmend_agent.commands.app import app as agent_app
from fedmend_agent.privacy.accounts import create_account
from fedmend_agent.site_directory import SiteDirectory
from tests.support.polling import wait_until
from tests.support.processes import TIMEOUT_SECONDS, Process, reserve_address

STUDY_NAME = "trial"
CLASSES = ("low", "middle", "high")
FEATURES = ("w", "x", "y", "z")
NOISE_RATES = (0.4, 0.2, 0)
"""The fraction of wrong labels at successive sites, repeated cyclically."""


@dataclass(frozen=True)
class StudyOutcome:
    """The results of a study that no recoverable fault may change."""

    grants: list
    corrections: dict
    model: dict
    privacy_spent: dict


class ConsortiumSite:
    """A site's synthetic CSV file, directory, agent process and simulated reviewer."""

    def __init__(self, consortium, site_index, row_count):
        self.name = f"site-{site_index}"
        self.directory = consortium.directory / self.name
        self.data_path = consortium.directory / f"{self.name}.csv"
        self.answers = {}
        """Every label that the reviewer has submitted, by sample id."""
        self._consortium = consortium
        self._hold_directory = consortium.directory / f"{self.name}-holds"
        self._hold_directory.mkdir()
        command = "client_agent", "run", "--home", self.directory
        self.agent = consortium.add_process(self.name, *command, hold_replies=self._hold_directory)

        rng = np.random.default_rng(site_index)
        true_labels = rng.integers(len(CLASSES), size=row_count)
        centres = 3 * np.eye(len(FEATURES))[true_labels]
        features = centres + rng.normal(size=(row_count, len(FEATURES)))
        is_mislabelled = rng.random(row_count) < NOISE_RATES[site_index % len(NOISE_RATES)]
        given_labels = np.take(CLASSES, np.where(is_mislabelled, true_labels - 1, true_labels))
        self.true_labels = {f"p{index}": CLASSES[label] for index, label in enumerate(true_labels)}
        with self.data_path.open("w", newline="") as file:
            rows = zip(self.true_labels, *features.T.round(4), given_labels, strict=True)
            csv.writer(file).writerows([("id", *FEATURES, "label"), *rows])

    def run_command(self, *arguments):
        """Run a `client_agent` command in the test process, which is faster. Return its output."""
        command = [*map(str, arguments), "--home", str(self.directory)]
        return CliRunner().invoke(agent_app, command, catch_exceptions=False).stdout

    def use_proxy(self, proxy_address):
        """Replace site.toml with one that routes the agent through `proxy_address`."""
        config = {
            "data": str(self.data_path),
            "policy": {"max_epsilon": self._consortium.spec.privacy.epsilon},
            "network": {"proxy": f"http://{proxy_address}"},
        }
        (self.directory / "site.toml").write_text(tomli_w.dumps(config))

    def enroll(self, invitation):
        """Enrol with a policy that allows the study, and with the same noise in every run."""
        site_directory, spec = SiteDirectory(self.directory), self._consortium.spec
        if not spec.privacy.adds_noise:
            site_directory.create(self.data_path, max_epsilon=math.inf)
        self.run_command("enroll", invitation, "--data", self.data_path)
        if spec.privacy.adds_noise:
            with site_directory.open_store() as store, store.write() as session:
                create_account(session, spec, self.name.encode().ljust(SECRET_BYTES))

    def hold_reply(self, step):
        """Make the agent delay its reply to `step`, a string of the form STAGE-PHASE-ROUND."""
        (self._hold_directory / step).touch()

    def release_reply(self, step):
        (self._hold_directory / step).unlink()

    @contextmanager
    def wait_for_held_reply(self, step):
        """Enter once the agent is holding its reply to `step`, and release the reply on exit."""
        reached_path = self._hold_directory / f"{step}.reached"
        self._consortium.wait_for_study(lambda _: reached_path.exists())
        yield
        self.release_reply(step)

    def review_cases(self, max_cases=None):
        """Answer the open grant's worklist with true labels. Return False if there is none."""
        worklist_path = self.directory.with_name(f"{self.name}-worklist.csv")
        try:
            self.run_command("grants", "export", worklist_path, "--force")
        except FedmendError:
            return False
        with worklist_path.open(newline="", encoding="utf-8-sig") as file:
            rows = list(csv.DictReader(file))[:max_cases]
        answers = {row["id"]: self.true_labels[row["id"]] for row in rows}
        with worklist_path.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(row | {"answer": answers[row["id"]]} for row in rows)
        self.run_command("grants", "import", worklist_path, "--reader", "simulated reviewer")
        assert not answers.keys() & self.answers.keys(), "an answered case was exported again"
        self.answers |= answers
        return True

    def wait_and_review_cases(self, max_cases):
        """Wait until the agent has a worklist, then answer its first `max_cases` cases."""
        wait_until(lambda: self.review_cases(max_cases), TIMEOUT_SECONDS, interval_seconds=0.05)

    def list_corrections(self):
        """Return the site's label history as sorted (sample id, old label, new label) tuples."""
        history = json.loads(self.run_command("labels", "--json"))
        return sorted((entry["id"], entry["old"], entry["new"]) for entry in history)


class Consortium(ExitStack):
    """A context manager that owns the processes of one study, and kills them on exit.

    No process runs before `enroll_sites`. `overrides` replace top-level keys of the study, in
    which by default every step needs all sites, no deadline passes and no noise is added.
    """

    def __init__(self, directory, database_url=None, site_count=3, row_count=80, **overrides):
        super().__init__()
        self.directory, self.state_dir = directory, directory / "state"
        self.processes = {}
        self._command_counter = itertools.count()
        self.address = self.enter_context(reserve_address())
        self.access_options = ("--access", self.state_dir)
        self.storage_options = ("--state-dir", self.state_dir)
        if database_url:
            self.storage_options += ("--database", database_url)
        self.coordinator = self._add_coordinator("coordinator", self.address)
        self.operator = self.enter_context(Operator(self.state_dir, patience=TIMEOUT_SECONDS))
        self.sites = [ConsortiumSite(self, index, row_count) for index in range(site_count)]
        self._study_settings = {
            "name": STUDY_NAME,
            "classes": CLASSES,
            "sites": [site.name for site in self.sites],
            "data": {"kind": "table", "id": "id", "features": FEATURES},
            "model": {"hidden": [8]},
            "options": {"rounds": 3},
            "budget": {"stages": 2, "reviews_per_stage": 30},
            "privacy": {"epsilon": math.inf},
            "quorum": {"share": 1},
            "deadlines": {"reply": "1h"},
        } | overrides

    @property
    def spec(self):
        return StudySpec.from_toml(tomli_w.dumps(self._study_settings), "study")

    def format_logs(self):
        """Return the last 3,000 characters of each process's output."""
        tails = {name: process.output[-3000:] for name, process in self.processes.items()}
        return "\n".join(f"--- {name}\n{tail}" for name, tail in tails.items())

    def add_process(self, name, *command, **injections):
        """Return a Process, not yet started, that is stored as `processes[name]`."""
        process = Process(self.directory / f"{name}.out", *command, **injections)
        self.processes[name] = process
        self.callback(process.kill)
        return process

    def _add_coordinator(self, name, address):
        options = *self.storage_options, "--listen", address
        return self.add_process(name, "fedmend", "serve", *options)

    def add_standby(self):
        """Return a second coordinator, not yet started. Sites that enrol later know both."""
        address = self.enter_context(reserve_address())
        standby = self._add_coordinator("standby", address)
        for process in (self.coordinator, standby):
            process.command += ["--standby", "--address", self.address, "--address", address]
        return standby

    def run_process(self, *command):
        """Run `command` until it exits, and return its Process."""
        pipe_path = self.directory / f"command-{next(self._command_counter)}.out"
        process = Process(pipe_path, *command).start()
        process.wait_for_exit()
        return process

    def run_command(self, *command):
        """Run `command`, assert that it succeeds, and return its output."""
        process = self.run_process(*command)
        assert process.exit_code == 0, process.output
        return process.output

    def enroll_sites(self):
        """Start the coordinator, then invite and enrol every site."""
        self.coordinator.start()
        for site in self.sites:
            site.enroll(self.operator.invite(site.name))
        return self

    def start_study(self):
        """Start every agent and create the study."""
        for site in self.sites:
            site.agent.start()
        return self.create_study()

    def create_study(self):
        """Approve the study at every site, and create it."""
        for site in self.sites:
            SiteDirectory(site.directory).approve_study(self.spec)
        self.operator.create_study(tomli_w.dumps(self._study_settings), seed=7)
        return self

    def get_study(self):
        """Return the Study message, and assert that its budget is not overdrawn."""
        study = self.operator.study(STUDY_NAME)
        assert study.budget.free >= 0
        return study

    def get_granted_sites(self):
        """Return the sites that have an open grant."""
        grants = self.operator.grants(STUDY_NAME).grants
        names = {grant.site for grant in grants if grant.state in (Grant.OFFERED, Grant.ACCEPTED)}
        return [site for site in self.sites if site.name in names]

    def wait_for_study(self, condition, timeout_seconds=TIMEOUT_SECONDS):
        """Review every grant until the Study message satisfies `condition`, and return it."""
        reviewed_grants = set()

        def poll_study():
            if condition(study := self.get_study()):
                return study
            for site in self.get_granted_sites() if study.phase == Study.CORRECT else ():
                if (study.stage, site) not in reviewed_grants and site.review_cases():
                    reviewed_grants.add((study.stage, site))
            return None

        return wait_until(poll_study, timeout_seconds, interval_seconds=0.1)

    def wait_for_grants(self, stage=1):
        """Wait for the CORRECT phase of `stage`, and return the sites with an open grant."""
        self.wait_for_study(lambda study: (study.stage, study.phase) == (stage, Study.CORRECT))
        return self.get_granted_sites()

    def wait_until_sites_offline(self):
        wait_until(lambda: self.operator.status().sites_online == 0, TIMEOUT_SECONDS, 0.05)

    def wait_until_spent(self, review_count):
        wait_until(lambda: self.get_study().budget.spent == review_count, TIMEOUT_SECONDS, 0.05)

    def complete_study(self):
        """Complete the study, assert what must hold after any fault, and return its outcome."""
        study = self.wait_for_study(lambda study: study.state == Study.COMPLETED)
        grants = [to_dict(grant) for grant in self.operator.grants(STUDY_NAME).grants]
        corrections = {site.name: site.list_corrections() for site in self.sites}
        for site in self.sites:
            stored = [(sample_id, label) for sample_id, _, label in corrections[site.name]]
            assert stored == sorted(site.answers.items()), "a correction is lost or duplicated"
            charged = sum(grant["reviewed"] for grant in grants if grant["site"] == site.name)
            assert charged == len(site.answers), "charged reviews differ from submitted answers"
        assert study.budget.reserved == 0
        assert study.budget.spent + study.budget.free == study.budget.total

        events = list(self.operator.audit())
        assert [event.id for event in events] == list(range(1, len(events) + 1))
        offers = Counter(event.site for event in events if event.action == "grant.offered")
        assert offers == Counter(grant["site"] for grant in grants), "a grant was offered twice"
        return StudyOutcome(
            [{key: grant[key] for key in grant.keys() - {"expire_time"}} for grant in grants],
            corrections,
            {name: array.tobytes() for name, array in self.export_model().items()},
            {member.site: member.epsilon_spent for member in study.members},
        )

    def export_model(self):
        """Export the model to model.safetensors in `directory`, and return its arrays."""
        self.operator.export(STUDY_NAME, self.directory / "model.safetensors")
        return load_file(self.directory / "model.safetensors")


_baseline_outcomes = {}


def get_baseline_outcome(**settings):
    """Return the StudyOutcome of a Consortium with `settings` and no faults. It is cached."""
    if (key := repr(settings)) not in _baseline_outcomes:
        with (
            tempfile.TemporaryDirectory() as directory,
            Consortium(Path(directory), **settings) as consortium,
        ):
            _baseline_outcomes[key] = consortium.enroll_sites().start_study().complete_study()
    return _baseline_outcomes[key]
