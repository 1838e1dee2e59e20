"""Secure aggregation in the engine: the protocol, the simulator's shortcut and the shared noise."""

import math
from dataclasses import replace

import numpy as np
import pytest

from fedmend.engine.components import StudyComponents
from fedmend.engine.state_machine import Engine
from fedmend.engine.task_execution import execute_task
from fedmend.errors import InvalidError
from fedmend.privacy.noise import NoiseSource
from fedmend.secure_aggregation import encoding
from fedmend.secure_aggregation.identity import Identity
from fedmend.secure_aggregation.messages import Exchange
from fedmend.secure_aggregation.participant import Participant, Release
from fedmend.secure_aggregation.shared_noise import (
    SharedNoiseSource,
    compute_noise_step,
    compute_sum_noise_ratio,
)
from fedmend.secure_aggregation.site_state import SiteState
from fedmend.study.ledger import Ledger
from fedmend.study.tasks import Phase, Replies
from tests.support.studies import make_site_data, make_study


def make_secure_study(epsilon=8, **changes):
    settings = {
        "privacy": {"epsilon": epsilon, "secure_aggregation": True},
        "selector": "uniform",
        "budget": {"stages": 1, "reviews_per_stage": 10},
        "options": {"rounds": 3},
    }
    return make_study(**settings | changes)


def make_noise(sites):
    return NoiseSource({site: site.encode().ljust(32) for site in sites})


class SecureStudy:
    """Runs a study with the protocol, or with the shortcut if `skips_masking`."""

    def __init__(self, spec, site_count, *, skips_masking=False):
        self.engine = Engine(StudyComponents.from_spec(spec), 7, skips_masking=skips_masking)
        self.site_data = make_site_data([40 + index for index in range(site_count)])
        self.noise = make_noise(self.site_data.sites)
        self.site_states = {site: SiteState() for site in self.site_data.sites}
        self.identities = {k: Identity(v.identity_secret) for k, v in self.site_states.items()}
        self.state = self.engine.initialize_state()
        self.full_noise_sites = ()

    def collect_replies(self):
        if not (plan := self.engine.plan_step(self.state, self.site_data.sites)):
            return []
        noise, components = self.noise, self.engine.components
        if plan.task.phase is Phase.TRAIN:
            if not self.engine.skips_masking:
                replies = [self._answer_exchange(site, plan.task) for site in plan.sites]
                plan.validate_replies(Replies.concatenate(replies))
                return replies
            noise = SharedNoiseSource.for_complete_rosters(noise, plan.sites)
        return list(execute_task(components, self.site_data, plan.task, plan.sites, noise))

    def _answer_exchange(self, site, task):
        components = self.engine.components

        def compute_input(round_task, release):
            release = replace(release, shares_noise=site not in self.full_noise_sites)
            noise = SharedNoiseSource(self.noise.secrets, releases={site: release})
            (replies,) = execute_task(components, self.site_data, round_task, [site], noise)
            return {name: values[0, ...] for name, values in replies.arrays.items()}

        request, source = components.secure_training.parse_request(task), None
        if request.exchange is Exchange.MASK:
            source = components.secure_training.create_input_source(task, compute_input)
        participant = Participant(site, self.identities[site], self.site_states[site], request)
        reply = participant.compute_reply(source)
        if "shares_noise" in reply:
            reply["shares_noise"][0] = site not in self.full_noise_sites
        return Replies((site,), {name: values[None] for name, values in reply.items()})

    def apply_replies(self, replies):
        return self.engine.apply_replies(self.state, replies, Ledger(10)).state

    def run_until(self, phase):
        while self.state.phase is not phase:
            self.state = self.apply_replies(self.collect_replies())
        return self


@pytest.mark.parametrize(("epsilon", "site_count"), [(8, 5), (math.inf, 3), (8, 33)])
def test_shortcut_gives_exactly_the_model_of_the_protocol(epsilon, site_count):
    spec = make_secure_study(epsilon)
    phase = Phase.DONE if site_count < 33 else Phase.ASSESS
    masked, unmasked = (
        SecureStudy(spec, site_count, skips_masking=skips).run_until(phase)
        for skips in (False, True)
    )
    np.testing.assert_equal(masked.state.groups["model"], unmasked.state.groups["model"])
    assert masked.state.serial == unmasked.state.serial + masked.state.stage * (2 + 3)
    assert ("secure" in masked.state.groups) == (phase is Phase.ASSESS)


def test_study_without_noise_learns():
    study = SecureStudy(make_secure_study(math.inf, options={}), 3, skips_masking=True)
    model = study.engine.export_model(study.run_until(Phase.ASSESS).state)
    predicted = model.predict_probabilities(study.site_data.features).argmax(1)
    assert (predicted == study.site_data.labels).mean() > 0.95


