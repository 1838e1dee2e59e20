"""A site directory with data and grants, for tests that need no running agent or coordinator."""

import csv
import io
import math
from contextlib import redirect_stdout
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
from typer.main import get_command

from fedmend.study.ledger import Grant
from fedmend.study.spec import StudySpec
from fedmend_agent.commands.app import app
from fedmend_agent.grants import offers, worklists
from fedmend_agent.grants.answers import ReviewAnswer, record_answers
from fedmend_agent.labels import overlay
from fedmend_agent.site_directory import SiteDirectory

TABLE_DATA = {"kind": "table", "id": "patient", "label": "disease", "features": ["age", "pressure"]}
AGENT_COMMAND = get_command(app)


def make_review_study(
    name="heart", classes=("no", "yes"), data=TABLE_DATA, epsilon=math.inf, stages=3
):
    """Return a study, by default of the table that `make_patient_rows` builds."""
    budget = {"stages": stages, "reviews_per_stage": 10}
    values = {"name": name, "classes": classes, "data": data, "budget": budget}
    return StudySpec.from_dict(values | {"privacy": {"epsilon": epsilon}}, name)


def read_rows(path):
    """Return the CSV file at `path` as one dict per row."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_rows(path, rows, delimiter=","):
    """Write the dicts `rows` to `path` as CSV, and return `path`."""
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    return path


def make_patient_rows(ids, label="no"):
    """Return one row for each of `ids`, all with `label`."""
    return [
        {"patient": sample, "age": 20 + row_index, "pressure": 120, "disease": label}
        for row_index, sample in enumerate(ids)
    ]


def run_agent_command(site_directory, *arguments):
    """Run `client_agent` in `site_directory`, in this process, and return its standard output."""
    command_line = [*map(str, arguments), "--home", str(site_directory.path)]
    with redirect_stdout(io.StringIO()) as output:
        AGENT_COMMAND(command_line, standalone_mode=False)
    return output.getvalue()


class OfflineSite:
    """A site in `directory`, by default with ids 001 to 030, all labelled with the first class."""

    def __init__(self, directory, spec=None, ids=None, data_path=None):
        directory.mkdir(exist_ok=True)
        self.spec = spec or make_review_study()
        self.ids = ids or [f"{number:03}" for number in range(1, 31)]
        self.data_path = data_path or write_rows(
            directory / "patients.csv", make_patient_rows(self.ids, self.spec.classes[0])
        )
        self.site_directory = SiteDirectory(directory / "home")
        self.site_directory.create(self.data_path, max_epsilon=math.inf)
        self.store = self.site_directory.open_store()

    def offer_grant(
        self, reviews=10, stage=1, random_slice=0, spec=None, held_out=(), study_uid=None, **fields
    ):
        """Create a worklist, ranked in row order, and return the coordinator's Grant for it.

        `fields` are further fields of the Grant.
        """
        spec = spec or self.spec
        dataset = self.site_directory.load_dataset(spec)
        row_indices = np.arange(len(dataset))
        memory = {
            "row.priority": -row_indices,
            "row.lot": -row_indices,
            "row.guess": np.ones_like(dataset.labels),
        }
        deadline = datetime.now(UTC).replace(microsecond=0) + timedelta(days=14)
        grant = Grant(
            stage, "here", reviews, random_slice, "a high loss", deadline=deadline, **fields
        )
        offers.create_worklist(
            self.store,
            study_uid or spec.name,
            spec,
            grant,
            dataset,
            held_out=np.isin(row_indices, held_out),
            excluded=row_indices < 0,
            memory=memory,
        )
        return grant

    def record_answers(self, labels, reader="Reader A", grant_name="heart-1", decides=False):
        """Record `labels`, a dict from case number to class name, as the answers of `reader`."""
        answers = [ReviewAnswer(number, reader, label, decides) for number, label in labels.items()]
        return record_answers(self.store, grant_name, answers)

    def reconcile_grant(self, grant, **ledger_changes):
        """Return what the site would report if the ledger had `grant` with `ledger_changes`."""
        return offers.reconcile_grant(self.store, self.spec.name, replace(grant, **ledger_changes))

    def get_worklist(self, grant_name="heart-1"):
        """Return the sample ids of the cases of `grant_name`."""
        with self.store.read() as session:
            grant = worklists.get_grant(session, grant_name)
            return [case.sample for case in worklists.list_cases(session, grant)]

    def describe_grant(self, grant_name="heart-1"):
        """Return the entry for `grant_name` in `client_agent grants --json`."""
        with self.store.read() as session:
            return worklists.describe_grant(session, worklists.get_grant(session, grant_name))

    def get_labels(self, version=None, spec=None):
        """Return the CorrectedLabels at `version`, by default the latest."""
        spec = spec or self.spec
        version = overlay.get_latest_version(self.store) if version is None else version
        return overlay.get_labels(self.store, spec, self.site_directory.load_dataset(spec), version)

    def get_reviewed_labels(self, version=None, spec=None):
        """Return the class name of each reviewed sample at `version`, by id."""
        spec = spec or self.spec
        corrected, ids = self.get_labels(version, spec), self.site_directory.load_dataset(spec).ids
        return {
            ids[row_index]: spec.classes[corrected.labels[row_index]]
            for row_index in np.flatnonzero(corrected.reviewed)
        }

    def run_command(self, *arguments):
        """Run `client_agent` with `arguments` in this process, and return its standard output."""
        return run_agent_command(self.site_directory, *arguments)
