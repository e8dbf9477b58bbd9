"""Writers and oracles that share no code with the package."""

import json
import os
import struct
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import ml_dtypes
import numpy as np

from manifold.api.middleware.guards import ApiKeys
from manifold.api.middleware.listener import listen, url_of, uvicorn_server
from manifold.api.server.app import create_app

ROOT = Path(__file__).parents[2]
BF16 = np.dtype(ml_dtypes.bfloat16)
SAFETENSORS_DTYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32", "float64": "F64"}


def safetensors_bytes(tensors, metadata):
    header, data = {"__metadata__": metadata}, b""
    for name, tensor in tensors.items():
        header[name] = {
            "dtype": SAFETENSORS_DTYPES[tensor.dtype.name],
            "shape": list(tensor.shape),
            "data_offsets": [len(data), len(data) + tensor.nbytes],
        }
        data += tensor.tobytes()
    encoded = json.dumps(header).encode()
    return struct.pack("<Q", len(encoded)) + encoded + data


def write_deposit(folder, request, rows=None, layers=(3,), file_name=None, **metadata):
    """A deposit with a row for each of `layers`. The engine's suffix is added to `request`."""
    if rows is None:
        rows = np.random.default_rng(list(request.encode())).normal(size=(len(layers), 8))
        rows = rows.astype(BF16)
    request_id = f"{request}-0123abcd" if request else ""
    metadata = {
        "format": "sigcap-v1",
        "tier": "residual_raw",
        "token_reduce": "last",
        "model": "org/m",
        "session": "",
        "request_id": request_id,
        "created_at": "1788032751.261",
        **metadata,
    }
    tensors = {"residual": rows, "residual.index": np.float32([[0, layer] for layer in layers])}
    path = Path(folder, file_name or f"20260829T194551.261-{request_id}.safetensors")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(safetensors_bytes(tensors, metadata))
    return path


def chat(conversation, *requests, **first_turn):
    """A prompt and a reply for each request id."""
    turns = []
    for request in requests:
        turns.append({"conversation": conversation, "speaker": "user", "text": "Go on."})
        reply = {"speaker": "assistant", "text": f"Reply {len(turns)}.", "request_id": request}
        turns.append({"conversation": conversation, **reply})
    turns[0].update(first_turn)
    return turns


def write_transcript(path, turns):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(turn) + "\n" for turn in turns))
    return path


def write_aliases(path, aliases):
    path.write_text(json.dumps({"aliases": {name: Path(f).name for name, f in aliases.items()}}))
    return path


def brute_force(vectors, ids, query, metric="cosine", k=10, keep=None):
    """[(id, score)] by the definitions, in float64, a row at a time."""
    rows = np.asarray(vectors).astype(np.float32).astype(np.float64)
    query = np.asarray(query, np.float64)
    if metric == "standardized":
        mean, deviation = rows.mean(axis=0), rows.std(axis=0)
        deviation[deviation == 0] = np.inf
        rows, query = (rows - mean) / deviation, (query - mean) / deviation
    scores = (rows * query).sum(axis=1)
    if metric != "dot":
        scores /= np.sqrt((rows * rows).sum(axis=1)) * np.sqrt((query * query).sum())
    kept = range(len(ids)) if keep is None else np.flatnonzero(keep)
    return [(ids[row], scores[row]) for row in sorted(kept, key=lambda r: (-scores[r], ids[r]))[:k]]


def assert_ranks(hits, expected):
    assert [hit.state.id for hit in hits] == [state_id for state_id, _ in expected]
    scores = [score for _, score in expected]
    scale = max(map(abs, scores), default=0)
    np.testing.assert_allclose([hit.score for hit in hits], scores, rtol=1e-9, atol=1e-12 * scale)


def ids(states):
    return [state.id for state in states]


def requests(states):
    return [state.request_id.removesuffix("-0123abcd") for state in states]


def until(condition):
    """Return a condition's first true value. The deadline only keeps a failure from hanging."""
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.01)
    return value


def serving(store, keys=None):
    return serving_app(create_app(store, keys or ApiKeys()))


@contextmanager
def serving_app(app):
    """A real server on a free loopback port. Yields its URL."""
    with listen("127.0.0.1", 0, ApiKeys()) as listener:
        service = uvicorn_server(app)
        thread = threading.Thread(target=service.run, args=([listener],))
        thread.start()
        try:
            yield url_of(listener)
        finally:
            service.should_exit = True
            thread.join()


def python(*arguments, **options):
    """Start another process of this Python, with text pipes."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    command = [sys.executable, *map(os.fspath, arguments)]
    return subprocess.Popen(command, text=True, **{**pipes, **options})


@contextmanager
def server_process(*arguments, **options):
    """Run a `manifold` command that serves, on a free port. Yields the process and its URL."""
    with python("-m", "manifold", *arguments, "--port", "0", **options) as process:
        try:
            yield process, process.stdout.readline().split(" at ")[1].split()[0]
        finally:
            process.kill()


def output_of(process):
    out, err = process.communicate(timeout=300)
    assert process.returncode == 0, (out, err)
    return out


def dialogue(conversation, *texts, **first_turn):
    """User and assistant in turn. The replies' request ids are `<conversation>1`, `2` and so on."""
    turns = [
        {"conversation": conversation, "speaker": "user", "text": text}
        | ({"speaker": "assistant", "request_id": f"{conversation}{n // 2 + 1}"} if n % 2 else {})
        for n, text in enumerate(texts)
    ]
    turns[0].update(first_turn)
    return turns
