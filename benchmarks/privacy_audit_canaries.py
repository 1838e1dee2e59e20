"""A privacy audit with one training run (Steinke, Nasr and Jagielski, NeurIPS 2023).

Each canary is a synthetic patient, included by a coin toss. A site's canaries have orthogonal
features, so their gradients do not interfere. All sites draw from the same features, but half with
the opposite labels, so the model cannot fit the canaries and their gradients stay large. There are
no other patients: the adversary of the guarantee knows them, and would subtract their terms.
"""

from operator import itemgetter

import numpy as np
from privacy_audit_study import BUDGET, Step, build_site_data, run_study
from scipy.linalg import hadamard
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import binom

from fedmend.arrays import Arrays, Floats
from fedmend.learning.private.row_errors import compute_row_errors
from fedmend.privacy.accounting import compute_mu
from fedmend.seeds import create_generator
from fedmend.site import probes
from fedmend.site.site_data import SiteData
from fedmend.site.task_context import TaskContext
from fedmend.study.spec import StudySpec
from fedmend.study.tasks import Phase

SITE_COUNT = 64
CANARIES_PER_SITE = 256
GUESS_FRACTIONS = (0.02, 1.0)
"""Each test guesses this fraction of the canaries, the most certain first. The first test suits
noisy scores. Only the second can reject an ε as high as 8."""
SIGNIFICANCE = 0.05
"""Of each test, so the larger of the two bounds holds with 90% confidence."""
_EXACT_STD = 0.01
"""The error assumed of a sum that has no noise."""


def compute_epsilon_lower_bound(
    canary_count: int, guess_count: int, correct_count: int, delta: float
) -> float:
    """Return the largest ε that the guesses reject at SIGNIFICANCE (Corollary 5.4)."""

    def compute_p_value(epsilon: float) -> float:
        distribution, offsets = binom(guess_count, expit(epsilon)), np.arange(1, correct_count + 1)
        slope = (distribution.pmf(correct_count - offsets).cumsum() / offsets).max(initial=0)
        return distribution.sf(correct_count - 1) + 2 * canary_count * delta * slope

    if compute_p_value(0) >= SIGNIFICANCE:
        return 0.0
    return float(brentq(lambda epsilon: compute_p_value(epsilon) - SIGNIFICANCE, 0, 30))


def audit_canaries(epsilon: float, delta: float, seed: int) -> dict[str, float]:
    """Run one study at `epsilon`, which may be infinite, and guess which canaries it included."""
    features = hadamard(CANARIES_PER_SITE)[:, 1:].astype(np.float32)
    rng = create_generator(seed, "canaries")
    labels = np.array([[0], [1]]) ^ rng.integers(2, size=CANARIES_PER_SITE)
    is_included = rng.random((SITE_COUNT, CANARIES_PER_SITE)) < 0.5
    tables = {
        f"site-{index:03}": (features[mask], labels[index % 2, mask])
        for index, mask in enumerate(is_included)
    }
    settings = {
        "classes": ["no", "yes"],
        "data": {"kind": "arrays", "shape": features.shape[1:], "holdout": 0},
        "model": {"kind": "linear"},
        "budget": BUDGET,
        "privacy": {"epsilon": epsilon, "delta": delta},
    }
    spec = StudySpec.from_dict(settings, "the canary study")
    # With one canary at each site, the product's own sums are the canaries' separate terms.
    candidates = build_site_data(
        {
            f"canary-{index:04}": (features[[index % CANARIES_PER_SITE]], np.array([label]))
            for index, label in enumerate(labels.ravel())
        }
    )
    scores = _compute_scores(spec, build_site_data(tables), candidates, seed).ravel()
    is_included = is_included.ravel()
    is_correct = ((scores > 0) == is_included)[np.argsort(-np.abs(scores))]
    tests = []
    for fraction in GUESS_FRACTIONS:
        guess_count = round(fraction * len(scores))
        correct_count = int(is_correct[:guess_count].sum())
        bound = compute_epsilon_lower_bound(len(scores), guess_count, correct_count, delta)
        tests.append(
            {"guesses": guess_count, "correct": correct_count, "epsilon_lower_bound": bound}
        )
    result = {"canaries": len(scores)} | max(tests, key=itemgetter("epsilon_lower_bound"))
    if spec.privacy.adds_noise:
        included, excluded = scores[is_included], scores[~is_included]
        std = np.sqrt((included.var() + excluded.var()) / 2)
        result["measured_mu"] = float((included.mean() - excluded.mean()) / std)
        result["stated_mu"] = compute_mu(epsilon, delta)
    return result


def _compute_scores(
    spec: StudySpec, site_data: SiteData, candidates: SiteData, seed: int
) -> Floats:
    """Return the (sites, canaries) linear least-squares estimates of inclusion, minus 1/2.

    With noise, every field of every reply is used, but no tally, since few canaries are reviewed.
    Without noise, the first sketches suffice.
    """
    shape = (2, CANARIES_PER_SITE)
    precisions = np.tile(4 * np.eye(CANARIES_PER_SITE), (2, 1, 1))  # A coin toss has variance 1/4.
    projections = np.zeros((*shape, SITE_COUNT // 2))
    for step in run_study(spec, site_data, seed):
        task, scheme = step.task, step.components.scheme
        context = TaskContext(
            task, step.components.network, candidates, np.arange(len(candidates.sites))
        )
        if spec.privacy.adds_noise:
            sums, stds = (
                step.replies.arrays,
                scheme.get_noise_stds(task.phase, task.stage, task.round),
            )
            terms = _compute_private_terms(step, context)
        elif task.phase is Phase.PROBE:
            row_counts = step.state.groups["census"]["rows"]
            sums = {"sketches": step.replies.arrays["sketches"] * row_counts[:, None, None]}
            terms, stds = probes.compute_sketches(context), {"sketches": _EXACT_STD}
        else:
            continue
        for name, std in stds.items():
            field_terms = terms[name].reshape(*shape, -1) / std
            field_sums = sums[name].reshape(SITE_COUNT // 2, 2, -1).transpose(1, 2, 0) / std
            field_terms = field_terms.astype(np.result_type(field_terms, field_sums))
            precisions += field_terms @ field_terms.mT
            projections += field_terms @ (field_sums - field_terms.sum(1)[..., None] / 2)
        if not spec.privacy.adds_noise:
            break
    return np.linalg.solve(precisions, projections).transpose(2, 0, 1).reshape(SITE_COUNT, -1)


def _compute_private_terms(step: Step, context: TaskContext) -> Arrays:
    """Return each candidate's term in every field of `step`."""
    if "gradient" not in step.replies.arrays:
        return step.components.scheme.compute_reply(context)
    # The product would loop over the candidates, which takes ten times as long.
    arrays, rows = step.task.arrays, context.row_indices
    inputs = np.pad(context.inputs[rows], ((0, 0), (0, 1)), constant_values=1)
    errors, _ = compute_row_errors(context, inputs @ arrays["weights"].reshape(-1, 2), rows)
    norms = np.linalg.norm(inputs, axis=1) * np.linalg.norm(errors, axis=1)
    errors /= np.maximum(norms, arrays["clip_norm"])[:, None]
    return {"gradient": np.stack([inputs * errors[:, [0]], inputs * errors[:, [1]]], 2)}
