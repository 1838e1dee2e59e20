import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from fedmend import rank_labels
from fedmend.errors import InvalidError
from fedmend.site import label_posterior

ERROR_RATES = np.array([0, 0, 0.1, 0.5])
NAMES = np.array(["benign", "cancer", "other"])


def make_rows(row_count=3_000, prevalence=(1 / 3,) * 3, separation=2.0):
    """Return given labels, calibrated probabilities of the true class, sites and true labels."""
    rng, class_count = np.random.default_rng(0), len(prevalence)
    true_labels = rng.choice(class_count, row_count, p=prevalence)
    features = rng.normal(size=(row_count, class_count))
    features[np.arange(row_count), true_labels] += separation
    sites = rng.integers(len(ERROR_RATES), size=row_count)
    is_redrawn = rng.random(row_count) < ERROR_RATES[sites]
    labels = np.where(is_redrawn, rng.choice(class_count, row_count, p=prevalence), true_labels)
    return labels, softmax(separation * features + np.log(prevalence), 1), sites, true_labels


def count_found_errors(order, labels, true_labels):
    is_wrong = labels != true_labels
    return is_wrong[order[: is_wrong.sum()]].sum()


def rank_by_confidence(labels, probabilities):
    return np.argsort(probabilities[np.arange(len(labels)), labels], kind="stable")


@pytest.mark.parametrize("class_count", [2, 3, 50])
@pytest.mark.parametrize("exponent", [0.3, 1, 4])
def test_ranking_nearly_matches_the_true_posterior_however_miscalibrated(class_count, exponent):
    labels, probabilities, sites, true_labels = make_rows(6_000, [1 / class_count] * class_count)
    rates, label_probabilities = ERROR_RATES[sites], probabilities[np.arange(6_000), labels]
    wrong = (1 - label_probabilities) * rates / class_count
    odds = wrong / (label_probabilities * (1 - rates + rates / class_count))
    order = rank_labels(labels, softmax(exponent * np.log(probabilities), 1), sites=sites)
    found, best, plain = (
        count_found_errors(rows, labels, true_labels)
        for rows in (order, np.argsort(-odds), rank_by_confidence(labels, probabilities))
    )
    assert sorted(order) == list(range(6_000))
    assert found > 0.95 * best > plain


def test_posterior_equals_the_formula_for_the_fitted_parameters():
    labels, probabilities, sites, _ = make_rows(50)
    logits = label_posterior._compute_logits(probabilities, 1e-30)
    rows = label_posterior._Rows(labels, logits, sites)
    model = label_posterior._NoiseModel(np.bincount(labels), len(ERROR_RATES))
    for _ in range(3):
        model.update_noise(model.count_classes(rows, calibrates=True))
    posterior = label_posterior.LabelPosterior(*model.compute_posterior(rows))
    values, expected = np.array([2, 3, 7]), []
    for label, p, site in zip(labels, probabilities, sites, strict=True):
        rate, is_label = model.error_rates[:, site], np.arange(3) == label
        q = p**model.exponent * model.class_weights[:, 0] * model.class_mix[:, site]
        q *= (1 - rate) * is_label + rate * model.confusion[:, label]
        expected.append((q / q.sum() * values)[~is_label].sum())
    assert_allclose(np.exp(posterior.compute_priority(values)), expected, rtol=1e-4)


def test_sampled_fit_in_blocks_finds_as_many_errors_as_the_full_fit(monkeypatch):
    labels, probabilities, sites, true_labels = make_rows(6_000)
    expected = count_found_errors(
        rank_labels(labels, probabilities, sites=sites), labels, true_labels
    )
    monkeypatch.setattr(label_posterior, "_SAMPLE_VALUE_COUNT", 4_000)
    monkeypatch.setattr(label_posterior, "_BLOCK_VALUE_COUNT", 1_000)
    order = rank_labels(labels, probabilities, sites=sites)
    assert count_found_errors(order, labels, true_labels) > 0.97 * expected


