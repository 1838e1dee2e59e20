"""Every field's change before noise when one patient is removed, through a whole study's tasks.

A neighbouring dataset answers the same tasks, and its other patients have the same reviews.
"""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import cycle, product

import numpy as np
import pytest
from torch import nn

from fedmend.engine.task_execution import execute_task
from fedmend.learning.private import PRIVATE_LEARNERS
from fedmend.privacy.noise import hash_task
from fedmend.selection import SELECTORS
from fedmend.site import evidence, private_tally, worklist
from fedmend.site.site_data import UNLIMITED, SiteData
from fedmend.study.label_task import UNKNOWN
from fedmend.study.ledger import Grant
from fedmend.study.tasks import Phase
from tests.support.private_studies import (
    SECRETS,
    SITES,
    RecordingNoiseSource,
    build_private_components,
    count_tally,
    run_private_study,
    select_training_rows,
)
from tests.support.studies import make_blobs

SITE = SITES[0]
LARGE_PATIENT, SINGLE_ROW_PATIENT, HELD_OUT_PATIENT = range(3)
TOLERANCE = 1 + 1e-4
"""For the rounding of float32 sums."""
MODELS = {
    "linear": {"kind": "linear"},
    "mlp": {"hidden": [8, 4]},
    "cnn": {"kind": "cnn", "hidden": [4]},
    "custom": {"kind": "custom", "name": "normalized"},
}
CUSTOM_MODELS = {
    "normalized": lambda shape, class_count: nn.Sequential(
        nn.Linear(*shape, 8), nn.LayerNorm(8), nn.Dropout(), nn.Tanh(), nn.Linear(8, class_count)
    )
}


def build_components(
    model, selector, learner, class_count, has_holdout, stages=2, task="multiclass"
):
    shape = (1, 8, 8) if model == "cnn" else (6,)
    return build_private_components(
        CUSTOM_MODELS,
        classes=list("abcdefg"[:class_count]),
        task=task,
        compression=False,  # It follows the noise, and would rename the fields.
        model=MODELS[model],
        selector=selector,
        learner=learner,
        # A torch module's gradients can be too small to reach the default clipping norm.
        options={"rounds": 5} | ({"clip_norm": 0.1} if model in ("cnn", "custom") else {}),
        data={"kind": "arrays", "shape": shape, "holdout": 0.2 * has_holdout},
        budget={"stages": stages, "reviews_per_stage": 16, "holdout_reviews": 4 * has_holdout},
    )


def make_patients(spec, large_row_count, patient_count):
    """Return two sites and their true labels. The first three patients have extreme values."""
    row_counts = np.resize([1, 1, 2, 3], 2 * patient_count)
    row_counts[:3] = large_row_count, 1, 20
    patients = np.repeat(np.arange(len(row_counts)), row_counts)
    features, true_labels = make_blobs(len(patients), spec.data.input_shape)
    true_labels %= len(spec.classes)
    labels = true_labels.copy()
    labels[::4] = (labels[::4] + 1) % len(spec.classes)
    # A patient's rows are nearly equal, so that their terms add up instead of cancelling.
    is_extreme = patients <= HELD_OUT_PATIENT
    signs = np.random.default_rng(0).choice([-1, 1], (3, *spec.data.input_shape))
    features[is_extreme] = 1e6 * signs[patients[is_extreme]]
    labels[is_extreme], true_labels[is_extreme] = 0, 1
    if spec.label_task.label_shape:
        labels, true_labels = (
            np.eye(len(spec.classes), dtype=int)[y] for y in (labels, true_labels)
        )
        labels[is_extreme], labels[30::7, 1] = 1, UNKNOWN
    features.reshape(len(features), -1)[:4, 0] = np.nan, np.inf, -np.inf, 3e38
    site_data = SiteData(
        sites=SITES,
        total_row_counts=row_counts.reshape(2, -1).sum(1),
        features=features,
        labels=labels,
        reviewed=np.zeros(len(labels), bool),
        held_out=(patients % 5 == HELD_OUT_PATIENT) & bool(spec.data.holdout),
        capacity=np.full(2, UNLIMITED),
        patients=patients,
    )
    site_data.reviewed[10] = True  # The large patient has both reviewed and unreviewed rows.
    return site_data, true_labels


