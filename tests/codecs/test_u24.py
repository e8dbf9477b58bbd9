import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import manifold
from manifold.codecs import u24


@given(st.lists(st.integers(0, 2**24 - 1)), st.sampled_from(["little", "big"]))
def test_it_equals_pythons_own_packing_and_round_trips(ids, byteorder):
    packed = u24.encode(ids, byteorder=byteorder)
    assert packed == b"".join(token.to_bytes(3, byteorder) for token in ids)
    assert u24.decode(packed, byteorder=byteorder) == ids


def test_698_tokens_make_2094_little_endian_bytes():
    assert len(u24.encode(range(698))) == 2094
    for ids in ([1, 262143], np.uint32([1, 262143]), torch.tensor([1, 262143])):
        assert u24.encode(ids) == b"\x01\x00\x00\xff\xff\x03"


@pytest.mark.parametrize(
    "ids",
    [
        [-1],
        [2**24],
        [2**70],
        [1.0],
        [True],
        ["1"],
        [None],
        [[1], [2, 3]],
        [[1]],
        "12",
        5,
        b"ab",
        np.float32([1]),
        np.uint64([2**63]),
        np.array([True]),
    ],
    ids=repr,
)
def test_what_is_not_a_token_id_is_refused(ids):
    with pytest.raises(manifold.InvalidInput):
        u24.encode(ids)


def test_ragged_data_and_unknown_orders_are_refused():
    for arguments in ({"data": b"abcd"}, {"data": "abc"}, {"data": b"abc", "byteorder": "mixed"}):
        with pytest.raises(manifold.InvalidInput):
            u24.decode(**arguments)
