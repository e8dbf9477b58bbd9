"""Files as other tools write them, by those tools' own writers where they are at hand."""

import base64
import io
import json
import re
import shlex
import tempfile
from pathlib import Path

import gguf
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy

from tests.support import BF16

MESSAGES = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}]
SHAREGPT = [{"from": "human", "value": "Hi."}, {"from": "gpt", "value": "Hello."}]
DIALOGUES = [
    json.dumps(document).encode()
    for document in (MESSAGES, {"messages": MESSAGES}, [{"id": "a", "conversations": SHAREGPT}])
]


def values(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def written(write, *arguments, **named):
    buffer = io.BytesIO()
    write(buffer, *arguments, **named)
    return buffer.getvalue()


def pt(value, **options):
    import torch

    return written(lambda file: torch.save(value, file, **options))


def vllm(states, token_ids):
    return safetensors.numpy.save({"hidden_states": states, "token_ids": np.int64(token_ids)})


def lens(states, **reply):
    tensor = {
        "data": base64.b64encode(pa.compress(states.tobytes(), "zstd", asbytes=True)).decode(),
        "dtype": "int16" if states.dtype == BF16 else states.dtype.name,
        "original_dtype": f"torch.{states.dtype.name}",
        "shape": list(states.shape),
        "compression": "zstd",
    }
    usual = {"id": "cmpl-0123456789abcdef", "object": "text_completion", "model": "org/m"}
    return json.dumps({**usual, **reply, "activations": {"residual_stream": tensor}}).encode()


def control_vector(directions, architecture="controlvector", **keys):
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(path := Path(folder, "v"), architecture)
        writer.add_array("tags", ["a", "b"])
        for key, text in keys.items():
            writer.add_string(f"manifold.{key}", text)
        for layer, direction in directions.items():
            writer.add_tensor(f"direction.{layer}", direction)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path.read_bytes()


def table(kind, vectors, **columns):
    if isinstance(vectors, np.ndarray):
        vectors = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    whole = pa.table({**columns, "vector": vectors})
    if kind == "parquet":
        return written(lambda file: pq.write_table(whole, file, row_group_size=300))
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd" if kind == "zstd" else None)
    new = pa.ipc.new_stream if kind == "stream" else pa.ipc.new_file
    with new(sink, whole.schema, options=options) as writer:
        writer.write_table(whole, max_chunksize=300)
    return sink.getvalue().to_pybytes()


def offered(refusal):
    """The arguments of the command that a refusal ends with."""
    command = re.search(r"and run: `manifold (ingest .*)`$", refusal, re.DOTALL)
    return command and shlex.split(command[1])


def answered(words, refusal):
    """The command with some answer for each placeholder, whether true or not."""
    rank = re.search(r"what its (\d+) axes", refusal)
    key = re.search(r"placeholder for '([^']*)'", refusal)
    layers = re.search(r"which ([\d,]+) layers", refusal)
    answers = {"MODEL": "m", "LAYER": "0", "NUMBERING": "block", "BLOCKS": "99", "MASK": "none"}
    answers["AXES"] = rank and "sample," * (int(rank[1]) - 1) + "width"
    answers["KEY"] = key[1] if key else "*"
    answers["LAYERS"] = layers and f"0-{int(layers[1].replace(',', '')) - 1}"
    return [answers.get(word) or word for word in words]


def seeds():
    import torch

    cube, mask = values(2, 3, 4), np.ones((2, 3), np.int64)
    tensor = torch.from_numpy(cube)
    return {
        "npy": [written(np.save, cube), written(np.save, np.asfortranarray(cube[0]))],
        "npz": [
            written(np.savez, layer_1=cube, layer_2=cube, attention_mask=mask, model="m"),
            written(np.savez_compressed, states=cube, layers=[3, 4]),
        ],
        "pt": [pt((tensor, tensor)), pt({"blocks.0.hook_resid_post": tensor, "model": "m"})],
        "gguf": [control_vector({1: cube[0, 0], 2: cube[0, 1]})],
        "vllm": [vllm(cube, [5, 6])],
        "vllm-lens": [lens(cube.astype(BF16))],
        "parquet": [table("parquet", cube[0]), table("parquet", cube[0], layer=[1, 2, 2])],
        "arrow": [table("file", cube[0]), table("stream", cube[0].tolist())],
    }
