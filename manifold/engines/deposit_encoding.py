"""Encode captured rows as a sigcap-v1 deposit, laid out as the patched vLLM does it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from manifold.codecs import safetensors, sigcap, wire
from manifold.engines.protocol import ModelCard
from manifold.schemas import tensors
from manifold.schemas.tensors import Array


@dataclass(frozen=True, slots=True)
class DepositOrigin:
    """The request that rows were captured in."""

    card: ModelCard
    request_id: str
    created_at: float
    prompt_tokens: int
    sampled: int


def encode_deposit(
    captured: wire.CapturedRows,
    capture: wire.Capture,
    origin: DepositOrigin,
    *,
    summaries: Array | None = None,
    metadata: Mapping[str, str] | None = None,
) -> bytes:
    """Encode one capture of a request.

    `summaries` has a row for the logits of each sampled position. `metadata` is added to the usual.
    """
    index = [(position, layer) for position in captured.positions for layer in capture.layers]
    content = {
        "residual": captured.rows.reshape(len(index), -1),
        "residual.index": np.array(index, np.float32),
    }
    if capture.policy != "mean":
        token_ids = np.array(captured.token_ids, np.int32)
        content["manifold.token_ids"] = token_ids.repeat(len(capture.layers))
    sampled = list(range(origin.sampled))
    if capture.policy in ("first", "last"):
        sampled = [position for position in captured.positions if position >= 0]
    if summaries is not None and sampled:
        content["logit"] = summaries[sampled]
        content["logit.index"] = np.array(sampled, np.float32)[:, None]
    return safetensors.encode(content, {**_metadata(captured, capture, origin), **(metadata or {})})


def _metadata(
    captured: wire.CapturedRows, capture: wire.Capture, origin: DepositOrigin
) -> dict[str, str]:
    earlier = 0 if capture.span == "reply" else origin.prompt_tokens - 1
    later = 0 if capture.span == "prompt" else origin.sampled - 1
    seen = len(captured.positions) if capture.policy == "all" else earlier + 1 + later
    metadata = {
        "format": sigcap.FORMAT,
        "engine": origin.card.engine,
        "tier": "residual_raw",
        "token_reduce": capture.policy,
        "span": capture.span,
        "layer_step": "1",
        "token_step": "1",
        "model": origin.card.model,
        "session": "",
        "request_id": origin.request_id,
        "num_captured_positions": str(seen),
        "dtypes": ",".join(sorted({tensors.dtype_name(captured.rows.dtype), "float32"})),
        "truncated": "false",
        "created_at": f"{origin.created_at:.3f}",
    }
    is_reply_trace = (capture.policy, capture.span) == ("all", "reply")
    if is_reply_trace or capture.tail is not None:  # Its positions do not show this.
        metadata["num_prompt_tokens"] = str(origin.prompt_tokens)
    if -1 in capture.layers:
        metadata["manifold.layer"] = "-1"  # Without it, -1 means an unknown layer.
    return metadata
