"""Carry out plans in a worker, with forward hooks on the model's blocks.

A block sees one [tokens, width] tensor for the whole batch, perhaps with padding rows at its end.
Hooks are on only for a step that needs them, and a step without captures never waits for the
device. Nothing here may raise during a step, since that would end the server.
"""

import inspect
import logging
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from manifold_vllm.plan import Plan, Report
from manifold_vllm.sequences import CaptureState, MountState, SequenceState

logger = logging.getLogger("vllm.plugins.manifold")


class Scheduled(NamedTuple):
    """One sequence's part of a step."""

    request_id: str
    row: int
    """Its first row in the batch."""
    indices: range


@dataclass
class _LayerWork:
    """What to do at one layer in one step."""

    sequences: set[SequenceState] = field(default_factory=set)
    writes: list[tuple[MountState, list[int], list[int], Tensor]] = field(default_factory=list)
    """Each mount, with its indices, their rows in the batch, and the values."""
    reads: list[int] = field(default_factory=list)
    """The batch's rows to copy out."""
    copied: Tensor | None = None
    problem: str | None = "its hook did not fire"


class _PendingRead(NamedTuple):
    capture: CaptureState
    indices: list[int]
    sources: list[tuple[_LayerWork, int]]
    """For each layer, where the rows start among those that were copied out."""


