"""Mounts under torch.compile: a block, the mounts' writes and their counter make one graph.

Mounts are data in buffers of one size, so a graph serves any of them, or none. Blocks of a kind
share their graphs, so a deep model compiles no longer than a shallow one. Captures stay hooks, and
fire between the graphs, where compilation cannot skip them.

Only a new kind of pass compiles: reading or decoding, one prompt or several, padded or not. A block
that is not one graph is refused, so nothing falls back to eager in silence.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.exc import TorchDynamoException
from torch.fx.experimental import _config as shapes_config
from transformers import Cache

from manifold import validation
from manifold.engines.protocol import MountCount
from manifold.engines.torch import decoder
from manifold.engines.torch.decoder import PLAIN_CACHE_LAYERS, Decoder, Step
from manifold.engines.torch.mount_hooks import DeviceMount, MountWriter, rows_to_write
from manifold.errors import Incompatible, InvalidInput, TooLarge

_SLOTS = 4
_ROWS = 2048
_NO_ROW = -1
# Dynamo's default of 8 is for one model, and every engine in the process draws on this one.
_MOST_GRAPHS = 1024


def resolve_backend(asked: object) -> str:
    """Return the backend that `TorchEngine`'s `compile` argument names."""
    backend = "inductor" if asked is True else asked
    if not isinstance(backend, str) or backend not in torch.compiler.list_backends(()):
        raise InvalidInput(
            "compile is True, False or a backend of torch.compile, such as 'inductor' or "
            f"'aot_eager', not {validation.quoted(asked)}."
        )
    return backend


def require_room(mounts: Sequence[DeviceMount]) -> None:
    """Raise TooLarge unless the mounts fit in the buffers."""
    rows = sum(len(mount.rows) for mount in mounts)
    if len(mounts) > _SLOTS or rows > _ROWS:
        raise TooLarge(
            f"A compiled engine holds {_SLOTS} mounts and {_ROWS:,} rows in all, and this job has "
            f"{len(mounts):,} and {rows:,}. Mount less, or make the engine without compile."
        )


class CompiledBlocks:
    """The compiled graphs of a model's blocks, and the buffers that they read mounts from."""

    def __init__(self, decoder: Decoder, backend: str, batch_size: int) -> None:
        devices = {weight.device for weight in decoder.blocks.parameters()}
        if devices != {decoder.device}:
            raise Incompatible(
                f"{decoder.card.model} lies on several devices, and a compiled engine's buffers "
                "on one. Load it onto one, or make the engine without compile."
            )
        if not decoder.cache_kinds <= PLAIN_CACHE_LAYERS:
            raise Incompatible(
                f"{decoder.card.model} caches more than keys and values, which a compiled engine "
                "cannot follow. Make the engine without compile."
            )
        self.backend = backend
        self.buffers = MountBuffers(decoder, batch_size)
        self._decoder = decoder
        # Tensors, since a graph would take a number for a constant.
        self._layers = {
            layer: torch.tensor(layer, device=decoder.device) for layer in range(-1, decoder.depth)
        }
        compiled = partial(torch.compile, backend=backend, dynamic=True, fullgraph=True)
        self._write, self._block_and_write = compiled(_write), compiled(_block_and_write)

    def writer(self, mounts: Sequence[DeviceMount], requests: int) -> MountWriter:
        return _BufferWriter(self, mounts, requests)

    @contextmanager
    def installed(self, targets: Tensor) -> Iterator[None]:
        """Run the blocks through the graphs for one pass only, as engines may share a model."""
        entry = partial(self._write, self.buffers, self._layers[-1], targets)
        with ExitStack() as undo:
            undo.enter_context(_compiler_settings())
            undo.enter_context(decoder.hooked(self._decoder.blocks, [(-1, entry)]))
            for layer, block in enumerate(self._decoder.blocks):
                undo.enter_context(
                    _forward_replaced(block, partial(self._run, block, layer, targets))
                )
            try:
                yield
            except TorchDynamoException as error:
                raise Incompatible(
                    f"torch.compile cannot make one graph of a block of {self._decoder.card.model} "
                    f"with the backend {self.backend!r} ({' '.join(str(error).split())[:200]}). "
                    "Try another backend, or make the engine without compile."
                ) from error

    def _run(self, block: nn.Module, layer: int, targets: Tensor, *args: Any, **kwargs: Any) -> Any:
        def narrowed(value: Any) -> Any:
            if not isinstance(value, Cache):
                return value
            # A block that reads another's keys and values may have no part of its own.
            return _BlockCache(value.layers[layer] if layer < len(value.layers) else None)

        args, kwargs = tuple(map(narrowed, args)), {k: narrowed(v) for k, v in kwargs.items()}
        mounting = (self.buffers, self._layers[layer], targets)
        return self._block_and_write(block, args, kwargs, mounting)


