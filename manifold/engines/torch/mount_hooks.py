"""Write mounts into the residual stream with forward hooks, counting each row that is written."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from manifold import validation
from manifold.engines.protocol import MountCount, Write
from manifold.engines.torch import decoder
from manifold.engines.torch.decoder import Cells, Decoder, Hook, Step
from manifold.errors import Incompatible, InvalidInput
from manifold.schemas import tensors
from manifold.schemas.literals import MountMode, Placement

_FARTHEST_POSITION = 2**31 - 1


@dataclass(frozen=True, slots=True)
class DeviceMount:
    """A write that fits the model, with its rows on the device and already scaled by alpha."""

    rows: Tensor
    layer: int
    mode: MountMode
    placement: Placement | None
    row_at: dict[int, int]
    """The row for each position, unless the placement is `all` or `prefix`."""
    follows: str | None = None

    @classmethod
    def of(cls, write: Write, decoder: Decoder) -> Self:
        layer = validation.whole_number(write.layer, "A mount's layer", -1, decoder.depth - 1)
        mode = validation.one_of(write.mode, MountMode, "mount mode")
        rows = _scaled_rows(write, decoder)
        if write.follows is not None and (write.positions != "prefix" or not write.follows):
            raise InvalidInput(
                "`follows` is the text before a prefix's placeholders. Give some text and the "
                "positions `prefix`, or leave it out."
            )
        if isinstance(write.positions, tuple | list):
            return cls(rows, layer, mode, None, _rows_by_position(write.positions, len(rows)))
        placement = validation.one_of(write.positions, Placement, "placement")
        if placement in ("first", "all") and len(rows) > 1:
            raise InvalidInput(
                f"A mount on {placement!r} writes one row, and this has {len(rows):,}. Pick one, "
                "or mount the trace as 'ordered' or 'prefix'."
            )
        in_order = range(len(rows) if placement in ("first", "ordered") else 0)
        return cls(rows, layer, mode, placement, {row: row for row in in_order}, write.follows)

    @property
    def added_tokens(self) -> int:
        """How many placeholder tokens the mount needs before the prompt."""
        return len(self.rows) if self.placement == "prefix" and self.follows is None else 0

    @property
    def precedes_reply(self) -> bool:
        """Whether all its writes are before position 0."""
        return self.placement == "prefix" or max(self.row_at, default=0) < 0

    def targets(self, columns: dict[int, int], placeholders: range) -> dict[int, int]:
        """Map each column of one request's step to the row that is written there."""
        if self.placement == "prefix":
            return {column: row for row, column in enumerate(placeholders)}
        if self.placement == "all":
            return {column: 0 for position, column in columns.items() if position >= 0}
        return {columns[at]: self.row_at[at] for at in columns if at in self.row_at}


class MountWriter(Protocol):
    """Writes and counts one batch's mounts, by hooks or inside compiled graphs."""

    def installed(self, step: Step, shape: Sequence[int]) -> AbstractContextManager[None]:
        """Mount for one forward pass, whose tokens have the shape [batch, columns]."""

    def counts(self, request: int) -> list[MountCount]:
        """Return each mount's writes so far, in the request at this batch row."""


class MountHooks:
    """The `MountWriter` of an uncompiled model."""

    def __init__(self, decoder: Decoder, mounts: Sequence[DeviceMount]) -> None:
        self._blocks = decoder.blocks
        self._mounts = mounts
        self._applied = [Counter[int]() for _ in mounts]

    @contextmanager
    def installed(self, step: Step, shape: Sequence[int]) -> Iterator[None]:
        with decoder.hooked(self._blocks, self._hooks(step)):
            yield

    def counts(self, request: int) -> list[MountCount]:
        return [MountCount(applied[request]) for applied in self._applied]

    def _hooks(self, step: Step) -> Iterator[tuple[int, Hook]]:
        each = zip(self._mounts, rows_to_write(self._mounts, step), self._applied, strict=True)
        for mount, found, applied in each:
            if found:
                cells, rows = Cells(list(found), step.device), mount.rows[list(found.values())]
                yield mount.layer, partial(_write, cells, rows, mount.mode, applied)


def rows_to_write(
    mounts: Sequence[DeviceMount], step: Step
) -> Iterator[dict[tuple[int, int], int]]:
    """Yield for each mount a map from this step's (request, column) to the row to write."""
    for number, mount in enumerate(mounts):
        found: dict[tuple[int, int], int] = {}
        for request, columns in step.columns.items():
            targets = mount.targets(columns, step.runs[request][number] if step.runs else range(0))
            found.update({(request, column): row for column, row in targets.items()})
        yield found


def _write(
    cells: Cells, rows: Tensor, mode: MountMode, applied: Counter[int], residuals: Tensor
) -> Tensor:
    index, rows = cells.index(residuals), rows.to(residuals)
    written = residuals.index_put(index, residuals[index] + rows if mode == "add" else rows)
    applied.update(cells.rows)
    return written


def _scaled_rows(write: Write, decoder: Decoder) -> Tensor:
    matrix = tensors.as_matrix(write.rows)
    if matrix.shape[1] != decoder.width:
        raise Incompatible(
            f"The mount is {matrix.shape[1]:,} wide, and {decoder.card.model} is "
            f"{decoder.width:,}. Mount a State of this model."
        )
    tensors.require_finite(matrix)
    if not isinstance(write.alpha, Real) or not math.isfinite(write.alpha):
        raise InvalidInput(f"alpha must be a finite number, not {validation.quoted(write.alpha)}.")
    exact, alpha = torch.from_numpy(matrix.astype(np.float64)), float(write.alpha)
    rows = exact.to(torch.promote_types(decoder.dtype, torch.float32)) * alpha
    if not rows.to(decoder.dtype).isfinite().all():
        raise InvalidInput(
            f"The mount times alpha reaches {abs(alpha) * float(exact.abs().max()):.6g}, and "
            f"{decoder.dtype} ends at {torch.finfo(decoder.dtype).max:.6g}. Lower alpha, or run "
            "the model in a wider dtype."
        )
    return rows.to(decoder.device)


def _rows_by_position(asked: Sequence[object], rows: int) -> dict[int, int]:
    positions = [
        validation.whole_number(each, "A position", -_FARTHEST_POSITION, _FARTHEST_POSITION)
        for each in asked
    ]
    if not positions or len(set(positions)) < len(positions):
        raise InvalidInput(
            f"A mount cannot go on the positions {validation.quoted(asked)}. Name at least one, "
            "and each only once."
        )
    if rows not in (1, len(positions)):
        raise InvalidInput(
            f"The mount has {rows:,} rows for {validation.counted(len(positions), 'position')}. "
            "Give one row for all, or a row each."
        )
    return {position: row if rows > 1 else 0 for row, position in enumerate(positions)}