class Hooks:
    """All that the plugin does in one worker.

    Layer -1 is what enters the first block. For the start-up check, the layer after the last block
    is what the model returns.

    Args:
        model: What the runner calls.
        blocks: Its decoder's blocks.
        dtype: The residual stream's.
        width: The residual stream's.
        captures: Whether to keep rows. With tensor parallelism all workers write, and one reads.
        upload: Copies a tensor to a device without waiting for it.
    """

    def __init__(
        self,
        model: nn.Module,
        blocks: nn.ModuleList,
        dtype: torch.dtype,
        width: int,
        *,
        captures: bool,
        upload: Callable[[Tensor, torch.device], Tensor],
    ) -> None:
        self._modules = [*blocks, model]
        self._first_block = inspect.signature(blocks[0].forward)
        self._new_sequence = partial(SequenceState, dtype=dtype, width=width, captures=captures)
        self._dtype, self._width, self._upload = dtype, width, upload
        self.sequences: dict[str, SequenceState] = {}
        """By vLLM's request id."""
        self._request_ids: dict[str, dict[int, str]] = {}
        """By a plan's key and the sequence's number."""
        self._released: deque[str] = deque(maxlen=4096)
        """Recent keys. A request can be scheduled anew before the engine has heard of its end."""
        self._work: defaultdict[int, _LayerWork] = defaultdict(_LayerWork)
        self._handles: list[RemovableHandle] = []
        self._pending: list[_PendingRead] = []
        self._device = torch.device("cpu")
        self._batch_rows = 0

    def admit(self, request_id: str, given: object) -> None:
        """Take on a request's plan. One that comes back from preemption keeps what it has."""
        if request_id in self.sequences:
            return
        try:
            plan = Plan.model_validate(given)
            number = int(request_id.partition("_")[0]) if plan.sequences > 1 else 0
            if plan.key not in self._released:
                self.sequences[request_id] = self._new_sequence(plan)
                self._request_ids.setdefault(plan.key, {})[number] = request_id
        except Exception as error:
            logger.error("The plan of %s cannot be read: %s", request_id, type(error).__name__)

    def begin_step(self, batch: Iterable[Scheduled]) -> None:
        """Put on the hooks for one forward pass."""
        self._store_pending()
        for request_id, row, indices in batch:
            self._batch_rows = row + len(indices)
            if sequence := self.sequences.get(request_id):
                self._add_work(sequence, indices, row - indices.start)
        for layer, work in self._work.items():
            if layer < 0:
                register = partial(self._modules[0].register_forward_pre_hook, with_kwargs=True)
                self._handles.append(register(partial(self._before_first_block, work)))
            else:
                hook = partial(self._after_block, work, layer == len(self._modules) - 1)
                self._handles.append(self._modules[layer].register_forward_hook(hook))

    def end_step(self) -> None:
        """Take the hooks off, and fail each sequence for which one has not done its work."""
        while self._handles:
            self._handles.pop().remove()
        while self._work:
            layer, work = self._work.popitem()
            for sequence in work.sequences if work.problem else ():
                sequence.failure = f"at layer {layer}, {work.problem}"

    def finish(self, key: str, computed: list[int]) -> list[dict[str, Any]]:
        """Report on a plan's sequences, each of so many tokens, and forget them."""
        self._store_pending()
        found = self._forget(key)
        unseen = Report(failure="the worker never saw the request")
        reports = [found[n].report(c) if n in found else unseen for n, c in enumerate(computed)]
        return [report.model_dump() for report in reports]

    def release(self, key: str) -> None:
        """Forget a plan's sequences."""
        self._store_pending()
        self._forget(key)

    def held(self) -> int:
        """Count the sequences that are held."""
        return len(self.sequences)

    def _forget(self, key: str) -> Mapping[int, SequenceState]:
        self._released.append(key)
        return {n: self.sequences.pop(id_) for n, id_ in self._request_ids.pop(key, {}).items()}

    def _add_work(self, sequence: SequenceState, step: range, shift: int) -> None:
        """Note a sequence's writes and reads. An index plus `shift` is its row in the batch."""
        for mount in sequence.mounts:
            indices, values = mount.within(step)
            if indices:
                work = self._work[mount.layer]
                work.sequences.add(sequence)
                work.writes.append((mount, indices, [i + shift for i in indices], values))
        for capture in sequence.captures:
            if indices := capture.within(step):
                rows, sources = [i + shift for i in indices], []
                for layer in capture.layers:
                    work = self._work[layer]
                    work.sequences.add(sequence)
                    sources.append((work, len(work.reads)))
                    work.reads += rows
                self._pending.append(_PendingRead(capture, indices, sources))

    def _before_first_block(self, work: _LayerWork, _: nn.Module, args: Any, kwargs: Any) -> None:
        given = self._first_block.bind_partial(*args, **kwargs).arguments
        self._visit(work, [given.get("hidden_states"), given.get("residual")])

    def _after_block(
        self, work: _LayerWork, is_model: bool, _: nn.Module, args: Any, output: Any
    ) -> None:
        parts = list(output) if isinstance(output, tuple) else [output]
        self._visit(work, parts[:1] if is_model else parts)

    def _visit(self, work: _LayerWork, parts: list[Any]) -> None:
        """Write and then read a stream, which is the sum of `parts`.

        Most blocks leave their last addition to the next block's norm, and so return two parts.
        """
        try:
            parts = [_without_batch_axis(part) for part in parts if part is not None]
            if not 0 < len(parts) <= 2 or not all(map(self._is_stream, parts)):
                work.problem = "the block does not hand on the residual stream"
                return
            self._device = parts[0].device
            for mount, indices, rows, values in work.writes:
                self._write(parts, rows, values, replaces=mount.mode == "replace")
                mount.written.update(indices)
            if work.reads:
                index = self._upload(torch.tensor(work.reads), self._device)
                first, *others = (part.index_select(0, index) for part in parts)
                work.copied = sum(others, first).to("cpu", self._dtype, non_blocking=True)
            work.problem = None
        except Exception as error:
            logger.exception("A hook failed.")
            work.problem = f"its hook raised {type(error).__name__}"

    def _is_stream(self, part: object) -> bool:
        if not isinstance(part, Tensor):
            return False
        return part.shape[1:] == (self._width,) and len(part) >= self._batch_rows

    def _write(self, parts: list[Tensor], rows: list[int], values: Tensor, replaces: bool) -> None:
        *others, residual = parts
        index = self._upload(torch.tensor(rows), self._device)
        values = self._upload(values, self._device).to(residual.dtype).expand(len(rows), -1)
        if replaces:
            residual.index_copy_(0, index, values)
            for part in others:
                part.index_fill_(0, index, 0)
        else:
            residual.index_add_(0, index, values)

    def _store_pending(self) -> None:
        """Hand the last step's rows to their captures, once they have reached the host."""
        if self._pending and self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        for capture, indices, sources in self._pending:
            copied = [w.copied[at : at + len(indices)] for w, at in sources if w.copied is not None]
            if len(copied) == len(sources):
                capture.store(indices, torch.stack(copied, 1))
        self._pending.clear()


def _without_batch_axis(part: Any) -> Any:
    """Return a view of [1, tokens, width], as vLLM's Transformers backend has it, without the 1."""
    return part.squeeze(0) if isinstance(part, Tensor) and part.ndim == 3 else part


def find_blocks(model: nn.Module, count: int) -> nn.ModuleList:
    """Return the decoder's blocks, which a vision tower may equal in number."""
    decoder = model.get_language_model() if hasattr(model, "get_language_model") else model  # type: ignore[operator]
    for module in decoder.modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise LookupError(f"{type(model).__name__} has no list of {count} blocks.")
