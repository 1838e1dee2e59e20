"""The demo's simulated operator and reviewers: set up the sites, create the study, review labels.

Only the orchestrator has the true labels. It keeps no progress of its own, but reads it from the
coordinator and the sites' directories, so it can be restarted.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from operator import attrgetter
from pathlib import Path

import numpy as np

from fedmend.arrays import Arrays, Ints
from fedmend.client import Operator
from fedmend.engine.components import StudyComponents
from fedmend.errors import ConflictError, InvalidError
from fedmend.files import write_atomically
from fedmend.privacy.noise import SECRET_BYTES
from fedmend.seeds import create_generator
from fedmend.study.ledger import Grant
from fedmend.study.spec import StudySpec
from fedmend.v1 import operator_pb2 as pb
from fedmend_agent.config import POLICY_DELTA
from fedmend_agent.grants.answers import answer_unread_cases
from fedmend_agent.grants.worklists import list_cases, list_grants, set_capacity
from fedmend_agent.privacy.accounts import create_account
from fedmend_agent.site_directory import SiteDirectory
from fedmend_workbench.demo import messages
from fedmend_workbench.demo.adversary_channel import AdversaryChannel
from fedmend_workbench.demo.adversary_responses import AdversaryResponder
from fedmend_workbench.demo.agents import INVITATION_FILE
from fedmend_workbench.scenario import arms
from fedmend_workbench.scenario.instance import ScenarioInstance
from fedmend_workbench.simulation.results import Run, build_stage_record

REVIEWER_NAME = "simulated reviewer"
_POLL_SECONDS = 0.1


def build_demo_spec(instance: ScenarioInstance) -> StudySpec:
    """Return the first arm of `instance` as a study for a coordinator.

    Raise InvalidError if the arm is invalid, or runs only in the simulator.
    """
    arm = instance.scenario.arms[0]
    spec = arms.build_components(instance.build_study_spec(arm)).spec
    if arms.needs_true_labels(spec):
        raise InvalidError(
            f"the demo runs the first arm, and {arm.name!r} needs the true labels, which only "
            "`fedmend simulate` can give it; put another arm first"
        )
    if spec.model.kind == "given":
        raise InvalidError('the demo trains a model; run kind = "given" with `fedmend simulate`')
    return spec.model_copy(update={"name": "demo", "sites": instance.sites})


@dataclass(frozen=True)
class DemoOrchestrator:
    """Runs `spec` through `operator`, with the sites of `instance` under `sites_directory`."""

    instance: ScenarioInstance
    spec: StudySpec
    operator: Operator
    sites_directory: Path

    @cached_property
    def site_directories(self) -> dict[str, SiteDirectory]:
        return {site: SiteDirectory(self.sites_directory / site) for site in self.instance.sites}

    def set_up_study(self) -> None:
        """Create the site directories and the study, skipping those that exist.

        Raise ConflictError if the coordinator has another study.
        """
        study_names = {study.name for study in self.operator.status().studies}
        if other_names := sorted(study_names - {self.spec.name}):
            # The demo's sites would join any other study that is open to all sites.
            raise ConflictError(
                f"the demo needs its own coordinator; this one has the study {other_names[0]!r}"
            )
        for site, site_directory in self.site_directories.items():
            if not (site_directory.path / INVITATION_FILE).exists():
                self._set_up_site(site, site_directory)
        if not study_names:
            test_set = self.instance.test_set.features, self.instance.test_set.labels
            seed = self.instance.study_seed
            self.operator.create_study(self.spec.to_toml(), test=test_set, seed=seed)

    def run(
        self, on_progress: Callable[[pb.Study], None], check_processes: Callable[[], None]
    ) -> Run:
        """Review grants and serve the unreliable sites until the study completes.

        Each poll calls `on_progress` with the study, and `check_processes`, which must raise if
        the study can no longer complete.
        """
        components = StudyComponents.from_spec(self.spec)
        responder = AdversaryResponder(
            self.instance, components, self._read_labels, self._read_worklists
        )
        while True:
            check_processes()
            study = self.operator.study(self.spec.name)
            on_progress(study)
            if study.state == pb.Study.COMPLETED:
                return self._collect_results(study)
            if study.state == pb.Study.CANCELLED:
                raise ConflictError("the demo's study has been cancelled")
            if study.phase == pb.Study.CORRECT:
                for member in study.waiting_for:
                    self._review_cases(member.site)
            for site in self.instance.unreliable_sites:
                channel = AdversaryChannel(self.site_directories[site].path)
                channel.serve_requests(partial(responder.handle_request, site))
            time.sleep(_POLL_SECONDS)

    def _set_up_site(self, site: str, site_directory: SiteDirectory) -> None:
        instance, row_slice = self.instance, self.instance.get_row_slice(site)
        site_directory.path.mkdir(parents=True, exist_ok=True)
        labels = instance.given_labels[row_slice]
        arrays: Arrays = {
            "x": instance.features[row_slice],
            "y": labels if labels.ndim > 1 else np.array(self.spec.classes)[labels],
            "ids": np.arange(row_slice.stop - row_slice.start),
        }
        if instance.patients is not None:
            arrays["group"] = instance.patients[row_slice]
        np.savez(site_directory.path / "data.npz", allow_pickle=False, **arrays)
        privacy = self.spec.privacy
        max_epsilon = privacy.epsilon if privacy.delta <= POLICY_DELTA else math.inf
        config = f'data = "data.npz"\n\n[policy]\nmax_epsilon = {max_epsilon}\n'
        site_directory.config_file.write_text(config)
        site_directory.approve_study(self.spec)
        with site_directory.open_store() as store:
            set_capacity(store, instance.scenario.sites.capacity)
            if privacy.adds_noise:
                # As in the simulator, the noise derives from the seed so that a run is repeatable.
                secret = create_generator(instance.seed, "secret", site).bytes(SECRET_BYTES)
                with store.write() as session:
                    create_account(session, self.spec, secret)
        if site in instance.unreliable_sites:
            AdversaryChannel(site_directory.path).directory.mkdir(exist_ok=True)
        # Write the invitation last, since an agent starts as soon as it exists.
        with write_atomically(site_directory.path / INVITATION_FILE) as file:
            file.write(self.operator.invite(site).encode())

    def _review_cases(self, site: str) -> None:
        labels = self.instance.reviewed_labels[self.instance.get_row_slice(site)]
        with self.site_directories[site].open_store() as store:
            answer_unread_cases(
                store,
                REVIEWER_NAME,
                lambda sample_id, _: self.spec.label_task.format_label(labels[int(sample_id)]),
            )

    def _read_worklists(self, site: str, stage: int) -> tuple[list[Ints], Grant]:
        """Return the site-local row indices of each grant up to `stage`, and the last grant."""
        (message,) = self.operator.grants(self.spec.name, stage=stage, site=site).grants
        with self.site_directories[site].open_store() as store, store.read() as session:
            worklists = [
                np.array([int(case.sample) for case in list_cases(session, grant)], np.int64)
                for grant in sorted(list_grants(session), key=attrgetter("stage"))
                if grant.stage <= stage
            ]
        return worklists, messages.decode_grant(message)

    def _read_labels(self, stage: int) -> Ints:
        """Return all sites' labels at the start of `stage`, from the answers in their stores."""
        labels = self.instance.given_labels.copy()
        task = self.spec.label_task
        for site in {grant.site for grant in self._fetch_grants() if grant.stage < stage}:
            site_labels = labels[self.instance.get_row_slice(site)]
            with self.site_directories[site].open_store() as store, store.read() as session:
                for grant in list_grants(session):
                    for case in list_cases(session, grant) if grant.stage < stage else ():
                        site_labels[int(case.sample)] = task.parse_label(case.verdict or case.old)
        return labels

    def _fetch_grants(self) -> list[Grant]:
        return list(map(messages.decode_grant, self.operator.grants(self.spec.name).grants))

    def _collect_results(self, study: pb.Study) -> Run:
        grants = self._fetch_grants()
        results = (self.operator.stage_result(study.name, result.stage) for result in study.results)
        return [
            build_stage_record(
                self.instance,
                messages.decode_metrics(result, self.spec.classes),
                messages.decode_errors(result),
                self._read_labels(result.stage),
                grants,
            )
            for result in results
        ]
