"""Capture residuals with forward hooks, and encode each request's as a sigcap deposit.

Rows are reduced on the model's device, and leave it only when the batch ends.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

import safetensors.torch
import torch
from torch import Tensor

from manifold import validation
from manifold.engines.protocol import CaptureParams, ModelCard
from manifold.engines.torch.decoder import Cells, Hook, Step
from manifold.errors import Incompatible, InvalidInput
from manifold.schemas import tensors
from manifold.schemas.literals import CapturePolicy, CaptureSpan


@dataclass(frozen=True, slots=True)
class CapturePlan:
    """Capture settings that fit the model, with every default filled in."""

    layers: tuple[int, ...]
    policy: CapturePolicy
    span: CaptureSpan

    @classmethod
    def of(cls, capture: CaptureParams, depth: int) -> Self:
        match capture.layers:
            case None:
                layers = {depth - 1}
            case "all":
                layers = set(range(depth))
            case [_, *_] as asked:
                layers = {validation.whole_number(each, "A layer", -1, depth - 1) for each in asked}
            case other:
                raise InvalidInput(
                    f"The layers to capture are 'all' or some numbers, not "
                    f"{validation.quoted(other)}."
                )
        policy = "last" if capture.policy is None else capture.policy
        return cls(
            tuple(sorted(layers)),
            validation.one_of(policy, CapturePolicy, "capture policy"),
            validation.one_of(capture.span, CaptureSpan, "span"),
        )

    def covers(self, position: int) -> bool:
        """Return whether the span includes this position."""
        return position == 0 or self.span in ("both", "prompt" if position < 0 else "reply")


@dataclass(frozen=True, slots=True)
class CapturedRows:
    """What was captured of one request."""

    rows: Tensor
    """[positions, layers, width], on the CPU."""
    positions: list[int]
    """The position of each row. A mean has the first of its span."""
    seen: int
    """How many positions the span had."""
    swamped_layers: tuple[int, ...] = ()
    """The layers whose mean includes an attention sink."""

    def warnings(self) -> list[str]:
        if not self.swamped_layers:
            return []
        return [
            f"At layer {validation.format_ranges(self.swamped_layers)} the mean includes an "
            "attention sink, which makes all such means look alike. Capture with the policy all: "
            "search and `derive reduce` average a trace without its sinks."
        ]


class CaptureHooks:
    """Captures one batch, over all its forward passes."""

    def __init__(self, capture: CapturePlan, requests: int) -> None:
        self._capture = capture
        self._seen: list[list[int]] = [[] for _ in range(requests)]
        self._traces: defaultdict[int, list[Tensor]] = defaultdict(list)
        self._norms: defaultdict[int, list[Tensor]] = defaultdict(list)
        """By layer, the norm of each row that went into a mean."""
        self._owners: list[int] = []
        """The request of each row of `_traces` or `_norms`."""
        self._reduced: dict[int, Tensor] = {}
        """By layer, a row for each request: its one position so far, or its sum."""
        self._unfired: set[int] = set()

    def hooks(self, step: Step) -> Iterator[tuple[int, Hook]]:
        """Yield the (layer, hook) pairs for one pass."""
        policy = self._capture.policy
        pairs = []
        for request, columns in step.columns.items():
            positions = list(filter(self._capture.covers, columns))
            wanted = positions
            if policy == "first":
                wanted = [] if self._seen[request] else positions[:1]
            elif policy == "last":
                wanted = positions[-1:]
            self._seen[request] += positions
            pairs += [(request, columns[position]) for position in wanted]
        if not pairs:
            return
        cells = Cells(pairs, step.device)
        if policy in ("all", "mean"):
            self._owners += cells.rows
        take = {"all": self._append, "mean": self._add}.get(policy, self._overwrite)
        for layer in self._capture.layers:
            self._unfired.add(layer)
            yield layer, partial(self._fire, take, layer, cells)

    def require_fired(self) -> None:
        """Raise if a hook did not fire in the last pass, as in a graph compiled without it."""
        if self._unfired:
            raise Incompatible(
                f"The model ran without the hook on layer {min(self._unfired)}, as one does that "
                "was compiled earlier. Give the engine the model uncompiled, with compile=True."
            )

    def captured(self) -> Iterator[CapturedRows]:
        """Yield each request's rows, in order."""
        layers, policy = self._capture.layers, self._capture.policy
        owners = torch.tensor(self._owners)
        if policy == "all":
            rows = torch.stack([torch.cat(self._traces.pop(each)).cpu() for each in layers], 1)
            for request, seen in enumerate(self._seen):
                yield CapturedRows(rows[owners == request], seen, len(seen))
            return
        rows = torch.stack([self._reduced[layer].cpu() for layer in layers], 1)
        norms = {layer: torch.cat(parts).cpu() for layer, parts in self._norms.items()}
        for request, (row, seen) in enumerate(zip(rows, self._seen, strict=True)):
            reduced = (row / len(seen)).float() if policy == "mean" else row
            own = {layer: each[owners == request].numpy() for layer, each in norms.items()}
            swamped = tuple(layer for layer, each in own.items() if tensors.are_sinks(each).any())
            positions = seen[-1:] if policy == "last" else seen[:1]
            yield CapturedRows(reduced[None], positions, len(seen), swamped)

    def _fire(
        self, take: Callable[..., Tensor], layer: int, cells: Cells, residuals: Tensor
    ) -> Tensor:
        self._unfired.discard(layer)
        return take(layer, cells, residuals)

    def _append(self, layer: int, cells: Cells, residuals: Tensor) -> Tensor:
        self._traces[layer].append(cells.copy_of(residuals))
        return residuals

    def _overwrite(self, layer: int, cells: Cells, residuals: Tensor) -> Tensor:
        if layer not in self._reduced:
            self._reduced[layer] = torch.zeros_like(residuals[:, 0])
        requests, columns = cells.index(residuals)
        self._reduced[layer][requests] = residuals[requests, columns]
        return residuals

    def _add(self, layer: int, cells: Cells, residuals: Tensor) -> Tensor:
        index = cells.index(residuals)
        rows = residuals[index]
        self._norms[layer].append(rows.float().norm(dim=1))
        # Unlike index_add, a sum over zeroed padding adds in the same order on every run.
        wanted = torch.zeros_like(residuals).index_put_(index, rows)
        widest = torch.float32 if residuals.is_mps else torch.float64
        self._reduced[layer] = wanted.sum(1, dtype=widest) + self._reduced.get(layer, 0)
        return residuals