def test_missed_cases_of_a_rare_class_are_reviewed():
    labels, probabilities, sites, true_labels = make_rows(8_000, (0.92, 0.08), separation=1)

    def count_missed_cases(order):
        return (true_labels > labels)[order[:300]].sum()

    default, unweighted, weighted = (
        count_missed_cases(rank_labels(labels, probabilities, sites=sites, error_values=values))
        for values in (None, {}, {1: 100})
    )
    assert weighted >= default > unweighted
    assert default > count_missed_cases(rank_by_confidence(labels, probabilities)) + 15


@pytest.mark.parametrize("site_count", [1, 600, 3_000])
def test_tiny_sites_do_no_harm(site_count):
    labels, probabilities, _, true_labels = make_rows()
    order = rank_labels(labels, probabilities, sites=np.arange(3_000) % site_count)
    plain = count_found_errors(rank_by_confidence(labels, probabilities), labels, true_labels)
    assert count_found_errors(order, labels, true_labels) > 0.95 * plain


@pytest.mark.filterwarnings("error")
def test_hard_predictions_put_disagreements_at_noisy_sites_first():
    labels, probabilities, sites, _ = make_rows()
    predicted = probabilities.argmax(1)
    order = rank_labels(labels, np.eye(3, dtype=int)[predicted], sites=sites)
    assert (predicted != labels)[order[:300]].all()
    assert (sites[order[:100]] == ERROR_RATES.argmax()).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("labels", "probabilities", "expected"),
    [
        ([], np.zeros((0, 2)), []),
        ([1], [[1, 0]], [0]),
        ([0, 0, 0], [[0.5, 0.5]] * 3, [0, 1, 2]),
        ([0, 0, 0], [[1, 0, 0], [0, 1, 0], [0.6, 0.4, 0]], [1, 2, 0]),
        ([True, False, True, False], [0.9, 0.95, 0.8, 0.01], [1, 2, 0, 3]),
        ([0, 1, 1], [[1, 1e-300], [1, 1e-300], [0, 1]], [1, 2, 0]),
    ],
)
def test_degenerate_inputs_are_ranked(labels, probabilities, expected):
    assert rank_labels(labels, probabilities).tolist()[:2] == expected[:2]


def test_every_spelling_of_the_same_rows_gives_the_same_order():
    labels, probabilities, sites, _ = make_rows(300)
    expected = rank_labels(labels, probabilities, sites=sites)
    frame = pd.DataFrame(probabilities, columns=NAMES, index=range(300, 0, -1))
    site_names = pd.Series(sites).map("hospital {}".format)
    for given, values, options in [
        (NAMES[labels], probabilities, {}),
        (NAMES[labels].tolist(), probabilities.tolist(), {}),
        (pd.Series(NAMES[labels], dtype="category"), frame, {}),
        (NAMES[labels], frame.rename(columns="p({})".format), {}),
        (NAMES[labels], frame.add_prefix("p_"), {}),
        (labels.astype(float), frame.astype("Float64"), {}),
        (labels + 1, probabilities, {}),
        (labels[:, None].astype(np.uint8), probabilities, {}),
        (5 * labels, probabilities, {"classes": [0, 5, 10]}),
    ]:
        assert_array_equal(rank_labels(given, values, sites=site_names, **options), expected)
    reordered = rank_labels(NAMES[labels], frame[NAMES[::-1]], sites=sites)
    assert_array_equal(reordered[:50], expected[:50])


def test_rows_with_several_findings_are_ranked_by_all_known_ones():
    rng = np.random.default_rng(0)
    truth = (rng.random((2_000, 4)) < 0.2).astype(float)
    probabilities = np.clip(truth + rng.normal(0, 0.1, truth.shape), 0.01, 0.99)
    labels, wrong_rows = truth.copy(), np.arange(0, 2_000, 40)
    cells = wrong_rows, wrong_rows // 40 % 4
    labels[cells] = 1 - labels[cells]
    labels[1, 0], labels[2] = -1, np.nan
    order = rank_labels(labels, probabilities)
    assert (set(order[:50]), order[-1]) == (set(wrong_rows), 2)
    with pytest.raises(ValueError, match="'a' is column 0 of labels, but column 3"):
        rank_labels(
            pd.DataFrame(labels, columns=[*"abcd"]), pd.DataFrame(probabilities, columns=[*"dcba"])
        )


