"""A real coordinator with fake sites, and the steps that many tests share."""

import re
from html import unescape

from fedmend.client import to_dict
from fedmend.v1.operator_pb2 import Grant, Study
from tests.support.coordinators import TIMEOUT_SECONDS, LocalCoordinator
from tests.support.fake_sites import FakeSite
from tests.support.polling import wait_until
from tests.support.studies import make_study

SMALL_STUDY_SETTINGS = {
    "selector": "uniform",
    "model": {"kind": "linear"},
    "options": {"rounds": 2},
    "budget": {"stages": 2, "reviews_per_stage": 12},
}
_OPEN_GRANT_STATES = ("proposed", "offered", "accepted")


def make_study_toml(**overrides):
    """Return a study of two stages of two rounds, which splits 12 reviews a stage evenly."""
    return make_study(**SMALL_STUDY_SETTINGS | overrides).to_toml()


def extract_text(html):
    """Return the text of `html`, with whitespace collapsed."""
    text = re.sub(r"<(style|script)>.*?</\1>|<[^>]+>", " ", html, flags=re.S)
    return " ".join(unescape(text).split())


class CoordinatorHarness(LocalCoordinator):
    """A LocalCoordinator that owns its `fake_sites`. A `study` parameter is a study's name."""

    def __init__(self, state_dir, **settings):
        super().__init__(state_dir, **settings)
        self.fake_sites = []

    def close(self):
        """Close the fake sites, and stop the coordinator if it was started."""
        for site in self.fake_sites:
            site.close()
        if self._thread:
            self.stop()

    def invite_site(self, name, **options):
        """Return a FakeSite that is invited but not enrolled. `options` go to Operator.invite."""
        self.fake_sites.append(FakeSite(self.operator.invite(name, **options), name))
        return self.fake_sites[-1]

    def connect_sites(self, site_names, row_count=40):
        """Return enrolled FakeSites with open streams. In a string, each letter is a name."""
        sites = [self.invite_site(name) for name in site_names]
        for site in sites:
            site.row_count = row_count
            site.enroll()
            site.open_stream()
        return sites

    def create_study(self, *, seed=0, needs_approval=False, test=None, **overrides):
        """Create the study `make_study_toml(**overrides)`."""
        text = make_study_toml(**overrides)
        return self.operator.create_study(text, seed=seed, needs_approval=needs_approval, test=test)

    def run_until_first_grants(self, site_names="ab", **overrides):
        """Connect sites, create a study, wait for its stage 1 grants, and return the sites."""
        sites = self.connect_sites(site_names)
        self.create_study(**overrides)
        self.wait_for_grants(1)
        return sites

    def wait_for_study(self, condition=lambda _: False, study="study"):
        """Return the Study message once it satisfies `condition` or the study has finished."""
        return self.operator.wait(study, condition, TIMEOUT_SECONDS)

    def wait_for_grants(self, stage, study="study"):
        """Return the Study message once `stage` has reached its CORRECT phase."""
        status = self.wait_for_study(
            lambda status: (status.stage, status.phase) == (stage, Study.CORRECT), study
        )
        assert status.stage == stage
        return status

    def wait_until_blocked_on(self, *site_names, study="study"):
        """Return the Study message once the study is waiting for exactly `site_names`."""
        return self.wait_for_study(
            lambda status: tuple(member.site for member in status.waiting_for) == site_names, study
        )

    def wait_for_online_count(self, site_count):
        wait_until(lambda: self.operator.status().sites_online == site_count, TIMEOUT_SECONDS)

    def complete_study(self, sites, study="study"):
        """Make `sites` complete all their grants, and return the completed Study message."""

        def has_open_grants(status):
            return status.budget.reserved

        while (status := self.wait_for_study(has_open_grants, study)).state == Study.RUNNING:
            for site in sites:
                for grant in self.operator.grants(study, site=site.name).grants:
                    if grant.state in (Grant.OFFERED, Grant.ACCEPTED):
                        site.report_grant(site.wait_for_grant(grant.stage, study), study=study)
        assert status.state == Study.COMPLETED
        return status

    def get_ledger(self, study="study"):
        """Assert that the budget balances. Return {(stage, site): (state, reviews, reviewed)}."""
        response = self.operator.grants(study)
        ledger, reserved = {}, 0
        for grant in response.grants:
            state = Grant.State.Name(grant.state).lower()
            ledger[grant.stage, grant.site] = state, grant.reviews, grant.reviewed
            if state in _OPEN_GRANT_STATES:
                reserved += grant.reviews - grant.reviewed
        budget = response.budget
        assert budget.reserved == reserved
        assert budget.spent == sum(reviewed for _, _, reviewed in ledger.values())
        assert budget.free == budget.total - budget.reserved - budget.spent
        assert budget.free >= 0
        return ledger

    def list_audit_actions(self, **filters):
        return [event.action for event in self.operator.audit(**filters)]

    def export_model(self, study="study"):
        """Return the bytes of the exported safetensors file."""
        self.operator.export(study, path := self.state_dir.parent / "model.safetensors")
        return path.read_bytes()

    def get_stored_state(self):
        """Return a snapshot of the persistent state, which a rejected call must not change."""

        def get_step_serials(coordinator):
            return [runner.study.state.serial for runner in coordinator.runners.values()]

        operator = self.operator
        study_names = [study.name for study in operator.status().studies]
        return {
            "studies": self.call_on_loop(get_step_serials),
            "grants": [to_dict(operator.grants(name)) for name in study_names],
            "accounts": [
                (account.name, account.state) for account in (*operator.sites(), *operator.users())
            ],
            "audit": [to_dict(event) for event in operator.audit()],
        }
