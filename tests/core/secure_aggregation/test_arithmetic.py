"""Secret sharing, thresholds, encoding and masks, against literal versions."""

import hmac
import itertools
import random

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from fedmend.secure_aggregation import encoding, groups, masks, shamir
from fedmend.secure_aggregation.encoding import FieldEncoding


def test_shares_are_values_of_the_polynomial_and_any_threshold_of_them_give_the_secret():
    rng = random.Random(0)
    elements = [shamir.reduce_to_element(rng.randbytes(48)) for _ in range(4)]
    holder_indices = [0, 2, 3, 7, 20, 31]
    shares = shamir.split_secret(elements[0], elements[1:], holder_indices)
    for index, share in zip(holder_indices, shares, strict=True):
        terms = (int.from_bytes(c) * (index + 1) ** power for power, c in enumerate(elements))
        assert int.from_bytes(share) == sum(terms) % (2**255 - 19)
    for share_count in range(1, 7):
        for subset in itertools.combinations(zip(holder_indices, shares, strict=True), share_count):
            secret = shamir.combine_shares(*zip(*subset, strict=True))
            assert (secret == elements[0]) == (share_count >= 4)


def test_groups_cover_the_members_and_differ_in_size_by_at_most_one():
    for member_count in range(3, 1100):
        slices = groups.split_into_groups(member_count)
        parts = [range(member_count)[group] for group in slices]
        assert [*itertools.chain(*parts)] == [*range(member_count)]
        assert min(member_count, 16) <= len(parts[-1]) <= len(parts[0]) <= 32
        assert {len(part) for part in parts} <= {len(parts[0]), len(parts[0]) - 1}


def test_two_sets_of_threshold_size_share_two_sites():
    assert [groups.compute_threshold(n, n) for n in (3, 4, 5, 10, 20, 32)] == [3, 3, 4, 8, 16, 26]
    for group_size in range(3, 33):
        for roster_size in range(group_size + 1):
            threshold = groups.compute_threshold(roster_size, group_size)
            assert threshold >= 3
            assert 3 * threshold > 2 * group_size
            assert 2 * threshold - roster_size >= 2
            assert (threshold <= roster_size) == (
                roster_size >= 3 and 3 * roster_size > 2 * group_size
            )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sum_of_the_largest_group_does_not_overflow(dtype):
    layout = {"a": FieldEncoding((2, 3), 2.0**-10), "b": FieldEncoding((), 4.0)}
    arrays = {"a": np.array([[np.inf, -3e38, np.nan], [1.5, -0.25, 0.0004]], dtype)}
    words = encoding.encode_arrays(layout, arrays | {"b": np.array(-7, dtype)})
    sums = encoding.decode_sum(layout, np.sum([words] * 32, 0, dtype=np.uint32))
    limit = 32 * layout["a"].max_magnitude
    assert sums["a"].tolist() == [[limit, -limit, 0], [48, -8, 0]]
    assert sums["b"].tolist() == -8 * 32


def test_step_is_the_finest_that_fits():
    for magnitude in (1e-3, 1, 12_345.6, 1e12):
        step = encoding.compute_step(magnitude)
        assert encoding.MAX_STEPS * step / 2 < magnitude <= encoding.MAX_STEPS * step


def test_mask_is_the_aes_stream_of_the_derived_key_across_chunks():
    pseudorandom_key = hmac.digest(b"fedmend secure aggregation 1", b"secret", "sha256")
    key = hmac.digest(pseudorandom_key, b"mask\0context\1", "sha256")
    encryptor = Cipher(algorithms.AES(key[:16]), modes.CTR(key[16:])).encryptor()
    stream = np.frombuffer(encryptor.update(bytes(4 * 270_001)), "<u4")
    words = np.arange(270_001, dtype="<u4")
    masks.apply_masks(words, b"context", [], [b"secret"])
    assert np.array_equal(words + stream, np.arange(270_001))
