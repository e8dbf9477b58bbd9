"""Files that share a layout are read as strictly as the first of them."""

from collections.abc import Callable

import numpy as np
import pytest
from safetensors.numpy import load, save

from manifold.codecs import safetensors, sigcap
from manifold.errors import InvalidInput, ManifoldError


def file(seed: int, note: str = "a", index: object = ((3, 1),)) -> bytes:
    residual = np.random.default_rng(seed).standard_normal((len(index), 3)).astype(np.float16)
    return save({"residual": residual, "residual.index": np.float64(index)}, {"note": note})


def outcome(decode: Callable, data: bytes) -> object:
    try:
        tensors, metadata = decode(data, 10)
    except ManifoldError as error:
        return type(error), str(error)
    return {key: (t.dtype, t.shape, t.tobytes()) for key, t in tensors.items()}, metadata


@pytest.mark.parametrize("note", ["", "a longer note", '},"residual":{', 'é "\\\n'])
def test_each_file_gives_its_own_values(note: str) -> None:
    safetensors.decode_alike(file(0), 10)
    tensors, metadata = safetensors.decode_alike(data := file(1, note), 10)
    assert metadata == {"note": note}
    assert {k: t.tolist() for k, t in tensors.items()} == {
        k: t.tolist() for k, t in load(data).items()
    }


def test_a_known_layout_lets_no_broken_file_through() -> None:
    safetensors.decode_alike(whole := file(0), 10)
    variants = [whole[:end] for end in range(len(whole))] + [whole + b"\0"]
    variants += [whole.replace(b'"a"', value) for value in (b"123", b"[1]", b"NaN")]
    variants += [
        whole[:at] + bytes([byte]) + whole[at + 1 :]
        for at in range(len(whole))
        for byte in b'\0 "1\\}\xff'
    ]
    for data in variants:
        assert outcome(safetensors.decode_alike, data) == outcome(safetensors.decode, data)


def drafts(index: list[tuple[float, float]]) -> list:
    return sigcap.drafts(sigcap.decode(file(0, index=index)), model="m", layer=None, source=None)


@pytest.mark.parametrize(
    "row", [(0.5, 1), (0, 1.5), (np.nan, 1), (0, np.inf), (2**31, 1), (-(2**31), 1), (0, -2)]
)
def test_a_bad_index_row_is_refused_alone_and_among_others(row: tuple[float, float]) -> None:
    for index in ([row], [row, (0, 2)]):
        with pytest.raises(InvalidInput, match=r"Row 0 of its residual\.index"):
            drafts(index)


def test_a_lone_index_row_gives_its_token_and_layer() -> None:
    (draft,) = drafts([(1 - 2**31, 7)])
    assert (draft.layer, draft.payload.positions.tolist()) == (7, [1 - 2**31])
