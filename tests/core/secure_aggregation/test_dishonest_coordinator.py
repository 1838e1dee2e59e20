"""A site refuses, or abstains from, every request that could isolate an input."""

from dataclasses import replace

import numpy as np
import pytest

from fedmend.errors import InvalidError
from fedmend.secure_aggregation import messages, participant, shamir
from fedmend.secure_aggregation.masks import apply_masks
from fedmend.secure_aggregation.messages import Exchange, Request
from tests.support.secure_sums import TASK_DIGEST, SecureConsortium

KEYS, SHARES, MASK, CONFIRM, UNMASK = Exchange
SITE = "site-000"


def omit_rows(consortium, table_name, indices):
    """Return the next request, with the rows `indices` of one table cleared."""
    table = consortium.state[table_name].copy()
    table[indices] = 0
    return consortium.build_request(**{table_name: table})


@pytest.mark.parametrize(("site_count", "roster_size"), [(3, 2), (6, 4), (9, 6)])
def test_roster_below_three_or_at_two_thirds_is_refused(site_count, roster_size):
    consortium = SecureConsortium(site_count).run_until(SHARES)
    with pytest.raises(InvalidError, match=f"roster has {roster_size} of {site_count} members"):
        consortium.send_request(SITE, omit_rows(consortium, "keys", slice(roster_size, None)))


def test_replaced_channel_key_or_changed_membership_fails_the_signature():
    consortium = SecureConsortium(4).run_until(SHARES)
    keys = consortium.state["keys"].copy()
    keys[1, messages.CHANNEL_KEY] ^= 1
    with pytest.raises(InvalidError, match="signature of 'site-001'"):
        consortium.send_request(SITE, consortium.build_request(keys=keys))

    smaller = replace(consortium.build_request(), members=consortium.sites[:3])
    keys = consortium.state["keys"][:3].copy()
    keys[0] = consortium.send_request(SITE, replace(smaller, exchange=KEYS))["keys"]
    with pytest.raises(InvalidError, match="signature of 'site-001'"):
        consortium.send_request(SITE, replace(smaller, tables={"keys": keys}))


def test_impersonation_of_a_known_peer_is_refused():
    consortium, impostors = SecureConsortium(3).run_until(UNMASK), SecureConsortium(3)
    keys = consortium.state["keys"].copy()
    keys[2] = impostors.run_until(SHARES).state["keys"][2]
    with pytest.raises(InvalidError, match="identity key of 'site-002' differs"):
        consortium.send_request(SITE, consortium.build_request(keys=keys))


def test_replaced_mask_key_fails_the_authentication_of_shares():
    consortium = SecureConsortium(4).run_until(SHARES)
    keys = consortium.state["keys"].copy()
    keys[1, messages.MASK_KEY] = keys[2, messages.MASK_KEY]
    own_shares = consortium.send_request(SITE, consortium.build_request(keys=keys))
    consortium.run_exchange({SITE})
    table = consortium.state["encrypted_shares"].copy()
    table[0] = own_shares["encrypted_shares"]
    with pytest.raises(InvalidError, match="shares of 'site-001' are not for this roster"):
        consortium.send_request(SITE, consortium.build_request(keys=keys, encrypted_shares=table))


@pytest.mark.parametrize(
    "change", [{"round": 1}, {"attempt": 1}, {"stage": 2}, {"study_digest": b""}]
)
@pytest.mark.parametrize("exchange", [SHARES, MASK])
def test_secrets_serve_only_the_round_that_they_were_shared_for(exchange, change):
    consortium = SecureConsortium(3).run_until(MASK)
    request = replace(consortium.build_request(), exchange=exchange, **change)
    reply = consortium.send_request(SITE, request)
    assert [name for name, values in reply.items() if values.any()] == ["keys"]


def test_input_is_masked_among_enough_sites_and_for_one_view():
    consortium = SecureConsortium(10).run_until(MASK)
    with pytest.raises(InvalidError, match=r"7 sites shared their secrets, but .* needs 8"):
        consortium.send_request(SITE, omit_rows(consortium, "encrypted_shares", [1, 2, 3]))
    consortium.send_request(SITE, consortium.build_request())
    with pytest.raises(InvalidError, match="another model or other sites"):
        consortium.send_request(SITE, omit_rows(consortium, "encrypted_shares", [1]))
    with pytest.raises(InvalidError, match="another model or other sites"):
        consortium.send_request(SITE, consortium.build_request(), b"another model")


