"""Construction of a `ScenarioInstance`.

Each random draw has its own generator, so changing one setting does not change the other draws.
"""

import math
import re
from functools import partial
from typing import Any

import numpy as np

from fedmend.arrays import Array, Bools, Floats, Ints
from fedmend.errors import InvalidError
from fedmend.names import describe_invalid_name, format_unknown_name
from fedmend.seeds import create_generator
from fedmend.site.output_filter import MIN_ROWS
from fedmend.study.label_task import LabelTask
from fedmend.study.spec import StudySpec
from fedmend_workbench.datasets.corpus import Corpus, Samples
from fedmend_workbench.scenario.instance import ScenarioInstance
from fedmend_workbench.scenario.noise import build_confusion_matrix, corrupt_labels
from fedmend_workbench.scenario.partition import partition_patients, partition_rows
from fedmend_workbench.scenario.spec import Behaviour, NoiseSettings, Scenario, SiteChoice

UNUSUAL_SITE = "unusual"
"""The name of the site that the `[unusual]` table adds. All other sites are called regular."""
DEFAULT_TEST_FRACTION = 0.2
"""The fraction of rows that is held out if the corpus has no test set."""


def build_instance(scenario: Scenario, corpus: Corpus, seed: int) -> ScenarioInstance:
    """Draw the sites, label noise and adversaries of `scenario` on `corpus`, from `seed`.

    Raise InvalidError if the scenario does not fit the corpus.
    """
    create_rng = partial(create_generator, seed)
    base_study = build_base_study(scenario, corpus)
    task = base_study.label_task
    training_rows, test_set = _split_test_set(scenario, corpus, create_rng("split"))
    unusual_rows = _sample_unusual_rows(
        scenario, corpus, task, training_rows, create_rng("unusual")
    )
    regular_rows = np.setdiff1d(training_rows, unusual_rows)
    regular_row_sites = _assign_site_names(
        scenario, corpus, task, regular_rows, create_rng("sites")
    )
    row_sites = np.append(regular_row_sites, [UNUSUAL_SITE] * len(unusual_rows))
    sites, row_site_indices, row_counts = np.unique(
        row_sites, return_inverse=True, return_counts=True
    )
    _validate_sites(sites, row_counts)
    row_indices = np.append(regular_rows, unusual_rows)[np.argsort(row_site_indices, kind="stable")]

    is_regular = (sites != UNUSUAL_SITE) | (scenario.unusual is None)
    features, true_labels = corpus.train.features[row_indices], corpus.train.labels[row_indices]
    if scenario.unusual:
        shift = scenario.unusual.shift * _draw_feature_offset(features, create_rng("shift"))
        features[np.repeat(~is_regular, row_counts)] += shift

    is_clean = _select_sites(
        "noise.clean_sites", scenario.noise.clean_sites, sites, is_regular, create_rng("clean")
    )
    noisy_labels = _draw_noisy_labels(
        scenario.noise, corpus, task, row_indices, row_counts, create_rng("noise")
    )
    keeps_true_label = np.repeat(is_clean | ~is_regular, row_counts)
    given_labels = np.where(keeps_true_label, true_labels.T, noisy_labels.T).T

    is_unreliable = _select_unreliable_sites(scenario, sites, is_regular, create_rng("unreliable"))
    fixes_nothing = is_unreliable & (scenario.unreliable.behaviour is not Behaviour.INFLATE_AND_FIX)
    reviewer_confusion = build_confusion_matrix(
        NoiseSettings(), task.class_count, create_rng("slips")
    )
    reviewer_labels = corrupt_labels(
        true_labels, scenario.reviewers.error_rate, reviewer_confusion, create_rng("reviewers")
    )
    keeps_given_label = np.repeat(fixes_nothing, row_counts)
    reviewed_labels = np.where(keeps_given_label, given_labels.T, reviewer_labels.T).T
    return ScenarioInstance(
        scenario=scenario,
        seed=seed,
        base_study=base_study,
        sites=tuple(sites.tolist()),
        row_counts=row_counts,
        unreliable_mask=is_unreliable,
        features=features,
        true_labels=true_labels,
        given_labels=given_labels,
        reviewed_labels=reviewed_labels,
        test_set=test_set,
        patients=None if corpus.patients is None else corpus.patients[row_indices],
    )


