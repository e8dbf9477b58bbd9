import base64
import json
from collections.abc import Iterable, Sequence
from typing import BinaryIO

from manifold.schemas.states import State
from manifold.schemas.tensors import Array


def write(file: BinaryIO, states: Sequence[State], values: Iterable[Array], dtype: str) -> None:
    """The text of `vllm_xargs.apply_steering_vectors`, from one row for each layer."""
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