def test_different_models_give_a_random_sum():
    consortium = SecureConsortium(3).run_until(MASK)
    request = consortium.build_request()
    replies = {
        site: consortium.send_request(site, request, TASK_DIGEST if site == SITE else b"zeros")
        for site in consortium.sites
    }
    consortium.apply_replies(request, replies)
    # The coordinator removes each self-mask in the context that its site used.
    total = np.zeros(50, np.uint32)
    for site, reply in replies.items():
        total += remove_self_mask(consortium, site, reply) - consortium.words[site]
    assert total.all()


def remove_self_mask(consortium, site, reply):
    masked, words = consortium.load_state(site).masked, reply["masked_input"].view("<u4").copy()
    apply_masks(words, masked.view_digest, [], participant._derive_secrets(masked.secret)[:1])
    return words


def test_colluder_that_copies_a_mask_key_cancels_no_mask():
    consortium = SecureConsortium(3)
    colluder_state = consortium.load_state(SITE)
    colluder_state.advertised_secret = consortium.load_state("site-002").advertised_secret
    consortium.stored_states[SITE] = colluder_state.model_dump_json()
    reply = consortium.send_request("site-001", consortium.run_until(MASK).build_request())
    assert (remove_self_mask(consortium, "site-001", reply) != consortium.words["site-001"]).all()


def test_list_of_inputs_must_reach_the_threshold():
    consortium = SecureConsortium(10).run_until(UNMASK)
    for exchange in (CONFIRM, UNMASK):
        request = replace(omit_rows(consortium, "has_input", [1, 2, 3]), exchange=exchange)
        with pytest.raises(InvalidError, match="a sum needs 8"):
            consortium.send_request(SITE, request)


def test_site_releases_one_kind_of_share_for_each_peer():
    consortium = SecureConsortium(5).run_until(UNMASK)
    with_all, without_last = consortium.build_request(), omit_rows(consortium, "has_input", [4])
    signatures = np.zeros((5, 64), np.uint8)
    for index, site in enumerate(consortium.sites[:4]):
        reply = consortium.send_request(site, replace(without_last, exchange=CONFIRM))
        signatures[index] = reply["signature"]
    confirmed = replace(without_last, tables=without_last.tables | {"signature": signatures})
    shares = []
    for site in consortium.sites[:4]:
        shares.append(consortium.send_request(site, confirmed)["released_shares"][4].tobytes())
        with pytest.raises(InvalidError, match="accepted another list"):
            consortium.send_request(site, with_all)
    _, mask_secret = participant._derive_secrets(consortium.load_state("site-004").masked.secret)
    assert shamir.combine_shares(range(4), shares) == mask_secret


def test_mask_key_is_not_released_when_sites_were_told_different_dropouts():
    consortium = SecureConsortium(10).run_until(UNMASK)
    requests = [omit_rows(consortium, "has_input", [9 if i < 7 else 1]) for i in range(10)]
    signatures = np.array(
        [
            consortium.send_request(site, replace(request, exchange=CONFIRM))["signature"]
            for site, request in zip(consortium.sites, requests, strict=True)
        ]
    )
    request = replace(requests[0], tables=requests[0].tables | {"signature": signatures})
    with pytest.raises(InvalidError, match="7 sites signed the list of inputs, but it needs 8"):
        consortium.send_request(SITE, request)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("header", np.array([9, 0]), "malformed"),
        ("header", np.zeros((2, 2)), "malformed"),
        ("members", np.array([255], np.uint8), "malformed"),
        ("members", np.frombuffer(b"a\nb", np.uint8), "3 or more distinct members"),
        ("members", np.frombuffer(b"a\nb\nb", np.uint8), "3 or more distinct members"),
        ("keys", np.zeros((3, 5), np.uint8), r"'keys' is uint8\[3, 5\]"),
    ],
)
def test_malformed_request_is_refused(name, values, message):
    arrays = SecureConsortium(3).run_until(SHARES).build_request().to_arrays()
    with pytest.raises(InvalidError, match=message):
        Request.from_arrays(b"", 1, 0, arrays | {messages.PREFIX + name: values})
