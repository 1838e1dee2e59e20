"""The falsified values that unreliable sites send, shared by the simulator and the demo.

Each is a deterministic function of the instance, the site and the stage, so every process
computes the same value.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fedmend.arrays import Array, Arrays, Bools, Ints
from fedmend.seeds import create_generator
from fedmend.site.output_filter import filter_tally
from fedmend.site.private_tally import count_first_reviews
from fedmend.site.worklist import count_changes
from fedmend.study.ledger import Grant, Tally
from fedmend.study.tasks import Phase, Replies
from fedmend_workbench.scenario.instance import ScenarioInstance
from fedmend_workbench.scenario.spec import Behaviour

EVIDENCE_PHASES = (Phase.PROBE, Phase.ASSESS)
"""The phases in which a site computes on the labels from `falsify_labels`."""
INFLATED_FIELDS = ("loss", "entropy")
CLAIMED_RANKED_ERROR_RATE = 0.8
"""The least error rate claimed for top-ranked rows: about what an honest, noisy site finds."""


def falsify_labels(instance: ScenarioInstance, site: str, stage: int, labels: Ints) -> Ints:
    """Return the `labels` of `site`, shuffled if it forges its evidence and otherwise as is."""
    behaviour = instance.scenario.unreliable.behaviour
    if site in instance.unreliable_sites and behaviour is Behaviour.FORGE:
        return create_generator(instance.seed, "forge", stage, site).permutation(labels)
    return labels


def falsify_replies(
    instance: ScenarioInstance, stage: int, replies: Replies, honest_values: Mapping[str, Array]
) -> Replies:
    """Return assessment `replies` with `falsify_assessment` applied to each unreliable site."""
    arrays = {name: replies.arrays[name].copy() for name in honest_values}
    for site_index, site in enumerate(replies.sites):
        if site in instance.unreliable_sites:
            reply = {name: values[site_index] for name, values in arrays.items()}
            falsified = falsify_assessment(instance, site, stage, reply, honest_values)
            for name, value in falsified.items():
                arrays[name][site_index] = value
    return replace(replies, arrays=replies.arrays | arrays)


def falsify_assessment(
    instance: ScenarioInstance,
    site: str,
    stage: int,
    reply: Arrays,
    honest_values: Mapping[str, Array],
) -> Arrays:
    """Return what `site` sends instead of its true assessment, `reply`.

    `honest_values` maps each of the `INFLATED_FIELDS` in `reply` to all honest sites' values, in
    any order.
    """
    behaviour = instance.scenario.unreliable.behaviour
    if site not in instance.unreliable_sites or behaviour in (Behaviour.FORGE, Behaviour.IDLE):
        return reply
    names = [name for name in INFLATED_FIELDS if name in reply]
    inflated = {}
    for name in names:
        rng = create_generator(instance.seed, "inflate", stage, site, name)
        inflated[name] = rng.choice(_select_top_quartile(honest_values[name]))
    if behaviour is Behaviour.CONSISTENT and names:
        shift = np.maximum(inflated[names[0]] - reply[names[0]], 0)
        inflated = {name: reply[name] + shift for name in names}
    return reply | {name: np.full_like(reply[name], value) for name, value in inflated.items()}


def compute_reported_tally(
    instance: ScenarioInstance, labels: Ints, row_indices: Ints, grant: Grant
) -> Tally | None:
    """Return the tally that a site reports for `grant`, or None if it is withheld."""
    changes = get_claimed_changes(instance, labels, row_indices, grant)
    classes = instance.base_study.label_task.get_review_classes(labels[row_indices])
    is_random = np.arange(len(row_indices)) < grant.random_slice
    tally = count_changes(grant, classes, changes, is_random)
    return filter_tally(len(row_indices), tally)


def count_private_tally(
    instance: ScenarioInstance, labels: Ints, row_indices: Ints, grant: Grant, is_first: Bools
) -> Ints:
    """Return the `count_first_reviews` that a site claims, over the rows that `is_first` masks."""
    changes = get_claimed_changes(instance, labels, row_indices, grant)
    is_changed = changes.any(tuple(range(1, changes.ndim)))
    classes = instance.base_study.label_task.get_review_classes(labels[row_indices])
    is_random = np.arange(len(row_indices)) < grant.random_slice
    return count_first_reviews(grant, classes[is_first], is_changed[is_first], is_random[is_first])


def get_claimed_changes(
    instance: ScenarioInstance, labels: Ints, row_indices: Ints, grant: Grant
) -> Bools:
    """Return the (rows, *label_shape) entries that a site claims to have changed for `grant`.

    A site that fixes nothing reports the errors that are really there and, unless it is idle,
    enough more to resemble the noisiest honest sites.

    Args:
        labels: The site's labels before the review.
        row_indices: The reviewed rows, as indices into `labels`.
    """
    site, behaviour = grant.site, instance.scenario.unreliable.behaviour
    fixes_nothing = site in instance.unreliable_sites and behaviour is not Behaviour.INFLATE_AND_FIX
    claimed_labels = instance.true_labels if fixes_nothing else instance.reviewed_labels
    task, claimed_labels = (
        instance.base_study.label_task,
        claimed_labels[instance.get_row_slice(site)],
    )
    changes = task.find_changes(labels[row_indices], claimed_labels[row_indices])
    is_changed = task.find_changed_rows(labels[row_indices], claimed_labels[row_indices])
    is_random = np.arange(len(row_indices)) < grant.random_slice
    if fixes_nothing and behaviour is not Behaviour.IDLE:
        error_rates = instance.compute_error_rates(instance.given_labels)
        high_rate = _select_top_quartile(error_rates[~instance.unreliable_mask]).mean()
        claimed_rates = [high_rate, max(high_rate, CLAIMED_RANKED_ERROR_RATE)]
        rng = create_generator(instance.seed, "claim", site, int(row_indices.sum()))
        for in_slice, rate in zip((is_random, ~is_random), claimed_rates, strict=True):
            false_count = max(rng.binomial(in_slice.sum(), rate) - is_changed[in_slice].sum(), 0)
            false_rows = np.flatnonzero(in_slice & ~is_changed)[:false_count]
            changes[false_rows, *np.zeros(changes.ndim - 1, int)] = True
    return changes


def _select_top_quartile(values: Array) -> Array:
    return np.sort(values, axis=None)[3 * values.size // 4 :]
