"""The selectors that read sketches, when each site's sketch has privacy noise."""

import numpy as np
import pytest

from fedmend.selection import inconsistency
from tests.support.situations import get_grant_sizes, make_selector, make_situation

SCORE_BY_SELECTOR = {
    "gpaec": "inconsistency",
    "mean-distance": "gradient_distance",
    "median-distance": "gradient_distance",
}
NOISE_STDS = np.array([2.5, 1, 1, 1, 1, 1])


def make_sketches():
    """Return exact and noisy sketches of six sites. Site 0 is the noisiest, and site 5 unusual."""
    rng = np.random.default_rng(0)
    sketches = rng.normal(size=(6, 10, 2000)) * np.reshape([0.7, 1, 1, 1, 1, 1.6], (6, 1, 1))
    return sketches, sketches + NOISE_STDS[:, None, None] * rng.normal(size=sketches.shape)


def select_sites(name, sketches, noise_stds=None):
    """Return the selection and its (sites,) scores."""
    evidence = {"sketches": sketches.astype(np.float32), "loss": np.ones(len(sketches))}
    stds = {} if noise_stds is None else {"sketches": noise_stds}
    situation = make_situation([10] * len(sketches), 10, evidence, noise_stds=stds)
    selection = make_selector(name).select(situation)
    scores = [selection.scores[site][SCORE_BY_SELECTOR[name]] for site in situation.sites]
    return selection, np.array(scores)


@pytest.mark.parametrize("name", SCORE_BY_SELECTOR)
def test_subtracting_the_noise_recovers_the_scores_of_exact_sketches(name):
    sketches, noisy_sketches = make_sketches()
    _, expected = select_sites(name, sketches)
    _, uncorrected = select_sites(name, noisy_sketches)
    _, scores = select_sites(name, noisy_sketches, NOISE_STDS)
    assert (uncorrected.argmax(), scores.argmax()) == (0, 5)
    np.testing.assert_allclose(scores, expected, rtol=0.15 if name == "median-distance" else 0.06)


@pytest.mark.parametrize("name", SCORE_BY_SELECTOR)
def test_zero_noise_changes_nothing(name):
    sketches, _ = make_sketches()
    assert select_sites(name, sketches, np.zeros(6))[0] == select_sites(name, sketches)[0]


@pytest.mark.parametrize("name", SCORE_BY_SELECTOR)
@pytest.mark.parametrize("site_count", [1, 2, 30])
@pytest.mark.parametrize("scale", [0, 1, 1e37])
def test_sketches_without_signal_give_finite_scores(name, site_count, scale, monkeypatch):
    monkeypatch.setattr(inconsistency, "MAX_GROUP_SIZE", 20)
    sketches = scale * np.random.default_rng(0).normal(size=(site_count, 10, 20))
    selection, scores = select_sites(name, sketches, np.ones(site_count))
    assert (scores >= 0).all()
    assert sum(get_grant_sizes(selection).values()) == 10