class MountBuffers(nn.Module):
    """A slot for each mount. `forward` never branches on them, so a graph has nothing to guard."""

    def __init__(self, decoder: Decoder, batch_size: int) -> None:
        super().__init__()
        wide = torch.promote_types(decoder.dtype, torch.float32)
        self.rows = nn.Buffer(torch.zeros(_ROWS, decoder.width, dtype=wide))
        self.layers = nn.Buffer(torch.zeros(_SLOTS, dtype=torch.long))
        self.replaces = nn.Buffer(torch.zeros(_SLOTS, dtype=torch.bool))
        self.counts = nn.Buffer(torch.zeros(_SLOTS, batch_size, dtype=torch.long))
        self.to(decoder.device)

    def load(self, mounts: Sequence[DeviceMount]) -> None:
        """Copy the mounts into the buffers, and zero the counts."""
        self.counts.zero_()
        start = 0
        for slot, mount in enumerate(mounts):
            self.rows[start : start + len(mount.rows)] = mount.rows
            self.layers[slot], self.replaces[slot] = mount.layer, mount.mode == "replace"
            start += len(mount.rows)

    def targets(self, mounts: Sequence[DeviceMount], step: Step, shape: Sequence[int]) -> Tensor:
        """Return [slots, batch, columns]: which of the loaded rows goes where in this step."""
        targets = torch.full((_SLOTS, *shape), _NO_ROW)
        start = 0
        for slot, (mount, found) in enumerate(
            zip(mounts, rows_to_write(mounts, step), strict=True)
        ):
            if found:
                requests, columns = zip(*found, strict=True)
                targets[slot, requests, columns] = start + torch.tensor(list(found.values()))
            start += len(mount.rows)
        return targets.to(step.device)

    def forward(self, residuals: Tensor, layer: Tensor, targets: Tensor) -> Tensor:
        # The one mask both writes and counts.
        hits = (targets != _NO_ROW) & (self.layers == layer)[:, None, None]
        for slot in range(_SLOTS):
            rows = self.rows[targets[slot].clamp(min=0)].to(residuals.dtype)
            written = torch.where(self.replaces[slot], rows, residuals + rows)
            # Selected, not multiplied by zero, so that every other cell keeps its bits.
            residuals = torch.where(hits[slot, :, :, None], written, residuals)
        self.counts[:, : len(residuals)] += hits.sum(2)
        return residuals


class _BufferWriter:
    """The `MountWriter` of a compiled model."""

    def __init__(
        self, compiled: CompiledBlocks, mounts: Sequence[DeviceMount], requests: int
    ) -> None:
        self._compiled = compiled
        self._mounts = mounts
        self._applied = [[0] * requests for _ in mounts]
        self._is_loaded = False

    @contextmanager
    def installed(self, step: Step, shape: Sequence[int]) -> Iterator[None]:
        # Only during a pass is the model's lock sure to be held, and the buffers this batch's.
        buffers = self._compiled.buffers
        if not self._is_loaded:
            buffers.load(self._mounts)
            self._is_loaded = True
        try:
            with self._compiled.installed(buffers.targets(self._mounts, step, shape)):
                yield
        finally:
            self._applied = buffers.counts[: len(self._mounts), : shape[0]].tolist()

    def counts(self, request: int) -> list[MountCount]:
        return [MountCount(applied[request]) for applied in self._applied]


class _BlockCache:
    """A block's part of the cache. Indexing the whole would tie a graph to one block's number."""

    def __init__(self, part: Any) -> None:
        self._part = part

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> Any:
        return self._part.update(keys, values, *args, **kwargs)


def _write(buffers: MountBuffers, layer: Tensor, targets: Tensor, residuals: Tensor) -> Tensor:
    return buffers.forward(residuals, layer, targets)


def _block_and_write(block: nn.Module, args: Any, kwargs: Any, mounting: Any) -> Any:
    output = type(block).forward(block, *args, **kwargs)
    return decoder.apply_hook(output, partial(_write, *mounting))


@contextmanager
def _forward_replaced(block: nn.Module, forward: Any) -> Iterator[None]:
    if "forward" in vars(block):
        raise Incompatible(
            "Something has replaced a block's forward, as offloading does, and a graph would "
            "leave that out. Make the engine without compile."
        )
    block.forward = forward
    try:
        yield
    finally:
        del block.forward


@contextmanager
def _compiler_settings() -> Iterator[None]:
    limits = {"cache_size_limit": _MOST_GRAPHS, "accumulated_cache_size_limit": _MOST_GRAPHS}
    shapes: Any = shapes_config
    # A block's floats are constants. Traced as inputs, they fail a second model on older torch.
    settings = limits | {"specialize_float": True}
    # Duck shapes would tie a length to any size that it happened to equal at the first call.
    with torch._dynamo.config.patch(settings), shapes.patch(use_duck_shape=False):
        yield
