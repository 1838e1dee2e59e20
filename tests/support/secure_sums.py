"""Both sides of secure aggregation in memory. Every site restarts between any two requests."""

from dataclasses import replace

import numpy as np

from fedmend.secure_aggregation import coordinator, messages
from fedmend.secure_aggregation.identity import Identity
from fedmend.secure_aggregation.messages import Request
from fedmend.secure_aggregation.participant import InputSource, Participant
from fedmend.secure_aggregation.site_state import SiteState
from fedmend.study.tasks import Replies

STUDY_DIGEST, TASK_DIGEST = b"study", b"task"


class SecureConsortium:
    """Sites whose input is `words[site]`, and an honest coordinator whose parts tests can call."""

    def __init__(self, site_count, word_count=50):
        self.sites = tuple(f"site-{index:03}" for index in range(site_count))
        rng = np.random.default_rng(site_count)
        self.words = {site: rng.integers(2**32, size=word_count, dtype="u4") for site in self.sites}
        states = {site: SiteState() for site in self.sites}
        self.identities = {site: Identity(state.identity_secret) for site, state in states.items()}
        self.stored_states = {site: state.model_dump_json() for site, state in states.items()}
        self.releases = {site: [] for site in self.sites}
        self.state, self.round_index, self.exchanges = {}, 0, []

    def build_request(self, **tables):
        """Return the coordinator's next request, with `tables` in place of its own."""
        request = coordinator.build_request(
            self.state, STUDY_DIGEST, 1, self.round_index, self.sites
        )
        return replace(request, tables=request.tables | tables)

    def load_state(self, site):
        return SiteState.model_validate_json(self.stored_states[site])

    def send_request(self, site, request, task_digest=TASK_DIGEST):
        """Return the reply of `site`, after storing its state."""

        def compute_words(release):
            self.releases[site].append(release)
            return self.words[site].copy()

        position = request.study_digest, request.stage, request.round
        request, state = Request.from_arrays(*position, request.to_arrays()), self.load_state(site)
        source = InputSource(task_digest, len(self.words[site]), compute_words)
        reply = Participant(site, self.identities[site], state, request).compute_reply(source)
        self.stored_states[site] = state.model_dump_json()
        fields = messages.get_reply_fields(
            request.exchange, len(request.members), source.word_count
        )
        assert reply.keys() == fields.keys()
        assert not any(field.find_problem(reply[name][None]) for name, field in fields.items())
        return reply

    def apply_replies(self, request, replies_by_site):
        """Advance the coordinator, and return the sums if the round is complete."""
        replies = [
            Replies((site,), {name: values[None] for name, values in reply.items()})
            for site, reply in replies_by_site.items()
        ]
        self.state, sums = coordinator.apply_replies(request, replies, TASK_DIGEST)
        self.exchanges.append(request.exchange)
        self.round_index += bool(sums)
        return sums

    def run_exchange(self, absent_sites=()):
        request = self.build_request()
        sites = (site for site in self.sites if site not in absent_sites)
        return self.apply_replies(
            request, {site: self.send_request(site, request) for site in sites}
        )

    def run_until(self, exchange):
        """Run exchanges with every site until `exchange` is the next."""
        while self.build_request().exchange is not exchange:
            self.run_exchange()
        return self

    def finish_round(self, absent_sites=()):
        """Run exchanges until the round completes, check each group's sum, and return the sums."""
        for _ in range(10):
            if sums := self.run_exchange(absent_sites):
                for group_sum in sums:
                    expected = sum(self.words[site].astype(object) for site in group_sum.sites)
                    assert group_sum.words.tolist() == (expected % 2**32).tolist()
                return sums
        raise AssertionError(f"the round did not complete: {self.exchanges}")
