"""Capture residuals with forward hooks.

Rows are reduced on the model's device, and leave it only when the batch ends.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from manifold import validation
from manifold.codecs import wire
from manifold.engines.torch.decoder import Cells, Hook, Step
from manifold.errors import Incompatible
from manifold.schemas import tensors


def covers(capture: wire.Capture, position: int) -> bool:
    """Return whether a capture's span includes this position."""
    return position == 0 or capture.span in ("both", "prompt" if position < 0 else "reply")


@dataclass(frozen=True, slots=True)
class HookedRows:
    """What was captured of one request."""

    rows: Tensor
    """[positions, layers, width], on the CPU."""
    positions: list[int]
    """The position of each row. A mean has the first of its span."""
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
    """Makes one capture of one batch, given the earliest position to keep of each request."""

    def __init__(self, capture: wire.Capture, starts: Sequence[int]) -> None:
        self._capture = capture
        self._starts = starts
        self._seen: list[list[int]] = [[] for _ in starts]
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
            start = self._starts[request]
            positions = [at for at in columns if at >= start and covers(self._capture, at)]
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

    def captured(self) -> Iterator[HookedRows]:
        """Yield each request's rows, in order."""
        layers, policy = self._capture.layers, self._capture.policy
        owners = torch.tensor(self._owners)
        if policy == "all":
            rows = torch.stack([torch.cat(self._traces.pop(each)).cpu() for each in layers], 1)
            for request, seen in enumerate(self._seen):
                yield HookedRows(rows[owners == request], seen)
            return
        rows = torch.stack([self._reduced[layer].cpu() for layer in layers], 1)
        norms = {layer: torch.cat(parts).cpu() for layer, parts in self._norms.items()}
        for request, (row, seen) in enumerate(zip(rows, self._seen, strict=True)):
            reduced = (row / len(seen)).float() if policy == "mean" else row
            own = {layer: each[owners == request].numpy() for layer, each in norms.items()}
            swamped = tuple(layer for layer, each in own.items() if tensors.are_sinks(each).any())
            positions = seen[-1:] if policy == "last" else seen[:1]
            yield HookedRows(reduced[None], positions, swamped)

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