def build_base_study(scenario: Scenario, corpus: Corpus) -> StudySpec:
    """Return the study that the arms of `scenario` vary: `corpus` as arrays, with a test set."""
    values: dict[str, Any] = {"name": "simulation", "privacy": {"epsilon": math.inf}}
    if corpus.train.labels.ndim > 1:
        values["task"] = "multilabel"
    if corpus.study:
        values = corpus.study.model_dump(exclude={"sites"})
    values |= scenario.model_dump(include={"task", "model", "budget", "privacy"}, exclude_none=True)
    values["budget"].pop("holdout_reviews", None)  # The test set replaces held-out rows.
    data = {"kind": "arrays", "shape": corpus.train.features.shape[1:], "test": "test.npz"}
    if values.get("model", {}).get("kind") == "given":
        # The network reads predictions, and `Simulation` supplies those of the test set.
        data = {"kind": "arrays", "shape": (len(corpus.classes),)}
    elif scenario.data.predictions:
        raise InvalidError('data.predictions needs kind = "given" under [model]')
    spec = StudySpec.from_dict(values | {"classes": corpus.classes, "data": data}, "the scenario")
    if (shape := corpus.train.labels.shape)[1:] != spec.label_task.label_shape:
        raise InvalidError(f'task = "{spec.task}" does not fit labels of shape {shape}')
    return spec


def _split_test_set(
    scenario: Scenario, corpus: Corpus, rng: np.random.Generator
) -> tuple[Ints, Samples]:
    """Return the indices of the training rows, and the samples on which accuracy is measured."""
    row_indices = rng.permutation(len(corpus.train.labels))
    if corpus.test and not scenario.data.validation:
        return row_indices, corpus.test
    test_fraction = scenario.data.validation or DEFAULT_TEST_FRACTION
    test_count = max(1, round(test_fraction * len(row_indices)))
    test_rows, training_rows = np.split(row_indices, [test_count])
    if corpus.patients is not None:
        test_rows = _sample_patient_rows(corpus.patients, row_indices, test_count, rng)
        training_rows = row_indices[~np.isin(row_indices, test_rows)]
    return training_rows, Samples(corpus.train.features[test_rows], corpus.train.labels[test_rows])


def _sample_patient_rows(
    patients: Ints, candidate_rows: Ints, row_count: int, rng: np.random.Generator
) -> Ints:
    """Return the `candidate_rows` of random `patients`, who are added until `row_count` is met."""
    _, patient_indices = np.unique(patients[candidate_rows], return_inverse=True)
    ranks = rng.permutation(patient_indices.max() + 1)[patient_indices]
    rows: Ints = candidate_rows[ranks <= np.sort(ranks)[row_count - 1]]
    return rows


def _sample_unusual_rows(
    scenario: Scenario,
    corpus: Corpus,
    task: LabelTask,
    candidate_rows: Ints,
    rng: np.random.Generator,
) -> Ints:
    if not (settings := scenario.unusual):
        return candidate_rows[:0]
    if settings.classes:
        if missing_classes := set(settings.classes) - set(range(task.class_count)):
            raise InvalidError(f"unusual.classes: the data has no class {min(missing_classes)}")
        has_class = np.isin(
            task.get_review_classes(corpus.train.labels[candidate_rows]), settings.classes
        )
        if corpus.patients is not None:
            patients = corpus.patients[candidate_rows]
            has_class = ~np.isin(patients, patients[~has_class])
        candidate_rows = candidate_rows[has_class]
    if settings.rows > len(candidate_rows):
        raise InvalidError(
            f"unusual.rows is {settings.rows:,}, "
            f"but the data has only {len(candidate_rows):,} such rows"
        )
    if corpus.patients is not None:
        return _sample_patient_rows(corpus.patients, candidate_rows, settings.rows, rng)
    return rng.choice(candidate_rows, settings.rows, replace=False)


def _draw_feature_offset(features: Floats, rng: np.random.Generator) -> Floats:
    """Return plus or minus one standard deviation per feature, to model an instrument's bias."""
    deviations = np.ma.masked_invalid(features, copy=False).std(axis=0).filled(0)
    return np.asarray(deviations * rng.choice([-1, 1], deviations.shape))