VALID = [[0.9, 0.1], [0.2, 0.8], [0.5, 0.5]]


@pytest.mark.parametrize(
    ("labels", "probabilities", "options", "message"),
    [
        ([0, 1, 0], [[0.9, 0.1], [0.2, 0.2], [1, 0]], {}, "sum to 1, but row 1 sums to 0.4"),
        ([0, 1, 0], [[0.9, 0.1], [0.2, np.nan], [1, 0]], {}, r"probabilities\[1, 1\] is NaN"),
        ([0, 1, 0], [[2, -1], [0, 1], [1, 0]], {}, r"probabilities\[0, 0\] is 2.0"),
        ([0, 1, 0], [["a", "b"]] * 3, {}, "probabilities must be an array of numbers"),
        ([0, 0, 0], [[1], [1], [1]], {}, "1 column"),
        ([0, 1, 2], VALID, {}, "the class 2, which has no column"),
        ([0, 2, 2], VALID, {}, "the class 2, which has no column"),
        ([0, 1, -1], VALID, {}, "the class -1, which has no column"),
        (["a", "b", "c"], VALID, {}, "3 classes .* but probabilities has 2 columns"),
        (["a", "a", "a"], VALID, {}, "1 classes .* name them with `classes`"),
        (["a", "c", "a"], pd.DataFrame(VALID, columns=["a", "b"]), {}, "'c', which has no column"),
        (["a", np.nan, "b"], VALID, {}, r"labels\[1\] is missing"),
        (pd.array([0, 1, None]), VALID, {}, r"labels\[2\] is missing"),
        (["a", 1, "b"], VALID, {}, "only numbers or only strings"),
        ([0, 1], VALID, {}, r"labels has shape \(2,\); expected 3"),
        ([[0, 2]] * 3, VALID, {}, r"labels\[0, 1\] is 2.0"),
        ([0, 1, 0], VALID, {"sites": ["a", None, "b"]}, r"sites\[1\] is missing"),
        ([0, 1, 0], VALID, {"sites": ["a"]}, "sites has shape"),
        ([0, 1, 0], VALID, {"classes": [0, 0]}, "2 distinct classes"),
        ([0, 1, 0], VALID, {"error_values": {1: 0}}, r"error_values\[1\] is 0"),
        ([0, 1, 0], VALID, {"error_values": {"x": 1}}, "error_values has the class 'x'"),
    ],
)
def test_invalid_argument_is_named(labels, probabilities, options, message):
    with pytest.raises(ValueError, match=message) as caught:
        rank_labels(labels, probabilities, **options)
    assert isinstance(caught.value, InvalidError)


def test_memory_is_a_small_multiple_of_the_input_which_is_unchanged():
    labels, probabilities, sites, _ = make_rows(200_000, [0.1] * 10)
    labels.flags.writeable = probabilities.flags.writeable = False
    tracemalloc.start()
    rank_labels(labels, probabilities, sites=sites)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 3 * probabilities.nbytes


IMPORT_SCRIPT = """
import json, sys
import fedmend
after_import = list(sys.modules)
fedmend.rank_labels([0, 1], [[0.9, 0.1], [0.8, 0.2]])
print(json.dumps([after_import, list(sys.modules)]))
"""


def test_import_loads_no_library_and_ranking_loads_only_numpy():
    output = subprocess.check_output([sys.executable, "-c", IMPORT_SCRIPT])
    after_import, after_ranking = json.loads(output)
    libraries = {"numpy", "torch", "scipy", "pandas", "pydantic", "sklearn", "grpc"}
    assert libraries & {*after_import} == set()
    assert libraries & {*after_ranking} == {"numpy"}
