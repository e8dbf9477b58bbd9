"""The engine server's one mount: reading its row from a file, and counting its writes.

The patched vLLM's protocol calls a mount an injection.

Unlike there, a change applies from the next choice and not to running requests, and `applied` rises
only as a choice ends. `replace` gives exactly alpha times the row, a capture at the mounted layer
is taken after the write, and a refused mount changes nothing.
"""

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


class InjectRequest(BaseModel):
    """The body of `POST /signals/inject`. Without `source`, it unmounts."""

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
    """The mount's counters, which are all zero when nothing is mounted."""

    enabled: bool = False
    applied: int = 0
    """Writes of one row at one layer, since the last mount or unmount."""
    seeded_requests: int = 0
    """Requests that are running with the mount now."""
    consumed_requests: int = 0
    exhausted: bool = False


class ActiveInjectionStatus(InjectionStatus):
    """The counters and the settings of the current mount."""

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
    """Holds the mount that applies to every client's requests."""

    def __init__(self, sources: "SourceFolders", blocks: int, width: int) -> None:
        self._sources = sources
        self._blocks = blocks
        self._width = width
        self._mount: _ActiveInjection | None = None

    def mount(self, source: str, request: InjectRequest) -> None:
        """Mount a row of the file `source`. If that is refused, the earlier mount stays."""
        if request.positions == "zero":
            raise InvalidInput("This engine does not write at position zero. Use first or all.")
        row, recorded = _pick_row(
            self._sources.read(source), request.signal, request.layer, request.row
        )
        layer = recorded if request.at is None else request.at
        if row.shape[1] != self._width:
            raise Incompatible(
                f"The source is {row.shape[1]:,} wide, and this model {self._width:,}. Mount a "
                "State that this model captured."
            )
        if not 0 <= layer < self._blocks:
            raise InvalidInput(
                f"This model has no layer {layer}. Send `at`, from 0 to {self._blocks - 1}."
            )
        mode: MountMode = "add" if request.mode == "add" else "replace"
        layers = range(self._blocks) if request.mode == "state" else [layer]
        self._mount = _ActiveInjection(
            [Write(row, each, mode, request.positions, request.alpha) for each in layers],
            ActiveInjectionStatus(
                enabled=True,
                layer=layer,
                alpha=request.alpha,
                mode=request.mode,
                positions=request.positions,
                source=source,
                hidden_size=self._width,
                max_requests=request.max_requests,
            ),
        )

    def unmount(self) -> None:
        """Remove the mount, with its counters."""
        self._mount = None

    def status(self) -> ActiveInjectionStatus | InjectionStatus:
        """Return a copy of the mount's settings and counters."""
        mount = self._mount
        return InjectionStatus() if mount is None else mount.status.model_copy()

    @contextmanager
    def for_request(
        self,
    ) -> Iterator[tuple[Sequence[Write], Callable[[Sequence[MountCount]], None]]]:
        """Yield the writes of a request that begins now, and a function that adds up their counts.

        The counts go to the mount that made them, never to one that has replaced it since.
        """
        mount = self._mount
        if mount is None or mount.status.exhausted:
            yield (), lambda counts: None
            return
        status = mount.status
        once = status.positions != "all"

        def add_counts(counts: Sequence[MountCount]) -> None:
            applied = sum(count.applied or 0 for count in counts)
            status.applied += applied
            if once and applied:
                status.consumed_requests += 1
                status.exhausted = status.consumed_requests == status.max_requests

        status.seeded_requests += once
        try:
            yield mount.writes, add_counts
        finally:
            status.seeded_requests -= once


class SourceFolders:
    """The folders that a mount may read.

    The protocol names a source by its path, so without this a client could read any file.
    """

    def __init__(self, folders: Sequence[Path]) -> None:
        for folder in folders:
            if not folder.is_dir():
                raise InvalidInput(f"{folder} is not a folder. Give --sources one that exists.")
        self._folders = [folder.resolve() for folder in folders]

    def read(self, source: str) -> dict[str, Array]:
        """Return the tensors of a safetensors file that lies in one of the folders."""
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
    arrays: dict[str, Array], signal: str, layer: int | None, row: int
) -> tuple[Array, int]:
    """Return one row, as [1, width], and its layer. `row` counts among the rows at `layer`."""
    if signal not in arrays or arrays[signal].ndim != 2:
        raise InvalidInput(
            f"The source has no [rows, width] tensor named {quoted(signal)}. Send a deposit of "
            "tier residual_raw, or name another tensor with `signal`."
        )
    rows = tensors.as_matrix(arrays[signal])
    layers = _row_layers(rows, arrays.get(f"{signal}.index"), layer)
    candidates = [position for position, recorded in enumerate(layers) if layer in (None, recorded)]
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
    position = candidates[row]
    picked = rows[[position]]
    tensors.require_finite(picked, first_row=position)
    return picked, layers[position]


def _row_layers(rows: Array, index: Array | None, stated: int | None) -> list[int]:
    """Return each row's layer, from the file's index or else from the request."""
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
