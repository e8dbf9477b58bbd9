"""A request's recording as a sigcap-v1 file, laid out as the patched vLLM does it."""

import safetensors.torch
import torch
from torch import Tensor

from manifold.engines.local.taps import Recording, Tap
from manifold.engines.protocol import ModelCard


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
    prompt_ids: list[int],
    reply_ids: list[int],
) -> bytes:
    """`summaries` has a row for each sampled position."""
    index = [(position, layer) for position in recording.positions for layer in tap.layers]
    content = {
        "residual": recording.rows.flatten(0, 1),
        "residual.index": torch.tensor(index, dtype=torch.float32),
    }
    if tap.policy != "mean":
        read, zero = prompt_ids + reply_ids, len(prompt_ids) - 1
        tokens = [read[zero + position] for position, _ in index]
        content["manifold.token_ids"] = torch.tensor(tokens, dtype=torch.int32)
    sampled = list(range(len(summaries)))
    if tap.policy in ("first", "last"):
        sampled = [position for position in recording.positions if position >= 0]
    if sampled:
        content["logit"] = summaries[sampled]
        content["logit.index"] = torch.tensor(sampled, dtype=torch.float32)[:, None]
    dtypes = {str(dtype).removeprefix("torch.") for dtype in (recording.rows.dtype, torch.float32)}
    metadata = {
        "format": "sigcap-v1",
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
        "dtypes": ",".join(sorted(dtypes)),
        "truncated": "false",
        "created_at": f"{created_at:.3f}",
    }
    if -1 in tap.layers:
        metadata["manifold.layer"] = "-1"  # Without it, -1 means an unknown layer.
    return safetensors.torch.save(content, metadata)
