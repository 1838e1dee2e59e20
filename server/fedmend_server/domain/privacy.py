"""A study's privacy guarantee, and the part of it that each site has spent."""

import math

from fedmend.privacy.accounting import compute_epsilon, compute_mu
from fedmend.study.spec import PrivacySpec
from fedmend_server.domain.study import Study

_FRACTION_STEP_COUNT = 100
"""A spent fraction is rounded up to this many steps, which bounds the calls to the accountant."""


def describe_guarantee(privacy: PrivacySpec) -> str:
    """Return the guarantee of `privacy` as a phrase."""
    guarantee = "no noise, so no differential privacy"
    if privacy.adds_noise:
        guarantee = f"ε = {privacy.epsilon:g}, δ = {privacy.delta:g} for each patient"
    return guarantee + ("; secure aggregation" if privacy.secure_aggregation else "")


def describe_study_guarantee(study: Study) -> str:
    """Return the guarantee of `study` as a phrase, with any spending that sites added to it."""
    is_exceeded = any(fraction > 1 for fraction in study.privacy_spent.values())
    excess = "; exceeded with sites' approval, to run the last stage again" if is_exceeded else ""
    return describe_guarantee(study.spec.privacy) + excess


def compute_spent_epsilon(study: Study, site: str | None = None) -> float | None:
    """Return an upper bound on the ε that `site` has reported as spent, or None without noise.

    If `site` is None, return the maximum over all sites. An uncached call runs the accountant for
    tens of milliseconds, so do not call this on the event loop.
    """
    privacy, spent = study.spec.privacy, study.privacy_spent
    if not privacy.adds_noise:
        return None
    fraction = max(spent.values(), default=0) if site is None else spent.get(site, 0)
    if not fraction:
        return 0.0
    if fraction <= 1:  # Above that, the result must match the figure that the site approved.
        fraction = math.ceil(fraction * _FRACTION_STEP_COUNT) / _FRACTION_STEP_COUNT
    mu = compute_mu(privacy.epsilon, privacy.delta) * math.sqrt(fraction)
    epsilon = compute_epsilon(mu, privacy.delta)
    return epsilon if fraction > 1 else min(epsilon, privacy.epsilon)


def has_noisy_metrics(study: Study) -> bool:
    """Return whether the measures of `study` come from sites' counts with privacy noise."""
    return study.spec.privacy.adds_noise and not study.spec.data.test
