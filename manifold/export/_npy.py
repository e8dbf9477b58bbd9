from collections.abc import Iterable, Sequence
from typing import BinaryIO

import numpy as np

from manifold.schemas.states import State
from manifold.schemas.tensors import Array


def write(file: BinaryIO, states: Sequence[State], values: Iterable[Array], dtype: str) -> None:
    """One array, [rows, width], of every State's rows in order."""
    shape = (sum(state.rows for state in states), states[0].width)
    header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    file.writelines(tensor.tobytes() for tensor in values)