def summarize_logits(logits: Tensor) -> Tensor:
    """Return the entropy in nats, its exponential and the top probability of each row of logits."""
    probabilities = logits.softmax(1)
    entropy = torch.special.entr(probabilities).sum(1)
    return torch.stack([entropy, entropy.exp(), probabilities.amax(1)], 1)


def encode_deposit(
    captured: CapturedRows,
    summaries: Tensor,
    capture: CapturePlan,
    *,
    card: ModelCard,
    request_id: str,
    created_at: float,
    prompt_ids: list[int],
    reply_ids: list[int],
) -> bytes:
    """Encode a request's capture as a sigcap-v1 file, laid out as the patched vLLM does it.

    `summaries` has a row for each sampled position.
    """
    index = [(position, layer) for position in captured.positions for layer in capture.layers]
    content = {
        "residual": captured.rows.flatten(0, 1),
        "residual.index": torch.tensor(index, dtype=torch.float32),
    }
    if capture.policy != "mean":
        read, zero = prompt_ids + reply_ids, len(prompt_ids) - 1
        tokens = [read[zero + position] for position, _ in index]
        content["manifold.token_ids"] = torch.tensor(tokens, dtype=torch.int32)
    sampled = list(range(len(summaries)))
    if capture.policy in ("first", "last"):
        sampled = [position for position in captured.positions if position >= 0]
    if sampled:
        content["logit"] = summaries[sampled]
        content["logit.index"] = torch.tensor(sampled, dtype=torch.float32)[:, None]
    dtypes = {str(dtype).removeprefix("torch.") for dtype in (captured.rows.dtype, torch.float32)}
    metadata = {
        "format": "sigcap-v1",
        "engine": card.engine,
        "tier": "residual_raw",
        "token_reduce": capture.policy,
        "span": capture.span,
        "layer_step": "1",
        "token_step": "1",
        "model": card.model,
        "session": "",
        "request_id": request_id,
        "num_captured_positions": str(captured.seen),
        "dtypes": ",".join(sorted(dtypes)),
        "truncated": "false",
        "created_at": f"{created_at:.3f}",
    }
    if (capture.policy, capture.span) == ("all", "reply"):  # Its positions do not show this.
        metadata["num_prompt_tokens"] = str(len(prompt_ids))
    if -1 in capture.layers:
        metadata["manifold.layer"] = "-1"  # Without it, -1 means an unknown layer.
    return safetensors.torch.save(content, metadata)
