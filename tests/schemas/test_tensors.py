"""Bits in, the same bits out; and the id that they give."""

import struct

import numpy as np
import pytest
import torch
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

import manifold
from tests.support import BF16, ids, output_of, python, write_deposit

DTYPES = [BF16, np.dtype("float16"), np.dtype("float32"), np.dtype("float64")]


@st.composite
def finite_tensors(draw):
    dtype = draw(st.sampled_from(DTYPES))
    shape = draw(st.sampled_from([1, 1, 2, 5])), draw(st.sampled_from([1, 3, 16]))
    size = shape[0] * shape[1] * dtype.itemsize
    tensor = np.frombuffer(draw(st.binary(min_size=size, max_size=size)), dtype).reshape(shape)
    with np.errstate(invalid="ignore"):
        return np.where(np.isfinite(tensor), tensor, np.array(-0.0, dtype))


@settings(max_examples=120)
@given(tensor=finite_tensors())
def test_any_finite_tensor_comes_back_bit_for_bit(store, tensor):
    state = store.add(tensor, model=f"m{tensor.shape[1]}", layer=0)
    back = store.get(state.id).tensor
    assert (back.dtype, back.shape, back.tobytes()) == (
        tensor.dtype,
        tensor.shape,
        tensor.tobytes(),
    )


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_every_finite_16_bit_pattern_survives(store, dtype):
    patterns = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        finite = patterns[np.isfinite(patterns)]
    assert store.add(finite, model="m", layer=0).tensor.tobytes() == finite.tobytes()


def test_bf16_is_read_without_torch(tmp_path, inbox):
    write_deposit(inbox, "r", np.uint16([[0x3F80, 0xC020, 0x4789, 0x3080]]).view(BF16))
    script = (
        "import sys; sys.modules['torch'] = None; import manifold\n"
        "store = manifold.open(sys.argv[1]); store.ingest(sys.argv[2])\n"
        "print(store.get('r').tensor.astype('f8').tolist())"
    )
    printed = output_of(python("-c", script, tmp_path / "store", inbox))
    assert printed.strip() == str([[1.0, -2.5, 70144.0, 2.0**-30]])


def test_torch_tensors_keep_their_dtype(store):
    tensor = torch.tensor([[1.0, 70144.0], [3.0, 4.0]], requires_grad=True).bfloat16().T
    state = store.add(tensor, model="m", layer=0)
    assert (state.dtype, state.policy) == ("bfloat16", "all")
    assert state.tensor.astype(np.float32).tolist() == [[1, 3], [70144, 4]]


def test_a_hooks_tuple_is_refused_and_its_tensor_goes_back_to_torch(store):
    output = (torch.tensor([[1.5, 70144.0]], requires_grad=True).bfloat16(),)
    with pytest.raises(manifold.InvalidInput, match=r"output\[0\]"):
        store.add(output, "m", 0)
    stored = store.add(output[0], "m", 0).tensor
    assert torch.equal(torch.from_numpy(stored.view("int16")).view(torch.bfloat16), output[0])


def test_a_cosine_search_does_not_normalise_what_is_stored(store):
    query = np.float32([3, 4, 0, 0])
    state = store.add(query, model="m", layer=0)
    (hit,) = store.search(query, model="m", layer=0)
    assert np.linalg.norm(hit.state.tensor) == np.linalg.norm(query) == 5
    state.tensor[:] = 0
    assert np.linalg.norm(state.tensor) == 5


@pytest.mark.parametrize(
    ("tensor", "words"),
    [
        (np.float32([1, np.nan]), "nan at row 0, column 1"),
        (np.float16([[1, 2], [np.inf, 0]]), "inf at row 1, column 0"),
        (np.array([1, -np.inf], BF16), "-inf"),
        (np.int32([1, 2]), "int32"),
        (np.zeros((2, 2, 2), np.float32), r"\[2, 2, 2\]"),
        (np.zeros(0, np.float32), "not empty"),
        ([[1.0], [1.0, 2.0]], "dense"),
    ],
)
def test_a_bad_tensor_is_refused_with_what_was_seen(store, tensor, words):
    with pytest.raises(manifold.InvalidInput, match=words):
        store.add(tensor, model="m", layer=0)
    assert store.models() == []


def test_a_wrong_width_names_both(store):
    store.add([1, 2, 3], model="m", layer=0)
    with pytest.raises(manifold.Incompatible, match=r"2 wide.*3 wide"):
        store.add([1, 2], model="m", layer=5)


def test_zero_and_overflowing_vectors_are_kept_flagged_and_not_searched(store):
    odd = {"zero": np.float32([[1, 2], [-1, -2]]), "overflow": np.float64([[1e300, 1]])}
    usable = store.add([1, 1], model="m", layer=0)
    for flag, tensor in odd.items():
        state = store.add(tensor, model="m", layer=0)
        assert (state.flag, state.tensor.tolist()) == (flag, tensor.tolist())
        with pytest.raises(manifold.InvalidInput, match="no scores"):
            store.neighbors(state)
    hits = store.search([1, 0], model="m", layer=0, metric="dot")
    assert ([hit.state for hit in hits], hits.pool) == ([usable], 1)


def test_the_id_is_the_documented_hash(store):
    fields = [b"manifold-state-1", b"float32", b"1,2", struct.pack("<2f", 1, -2.5), b"59"]
    fields += [b"residual", b"last", b"org/m", b"req-1"]
    by_hand = xxhash.xxh3_128_hexdigest(b"".join(struct.pack("<Q", len(f)) + f for f in fields))
    state = store.add(np.float32([1, -2.5]), model="org/m", layer=59, policy="last", origin="req-1")
    assert state.id == by_hand == "ac2432289bcee0ba8644719fccad0b49"


def test_an_origin_makes_adding_repeatable(store):
    def add(**options):
        return store.add([1, 2], model="m", layer=0, **options).id

    assert add(origin="run") == add(origin="run")
    assert len({add(), add(), add(origin="run")}) == len(store) == 3


def test_add_many_keeps_order_and_equal_rows_and_is_atomic(store):
    matrix = np.float32([[1, 0], [0, 1], [1, 0]])
    added = store.add_many(matrix, model="m", layer=0, origin="batch")
    assert (
        added == ids(store.states()) == store.add_many(matrix, model="m", layer=0, origin="batch")
    )
    assert [store.get(i).tensor[0].tolist() for i in added] == matrix.tolist()
    with pytest.raises(manifold.InvalidInput, match="row 1"):
        store.add_many(np.float32([[5, 5], [np.nan, 1]]), model="m", layer=0)
    assert store.add_many(matrix[:0], model="m", layer=0) == []
    assert len(store) == 3


def test_a_refused_add_leaves_nothing(store):
    store.add([1, 2], model="m", layer=0, name="taken")
    with pytest.raises(manifold.Conflict):
        store.add([3, 4], model="m", layer=0, name="Taken")
    with pytest.raises(manifold.NotFound):
        store.add([3, 4], model="m", layer=0, parents=["nobody"])
    after = store.add([5, 6], model="m", layer=0)
    assert (len(store), after.tensor.tolist()) == (2, [[5, 6]])


def test_a_tensor_can_be_read_after_the_store_is_closed(store):
    with store:
        state = store.add([1, 2], model="m", layer=-1, site="final_norm")
    assert state.tensor.tolist() == [[1, 2]]
