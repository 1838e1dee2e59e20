"""The state of a running coordinator, shared by the gRPC services and the dashboard."""

import asyncio
import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

from sqlalchemy import Connection

from fedmend.arrays import Arrays
from fedmend.engine.components import StudyComponents
from fedmend.errors import ConflictError, LimitError, NotFoundError
from fedmend.study.spec import StudySpec
from fedmend.wire.invitation import Invitation
from fedmend.wire.status import UnauthenticatedError, UnavailableError
from fedmend_server import clock
from fedmend_server.config import CoordinatorConfig
from fedmend_server.connections import ConnectionRegistry
from fedmend_server.domain import lifecycle, membership
from fedmend_server.domain.accounts import Role
from fedmend_server.domain.events import COORDINATOR_ACTOR
from fedmend_server.domain.study import Study, StudyStatus
from fedmend_server.identity.account_registry import AccountRegistry
from fedmend_server.identity.certificates import CertificateManager
from fedmend_server.identity.run_registry import RunRegistry
from fedmend_server.limits import MAX_ACTIVE_STUDIES
from fedmend_server.store import audit_log
from fedmend_server.store.database import Database
from fedmend_server.store.files import ArrayStore
from fedmend_server.store.studies import insert_study, list_study_ids, load_studies, load_study
from fedmend_server.studies.executor import StudyExecutor
from fedmend_server.studies.participation import is_short_of_privacy_budget
from fedmend_server.studies.raw_evidence import RawEvidence
from fedmend_server.studies.runner import StudyRunner
from fedmend_server.studies.testset import validate_test_set

_MAX_ARCHIVED_STEM_LENGTH = 45
"""Leaves room for the suffix of a renamed study within the length limit of a name."""


