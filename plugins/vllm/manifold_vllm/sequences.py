"""What a worker holds for one sequence: its mounts with their counts, and its captured rows.

All of it is kept by index and on the host. So a token that is computed again, after a preemption
or a rejected draft, is neither counted nor captured twice.
"""

from bisect import bisect_left

import torch
from torch import Tensor

from manifold_vllm import wire
from manifold_vllm.plan import WINDOW, Plan, Read, Report, Write


class MountState:
    """One write of a sequence, and the indices at which a hook has made it."""

    def __init__(self, write: Write, dtype: torch.dtype, width: int) -> None:
        self.layer, self.mode, self._goes_on = write.layer, write.mode, write.goes_on
        order = sorted(range(len(write.indices)), key=write.indices.__getitem__)
        rows = wire.from_bytes(write.rows, dtype, width)
        self._indices = [write.indices[row] for row in order]
        self._rows = rows[order] if len(rows) > 1 else rows
        self.written: set[int] = set()

    def within(self, step: range) -> tuple[list[int], Tensor]:
        """Return the indices to write among those of a step, and their rows or their one row."""
        if self._goes_on:
            return list(range(max(self._indices[0], step.start), step.stop)), self._rows
        own = slice(bisect_left(self._indices, step.start), bisect_left(self._indices, step.stop))
        return self._indices[own], self._rows[own] if len(self._rows) > 1 else self._rows


class CaptureState:
    """One read of a sequence, and its rows so far."""

    def __init__(self, read: Read, skipped: range) -> None:
        self.layers, self._read, self._skipped = read.layers, read, skipped
        self._rows: dict[int, Tensor] = {}
        """By index, oldest first. Each is [layers, width]."""
        self._start = read.start
        """The first index that has not left the window."""
        self._total, self._count = torch.zeros((), dtype=torch.float64), 0
        """The rows that have left it."""

    def within(self, step: range) -> list[int]:
        """Return the indices to read among those of a step."""
        wanted = range(max(self._start, step.start), min(self._read.stop, step.stop))
        return [index for index in wanted if index not in self._skipped]

    def store(self, indices: list[int], rows: Tensor) -> None:
        self._rows.update(zip(indices, rows, strict=True))
        if self._read.keep != "all":
            for index in list(self._rows)[:-WINDOW]:
                row, self._start = self._rows.pop(index), index + 1
                if self._read.keep == "mean":
                    self._total, self._count = self._total + row.double(), self._count + 1

    def finish(self, computed: int) -> Tensor | None:
        """Return the capture of a sequence of so many tokens, or None if it lacks any row."""
        stop = min(self._read.stop, computed)
        wanted = [i for i in range(self._read.start, stop) if i not in self._skipped]
        wanted = wanted[-1:] if self._read.keep == "last" else wanted
        if not wanted:
            return torch.empty(0)
        rows = [self._rows[index] for index in wanted if index in self._rows]
        if not rows or self._count + len(rows) != len(wanted):
            return None
        if self._read.keep == "mean":
            total = self._total + torch.stack(rows).sum(0, dtype=torch.float64)
            return (total / len(wanted)).float()
        return torch.stack(rows)


class SequenceState:
    """One sequence of a plan. Only a worker that `captures` keeps rows."""

    def __init__(self, plan: Plan, dtype: torch.dtype, width: int, *, captures: bool) -> None:
        self.mounts = [MountState(write, dtype, width) for write in plan.writes]
        reads = plan.reads if captures else []
        self.captures = [CaptureState(read, range(*plan.skipped)) for read in reads]
        self.failure: str | None = None

    def report(self, computed: int) -> Report:
        """Tell of the first `computed` tokens. Any later ones were discarded."""
        rows = []
        for capture in self.captures:
            if (captured := capture.finish(computed)) is None:
                return Report(failure=self.failure or "a capture lacks some of its rows")
            rows.append(wire.to_bytes(captured))
        counts = [sum(index < computed for index in mount.written) for mount in self.mounts]
        return Report(counts=counts, rows=rows, failure=self.failure)
