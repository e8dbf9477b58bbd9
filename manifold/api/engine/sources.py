"""The files that a mount may read, and the row that it takes from one."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from manifold.codecs import safetensors
from manifold.schemas import limits, tensors
from manifold.schemas.checks import counted, quoted
from manifold.schemas.errors import InvalidInput, TooLarge
from manifold.schemas.tensors import Array


class Sources:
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


def pick_row(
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