class Coordinator:
    """The accounts, connections and study runners. Call its methods only on its event loop."""

    def __init__(
        self, config: CoordinatorConfig, database: Database, array_store: ArrayStore
    ) -> None:
        """Load the stored state and delete orphaned array files. `database` must be the leader."""
        self.config = config
        self.database = database
        self.certificates = CertificateManager(config)
        self.connections = ConnectionRegistry()
        self.addresses = config.addresses
        self.storage_error = ""
        """Why the database or state directory is unavailable. Empty while both work."""
        self.runners: dict[str, StudyRunner] = {}
        self._array_store = array_store
        self._runner_tasks: dict[StudyRunner, asyncio.Task[None]] = {}
        # Listed before the epoch check in `begin_write`, so no later leader's file is included.
        existing_files = array_store.list_file_names()
        with database.begin_write() as connection:
            self.accounts = AccountRegistry(database, connection)
            self.agent_runs = RunRegistry(database, connection)
            self._loaded_studies = load_studies(connection)
        referenced_files = {*study.get_file_names() for study in self._loaded_studies}
        # If a referenced file is missing, this may be a stale copy of the database, and the
        # unreferenced files may belong to the current one.
        if referenced_files <= existing_files:
            array_store.remove_files(existing_files - referenced_files)
        self.raw_evidence = RawEvidence(array_store, self._loaded_studies)

    def start(self) -> None:
        """Start a runner for every stored study."""
        while self._loaded_studies:
            self._start_runner(self._loaded_studies.pop(0))

    async def stop(self) -> None:
        """Cancel all runners and wait for them to exit, and store the sites' last runs."""
        for task in self._runner_tasks.values():
            task.cancel()
        await asyncio.gather(*self._runner_tasks.values(), return_exceptions=True)
        with suppress(UnavailableError):
            await self.agent_runs.save_changes()

    def get_runner(self, study_name: str, visible_to: str | None = None) -> StudyRunner:
        """Return the runner of `study_name`.

        Raises NotFoundError if there is no such study, or if it is closed to the site `visible_to`.
        """
        runner = self.runners.get(study_name)
        if runner is None or (visible_to and not runner.study.get_membership_state(visible_to)):
            raise NotFoundError(f"no study is named {study_name[:80]!r}")
        return runner

    def get_active_runners(self) -> Iterator[StudyRunner]:
        """Iterate over the runners of unfinished studies. Studies may be added meanwhile."""
        return (runner for runner in list(self.runners.values()) if not runner.study.is_finished)

    async def create_study(
        self,
        actor: str,
        spec: StudySpec,
        test_set: Arrays,
        *,
        seed: int | None = None,
        needs_approval: bool = False,
        request_id: str = "",
    ) -> StudyRunner:
        """Validate, store and start a study, and return its runner.

        Args:
            test_set: The arrays "features" and "labels", or empty if `spec` has no test set.
            seed: The study's seed, or None for a random one.
            needs_approval: Whether an operator must approve each stage's grants.
            request_id: An idempotency key. A retry with the same key returns the same runner.

        Raises:
            ConflictError: Another request created a study of this name, which is not cancelled.
        """
        namesake = self.runners.get(spec.name)
        is_retry = namesake and request_id and namesake.study.request_id == request_id
        if not namesake or (namesake.study.cancelled_at and not is_retry):
            self._check_active_limit()
            test_file = await asyncio.to_thread(self._validate_and_store_inputs, spec, test_set)
            if namesake:
                await self._archive_study(actor, namesake)
            study = replace(
                lifecycle.create_study(spec, seed, clock.now()),
                test_file=test_file,
                needs_approval=needs_approval,
                request_id=request_id,
            )
            if await asyncio.shield(self._insert_study(actor, study)):
                return self.runners[spec.name]
        if not request_id or self.runners[spec.name].study.request_id != request_id:
            raise ConflictError(f"there is already a study named {spec.name}; change its `name`")
        return self.runners[spec.name]

    async def restart_stage(self, actor: str, runner: StudyRunner, reason: str) -> None:
        """Restart the current stage of the study of `runner`, reopening it if it is completed."""
        if runner.study.status is StudyStatus.COMPLETED:
            self._check_active_limit()
            runner.late_sites.clear()  # The rerun is for the sites that missed the stage.
        is_short = is_short_of_privacy_budget(runner)
        await runner.apply_rule(
            lambda study: lifecycle.restart_stage(
                study, actor, reason, is_short_of_privacy_budget=is_short
            )
        )
        self.refresh_runners()

    def refresh_runners(self) -> None:
        """Key each runner by its study's name, and run those of reopened studies again.

        The service repeats this, because a commit that reported an error may have succeeded.
        """
        self.runners = {runner.study.name: runner for runner in self.runners.values()}
        for runner in self.get_active_runners():
            if self._runner_tasks[runner].done():
                runner.executor = self._create_executor()
                self._start_task(runner)

    async def invite_site(
        self, actor: str, site: str, ttl: timedelta, replace_existing: bool
    ) -> str:
        """Return an encoded invitation for `site`, valid for `ttl`, and close its streams."""
        await self.remove_revoked_members()  # First, because an invitation clears `revoked_at`.
        token = await self.accounts.invite_site(actor, site, ttl, replace_existing)
        reason = UnauthenticatedError(f"{site} has been sent a new invitation")
        self.connections.close_streams(reason, [site])
        return Invitation(self.addresses, self.certificates.current.authorities, token).encode()

    async def revoke_site(self, actor: str, site: str, reason: str) -> None:
        """Revoke the account of `site`, close its streams, then remove it from its studies."""
        account = self.accounts.get_account(site, Role.SITE)
        await self.accounts.revoke_account(actor, account, reason)
        self.connections.close_streams(UnauthenticatedError(f"{site} has been revoked"), [site])
        await self.remove_revoked_members(actor)

    async def remove_revoked_members(self, actor: str = COORDINATOR_ACTOR) -> None:
        """Remove all revoked sites from all active studies.

        Each study commits separately, so a crash or outage can interrupt this. It is idempotent,
        and the service repeats it periodically.
        """
        if revoked_sites := self.accounts.get_revoked_sites():
            for runner in self.get_active_runners():
                await runner.apply_rule(
                    lambda study: membership.remove_revoked_members(study, actor, revoked_sites)
                )

    def _check_active_limit(self) -> None:
        if len(list(self.get_active_runners())) >= MAX_ACTIVE_STUDIES:
            raise LimitError(f"at most {MAX_ACTIVE_STUDIES} studies can be active at once")

    async def _archive_study(self, actor: str, runner: StudyRunner) -> None:
        """Rename the cancelled study of `runner` to NAME.cancelled-N, with the first free N."""
        old_name = runner.study.name
        stem = old_name[:_MAX_ARCHIVED_STEM_LENGTH]
        names = (f"{stem}.cancelled-{number}" for number in itertools.count(1))
        name = next(name for name in names if name not in self.runners)
        await runner.apply_rule(lambda study: lifecycle.archive_study(study, actor, name))
        self.refresh_runners()
        self.raw_evidence.rename_study(old_name, runner.study.name)

    def _validate_and_store_inputs(self, spec: StudySpec, test_set: Arrays) -> str | None:
        """Validate `spec` and `test_set`, and return the test set's file name, if it has one."""
        StudyComponents.from_spec(spec, models=self.config.models)
        validate_test_set(spec, test_set)
        return self._array_store.write_arrays(test_set) if test_set else None

    async def _insert_study(self, actor: str, study: Study) -> bool:
        """Store and start `study`. Return False if a study of that name was already stored.

        That study may come from an earlier attempt whose commit reported an error but succeeded.
        """

        def insert_if_absent(connection: Connection) -> Study:
            if existing_ids := list_study_ids(connection, name=study.name):
                return load_study(connection, existing_ids[0])
            insert_study(connection, study)
            audit_log.append_events(connection, [study.create_event(actor, "study.create")])
            return study

        stored_study = await self.database.run_write(insert_if_absent)
        if stored_study.name not in self.runners:
            self._start_runner(stored_study)
        self._array_store.remove_files(study.get_file_names() - stored_study.get_file_names())
        return stored_study is study

    def _create_executor(self) -> StudyExecutor:
        return StudyExecutor(self._array_store, self.config.models)

    def _start_runner(self, study: Study) -> None:
        executor = self._create_executor()
        runner = StudyRunner(study, self.database, executor, self.accounts, self.connections)
        self.runners[study.name] = runner
        self._start_task(runner)
        self.connections.notify_sites()

    def _start_task(self, runner: StudyRunner) -> None:
        executor = runner.executor
        task = self._runner_tasks[runner] = asyncio.create_task(runner.run())
        task.add_done_callback(lambda _: executor.close())
