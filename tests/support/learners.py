"""Training runs that are small enough to repeat for every learner."""

from dataclasses import replace

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from fedmend.engine.components import StudyComponents
from fedmend.engine.state_machine import Engine
from fedmend.learning import LEARNERS
from fedmend.learning.aggregate import Updates
from fedmend.learning.known_matrix import KnownMatrix
from fedmend.site.task_context import TaskContext
from fedmend.study.tasks import Phase, Replies
from tests.support.studies import CLASS_COUNT, make_site_data, make_study, run_engine

LEARNER_NAMES = [*LEARNERS, "known-matrix"]


def make_engine(learner_name, options=(), shape=(6,), **changes):
    """Return an engine that only trains. The default 8 rounds reach every phase of any learner."""
    step_count = 1 if learner_name == "fedsgd" else 2
    options = {"rounds": 8, "max_local_steps": step_count, **dict(options)}
    if learner_name == "known-matrix":
        identity = np.eye(len(changes.get("classes", "abc")))
        options.setdefault("matrix", (0.7 * identity + 0.3 * np.roll(identity, 1, 1)).tolist())
    changes = {"selector": "random", "budget": {"stages": 0}, **changes}
    spec = make_study(shape, learner=learner_name, options=options, **changes)
    return Engine(StudyComponents.from_spec(spec, learners={"known-matrix": KnownMatrix}), 7)


def make_noisy_sites(row_counts, error_rates=0.3, shape=(6,)):
    """Return site data whose wrong labels are flipped to the next class, and the true labels."""
    site_data = make_site_data(row_counts, shape)
    true_labels = site_data.labels
    row_error_rates = np.repeat(np.broadcast_to(error_rates, len(row_counts)), row_counts)
    is_wrong = np.random.default_rng(5).random(len(true_labels)) < row_error_rates
    return replace(site_data, labels=(true_labels + is_wrong) % CLASS_COUNT), true_labels


def make_gaussian_sites(row_counts, prevalence, feature_count, separation):
    """Return site data with correct labels, and the features and labels of 4,000 test rows.

    The classes are unit Gaussians whose means lie about `separation` from the origin.
    """
    rng, row_count = np.random.default_rng(0), sum(row_counts)
    means = rng.normal(size=(len(prevalence), feature_count)) * separation / feature_count**0.5
    labels = rng.choice(len(prevalence), row_count + 4_000, p=prevalence)
    features = (means[labels] + rng.normal(size=(len(labels), feature_count))).astype(np.float32)
    site_data = make_site_data(row_counts, (feature_count,))
    site_data = replace(site_data, features=features[:row_count], labels=labels[:row_count])
    return site_data, features[row_count:], labels[row_count:]


def compute_calibration_slope(probabilities, labels):
    """Return the factor on the logits that fits `labels` best. Below 1 means overconfidence."""
    logits, row_indices = np.log(probabilities.clip(1e-12), dtype=float), np.arange(len(labels))

    def compute_loss(slope):
        return -log_softmax(slope * logits, 1)[row_indices, labels].mean()

    return minimize_scalar(compute_loss, bounds=(0, 10), method="bounded").x


def iterate_rounds(engine, site_data, state=None):
    """Yield (plan, replies, resulting state) for each training round."""
    for plan, replies, result in run_engine(engine, site_data, state):
        if plan and plan.task.phase is Phase.TRAIN:
            yield plan, replies, result.state


def run_training(engine, site_data, state=None):
    """Return the state after the last training round."""
    return list(iterate_rounds(engine, site_data, state))[-1][2]


def compute_accuracy(engine, state, features, true_labels):
    probabilities = engine.export_model(state).predict_probabilities(features)
    return (probabilities.argmax(1) == true_labels).mean()


def make_context(engine, site_data, round_index=0):
    """Train through round `round_index`, and return a context of all sites for its task."""
    tasks = (plan.task for plan, _, _ in iterate_rounds(engine, site_data))
    task = next(task for task in tasks if task.round == round_index)
    return TaskContext(task, engine.components.network, site_data, np.arange(len(site_data.sites)))


def make_updates(row_counts, **fields):
    """Return `Updates` with one block per site, from (sites, ...) `fields`."""
    sites = [f"site-{index}" for index in range(len(row_counts))]
    blocks = [
        Replies((site,), {name: np.asarray(values)[[index]] for name, values in fields.items()})
        for index, site in enumerate(sites)
    ]
    return Updates(blocks, sites, np.array(row_counts))
