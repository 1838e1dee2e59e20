import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmend.errors import InvalidError
from fedmend.site.output_filter import MIN_ROWS
from fedmend_workbench.scenario import noise
from fedmend_workbench.scenario.spec import NoiseSettings
from fedmend_workbench.simulation.sites import build_site_data
from tests.support.scenarios import make_corpus, make_instance

TEN_CLASS_CORPUS = make_corpus(20_000, 10)


def get_site_classes(instance, site):
    return set(instance.true_labels[instance.get_row_slice(site)])


@given(
    st.sampled_from(["iid", "shards", "dirichlet"]),
    st.integers(2, 160),
    st.sampled_from([0.01, 1.0]),
    st.integers(0, 99),
)
def test_partition_assigns_every_row_to_one_site_with_its_label(partition, site_count, alpha, seed):
    corpus = make_corpus()
    instance = make_instance(
        corpus, seed, sites={"partition": partition, "count": site_count, "alpha": alpha}
    )
    assert instance.sites == tuple(sorted(instance.sites))
    assert len(instance.sites) == site_count
    assert instance.row_counts.min() >= MIN_ROWS
    assigned_rows = sorted(zip(instance.features[:, 0], instance.true_labels, strict=True))
    assert assigned_rows == sorted(
        zip(corpus.train.features[:, 0], corpus.train.labels, strict=True)
    )


@pytest.mark.parametrize(("class_count", "expected_count"), [(10, 2), (20, 4), (4, 1)])
def test_shards_give_a_site_a_fifth_of_the_classes(class_count, expected_count):
    instance = make_instance(
        make_corpus(4_000, class_count), sites={"partition": "shards", "count": 100}
    )
    assert set(instance.row_counts) == {40}
    assert max(len(get_site_classes(instance, site)) for site in instance.sites) == expected_count


def test_small_alpha_gives_sites_fewer_classes():
    def compute_mean_class_count(alpha):
        instance = make_instance(
            TEN_CLASS_CORPUS, sites={"partition": "dirichlet", "count": 20, "alpha": alpha}
        )
        return np.mean([len(get_site_classes(instance, site)) for site in instance.sites])

    assert compute_mean_class_count(0.05) < 6 < 9.9 < compute_mean_class_count(100)


def test_file_partition_and_noise_keep_recorded_sites_and_labels():
    row_sites = np.repeat([12, 3], 400)
    labels = np.where(row_sites == 3, 0, np.arange(800) % 4)
    corpus = make_corpus(row_sites=row_sites, given_labels=labels)
    instance = make_instance(corpus, sites={}, noise={"kind": "file"}, unreliable={"sites": [12]})
    assert instance.sites == ("site-03", "site-12")
    assert instance.compute_error_rates(instance.given_labels).tolist() == [0.75, 0]
    assert instance.unreliable_sites == {"site-12"}


def test_noise_kinds_produce_their_noise_matrices():
    def compute_matrix(kind):
        return make_instance(
            TEN_CLASS_CORPUS, noise={"kind": kind, "rate": 0.4}
        ).compute_noise_matrix()

    identity = np.eye(10)
    assert compute_matrix("none") == pytest.approx(identity)
    flip = [[0.6 * (j == i) + 0.4 * (j == (i + 1) % 10) for j in range(10)] for i in range(10)]
    assert compute_matrix("flip") == pytest.approx(np.array(flip), abs=0.04)
    assert compute_matrix("symmetric") == pytest.approx(
        0.6 * identity + 0.4 / 9 * (1 - identity), abs=0.04
    )
    paired = identity.copy()
    for true_class, given_class in [(2, 0), (4, 7), (9, 1), (3, 5), (5, 3)]:
        paired[true_class, true_class], paired[true_class, given_class] = 0.6, 0.4
    assert compute_matrix("asymmetric") == pytest.approx(paired, abs=0.04)


def test_random_confusion_matrix_has_zero_diagonal():
    matrix = noise.build_confusion_matrix(
        NoiseSettings(kind="matrix", rate=1), 10, np.random.default_rng(0)
    )
    assert not matrix.diagonal().any()
    assert matrix.sum(axis=1) == pytest.approx(1)
    assert matrix.max() > 3 * matrix[matrix > 0].min()


def test_noise_rates_vary_by_site_and_are_zero_at_clean_sites():
    settings = {"kind": "matrix", "rate": [0.2, 0.8], "clean_sites": 5}
    instance = make_instance(TEN_CLASS_CORPUS, sites={"count": 40}, noise=settings)
    rates = np.sort(instance.compute_error_rates(instance.given_labels))
    assert not rates[:5].any()
    assert 0.13 < rates[5] < 0.3 < 0.7 < rates[-1] < 0.87


