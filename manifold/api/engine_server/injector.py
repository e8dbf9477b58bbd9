"""The files that a mount may read, and the row that it takes from one."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat

from manifold import limits
from manifold.codecs import safetensors
from manifold.engines.protocol import MountCount, Write
from manifold.errors import Incompatible, InvalidInput, TooLarge
from manifold.schemas import tensors
from manifold.schemas.literals import MountMode
from manifold.schemas.tensors import Array
from manifold.validation import counted, quoted


class SourceFolders:
    """The protocol names a source by its path, so the server reads only where it was told to."""

    def __init__(self, folders: Sequence[Path]) -> None:
        for folder in folders:
            if not folder.is_dir():
                raise InvalidInput(f"{folder} is not a folder. Give --sources one that exists.")
        self._folders = [folder.resolve() for folder in folders]

    def read(self, source: str) -> dict[str, Array]:
        try:
            path = Path(os.path.realpath(source))
            # One answer for all of these, which tells nothing of what lies outside the folders.
            if not (any(map(path.is_relative_to, self._folders)) and path.is_file()):
                raise InvalidInput(
                    f"{quoted(source)} is not a file in a folder that mounts may read. Put it "
                    f"under {self._folders[0]} and send its absolute path, or start the server "
                    "with --sources FOLDER."
                )
            if path.stat().st_size > limits.FILE_BYTES:
                raise TooLarge(
                    f"The source is over the limit of {limits.FILE_BYTES:,} bytes. Export the one "
                    "State that you want to mount."
                )
            return safetensors.decode(path.read_bytes())[0]
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", "it is not a path")
            raise InvalidInput(
                f"Cannot read {quoted(source)} ({reason}). Check its name and permissions."
            ) from None


def _pick_row(
    found: dict[str, Array], signal: str, layer: int | None, row: int
) -> tuple[Array, int]:
    """One row, as [1, width], and its layer. `row` counts among the rows recorded at `layer`."""
    if signal not in found or found[signal].ndim != 2:
        raise InvalidInput(
            f"The source has no [rows, width] tensor named {quoted(signal)}. Send a deposit of "
            "tier residual_raw, or name another tensor with `signal`."
        )
    rows = tensors.as_matrix(found[signal])
    layers = _layer_of_each(rows, found.get(f"{signal}.index"), layer)
    candidates = [place for place, recorded in enumerate(layers) if layer in (None, recorded)]
    if not candidates:
        raise InvalidInput(
            f"The source has no row at layer {layer}. Use one of {quoted(sorted(set(layers)))} as "
            "`layer`; `at` chooses where to write."
        )
    if not -len(candidates) <= row < len(candidates):
        raise InvalidInput(
            f"There is no row {row} among {counted(len(candidates), 'row')}. Use a `row` from "
            f"{-len(candidates)} to {len(candidates) - 1}."
        )
    place = candidates[row]
    picked = rows[[place]]
    tensors.require_finite(picked, first_row=place)
    return picked, layers[place]


def _layer_of_each(rows: Array, index: Array | None, stated: int | None) -> list[int]:
    if index is None:
        if stated is None:
            raise InvalidInput("The source has no index to give its layer. Send `layer`.")
        return [stated] * len(rows)
    if index.shape == (len(rows), 2):
        layers = index[:, 1].astype(np.float64).tolist()
        if all(layer.is_integer() for layer in layers):
            return list(map(int, layers))
    raise InvalidInput(
        "The source's index does not give a token and a layer for each row. Check the program "
        "that wrote it."
    )


# MERGED: The server's one mount, and its counters.


class InjectRequest(BaseModel):
    source: str | None = Field(default=None, description="A safetensors file on the server's disk.")
    signal: str = Field(default="residual", description="The tensor to read.")
    layer: int | None = Field(default=None, description="Keep only the rows recorded here.")
    row: int = Field(default=-1, description="Which of those rows; negatives count from the end.")
    at: int | None = Field(default=None, description="The layer to write. Default: the row's own.")
    mode: Literal["add", "replace", "state"] = "add"
    positions: Literal["first", "all", "zero"] = "first"
    alpha: FiniteFloat = 1.0
    max_requests: int | None = Field(default=None, ge=1, description="Ignored under `all`.")


class InjectionStatus(BaseModel):
    enabled: bool = False
    applied: int = 0
    """Writes of one row at one layer, since the last mount or unmount."""
    seeded_requests: int = 0
    """Requests that are running with the mount now."""
    consumed_requests: int = 0
    exhausted: bool = False


class ActiveInjectionStatus(InjectionStatus):
    layer: int
    alpha: float
    mode: str
    positions: str
    source: str
    hidden_size: int
    max_requests: int | None


@dataclass(frozen=True, slots=True)
class _ActiveInjection:
    writes: Sequence[Write]
    status: ActiveInjectionStatus


class Injector:
    def __init__(self, sources: SourceFolders, blocks: int, width: int) -> None:
        self._sources = sources
        self._blocks = blocks
        self._width = width
        self._mount: _ActiveInjection | None = None

    def mount(self, source: str, asked: InjectRequest) -> None:
        """A refusal changes nothing: the earlier mount stays, and still fires."""
        if asked.positions == "zero":
            raise InvalidInput("This engine does not write at position zero. Use first or all.")
        row, recorded = _pick_row(self._sources.read(source), asked.signal, asked.layer, asked.row)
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
        self._mount = _ActiveInjection(
            [Write(row, each, mode, asked.positions, asked.alpha) for each in layers],
            ActiveInjectionStatus(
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

    def status(self) -> ActiveInjectionStatus | InjectionStatus:
        mount = self._mount
        return InjectionStatus() if mount is None else mount.status.model_copy()

    @contextmanager
    def seeding(self) -> Iterator[tuple[Sequence[Write], Callable[[Sequence[MountCount]], None]]]:
        """The writes of a request that begins now, and a function that tallies their counts.

        The counts go to the mount that made them, never to one that has replaced it since.
        """
        mount = self._mount
        if mount is None or mount.status.exhausted:
            yield (), lambda counts: None
            return
        status = mount.status
        once = status.positions != "all"

        def tally(counts: Sequence[MountCount]) -> None:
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