def test_sum_is_clipped_to_its_bound_and_dropped_if_it_is_random(monkeypatch):
    study = SecureStudy(make_secure_study(math.inf), 3, skips_masking=True).run_until(Phase.TRAIN)
    components, norms = study.engine.components, []
    plan = study.engine.plan_step(study.state, study.site_data.sites)
    name = next(iter(plan.fields))
    monkeypatch.setattr(
        components.learner, "apply_sums", lambda *args: norms.append(np.linalg.norm(args[2][name]))
    )
    training = components.secure_training
    (honest,) = training.sum_unmasked(study.state, plan.task, study.collect_replies())
    for step_count in (encoding.MAX_STEPS, 2**31 - 1):
        words = np.full_like(honest.words, step_count)
        training.apply_sums(study.state, plan.task, [replace(honest, words=words)])
    assert norms == [pytest.approx(plan.fields[name].mechanism.sensitivity * (40 + 41 + 42)), 0]


@pytest.mark.parametrize(("site_count", "threshold"), [(3, 3), (10, 8), (32, 26)])
def test_smallest_sum_less_one_colluder_has_the_planned_noise(site_count, threshold):
    sites = [f"site-{index:02}" for index in range(site_count)]
    noise = SharedNoiseSource.for_complete_rosters(make_noise(sites), sites)
    parts = np.array([noise.add_noise(site, b"", np.zeros(20_000), 5.0) for site in sites])
    assert parts[: threshold - 1].sum(0).std() == pytest.approx(5, rel=0.02)
    assert parts.sum(0).std() == pytest.approx(5 * compute_sum_noise_ratio(site_count), rel=0.02)
    assert not (parts % compute_noise_step(5.0)).any(), "the encoding would round the noise"

    raised = replace(noise, scale=3.0).add_noise(sites[0], b"", np.zeros(20_000), 5.0)
    assert (raised + parts[1 : threshold - 1].sum(0)).std() == pytest.approx(15, rel=0.02)
    repeat = replace(noise, releases={sites[0]: Release(threshold, 1, shares_noise=True)})
    repeated = repeat.add_noise(sites[0], b"", np.zeros(20_000), 5.0)
    assert abs(np.corrcoef(repeated, parts[0])[0, 1]) < 0.03


def test_site_adds_its_full_noise_by_default_and_the_learner_allows_for_it(monkeypatch):
    noise = SharedNoiseSource(make_noise("a").secrets, releases={"a": Release(threshold=26)})
    assert noise.add_noise("a", b"", np.zeros(20_000), 5.0).std() == pytest.approx(5, rel=0.02)

    study, multipliers = SecureStudy(make_secure_study(), 5), []
    study.full_noise_sites = ("site-1", "site-3")
    begin_stage = (learner := study.engine.components.learner).begin_stage

    def record_noise(start):
        multipliers.append(start.noise_multiplier)
        return begin_stage(start)

    monkeypatch.setattr(learner, "begin_stage", record_noise)
    assert study.run_until(Phase.ASSESS).state.full_noise_sites == ("site-1", "site-3")
    assert multipliers[1] / multipliers[0] == pytest.approx(math.sqrt((2 + 3 / 3) / (5 / 3)))


def test_value_beyond_the_encoding_keeps_its_noise():
    noise = SharedNoiseSource.for_complete_rosters(make_noise("abc"), "abc")
    values = noise.add_noise("a", b"", np.full(5_000, 1e12), 1.0)
    assert values.max() < encoding.MAX_STEPS * compute_noise_step(1.0)
    assert values.std() == pytest.approx(math.sqrt(1 / 2), rel=0.05)


def test_study_needs_three_sites_and_a_learner_that_sends_sums():
    assert make_secure_study(quorum={"share": 1}).quorum.sites == 3
    with pytest.raises(InvalidError, match="needs 3 sites or more, but `sites` gives 2"):
        make_secure_study(sites=["a", "b"])
    with pytest.raises(InvalidError, match=r"needs 3 sites or more, but quorum\.sites gives 2"):
        make_secure_study(quorum={"sites": 2})
    with pytest.raises(InvalidError, match="needs 3 sites or more, got 2"):
        SecureStudy(make_secure_study(), 2, skips_masking=True).run_until(Phase.DONE)
    with pytest.raises(InvalidError, match=r"'fedlnl'.*`secure_aggregation = false`"):
        StudyComponents.from_spec(make_secure_study(math.inf, learner="fedlnl"))
