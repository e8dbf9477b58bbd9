"""Changing a tensor's dtype. A value may be rounded, and is never clipped."""

from collections.abc import Iterable

import numpy as np

from manifold.schemas import tensors
from manifold.schemas.errors import InvalidInput
from manifold.schemas.states import State
from manifold.schemas.tensors import Array


def exact(states: Iterable[State], offered: Iterable[str]) -> str | None:
    """The first of these dtypes that loses no bit of any of the States."""
    found = {state.dtype for state in states}
    return next((to for to in offered if all(tensors.widens(own, to) for own in found)), None)


def cast(state: State, tensor: Array, dtype: str) -> Array:
    if state.dtype == dtype:
        return tensor
    if tensors.widens(state.dtype, dtype):
        return tensor.astype(dtype)
    wide = tensor if tensor.itemsize > 2 else tensor.astype(np.float32)
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        narrow = wide.astype(tensors.dtype_named(dtype))
        overflows = ~np.isfinite(narrow)
    if overflows.any():
        raise InvalidInput(
            f"{state} overflows {dtype} in {overflows.sum():,} of {overflows.size:,} values, of up "
            f"to {np.abs(wide).max():.6g}. Nothing is clipped: choose a wider dtype, or scale it "
            "down with `manifold derive normalize`."
        )
    return narrow
