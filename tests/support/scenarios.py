"""Small scenarios on well-separated synthetic classes."""

import numpy as np
import tomli_w

from fedmend_workbench.datasets.corpus import Corpus, Samples
from fedmend_workbench.scenario.build import build_instance
from fedmend_workbench.scenario.spec import Scenario

SMALL_SCENARIO = {
    "data": "blobs.npz",
    "sites": {"count": 8},
    "noise": {"kind": "matrix", "rate": [0.1, 0.6]},
    "budget": {"stages": 2, "reviews_per_stage": 100},
    "model": {"kind": "linear"},
    "options": {"rounds": 4},
    "arms": [{"name": "random", "selector": "random", "learner": "fedavg"}],
}


def make_blob_arrays(row_count=800, class_count=4, feature_count=12):
    """Return the arrays of a .npz file, with `row_count` training rows and 200 test rows."""
    rng = np.random.default_rng(0)
    centres = 2 * rng.standard_normal((class_count, feature_count))
    labels = np.arange(row_count + 200) % class_count
    noise = rng.standard_normal((len(labels), feature_count))
    features = (centres[labels] + noise).astype(np.float32)
    return {
        "x_train": features[:row_count],
        "y_train": labels[:row_count],
        "x_test": features[row_count:],
        "y_test": labels[row_count:],
    }


def make_corpus(row_count=800, class_count=4, **fields):
    """Return `make_blob_arrays` as a Corpus with the additional `fields`."""
    arrays = make_blob_arrays(row_count, class_count)
    train = Samples(arrays["x_train"], arrays["y_train"])
    test = Samples(arrays["x_test"], arrays["y_test"])
    return Corpus(tuple(map(str, range(class_count))), train, test, **fields)


def make_scenario(**tables):
    """Return `SMALL_SCENARIO` with `tables` replaced."""
    return Scenario.from_dict(SMALL_SCENARIO | tables, "test")


def make_instance(corpus=None, seed=0, **tables):
    """Build `make_scenario(**tables)` on `corpus`, by default `make_corpus()`."""
    return build_instance(make_scenario(**tables), corpus or make_corpus(), seed)


def make_arm(selector, learner="fedavg", **options):
    """Return an `[[arms]]` table that is named after its `selector`."""
    return {"name": selector, "selector": selector, "learner": learner, "options": options}


def write_scenario(directory, arrays=None, **tables):
    """Write a scenario file and its data, `arrays`, to `directory`. Return the file's path."""
    np.savez(directory / "blobs.npz", **(arrays or make_blob_arrays()))
    path = directory / "scenario.toml"
    path.write_text(tomli_w.dumps(SMALL_SCENARIO | tables))
    return path


def drop_timings(summary):
    """Return a simulation's JSON `summary` with "seconds", the one nondeterministic key, blank."""
    arms = {name: results | {"seconds": None} for name, results in summary["arms"].items()}
    return summary | {"arms": arms}
