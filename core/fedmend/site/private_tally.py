"""A grant's tally in a private study."""

import numpy as np

from fedmend.arrays import Bools, Ints
from fedmend.privacy.noise import NoiseSource
from fedmend.privacy.plan import PrivacyPlan
from fedmend.study.ledger import Grant, Tally


def find_first_reviews(patients: Ints, earlier_patients: Ints) -> Bools:
    """Mask the first row of each of `patients` who is not among `earlier_patients`.

    `patients` run over a worklist in order, and `earlier_patients` over the study's earlier
    worklists. Only these rows are tallied, so a patient changes one count in the whole study.
    """
    is_first = np.zeros(len(patients), bool)
    is_first[np.unique(patients, return_index=True)[1]] = True
    return is_first & ~np.isin(patients, earlier_patients)


def count_first_reviews(grant: Grant, labels: Ints, is_changed: Bools, is_random: Bools) -> Ints:
    """Count rows in a (strata, 2, 2) table: by label, by `is_random` and by `is_changed`.

    The arrays run over the rows that `find_first_reviews` selects, and `labels` are those before
    the review. There is one stratum unless `grant` is split by label.
    """
    counts = np.zeros((len(grant.label_quotas) or 1, 2, 2), np.int64)
    np.add.at(counts, (labels % len(counts), is_random.astype(int), is_changed.astype(int)), 1)
    return counts


def release_tally(grant: Grant, counts: Ints, plan: PrivacyPlan, noise: NoiseSource) -> Tally:
    """Return the tally of the closed `grant`, from the `counts` of `count_first_reviews`.

    `Tally.changed` is only the noisy counts' total, rounded into the possible range for display.
    """
    purpose = f"tally/{grant.stage}".encode()
    noisy = noise.add_noise(grant.site, purpose, counts, plan.get_noise_std(plan.tally_mechanism))
    changed = int(
        np.clip(noisy[..., 1].sum().round(), 0, max(grant.reviewed - grant.holdout_reviews, 0))
    )
    return Tally(changed, noisy_counts=tuple(noisy.ravel().tolist()))
