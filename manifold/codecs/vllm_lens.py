"""Replies of a server with the vllm-lens plugin: one, several, or the events of a stream.

It also reads and writes the plugin's steering vectors. Of a reply, only
`activations.residual_stream` is decoded. Hook results are cloudpickle, which runs code.
"""

import base64
import json
import math
import re
from collections.abc import Iterable, Sequence
from functools import partial
from typing import IO, Any

import numpy as np

from manifold import limits, validation
from manifold.codecs import arrays, text
from manifold.codecs.arrays import ArrayFile, LazyArray
from manifold.errors import InvalidInput, TooLarge
from manifold.schemas import tensors
from manifold.schemas.states import State
from manifold.schemas.tensors import Array

_REPLY_FIELD = re.compile(
    r'"residual_stream"\s*:\s*\{|"object"\s*:\s*"(chat\.completion|text_completion)'
    r'|"activations"\s*:\s*\{\s*"(data|dtype|shape)"'
)
_SETTINGS = ("scale", "norm_match")
_SSE_FRAMING = re.compile(r"^\ufeff?(data: ?(\[DONE\])?|:.*)", re.MULTILINE)


def looks_like(head: bytes) -> bool:
    preview = text.preview(head)
    return preview.startswith(("{", "[", "data:")) and _REPLY_FIELD.search(preview) is not None


def read(stream: IO[bytes]) -> ArrayFile:
    """Open saved replies or steering vectors, with an array for each reply or vector row."""
    if (size := arrays.size_of(stream)) > limits.FILE_BYTES:
        raise TooLarge(f"It has {size:,} bytes; the limit is {limits.FILE_BYTES:,}. Split it.")
    found: list[LazyArray] = []
    unpacked = 0
    streamed: dict[str, Any] = {}
    for line, reply in text.json_records(_SSE_FRAMING.sub("", text.decode(stream.read()))):
        if not isinstance(reply, dict):
            raise InvalidInput(f"Line {line} is not a reply, which is a JSON object. Mend it.")
        if "layer_indices" in reply:
            found += (rows := _steering_rows(reply, len(found)))
            arrays.require_no_bomb(unpacked := unpacked + 8 * len(rows) * rows[0].shape[0], size)
        elif tensor := (reply.get("activations") or {}).get("residual_stream"):
            found.append(_residual(tensor, streamed | reply, len(found)))
            unpacked += math.prod(found[-1].shape) * tensors.dtype_named(found[-1].dtype).itemsize
            arrays.require_no_bomb(unpacked, size)
            streamed = {}
        elif reply.get("object") == "chat.completion.chunk":
            streamed = {key: reply.get(key) for key in ("id", "model")}
        else:
            raise _no_activations(f"The reply on line {line}")
    if streamed or not found:
        raise _no_activations("Its last reply")
    return ArrayFile("vllm-lens", found, has_layer_subset=True)


def _no_activations(which: str) -> InvalidInput:
    return InvalidInput(
        f"{which} has no activations.residual_stream. Check that the server has the vllm-lens "
        "plugin, and that the request's vllm_xargs has output_residual_stream."
    )


def _residual(tensor: dict[str, Any], reply: dict[str, Any], number: int) -> LazyArray:
    if missing := [key for key in ("data", "dtype", "shape") if tensor.get(key) is None]:
        raise InvalidInput(f"Its residual_stream has no {missing[0]!r}. Save the reply unchanged.")
    dtype, shape = _dtype_and_shape(tensor)
    if dtype not in tensors.DTYPES or len(shape) != 3 or min(shape) < 1:
        raise InvalidInput(
            f"Its residual_stream is {validation.quoted(list(shape))} of "
            f"{validation.quoted(dtype)}, not [layers, positions, width] of floats. Save the reply "
            "unchanged."
        )
    request, model = reply.get("id"), reply.get("model")
    return LazyArray(
        "residual_stream",
        shape,
        dtype,
        arrays.cached_reader(lambda: _decode_values(tensor, dtype, shape)),
        family="residual_stream",
        axes=("layer", "position", "width"),
        numbering="block",
        model=validation.label(model, "Its model") if model else None,
        request_id=validation.label(request, "Its id") if request else None,
        sample=f"reply {number}",
        token_ids=_token_ids(reply, shape[1]),
    )


