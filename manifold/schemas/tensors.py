"""Convert and check tensors where they enter the store, and derive each one's search vector."""

import sys
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import NDArray

from manifold import limits
from manifold.errors import InvalidInput, TooLarge

Array = NDArray[Any]
Flag = Literal["zero", "overflow"]
"""Why a State's vector cannot be searched."""

DTYPES = ("bfloat16", "float16", "float32", "float64")
SINK_RATIO = 10
"""A row whose norm is over this many times the median counts as an attention sink."""
FIRST_SINK_RATIO = 3
"""The same for a trace's first row. In early layers a sink has yet to grow to its full size."""


@cache
def dtype_named(name: str) -> np.dtype[Any]:
    """Return the numpy dtype of this name, which may be `bfloat16`."""
    if name == "bfloat16":
        import ml_dtypes  # Its import takes longer than a whole search command.

        return cast("np.dtype[Any]", np.dtype(ml_dtypes.bfloat16))
    return np.dtype(name)


@cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    """Return `dtype.name` from a cache, since numpy works it out in Python on every use."""
    return dtype.name


def widens(dtype: str, to: str) -> bool:
    """Return whether every value of `dtype` is also one of `to`."""
    return dtype == to or dtype_named(dtype).itemsize < dtype_named(to).itemsize


def as_array(value: object) -> Array:
    """Convert a numpy array, a torch tensor or nested lists to numpy, with the bits unchanged."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, tuple) and torch.is_tensor(next(iter(value), None)):
        raise InvalidInput(
            "That is a tuple of tensors, as some blocks give a hook. Pick one, such as "
            "output[0], or join them with torch.stack."
        )
    try:
        if torch is not None and isinstance(value, torch.Tensor):
            tensor = value.detach().cpu()
            if tensor.dtype == torch.bfloat16:
                return cast(Array, tensor.view(torch.int16).numpy().view(dtype_named("bfloat16")))
            return cast(Array, tensor.numpy())
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidInput(f"That is not a dense array of numbers: {error}") from None
    if isinstance(value, list | tuple) and array.dtype.kind in "iu":
        return array.astype(np.float64)  # Python's numbers have no dtype to keep.
    if array.dtype.byteorder == ">":
        return array.astype(array.dtype.newbyteorder("<"))
    return array


def as_matrix(value: object) -> Array:
    """Convert to [rows, width], checking the shape and the float dtype but not the values."""
    array = as_array(value)
    if dtype_name(array.dtype) not in DTYPES:
        raise InvalidInput(
            f"A tensor must be {', '.join(DTYPES)}; this one is {array.dtype}. Cast it, or if it "
            "holds BF16 bit patterns, view it as ml_dtypes.bfloat16."
        )
    if array.ndim not in (1, 2) or array.size == 0:
        raise InvalidInput(
            f"A tensor must be [width] or [rows, width] and not empty; this one is "
            f"{list(array.shape)}. Pick one sample and one layer."
        )
    if array.shape[-1] > limits.WIDTH:
        raise TooLarge(
            f"The tensor is {array.shape[-1]:,} wide; the limit is {limits.WIDTH:,}. "
            "Check that its last axis is the model's width."
        )
    return array.reshape(-1, array.shape[-1])


def has_no_rows(value: object) -> bool:
    """Return whether `value` is a matrix of shape [0, width]."""
    shape: tuple[int, ...] = getattr(value, "shape", ())
    return len(shape) == 2 and shape[0] == 0


def require_finite(matrix: Array, first_row: int = 0) -> None:
    """Raise `InvalidInput` at a NaN or an infinity. The message numbers rows from `first_row`."""
    if dtype_name(matrix.dtype) == "bfloat16":
        # Reading the exponent bits is many times faster than ml_dtypes' isfinite.
        exponents = matrix.view(np.uint16) & 0x7F80
        if exponents.item(exponents.argmax()) != 0x7F80:  # `max` is slower to start.
            return
        finite = exponents != 0x7F80
    elif (finite := np.isfinite(matrix)).all():
        return
    row, column = np.argwhere(~finite)[0]
    cure = (
        "F16 overflows above 65,504, so capture again in BF16 or F32."
        if matrix.dtype == np.float16
        else "Capture it again, and check the run that produced it."
    )
    raise InvalidInput(
        f"The tensor is not finite in {finite.size - finite.sum():,} of {finite.size:,} values, "
        f"first {float(matrix[row, column])} at row {first_row + row}, column {column}. {cure}"
    )


def search_vector(tensor: Array) -> tuple[Array, Flag | None]:
    """Return the float32 vector that stands for a tensor in search: its mean row, without sinks.

    The second value says why that vector cannot be searched, or is None. The vector's checksum is
    stored, so a change to it, or to `are_sinks`, needs a migration.
    """
    if len(tensor) == 1 and tensor.itemsize < 8:
        vector = tensor[0].astype(np.float32)
    else:
        if len(tensor) > 1 and (is_sink := are_sinks(row_norms(tensor))).any():
            tensor = tensor[~is_sink]
        with np.errstate(over="ignore", invalid="ignore"):
            vector = tensor.mean(axis=0, dtype=np.float64).astype(np.float32)
        if not np.isfinite(vector).all():
            return np.zeros_like(vector), "overflow"
    return vector, None if vector[0] or vector.any() else "zero"


def search_vectors(many: Sequence[Array], width: int) -> tuple[Array, list[Flag | None]]:
    """Return each tensor's `search_vector` as a row of one matrix, and their flags."""
    if many and all(len(tensor) == 1 and tensor.itemsize < 8 for tensor in many):
        matrix = np.concatenate(many, dtype=np.float32)
        starts = enumerate(matrix[:, 0].tolist())
        return matrix, [None if first or matrix[row].any() else "zero" for row, first in starts]
    matrix = np.empty((len(many), width), np.float32)
    flags = []
    for row, tensor in enumerate(many):
        matrix[row], flag = search_vector(tensor)
        flags.append(flag)
    return matrix, flags


