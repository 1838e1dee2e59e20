"""Reader for a real study's data: a study file, and each site's table or image directory."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fedmend.arrays import Ints
from fedmend.data import Dataset, load_dataset
from fedmend.data.patients import index_patients
from fedmend.data.predictions import load_predictions
from fedmend.study.spec import StudySpec
from fedmend_workbench.datasets.corpus import Corpus, Samples


def read_study_corpus(
    study_file: Path,
    site_paths: Mapping[str, Path],
    cache_directory: Path,
    *,
    reads_predictions: bool = True,
) -> Corpus:
    """Load each of `site_paths` as `study_file` specifies, and concatenate them in name order.

    If the study's predictions are given and `reads_predictions` is true, they replace the features.
    """
    spec = StudySpec.load(study_file)

    load_source = partial(load_dataset, spec, cache_directory=cache_directory)
    sites = sorted(site_paths)
    datasets = [load_source(site_paths[site]) for site in sites]
    if reads_predictions and spec.model.kind == "given":
        datasets = [
            replace(dataset, features=load_predictions(spec, dataset, site_paths[site]))
            for site, dataset in zip(sites, datasets, strict=True)
        ]
    test = None
    if spec.data.test:
        test = _concatenate([load_source(study_file.parent / spec.data.test, is_test_set=True)])
    return Corpus(
        spec.classes,
        _concatenate(datasets),
        test,
        row_sites=np.repeat(sites, list(map(len, datasets))),
        study=spec,
        patients=_index_site_patients(datasets),
    )


def _concatenate(datasets: Sequence[Dataset]) -> Samples:
    features = np.concatenate([dataset.features for dataset in datasets])
    return Samples(features, np.concatenate([dataset.labels for dataset in datasets]))


def _index_site_patients(datasets: Sequence[Dataset]) -> Ints | None:
    """Return each row's patient index. Equal ids at different sites are different patients."""
    if not any(dataset.patients for dataset in datasets):
        return None
    return index_patients(
        [
            f"{site_index} {patient}"
            for site_index, dataset in enumerate(datasets)
            for patient in dataset.patients or dataset.ids
        ]
    )