def select_rows(site_data, mask, memory):
    """Return the rows of `site_data` in `mask`, with the site memory `memory`."""
    names = ("features", "labels", "reviewed", "held_out", "patients")
    return replace(
        site_data,
        total_row_counts=np.bincount(site_data.row_site_indices[mask]),
        memory=memory,
        **{name: getattr(site_data, name)[mask] for name in names},
    )


class NeighbourComparison:
    """Compares the releases of `SITE` with and without each of `removed_patients`."""

    def __init__(self, components, site_data, true_labels, removed_patients):
        self.components, self.site_data, self.true_labels = components, site_data, true_labels
        self.removed_patients = removed_patients
        self.memories = defaultdict(dict)
        self.max_ratios = defaultdict(float)
        """By field name, the largest change divided by the declared sensitivity."""
        self.squared_mus = Counter()
        """By patient, the sum over releases of (change / the noise that was added)²."""
        self.tally_changes = Counter()

    def compute_releases(self, plan, patient):
        """Return (values before noise, std) by field name, without `patient`, who may be None."""
        mask = self.site_data.patients != patient
        site_data = select_rows(self.site_data, mask, self.memories[patient])
        noise = RecordingNoiseSource(SECRETS)
        (reply,) = execute_task(self.components, site_data, plan.task, [SITE], noise)
        assert reply.arrays.keys() == plan.fields.keys()
        digest = hash_task(plan.task)
        return {
            name: noise.releases.get((SITE, digest + name.encode()), (values.astype(float), 0))
            for name, values in reply.arrays.items()
        }

    def compare_task(self, plan):
        if SITE not in plan.sites:
            return
        releases = self.compute_releases(plan, None)
        for patient in self.removed_patients:
            is_held_out = self.site_data.held_out[self.site_data.patients == patient].all()
            for name, (values, std) in self.compute_releases(plan, patient).items():
                mechanism, task = plan.fields[name].mechanism, plan.task
                change = np.linalg.norm(values - releases[name][0])
                limit = mechanism.sensitivity * (mechanism.is_holdout == is_held_out)
                assert std == releases[name][1]
                assert change <= limit * TOLERANCE, (
                    f"patient {patient} changes {name!r} by {change} in stage {task.stage}, "
                    f"{task.phase} round {task.round}; the limit is {limit}"
                )
                if change:
                    self.max_ratios[name] = max(self.max_ratios[name], change / limit)
                    self.squared_mus[patient] += (change / std) ** 2

    def compare_tally(self, grant, rows, is_random):
        site_data, plan = self.site_data, self.components.privacy_plan
        counts = count_tally(
            site_data, grant, rows, is_random, self.true_labels, plan.spec.label_task
        )
        noise = RecordingNoiseSource(SECRETS)
        private_tally.release_tally(grant, counts, plan, noise)
        ((_, std),) = noise.releases.values()
        # Any patient may be on a worklist, and a tally is cheap, so this removes each in turn.
        for patient in np.unique(site_data.patients):
            mask = site_data.patients != patient
            neighbour_counts = count_tally(
                select_rows(site_data, mask, {}),
                grant,
                (mask.cumsum() - 1)[rows[mask[rows]]],
                is_random[mask[rows]],
                self.true_labels[mask],
                plan.spec.label_task,
            )
            squared_change = np.square(counts - neighbour_counts).sum()
            self.tally_changes[patient] += squared_change
            self.squared_mus[patient] += squared_change / std**2


def check_study(components, large_row_count=300, patient_count=16):
    """Assert every sensitivity in a study, and return its NeighbourComparison."""
    site_data, true_labels = make_patients(components.spec, large_row_count, patient_count)
    removed_patients = [LARGE_PATIENT, SINGLE_ROW_PATIENT, HELD_OUT_PATIENT]
    if not components.network.is_dense:
        removed_patients = [LARGE_PATIENT, HELD_OUT_PATIENT][: 1 + site_data.held_out.any()]
    comparison = NeighbourComparison(components, site_data, true_labels, removed_patients)
    run_private_study(
        components, site_data, true_labels, comparison.compare_task, comparison.compare_tally
    )
    plan = components.privacy_plan
    # One budget covers all tallies, so a patient's changes are summed over the stages.
    assert max(comparison.tally_changes.values()) == plan.tally_mechanism.sensitivity**2
    assert max(comparison.squared_mus.values()) <= plan.mu**2
    # The patients are extreme enough to reach the bounds.
    assert comparison.max_ratios["gradient"] > 0.99
    assert comparison.max_ratios["patients"] > 0.99
    assert ("held_out_table" in comparison.max_ratios) == site_data.held_out.any()
    return comparison


