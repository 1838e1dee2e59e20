"""An honest coordinator gets the exact sum, whichever sites drop out, restart or repeat."""

import random

import numpy as np
import pytest

from fedmend.secure_aggregation.identity import compute_fingerprint
from fedmend.secure_aggregation.messages import Exchange
from fedmend.secure_aggregation.participant import Release
from tests.support.secure_sums import SecureConsortium

KEYS, SHARES, MASK, CONFIRM, UNMASK = Exchange


def test_rounds_after_the_first_take_two_exchanges_and_use_new_masks():
    consortium, masked_inputs = SecureConsortium(3), set()
    for _ in range(3):
        request = consortium.run_until(MASK).build_request()
        masked_input = consortium.send_request("site-000", request)["masked_input"]
        assert (masked_input.view("<u4") != consortium.words["site-000"]).mean() > 0.9
        masked_inputs.add(masked_input.tobytes())
        assert consortium.finish_round()[0].sites == consortium.sites
    assert consortium.exchanges == [KEYS, SHARES, *[MASK, UNMASK] * 3]
    assert len(masked_inputs) == 3
    assert {*consortium.releases["site-000"]} == {Release(threshold=3, repeat_index=0)}


@pytest.mark.parametrize("exchange", [KEYS, SHARES, MASK, UNMASK])
def test_dropouts_in_any_exchange_need_no_new_attempt_and_return_later(exchange):
    consortium = SecureConsortium(10).run_until(exchange)
    dropouts = {"site-000", "site-006"}
    (group_sum,) = consortium.finish_round(dropouts)
    assert {*consortium.sites} - {*group_sum.sites} == (set() if exchange is UNMASK else dropouts)
    assert (CONFIRM in consortium.exchanges) == (exchange is MASK)
    consortium.finish_round()
    assert consortium.finish_round()[0].sites == consortium.sites
    assert consortium.build_request().attempt == 0


def test_site_that_misses_only_the_confirmation_stays_in_the_sum():
    consortium = SecureConsortium(10).run_until(MASK)
    consortium.run_exchange({"site-004"})
    consortium.run_exchange({"site-004", "site-005"})
    (group_sum,) = consortium.finish_round({"site-004", "site-009"})
    assert len(group_sum.sites) == 9


@pytest.mark.parametrize("exchange", [SHARES, MASK, CONFIRM, UNMASK])
def test_too_many_dropouts_start_an_attempt_whose_input_is_marked_as_a_repeat(exchange):
    consortium = SecureConsortium(10).run_until(MASK if exchange is CONFIRM else exchange)
    if exchange is CONFIRM:
        consortium.run_exchange({"site-001"})
    (group_sum,) = consortium.finish_round({"site-001", "site-002", "site-003"})
    assert (len(group_sum.sites), group_sum.threshold) == (7, 7)
    assert consortium.build_request().attempt == 1
    expected = [Release(7, 0)] if exchange is SHARES else [Release(8, 0), Release(7, 1)]
    assert consortium.releases["site-000"] == expected


def test_large_consortium_sums_each_group_and_omits_one_that_fails():
    consortium = SecureConsortium(35)
    assert [len(group_sum.sites) for group_sum in consortium.finish_round()] == [18, 17]
    (group_sum,) = consortium.finish_round({*consortium.sites[:4], "site-030"})
    assert group_sum.sites == (*consortium.sites[18:30], *consortium.sites[31:])


def test_site_whose_input_changed_abstains_from_a_repeated_request():
    consortium = SecureConsortium(5).run_until(MASK)
    consortium.send_request("site-002", consortium.build_request())
    consortium.words["site-002"][0] += 1
    assert not consortium.send_request("site-002", consortium.build_request())["masked_input"].any()
    assert "site-002" not in consortium.finish_round()[0].sites


@pytest.mark.parametrize("seed", range(4))
def test_random_faults_never_change_a_sum_or_a_repeated_reply(seed):
    rng, consortium = random.Random(seed), SecureConsortium(4 + seed)
    for _ in range(40):
        request, replies = consortium.build_request(), {}
        for site in consortium.sites:
            fault = rng.choices(["none", "absent", "lost", "restored"], [30, 1, 1, 1])[0]
            if fault == "restored":
                (state := consortium.load_state(site)).discard_rounds()
                consortium.stored_states[site] = state.model_dump_json()
            if fault != "absent":
                first, second = (consortium.send_request(site, request) for _ in range(2))
                assert all(np.array_equal(first[name], second[name]) for name in first)
                replies |= {} if fault == "lost" else {site: first}
        for group_sum in consortium.apply_replies(request, replies):
            inputs = [consortium.words[site] for site in group_sum.sites]
            assert np.array_equal(group_sum.words, np.sum(inputs, 0, dtype=np.uint32))
    assert consortium.round_index >= 5


def test_fingerprint_is_equal_within_a_group_and_depends_on_every_key():
    consortium = SecureConsortium(4).run_until(MASK)
    states = [consortium.load_state(site) for site in consortium.sites]
    (fingerprint,) = {compute_fingerprint(state.members, state.pinned_keys) for state in states}
    for site in consortium.sites:
        keys = states[0].pinned_keys | {site: bytes(32)}
        assert compute_fingerprint(consortium.sites, keys) != fingerprint
