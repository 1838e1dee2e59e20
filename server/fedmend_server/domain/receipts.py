"""The receipts by which a site proves a grant that a restore has lost.

A receipt is an HMAC of the grant's terms. After a top-up it also covers the study's budget, which
follows it, so that a restore cannot lose the top-up that paid for the grant.
"""

import hashlib
import hmac

from fedmend.study.ledger import Grant
from fedmend_server.domain.study import Study

_DIGEST_BYTES = hashlib.sha256().digest_size
_BUDGET_BYTES = 4


def compute_receipt(study: Study, grant: Grant) -> bytes:
    """Return the receipt of `grant` at the current budget of `study`."""
    budget = study.ledger.budget - study.overdraft
    has_top_up = budget > study.spec.budget.total
    return _sign_terms(study, grant, budget.to_bytes(_BUDGET_BYTES) if has_top_up else b"")


def verify_receipt(study: Study, grant: Grant, receipt: bytes) -> bool:
    """Return whether `receipt` proves that `study` offered the terms of `grant`."""
    return hmac.compare_digest(receipt, _sign_terms(study, grant, receipt[_DIGEST_BYTES:]))


def get_proven_budget(receipt: bytes) -> int:
    """Return the budget in a verified `receipt`, or 0 if it was issued without a top-up."""
    return int.from_bytes(receipt[_DIGEST_BYTES:])


def _sign_terms(study: Study, grant: Grant, encoded_budget: bytes) -> bytes:
    terms = f"{grant.stage}/{grant.site}/{grant.reviews}/{grant.random_slice}"
    if grant.label_quotas or grant.holdout_reviews:  # Receipts of format version 1 end before this.
        terms += f"/{grant.holdout_reviews}/{','.join(map(str, grant.label_quotas))}"
    if encoded_budget:
        terms += f"+{encoded_budget.hex()}"
    return hmac.digest(study.receipt_key.encode(), terms.encode(), "sha256") + encoded_budget
