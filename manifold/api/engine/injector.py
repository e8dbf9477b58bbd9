"""The server's one mount, and its counters."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, Field, FiniteFloat

from manifold.api.engine.sources import Sources, pick_row
from manifold.engines.protocol import Count, Write
from manifold.schemas.errors import Incompatible, InvalidInput
from manifold.schemas.words import MountMode


class Injection(BaseModel):
    source: str | None = Field(default=None, description="A safetensors file on the server's disk.")
    signal: str = Field(default="residual", description="The tensor to read.")
    layer: int | None = Field(default=None, description="Keep only the rows recorded here.")
    row: int = Field(default=-1, description="Which of those rows; negatives count from the end.")
    at: int | None = Field(default=None, description="The layer to write. Default: the row's own.")
    mode: Literal["add", "replace", "state"] = "add"
    positions: Literal["first", "all", "zero"] = "first"
    alpha: FiniteFloat = 1.0
    max_requests: int | None = Field(default=None, ge=1, description="Ignored under `all`.")


class Unmounted(BaseModel):
    enabled: bool = False
    applied: int = 0
    """Writes of one row at one layer, since the last mount or unmount."""
    seeded_requests: int = 0
    """Requests that are running with the mount now."""
    consumed_requests: int = 0
    exhausted: bool = False


class Mounted(Unmounted):
    layer: int
    alpha: float
    mode: str
    positions: str
    source: str
    hidden_size: int
    max_requests: int | None


@dataclass(frozen=True, slots=True)
class _Mount:
    writes: Sequence[Write]
    status: Mounted


class Injector:
    def __init__(self, sources: Sources, blocks: int, width: int) -> None:
        self._sources = sources
        self._blocks = blocks
        self._width = width
        self._mount: _Mount | None = None

    def mount(self, source: str, asked: Injection) -> None:
        """A refusal changes nothing: the earlier mount stays, and still fires."""
        if asked.positions == "zero":
            raise InvalidInput("This engine does not write at position zero. Use first or all.")
        row, recorded = pick_row(self._sources.read(source), asked.signal, asked.layer, asked.row)
        layer = recorded if asked.at is None else asked.at
        if row.shape[1] != self._width:
            raise Incompatible(
                f"The source is {row.shape[1]:,} wide, and this model {self._width:,}. Mount a "
                "State that this model captured."
            )
        if not 0 <= layer < self._blocks:
            raise InvalidInput(
                f"This model has no layer {layer}. Send `at`, from 0 to {self._blocks - 1}."
            )
        mode: MountMode = "add" if asked.mode == "add" else "replace"
        layers = range(self._blocks) if asked.mode == "state" else [layer]
        self._mount = _Mount(
            [Write(row, each, mode, asked.positions, asked.alpha) for each in layers],
            Mounted(
                enabled=True,
                layer=layer,
                alpha=asked.alpha,
                mode=asked.mode,
                positions=asked.positions,
                source=source,
                hidden_size=self._width,
                max_requests=asked.max_requests,
            ),
        )

    def unmount(self) -> None:
        self._mount = None

    def status(self) -> Mounted | Unmounted:
        mount = self._mount
        return Unmounted() if mount is None else mount.status.model_copy()

    @contextmanager
    def seeding(self) -> Iterator[tuple[Sequence[Write], Callable[[Sequence[Count]], None]]]:
        """The writes of a request that begins now, and a function that tallies their counts.

        The counts go to the mount that made them, never to one that has replaced it since.
        """
        mount = self._mount
        if mount is None or mount.status.exhausted:
            yield (), lambda counts: None
            return
        status = mount.status
        once = status.positions != "all"

        def tally(counts: Sequence[Count]) -> None:
            applied = sum(count.applied or 0 for count in counts)
            status.applied += applied
            if once and applied:
                status.consumed_requests += 1
                status.exhausted = status.consumed_requests == status.max_requests

        status.seeded_requests += once
        try:
            yield mount.writes, tally
        finally:
            status.seeded_requests -= once