def _assign_site_names(
    scenario: Scenario, corpus: Corpus, task: LabelTask, row_indices: Ints, rng: np.random.Generator
) -> Array:
    """Return the name of the site of each of `row_indices`."""
    settings = scenario.sites
    row_sites: Array
    if settings.partition != "file":
        labels = task.get_review_classes(corpus.train.labels[row_indices])
        if corpus.patients is None:
            row_sites = partition_rows(settings, labels, task.class_count, rng)
        else:
            patients = corpus.patients[row_indices]
            row_sites = partition_patients(settings, labels, patients, task.class_count, rng)
    elif corpus.row_sites is None:
        raise InvalidError("sites: the data does not say which site holds a row; give `count`")
    else:
        row_sites = corpus.row_sites[row_indices]
        site_count = len(np.unique(row_sites))
        if settings.count not in (None, site_count):
            raise InvalidError(
                f"sites.count: the data has {site_count} sites, not {settings.count}"
            )
    if row_sites.dtype.kind == "U":
        return row_sites
    digit_count = len(str(row_sites.max()))
    return np.strings.add("site-", np.strings.zfill(row_sites.astype(str), digit_count))


def _validate_sites(sites: Array, row_counts: Ints) -> None:
    if len(sites) < 2:
        raise InvalidError(f"sites: a study needs at least two sites, got {len(sites)}")
    for site, row_count in zip(sites.tolist(), row_counts, strict=True):
        if problem := describe_invalid_name(site):
            raise InvalidError(f"sites: {problem}")
        if row_count < MIN_ROWS:
            raise InvalidError(f"sites: {site} has {row_count} training rows, and needs {MIN_ROWS}")


def _select_sites(
    key: str, choice: SiteChoice, sites: Array, is_eligible: Bools, rng: np.random.Generator
) -> Bools:
    """Return a mask over `sites` of those that `choice` lists, or of `choice` random ones.

    `key` is the name of the setting, for error messages.
    """
    if isinstance(choice, int):
        if choice > is_eligible.sum():
            raise InvalidError(f"{key}: cannot draw {choice} of {is_eligible.sum()} sites")
        return np.isin(sites, rng.permutation(sites[is_eligible])[:choice])
    eligible_names = sites[is_eligible].tolist()
    name_by_number = {
        int(match[1]): name
        for name in eligible_names
        if (match := re.fullmatch(r"site-(\d+)", name))
    }
    names = [
        name_by_number.get(site, str(site)) if isinstance(site, int) else site for site in choice
    ]
    if unknown_names := sorted(set(names) - set(eligible_names)):
        detail = format_unknown_name("site", unknown_names[0], eligible_names[:20])
        raise InvalidError(f"{key}: {detail}")
    return np.isin(sites, names)


def _select_unreliable_sites(
    scenario: Scenario, sites: Array, is_eligible: Bools, rng: np.random.Generator
) -> Bools:
    choice = scenario.unreliable.sites or round(scenario.unreliable.share * int(is_eligible.sum()))
    is_unreliable = _select_sites("unreliable.sites", choice, sites, is_eligible, rng)
    if is_unreliable.all():
        raise InvalidError(
            f"unreliable: all {len(sites)} sites are selected; at least one site must be honest"
        )
    return is_unreliable


def _draw_noisy_labels(
    settings: NoiseSettings,
    corpus: Corpus,
    task: LabelTask,
    row_indices: Ints,
    row_counts: Ints,
    rng: np.random.Generator,
) -> Ints:
    """Return noisy labels for `row_indices`, which are grouped into sites of `row_counts` rows."""
    if settings.kind == "none":
        return corpus.train.labels[row_indices]
    if settings.kind == "file":
        if corpus.given_labels is None:
            raise InvalidError('noise.kind = "file" needs `y_given` in the data, which has none')
        return corpus.given_labels[row_indices]
    assert settings.rate
    rates = np.repeat(rng.uniform(*settings.rate, len(row_counts)), row_counts)
    confusion_matrix = build_confusion_matrix(settings, task.class_count, rng)
    return corrupt_labels(corpus.train.labels[row_indices], rates, confusion_matrix, rng)