def fits_in_vector(rows: int, dtype: str) -> bool:
    """Return whether the float32 search vector holds such a tensor exactly."""
    return rows == 1 and dtype != "float64"


def as_queries(value: object) -> Array:
    """Convert and check query vectors, as [queries, width] in float64."""
    array = as_array(value)
    queries = as_matrix(array.astype(np.float64) if array.dtype.kind in "iu" else array)
    if len(queries) > limits.QUERIES:
        raise TooLarge(f"One call takes {limits.QUERIES:,} queries. Send the rest in another.")
    queries = queries.astype(np.float64)
    if not np.isfinite(queries).all():
        raise InvalidInput("The query holds NaN or infinity, so it has no score. Check its source.")
    return queries


def as_query(value: object) -> Array:
    """Convert and check one query vector, as [1, width] in float64."""
    queries = as_queries(value)
    if len(queries) != 1:
        raise InvalidInput(
            f"A query is one vector, and this has {len(queries)}. Pick one, or use search_many. "
            "To search by a stored trace as a whole, use neighbors."
        )
    return queries


def row_norms(tensor: Array) -> Array:
    """Return the norm of each row.

    It works in float64, since F16 would overflow, and a few rows at a time, since a trace is large.
    """
    step = max(1, 2**16 // tensor.shape[1])
    # One buffer serves every step, since new memory for each costs more than the arithmetic.
    buffer, sums = np.empty(tensor[:step].shape), np.empty(len(tensor))
    with np.errstate(over="ignore"):
        for start in range(0, len(tensor), step):
            part = buffer[: len(tensor) - start]
            part[:] = tensor[start : start + step]
            np.square(part, out=part).sum(axis=1, out=sums[start : start + step])
    return np.sqrt(sums)


def median_norm(norms: Array) -> float:
    """Return the lower median of the norms that are not zero, or infinity if there are none."""
    ordered = np.sort(norms[norms > 0])
    return float(ordered[(len(ordered) - 1) // 2]) if len(ordered) else np.inf


def are_outsized(norms: Array) -> Array:
    """Return a mask of the norms that are as large as a sink's, among rows in no order."""
    return np.asarray(norms > SINK_RATIO * median_norm(norms))


def are_sinks(norms: Array) -> Array:
    """Return a mask of a trace's attention sinks, given the norms of its rows in order.

    A first row that is a sink would lift the median of a short trace, so the median is that of
    the other rows where that is lower. Such a row also shows that the layer has sinks, and the
    lower ratio then holds for the whole trace. At least one row is always left.
    """
    median = min(median_norm(norms), median_norm(norms[1:]))
    ratio = FIRST_SINK_RATIO if norms[0] > FIRST_SINK_RATIO * median else SINK_RATIO
    return np.asarray(norms > ratio * median)
