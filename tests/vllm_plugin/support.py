"""Requests of the engine protocol, written without the code of either side."""

import base64
import json
import secrets

import numpy as np

from tests.support.tiny_models import WIDTH


def noise(rows, seed=0, width=WIDTH):
    return 3 * np.random.default_rng(seed).normal(size=(rows, width)).astype(np.float32)


def mount(rows, layer=1, **settings):
    data = base64.b64encode(rows.tobytes()).decode()
    tensor = {"dtype": rows.dtype.name, "shape": list(rows.shape), "data": data}
    return {"rows": tensor, "layer": layer, **settings}


def order(captures=(), mounts=(), **changes):
    """The text that goes in `vllm_xargs`."""
    fields = {"protocol": 1, "token": secrets.token_hex(16), "captures": captures, "mounts": mounts}
    return json.dumps(fields | changes)


def rows_of(captured):
    """[positions, layers, width]"""
    tensor = captured["rows"]
    return np.frombuffer(base64.b64decode(tensor["data"]), tensor["dtype"]).reshape(tensor["shape"])
