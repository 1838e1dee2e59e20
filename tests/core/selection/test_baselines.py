import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from fedmend.selection.distance import compute_geometric_median
from tests.support.situations import get_grant_sizes, make_selector, make_situation

WHOLE_SITE_SELECTORS = ["gpaec", "random", "loss", "entropy", "mean-distance", "median-distance"]
ROOM_LISTS = st.lists(st.integers(0, 30), min_size=1, max_size=12)


def make_evidence(site_count):
    rng = np.random.default_rng(0)
    sketches = rng.normal(size=(site_count, 2, 5)).astype(np.float32)
    return {"sketches": sketches, "loss": rng.random(site_count), "entropy": rng.random(site_count)}


@pytest.mark.parametrize("name", WHOLE_SITE_SELECTORS)
@given(ROOM_LISTS, st.integers(0, 200), st.none() | st.integers(1, 5))
def test_whole_sites_are_granted_until_reviews_or_max_sites_are_exhausted(
    name, room, reviews, max_sites
):
    selector = make_selector(name)
    evidence = {key: make_evidence(len(room))[key] for key in selector.needs}
    selection = selector.select(make_situation(room, reviews, evidence, max_sites=max_sites))
    sizes = get_grant_sizes(selection)
    assert all(0 < size <= room[site_index] for site_index, size in sizes.items())
    assert all(size == room[site_index] for site_index, size in list(sizes.items())[:-1])
    assert sum(sizes.values()) <= reviews
    assert len(sizes) <= (max_sites or len(room))
    assert sum(sizes.values()) == min(reviews, sum(room)) or len(sizes) == max_sites
    assert all(
        grant.random_slice == grant.reviews and grant.reason.endswith(".")
        for grant in selection.grants
    )
    assert len(json.loads(json.dumps(selection.scores, allow_nan=False))) == len(room)


@given(ROOM_LISTS, st.integers(0, 200))
def test_uniform_grants_are_as_even_as_room_allows(room, reviews):
    sizes = get_grant_sizes(
        make_selector("uniform").select(make_situation(room, reviews, max_sites=1))
    )
    assert sum(sizes.values()) == min(reviews, sum(room))
    for site_index, limit in enumerate(room):
        size = sizes.get(site_index, 0)
        assert size == limit or max(sizes.values(), default=0) - 1 <= size < limit


@pytest.mark.parametrize("name", ["loss", "entropy"])
def test_site_with_highest_reported_value_is_granted_first(name):
    selection = make_selector(name).select(
        make_situation([5, 5, 0, 5], 8, {name: [1.0, 2.0, 9.0, 3.0]})
    )
    assert list(get_grant_sizes(selection).items()) == [(3, 5), (1, 3)]
    assert selection.grants[1].reason.startswith(f"Its {name}, 2, ranks 2 of the 3 sites")


def test_random_order_depends_only_on_seed_and_stage():
    def get_site_order(**overrides):
        return list(
            get_grant_sizes(
                make_selector("random").select(make_situation([1] * 30, 30, **overrides))
            )
        )

    assert get_site_order() == get_site_order()
    assert get_site_order() != get_site_order(seed=1)
    assert get_site_order() != get_site_order(stage=2)


def test_outlier_shifts_mean_distance_order_but_not_median_distance_order():
    sketches = np.array([0, 10, 11, 12, 20, 1000], np.float32).reshape(6, 1, 1)
    situation = make_situation([1] * 6, 3, {"sketches": sketches})
    assert list(get_grant_sizes(make_selector("mean-distance").select(situation))) == [5, 0, 1]
    assert list(get_grant_sizes(make_selector("median-distance").select(situation))) == [5, 0, 4]


@pytest.mark.parametrize("outlier", [5, 3e38])
def test_geometric_median_minimizes_total_distance(outlier):
    points = np.random.default_rng(0).exponential(size=(9, 3))
    points[0] = outlier

    def compute_gradient_norm(center):
        offsets = points - center
        return np.linalg.norm((offsets / np.linalg.norm(offsets, axis=1)[:, None]).sum(axis=0))

    expected = minimize(
        lambda center: compute_gradient_norm(center) ** 2, points[1:].mean(axis=0)
    ).x
    np.testing.assert_allclose(compute_geometric_median(points), expected, atol=1e-4)


def test_geometric_median_of_identical_points_is_that_point():
    assert compute_geometric_median(np.ones((4, 2))).tolist() == [1, 1]


def test_importing_selectors_does_not_import_torch():
    code = "import sys, fedmend.selection; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
