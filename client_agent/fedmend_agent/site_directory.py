"""The directory that holds a site's settings, identity, database and cache."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
lazy from filelock import FileLock, Timeout

from fedmend import user_code
from fedmend.errors import ConflictError, NotFoundError
from fedmend.files import write_atomically
from fedmend_agent.store import Store
lazy from fedmend.data import Dataset, SiteMapping, load_dataset
lazy from fedmend.engine.components import StudyComponents
lazy from fedmend.learning.base import Learner
lazy from fedmend.models.encoders.store import EncoderStore
lazy from fedmend.settings import read_settings_text
lazy from fedmend.study.spec import StudySpec
lazy from fedmend_agent.config import SiteConfig, render_config_template

DEFAULT_HOME = Path("fedmend-site")


def _warn_if_refused(path: Path) -> Path:
    if SiteDirectory(path).refusal_file.exists():
        typer.echo(
            f"warning: the coordinator has refused {path} as a copy, an old backup or a new "
            "directory, so reviews done here reach no study until `client_agent recover` completes",
            err=True,
        )
    return path


HomeOption = Annotated[
    Path,
    typer.Option(
        "--home",
        envvar="FEDMEND_AGENT_HOME",
        help="The site's directory.",
        callback=_warn_if_refused,
    ),
]


@dataclass(frozen=True)
class StudyFiles:
    """A directory with one NAME.toml for each study name, with every default written out."""

    path: Path

    def save_spec(self, spec: StudySpec) -> None:
        """Store `spec`, replacing any study of the same name."""
        self.path.mkdir(mode=0o700, exist_ok=True)
        with write_atomically(self.path / f"{spec.name}.toml") as file:
            file.write(spec.to_toml().encode())

    def load_spec(self, study_name: str) -> StudySpec | None:
        """Return the study stored as `study_name`, or None."""
        if study_name not in self.list_names():
            return None
        path = self.path / f"{study_name}.toml"
        return StudySpec.from_definition(read_settings_text(path), str(path))

    def delete_spec(self, study_name: str) -> None:
        """Delete the study stored as `study_name`, if there is one."""
        if study_name in self.list_names():
            (self.path / f"{study_name}.toml").unlink(missing_ok=True)

    def list_names(self) -> list[str]:
        """Return the names of the stored studies, sorted."""
        return sorted(path.stem for path in self.path.glob("[!.]*.toml"))


@dataclass(frozen=True)
class SiteDirectory:
    """The directory that `--home` names. The source data lives outside it and is read-only."""

    path: Path

    @property
    def config_file(self) -> Path:
        return self.path / "site.toml"

    @property
    def identity_file(self) -> Path:
        return self.path / "identity.json"

    @property
    def refusal_file(self) -> Path:
        """An empty file that exists while the coordinator refuses this copy of the directory."""
        return self.path / "agent.refused"

    @property
    def reply_directory(self) -> Path:
        return self.path / "sent"

    @property
    def assessed_model_directory(self) -> Path:
        return self.path / "assessed"

    @property
    def approved_studies(self) -> StudyFiles:
        """The study files that the site has approved."""
        return StudyFiles(self.path / "approved")

    @property
    def offered_studies(self) -> StudyFiles:
        """The study files that the coordinator has announced and the site has yet to join."""
        return StudyFiles(self.path / "offered")

    def approve_study(self, spec: StudySpec) -> None:
        """Allow the agent to serve a study equal to `spec`. A running agent needs no restart."""
        self._check_initialized()
        self.approved_studies.save_spec(spec)

    def create(self, data_path: Path | None = None, *, max_epsilon: float | None = None) -> None:
        """Create the directory and a site.toml with `data_path` and `max_epsilon`, if given.

        An existing site.toml is never rewritten: ConflictError is raised if its `data` differs.
        """
        if data_path and not (user_code.get_script_path(data_path) or data_path).exists():
            raise NotFoundError(f"{data_path} does not exist")
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self.config_file.exists():
            text = render_config_template(
                str(data_path.absolute()) if data_path else None, max_epsilon
            )
            self.config_file.write_text(text, encoding="utf-8")
        elif data_path:
            configured_path = self.resolve_path(self.load_config().data or "")
            if configured_path.resolve() != data_path.resolve():
                raise ConflictError(f"{self.config_file} exists; set `data` there instead")

    def load_config(self) -> SiteConfig:
        """Read and validate site.toml. The result is not cached, so edits take effect."""
        self._check_initialized()
        return SiteConfig.load(self.config_file)

    def open_store(self) -> Store:
        """Open agent.db, creating or migrating it if necessary. The caller closes it."""
        self._check_initialized()
        return Store(self.path / "agent.db")

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Exclude an agent for the block, or raise ConflictError if one is running."""
        try:
            lock = FileLock(self.path / "agent.lock").acquire(blocking=False)
        except Timeout:
            raise ConflictError(f"another agent is already running in {self.path}") from None
        with lock:
            yield

    def resolve_path(self, location: str) -> Path:
        """Return the path for a `location` in site.toml, which may be relative or start with ~."""
        return self.path / Path(location).expanduser()

    def get_data_path(self, study_name: str) -> Path:
        """Return the configured data source for `study_name`, or raise NotFoundError."""
        config = self.load_config()
        if location := config.study_data.get(study_name, config.data):
            return self.resolve_path(location)
        raise NotFoundError(f"no data for study {study_name}; set `data` in {self.config_file}")

    def get_mapping(self, study_name: str) -> SiteMapping | None:
        """Return the mapping for `study_name`; None if there is none, or no site.toml."""
        return self.load_config().mapping.get(study_name) if self.config_file.exists() else None

    def get_encoder_store(self) -> EncoderStore:
        """Return the site's copies of encoders and its policy on fetching. No home is needed."""
        config = self.load_config()
        return EncoderStore(
            tuple(map(self.resolve_path, config.encoders)),
            self.path / "cache" / "encoders",
            config.policy.get_allowed_encoders(),
        )

    def load_dataset(self, spec: StudySpec) -> Dataset:
        """Load the site's data for `spec`, with source labels and no corrections."""
        data_path, mapping = self.get_data_path(spec.name), self.get_mapping(spec.name)
        return load_dataset(
            spec,
            data_path,
            cache_directory=self.path / "cache",
            mapping=mapping,
            encoders=self.get_encoder_store(),
        )

    def load_models(self) -> dict[str, user_code.ModelSource]:
        """Return the model factories and the files of weights that `[models]` lists, by name."""
        return {
            name: user_code.load_model_source(self.resolve_path(location))
            for name, location in self.load_config().models.items()
        }

    def load_components(
        self, spec: StudySpec, learners: Mapping[str, type[Learner]] = {}
    ) -> StudyComponents:
        """Build `spec` from the site's models and encoders, and any further `learners`."""
        return StudyComponents.from_spec(
            spec, models=self.load_models(), encoders=self.get_encoder_store(), learners=learners
        )

    def _check_initialized(self) -> None:
        if not self.config_file.exists():
            raise NotFoundError(
                f"{self.path} is not a site's directory; pass --home, or run `client_agent enroll`"
            )
