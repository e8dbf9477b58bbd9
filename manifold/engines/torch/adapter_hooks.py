"""Apply fitted adapters with hooks that last for one pass, counting each token that they change.

No weight is written, so there is nothing to undo.
"""

import difflib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from manifold import validation
from manifold.engines.protocol import AdapterWrite, MountCount
from manifold.engines.torch.decoder import Cells, Decoder, Step, hooked
from manifold.errors import Incompatible, NotFound
from manifold.schemas.tensors import Array

PointHook = Callable[[Tensor, Tensor], Tensor]
"""Takes a point's input and output, [batch, columns, width], and returns the new output."""


@dataclass(frozen=True, slots=True)
class TorchHookPoint:
    """A layer of the residual stream, whose input is its output, or a projection in a block."""

    decoder: Decoder
    layer: int
    projection: nn.Module | None
    widths: tuple[int, int]
    """The width of the input, and of the output."""

    @classmethod
    def of(cls, decoder: Decoder, layer: int | None, module: str | None) -> Self:
        """Find the projection called `module`, or without one the residual stream at `layer`."""
        if module is None:
            layer = validation.whole_number(layer, "The layer", -1, decoder.depth - 1)
            return cls(decoder, layer, None, (decoder.width, decoder.width))
        known = _projections(decoder)
        if validation.label(module, "The module") not in known:
            close = difflib.get_close_matches(module, known, n=3, cutoff=0)
            raise NotFound(
                f"No block of {decoder.card.model} has a plain linear projection called "
                f"{validation.quoted(module)}. The nearest are: {', '.join(close) or 'none'}.",
                close,
            )
        layer, found = known[module]
        widths = (found.nx, found.nf) if isinstance(found, Conv1D) else _widths(found)
        return cls(decoder, layer, found, widths)

    @property
    def is_transposed(self) -> bool:
        """Whether the projection keeps its weights as [in, out], as GPT-2's do."""
        return isinstance(self.projection, Conv1D)

    @torch.inference_mode()
    def activations(self, tokens: list[int]) -> tuple[Array, Array]:
        """Run the model on `tokens`, and return the float32 input and output here at each."""
        seen: list[tuple[Array, Array]] = []

        def keep(given: Tensor, output: Tensor) -> Tensor:
            seen.append((_to_numpy(given[0]), _to_numpy(output[0])))
            return output

        ids = torch.tensor([tokens], device=self.decoder.device)
        with self.decoder.lock, self.hooking(keep):
            self.decoder.forward(ids, torch.ones_like(ids), [0], (), cache=None, use_cache=False)
        if len(seen) != 1 or len(seen[0][0]) != len(tokens):
            raise Incompatible(
                f"{self.decoder.card.model} does not send each token through that place just once, "
                "or was compiled without its hook. Choose another place, or an uncompiled model."
            )
        return seen[0]

    @torch.inference_mode()
    def project(self, inputs: Array) -> Array:
        """Return the projection's float32 output for each row."""
        assert self.projection is not None
        rows = torch.tensor(inputs).to(self.decoder.device, self.decoder.dtype)
        with self.decoder.lock:
            return _to_numpy(self.projection(rows))

    @contextmanager
    def hooking(self, hook: PointHook) -> Iterator[None]:
        """Pass what goes through this point to `hook`, until exit."""

        def after(module: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
            if output.ndim != 3:
                raise Incompatible(
                    "That projection is not given each token in its place, as an expert's is "
                    "not. Choose another."
                )
            return hook(args[0], output)

        if self.projection is None:
            with hooked(self.decoder.blocks, [(self.layer, lambda h: hook(h, h))]):
                yield
        else:
            with self.projection.register_forward_hook(after):
                yield


@dataclass(frozen=True, slots=True)
class DeviceAdapter:
    """A fitted adapter that fits the model, with its weights on the device."""

    point: TorchHookPoint
    down: Tensor
    up: Tensor
    offset: Tensor
    module: str | None

    @classmethod
    def of(cls, adapter: AdapterWrite, decoder: Decoder) -> Self:
        point, weights = TorchHookPoint.of(decoder, adapter.layer, adapter.module), adapter.weights
        if (widths := (weights.down.shape[1], weights.up.shape[0])) != point.widths:
            raise Incompatible(
                f"The adapter {adapter.name} maps {widths[0]:,} values to {widths[1]:,}, and its "
                f"place in {decoder.card.model} {point.widths[0]:,} to {point.widths[1]:,}. Give "
                "the model that it was fitted for."
            )
        loaded = decoder.fingerprint() if weights.fitted_on else {}
        if any(weights.fitted_on.get(dtype, own) != own for dtype, own in loaded.items()):
            raise Incompatible(
                f"The adapter {adapter.name} was fitted on other weights than {decoder.card.model} "
                "has here. Load that checkpoint, or collect the pairs and fit it again."
            )
        exact = torch.promote_types(decoder.dtype, torch.float32)
        parts = (weights.down, weights.up, weights.offset)
        down, up, offset = (torch.tensor(p, dtype=exact, device=decoder.device) for p in parts)
        return cls(point, down, up, offset, adapter.module)

    def columns(self, step: Step, request: int) -> list[int]:
        """List a request's columns that the adapter changes.

        On a projection that is every token, as with a LoRA. On a layer it is the sampled ones.
        """
        if self.point.projection is None:
            return [column for at, column in step.columns[request].items() if at >= 0]
        return [*step.placeholders.get(request, ()), *step.columns[request].values()]

    def apply(self, cells: Cells, applied: Counter[int], given: Tensor, output: Tensor) -> Tensor:
        """Add the low-rank change to `cells` of the output, and count them in `applied`."""
        index = cells.index(output)
        change = given[index].to(self.down) @ self.down.T @ self.up.T + self.offset
        changed = output.index_put(index, (output[index] + change.to(output.device)).to(output))
        applied.update(cells.rows)
        return changed


class AdapterHooks:
    """Applies and counts one batch's adapters."""

    def __init__(self, adapters: Sequence[DeviceAdapter]) -> None:
        self._adapters = adapters
        self._applied = [Counter[int]() for _ in adapters]

    @contextmanager
    def installed(self, step: Step) -> Iterator[None]:
        """Apply the adapters for one forward pass."""
        with ExitStack() as hooks:
            for adapter, applied in zip(self._adapters, self._applied, strict=True):
                pairs = [(row, at) for row in step.columns for at in adapter.columns(step, row)]
                if pairs:
                    hook = partial(adapter.apply, Cells(pairs, step.device), applied)
                    hooks.enter_context(adapter.point.hooking(hook))
            yield

    def counts(self, request: int) -> list[MountCount]:
        return [MountCount(applied[request]) for applied in self._applied]


def _projections(decoder: Decoder) -> dict[str, tuple[int, nn.Module]]:
    """Map each linear projection's name, as PEFT knows it, to its block's number and itself."""
    layers = {part: layer for layer, block in enumerate(decoder.blocks) for part in block.modules()}
    return {
        name: (layers[part], part)
        for name, part in decoder.model.named_modules()
        if part in layers and isinstance(part, nn.Linear | Conv1D)
    }


def _widths(linear: Any) -> tuple[int, int]:
    return linear.in_features, linear.out_features


def _to_numpy(rows: Tensor) -> Array:
    return rows.to("cpu", torch.float32, copy=True).numpy()
