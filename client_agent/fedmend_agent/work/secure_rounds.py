"""The site's side of secure aggregation. Its state is committed before each reply is sent."""

import logging
import sqlite3
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from fedmend.arrays import Arrays
from fedmend.engine.secure_training import SecureTraining
from fedmend.errors import InvalidError
from fedmend.secure_aggregation.identity import Identity, compute_fingerprint
from fedmend.secure_aggregation.messages import Exchange
from fedmend.secure_aggregation.participant import Participant, Release
from fedmend.secure_aggregation.site_state import SiteState
from fedmend.study.tasks import Task
from fedmend.v1.site_pb2 import Refusal
from fedmend_agent.privacy.replies import DataVersion
from fedmend_agent.store.outbound import AggregationState
from fedmend_agent.work.agent_context import AgentContext
from fedmend_agent.work.refusal import TaskRefusalError
from fedmend_agent.work.trusted_rosters import is_roster_trusted

# Changes nothing unless the stored state is the one from which the reply was computed.
_COMPARE_AND_SWAP_SQL = """
INSERT INTO aggregation_states (study, name, origin, state) VALUES (?, ?, ?, ?)
ON CONFLICT (study) DO UPDATE SET origin = excluded.origin, state = excluded.state WHERE state = ?
"""

log = logging.getLogger(__name__)


class SecureRounds:
    """Answers the training tasks of one study. Call `compute_reply`, and then `save_state`."""

    def __init__(self, context: AgentContext, study_uid: str, study_name: str) -> None:
        self._context, self._study_uid, self._study_name = context, study_uid, study_name
        self._identity: tuple[bytes, Identity] | None = None
        self._logged_fingerprint = ""
        self._state_json = self._previous_json = ""
        self._origin = b""
        self._is_row_saved = False

    def compute_reply(
        self,
        training: SecureTraining,
        task: Task,
        version: DataVersion,
        compute_input: Callable[[Task, Release], Arrays],
    ) -> Arrays:
        """Return the reply to the exchange in `task`, or raise TaskRefusalError.

        `compute_input` is as in `SecureTraining.create_input_source`, and is called at most once.
        `version` identifies the rows and labels that it uses.
        """
        stored_state, stored_origin = self._load_row()
        state = SiteState.model_validate_json(stored_state) if stored_state else SiteState()
        restore_id = self._context.restore_id
        # Without the pin number, an unchanged mask key would show that reviews changed nothing.
        origin = b"%s/%d/%s" % (restore_id, version.pin_number, version.data_digest)
        if stored_state and stored_origin.partition(b"/")[0] != restore_id:
            state.recover_from_restore()
        elif origin != stored_origin:
            state.discard_rounds()
        if not self._identity or self._identity[0] != state.identity_secret:
            self._identity = state.identity_secret, Identity(state.identity_secret)

        load_required = cache(self._load_required_fingerprints)

        def compute_allowed_input(round_task: Task, release: Release) -> Arrays:
            return compute_input(
                round_task, replace(release, shares_noise=self._check_peers(state, load_required))
            )

        try:
            request = training.parse_request(task)
            is_mask = request.exchange is Exchange.MASK
            source = training.create_input_source(task, compute_allowed_input) if is_mask else None
            participant = Participant(self._context.site_name, self._identity[1], state, request)
            reply = participant.compute_reply(source)
        except InvalidError as error:
            raise TaskRefusalError(Refusal.POLICY, f"secure aggregation: {error}") from None
        if "shares_noise" in reply:
            fingerprint = compute_fingerprint(state.members, state.pinned_keys)
            # A site that requires a verified roster will share the noise whenever it trains.
            reply["shares_noise"][0] = (
                is_roster_trusted(self._context.site_directory, fingerprint)
                or load_required() is not None
            )
        self._previous_json, self._state_json = stored_state, state.model_dump_json()
        self._origin = origin
        return reply

    def save_state(self, connection: sqlite3.Connection) -> None:
        """Write the state behind the last reply, in the transaction that logs that reply."""
        values = self._study_uid, self._study_name, self._origin, self._state_json
        if not connection.execute(_COMPARE_AND_SWAP_SQL, (*values, self._previous_json)).rowcount:
            raise TaskRefusalError(
                Refusal.FAILED, "another process has changed the state of secure aggregation"
            )
        self._is_row_saved = True

    def _load_row(self) -> tuple[str, bytes]:
        """Return the stored state and origin. If the cached ones are stale, `save_state` fails."""
        is_cached, self._is_row_saved = self._is_row_saved, False
        if is_cached:
            return self._state_json, self._origin
        with self._context.store.read() as session:
            row = session.get(AggregationState, self._study_uid)
            return (row.state, row.origin) if row else ("", b"")

    def _load_required_fingerprints(self) -> tuple[str, ...] | None:
        return self._context.site_directory.load_config().policy.roster_fingerprints

    def _check_peers(
        self, state: SiteState, load_required: Callable[[], tuple[str, ...] | None]
    ) -> bool:
        """Return whether the roster is verified. Raise InvalidError if not but it must be."""
        fingerprint = compute_fingerprint(state.members, state.pinned_keys)
        if is_roster_trusted(self._context.site_directory, fingerprint):
            return True
        advice = (
            f"the roster {fingerprint} is not verified; compare it with the other sites', and run "
            f"`client_agent peers {self._study_name} --trust FINGERPRINT`"
        )
        if (required := load_required()) is not None:
            if fingerprint not in required:
                raise InvalidError(advice)
            return True
        if fingerprint != self._logged_fingerprint:
            log.warning("%s: not relying on other sites' noise: %s", self._study_name, advice)
            self._logged_fingerprint = fingerprint
        return False