def _steering_rows(vector: dict[str, Any], first: int) -> list[LazyArray]:
    """Make an array of each row as it is written. `scale` and `norm_match` are only noted."""
    tensor, layers = vector["activations"], vector["layer_indices"]
    dtype, shape = _dtype_and_shape(tensor)
    if dtype not in tensors.DTYPES or shape[:-1] != (len(layers),) or min(shape) < 1:
        raise InvalidInput(
            f"Its steering vector is {validation.quoted(list(shape))} of "
            f"{validation.quoted(dtype)}, not a row of floats for each of its layer_indices. Save "
            "it as a .npy, and give --axes."
        )
    if first + len(layers) > limits.ARRAYS:
        raise TooLarge(f"It has over {limits.ARRAYS:,} steering vectors. Split it.")
    reader = arrays.cached_reader(lambda: _decode_values(tensor, dtype, shape))
    notes = {key: validation.quoted(value) for key, value in vector.items() if key in _SETTINGS}
    return [
        LazyArray(
            "activations",
            shape[1:],
            dtype,
            partial(lambda row, _: reader(range(row, row + 1)), row),
            family="activations",
            axes=("width",),
            layer=validation.whole_number(layer, "Each of its layer_indices", 0, limits.LAYER),
            numbering="block",
            policy="derived",
            sample=f"vector {first + row}",
            notes=notes,
        )
        for row, layer in enumerate(layers)
    ]


def _dtype_and_shape(tensor: dict[str, Any]) -> tuple[str, arrays.Shape]:
    is_bfloat16 = tensor["dtype"] == "int16" and tensor.get("original_dtype") == "torch.bfloat16"
    return "bfloat16" if is_bfloat16 else tensor["dtype"], tuple(
        map(_whole_number, tensor["shape"])
    )


def _whole_number(length: object) -> int:
    return validation.whole_number(text.int_if_whole(length), "A length in its shape", 0, 2**40)


def _decode_values(tensor: dict[str, Any], dtype: str, shape: arrays.Shape) -> Array:
    size = math.prod(shape) * tensors.dtype_named(dtype).itemsize
    if size > limits.FILE_BYTES:
        raise TooLarge(f"A reply unpacks to over {limits.FILE_BYTES:,} bytes. Ask for less.")
    data = base64.b64decode("".join(tensor["data"].split()), validate=True)
    if (compression := tensor.get("compression")) == "zstd":
        import pyarrow as pa

        data = pa.CompressedInputStream(pa.BufferReader(data), "zstd").read(size + 1)
    elif compression not in (None, "", "none"):
        raise InvalidInput(
            f"Its compression is {validation.quoted(compression)}. Use zstd or none."
        )
    if len(data) != size:
        raise InvalidInput(
            f"Its data does not fit its shape, {list(shape)}, as {dtype} with compression "
            f"{compression}. Save the reply unchanged."
        )
    return np.frombuffer(data, tensors.dtype_named(dtype)).reshape(shape)


def _token_ids(reply: dict[str, Any], positions: int) -> Array | None:
    """Return each row's token, if `return_token_ids` was set. The last one sampled has no row."""
    choices = reply.get("choices") or []
    if len(choices) != 1:
        return None
    prompt = reply.get("prompt_token_ids") or choices[0].get("prompt_token_ids") or []
    ids = [*prompt, *(choices[0].get("token_ids") or [])[:-1]]
    return np.array(list(map(_whole_number, ids))) if prompt and len(ids) == positions else None


def write(file: IO[bytes], states: Sequence[State], values: Iterable[Array], dtype: str) -> None:
    """Write the JSON for `vllm_xargs.apply_steering_vectors`, from one row for each layer."""
    vector = {
        "activations": {
            "data": base64.b64encode(b"".join(row.tobytes() for row in values)).decode(),
            "dtype": dtype,
            "shape": [len(states), states[0].width],
        },
        "layer_indices": [state.layer for state in states],
        "scale": 1.0,
        "norm_match": False,
    }
    file.write(json.dumps([vector]).encode())
