"""Tells the site which of its columns are far from the consortium's. Nothing here is sent."""

import logging
from contextlib import suppress

import numpy as np

from fedmend.data.patients import index_patients
from fedmend.errors import FedmendError
from fedmend.site import feature_ranges
from fedmend.site.site_data import SiteData
from fedmend.study.spec import StudySpec
from fedmend.study.tasks import Task
from fedmend_agent.site_directory import SiteDirectory
from fedmend_agent.work import assessed_models, row_hashes

log = logging.getLogger(__name__)


def log_questions(spec: StudySpec, site_data: SiteData, task: Task) -> None:
    """Log a warning for each column of `site_data` outside the ranges in the Assess `task`."""
    for question in feature_ranges.list_questions(spec.data, site_data, task.arrays):
        log.warning("%s", _add_remedy(spec, question))


def list_questions(site_directory: SiteDirectory) -> list[str]:
    """Compare the site's data, as it reads now, with the latest ranges that it has received.

    This covers every study. Unreadable data gives no question.
    """
    paths = sorted(site_directory.assessed_model_directory.glob("[!.]*.safetensors"))
    questions = []
    for name in (path.stem for path in paths):
        with suppress(FedmendError):
            spec, _, arrays = assessed_models.load_model(site_directory, name)
            if feature_ranges.RANGES_KEY in arrays:
                site_data = _load_site_data(site_directory, spec)
                texts = feature_ranges.list_questions(spec.data, site_data, arrays)
                questions += [_add_remedy(spec, text) for text in texts]
    return questions


def _load_site_data(site_directory: SiteDirectory, spec: StudySpec) -> SiteData:
    dataset = site_directory.load_dataset(spec)
    return SiteData(
        sites=("",),
        total_row_counts=np.array([len(dataset)]),
        features=dataset.features,
        labels=dataset.labels,
        reviewed=np.zeros(len(dataset), bool),
        held_out=row_hashes.get_holdout_mask(spec, dataset),
        capacity=np.zeros(1, np.int64),
        patients=None if dataset.patients is None else index_patients(dataset.patients),
    )


def _add_remedy(spec: StudySpec, question: str) -> str:
    return (
        f"{spec.name}: {question}; if its unit or missing code differs, set `units` or `missing` "
        f"under [mapping.{spec.name}] in site.toml, which applies from the next stage"
    )