def test_seed_determines_instance_and_draws_are_independent():
    honest, adversarial = make_instance(), make_instance(unreliable={"share": 0.25})
    assert honest.digest == make_instance().digest != make_instance(seed=1).digest
    assert (honest.given_labels == adversarial.given_labels).all()
    assert len(adversarial.unreliable_sites) == 2
    assert (
        len(
            {
                make_instance(seed=seed, unreliable={"sites": 2}).unreliable_sites
                for seed in range(4)
            }
        )
        > 1
    )


def test_reviewed_labels_are_wrong_at_the_reviewer_error_rate():
    instance = make_instance(TEN_CLASS_CORPUS, reviewers={"error_rate": 0.1})
    assert (instance.reviewed_labels != instance.true_labels).mean() == pytest.approx(0.1, abs=0.01)


def test_unusual_site_is_clean_honest_and_shifted():
    unusual = {"rows": 300, "classes": [3, 5], "shift": 2}
    instance = make_instance(TEN_CLASS_CORPUS, unusual=unusual, unreliable={"share": 1})
    row_slice = instance.get_row_slice("unusual")
    assert set(instance.sites) - instance.unreliable_sites == {"unusual"}
    assert get_site_classes(instance, "unusual") == {3, 5}
    assert (instance.given_labels[row_slice] == instance.true_labels[row_slice]).all()
    original_features = TEN_CLASS_CORPUS.train.features[
        np.isin(TEN_CLASS_CORPUS.train.labels, [3, 5])
    ]
    offset = (
        instance.features[row_slice].mean(0) - original_features.mean(0)
    ) / TEN_CLASS_CORPUS.train.features.std(0)
    assert np.abs(offset) == pytest.approx(2, abs=0.2)


def test_validation_rows_come_from_training_rows_only():
    corpus = make_corpus()
    instance = make_instance(corpus, data={"source": "blobs.npz", "validation": 0.25})
    assert (len(instance.true_labels), len(instance.test_set.labels)) == (600, 200)
    used_values = [*instance.features[:, 0], *instance.test_set.features[:, 0]]
    assert sorted(used_values) == sorted(corpus.train.features[:, 0])


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"sites": {"count": 900}}, "900 sites cannot share 800 rows"),
        ({"sites": {"partition": "file"}}, "does not say which site"),
        ({"noise": {"kind": "file"}}, "needs `y_given`"),
        ({"noise": {"kind": "asymmetric", "rate": 0.2}}, "default pairs are for 10 classes"),
        ({"noise": {"kind": "asymmetric", "rate": 0.2, "pairs": [[0, 4]]}}, "no class 4"),
        ({"noise": {"clean_sites": ["site-11"]}}, "unknown site 'site-11'"),
        ({"unreliable": {"sites": 9}}, "cannot draw 9 of 8 sites"),
        ({"unreliable": {"share": 1}}, "one site must be honest"),
        ({"unusual": {"rows": 201, "classes": [0]}}, "only 200 such rows"),
        ({"unusual": {"rows": 3}}, "unusual has 3 training rows"),
        ({"model": {"kind": "cnn"}}, "the cnn needs samples of shape"),
    ],
)
def test_scenario_that_does_not_fit_its_data_raises_specific_error(tables, message):
    with pytest.raises(InvalidError, match=re.escape(message)):
        make_instance(**tables)


@pytest.mark.parametrize("partition", ["iid", "shards", "dirichlet"])
def test_patient_rows_stay_at_one_site_or_in_the_validation_set(partition):
    patients = np.random.default_rng(0).integers(200, size=800) * 4 + np.arange(800) % 4
    corpus = make_corpus(patients=patients)
    patient_by_feature = dict(zip(corpus.train.features[:, 0], patients, strict=True))
    instance = make_instance(
        corpus,
        data={"source": "blobs.npz", "validation": 0.25},
        sites={"partition": partition, "count": 6},
        unusual={"rows": 30, "classes": [1], "shift": 0},
    )
    assert instance.patients.tolist() == [patient_by_feature[x] for x in instance.features[:, 0]]
    assert build_site_data(instance, instance.given_labels).patients is instance.patients
    parts = [set(instance.patients[instance.get_row_slice(site)]) for site in instance.sites]
    parts.append({patient_by_feature[x] for x in instance.test_set.features[:, 0]})
    assert sum(map(len, parts)) == len(set(patients))
    assert len(instance.patients) + len(instance.test_set.labels) == 800
    assert 200 <= len(instance.test_set.labels) < 200 + np.bincount(patients).max()
    assert make_instance().patients is None