@pytest.mark.parametrize(
    ("model", "learner", "has_holdout"),
    [
        (*case, has_holdout)
        for case, has_holdout in zip(product(MODELS, PRIVATE_LEARNERS), cycle([True, False]))
    ],
)
def test_sensitivity_of_every_model_and_learner(model, learner, has_holdout):
    is_cnn = model == "cnn"
    # A torch module's sketches are slow, and do not depend on the learner.
    selector = "loss" if model in ("cnn", "custom") and learner != "site-em" else "all"
    components = build_components(model, selector, learner, 3, has_holdout, 1 if is_cnn else 2)
    comparison = check_study(components, *((30, 6) if is_cnn else ()))
    if selector == "all":
        assert comparison.max_ratios["sketches"] > 0.99


@pytest.mark.parametrize("has_holdout", [False, True])
@pytest.mark.parametrize("selector", [*SELECTORS, "all"])
def test_sensitivity_of_every_selector(selector, has_holdout):
    comparison = check_study(build_components("linear", selector, "site-em", 2, has_holdout))
    if selector == "all":
        assert evidence.MEASURES.keys() <= comparison.max_ratios.keys()


@pytest.mark.parametrize(
    ("task", "model"), [("multilabel", "linear"), ("multilabel", "mlp"), ("ordinal", "linear")]
)
def test_sensitivity_of_every_task(task, model):
    comparison = check_study(build_components(model, "all", "site-em", 7, True, task=task))
    assert comparison.max_ratios["held_out_table"] > 0.99
    assert (comparison.max_ratios["label_counts"] > 0.99) == (task == "multilabel")


@pytest.mark.parametrize("weight_scale", [0, 1e3, 1e30, np.nan])
@pytest.mark.parametrize("model", ["linear", "mlp"])
def test_sensitivity_holds_for_any_weights(model, weight_scale):
    """Zero weights tie all predictions, and large ones saturate or overflow them."""
    components = build_components(model, "all", "site-em", 3, True, stages=1)
    site_data, true_labels = make_patients(components.spec, 40, 200)
    removed_patients = [LARGE_PATIENT, SINGLE_ROW_PATIENT, HELD_OUT_PATIENT]
    comparison = NeighbourComparison(components, site_data, true_labels, removed_patients)

    def compare_scaled_task(plan):
        if plan.task.phase in (Phase.TRAIN, Phase.ASSESS) and plan.task.stage == 1:
            with np.errstate(all="ignore"):
                arrays = plan.task.arrays | {"weights": plan.task.arrays["weights"] * weight_scale}
                comparison.compare_task(replace(plan, task=replace(plan.task, arrays=arrays)))

    run_private_study(components, site_data, true_labels, compare_scaled_task)
    assert "label_scores" in comparison.max_ratios


@pytest.mark.parametrize("label_quotas", [(), (7, 3)])
@pytest.mark.parametrize("random_slice", [0, 6])
def test_patient_displaces_at_most_one_other_from_a_worklist(random_slice, label_quotas):
    """The other rows keep their random keys, which are secret and independent of the patient."""
    spec = build_components("linear", "audit", "site-em", 2, False).spec
    site_data, _ = make_patients(spec, 300, 40)
    rows, rng = np.arange(len(site_data.labels)), np.random.default_rng(0)
    priority = rng.random(len(rows)) + (site_data.patients == LARGE_PATIENT)
    worklist.store_ranking(site_data, rows, priority, site_data.labels, rng.random(len(rows)))
    grant = Grant(1, SITE, 10 + random_slice, random_slice, "", label_quotas=label_quotas)
    listed = {*site_data.patients[select_training_rows(site_data, grant, spec.label_task)]}
    assert len(listed) == grant.reviews
    assert LARGE_PATIENT in listed
    for patient in range(40):
        mask = site_data.patients != patient
        memory = {key: values[mask] for key, values in site_data.memory.items()}
        neighbour = select_rows(site_data, mask, memory)
        neighbour_listed = {
            *neighbour.patients[select_training_rows(neighbour, grant, spec.label_task)]
        }
        assert listed - neighbour_listed == listed & {patient}
        assert len(neighbour_listed) == grant.reviews
