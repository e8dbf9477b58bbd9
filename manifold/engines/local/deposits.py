"""A request's recording as a sigcap-v1 file, laid out as the patched vLLM does it."""

import numpy as np
import torch
from torch import Tensor

from manifold.codecs import safetensors, sigcap
from manifold.engines.local.taps import Recording, Tap
from manifold.engines.protocol import ModelCard
from manifold.schemas.tensors import as_array


def summarize(logits: Tensor) -> Tensor:
    """Entropy in nats, its exponential and the top probability, for each row of logits."""
    chances = logits.softmax(1)
    entropy = torch.special.entr(chances).sum(1)
    return torch.stack([entropy, entropy.exp(), chances.amax(1)], 1)


def encode(
    recording: Recording,
    summaries: Tensor,
    tap: Tap,
    *,
    card: ModelCard,
    request_id: str,
    created_at: float,
) -> bytes:
    """`summaries` has a row for each sampled position."""
    index = [(position, layer) for position in recording.positions for layer in tap.layers]
    content = {
        "residual": as_array(recording.rows.flatten(0, 1)),
        "residual.index": np.array(index, np.float32),
    }
    sampled = list(range(len(summaries)))
    if tap.policy in ("first", "last"):
        sampled = [position for position in recording.positions if position >= 0]
    if sampled:
        content["logit"] = as_array(summaries[sampled])
        content["logit.index"] = np.array(sampled, np.float32)[:, None]
    metadata = {
        "format": sigcap.FORMAT,
        "engine": card.engine,
        "tier": "residual_raw",
        "token_reduce": tap.policy,
        "span": tap.span,
        "layer_step": "1",
        "token_step": "1",
        "model": card.model,
        "session": "",
        "request_id": request_id,
        "num_captured_positions": str(recording.seen),
        "dtypes": ",".join(sorted({tensor.dtype.name for tensor in content.values()})),
        "truncated": "false",
        "created_at": f"{created_at:.3f}",
    }
    if -1 in tap.layers:
        metadata["manifold.layer"] = "-1"  # Without it, -1 means an unknown layer.
    return safetensors.encode(content, metadata)
