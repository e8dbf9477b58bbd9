"""The compiled loops that turn rows and queries into integers, and rows back."""

import numpy as np

from manifold.schemas.tensors import Array
from manifold.search.sketch.compiling import compiled, inlined, prefetch

Halves = tuple[Array, Array, Array]


@inlined
def _unpack(halves: Halves, row: int, bits: Array) -> Array:
    """`Rows.vectors` for one row, into a buffer that stays in the processor's cache."""
    high, low_row, low = halves
    for j in range(len(bits)):
        bits[j] = np.uint32(high[row, j]) << 16
    for j in range(len(bits) if low_row[row] >= 0 else 0):
        bits[j] |= low[low_row[row], j]
    return bits.view(np.float32)


@compiled
def split(
    halves: Halves, norms: Array, rows: Array, axis: Array, along: Array, across: Array
) -> None:
    """Each unit vector's length along `axis`, and what is left. The subtraction is in float64."""
    bits = np.empty(len(axis), np.uint32)
    for i, row in enumerate(rows):
        vector, rest, shrink, total = _unpack(halves, row, bits), across[i], 1 / norms[row], 0.0
        for j in range(len(axis)):
            total += vector[j] * axis[j]
        along[i] = total * shrink
        for j in range(len(axis)):
            rest[j] = (vector[j] - total * axis[j]) * shrink


@compiled
def quantize(values: Array, damping: Array, codes: Array, measures: Array) -> None:
    """int8 codes of `values * damping`. Measures: the step, and the norms of error and value."""
    width = codes.shape[1]
    damped = np.empty(width, np.float32)
    bits = damped.view(np.int32)
    for row in range(len(codes)):
        value, code = values[row], codes[row]
        for j in range(width):
            damped[j] = value[j] * damping[j]
        # Magnitudes order as their bits do, and an integer maximum vectorises.
        largest = np.int32(0)
        for j in range(width):
            largest = max(largest, np.int32(bits[j] & 0x7FFFFFFF))
        step = np.float32(max(float(np.int32(largest).view(np.float32)), 1e-30) / 127)
        inverse, error, size = np.float32(1) / step, np.float32(0), np.float32(0)
        for j in range(width):
            rounded = np.rint(damped[j] * inverse)
            code[j] = np.int8(np.int32(rounded))
            missed = damped[j] - rounded * step
            error += missed * missed
            size += damped[j] * damped[j]
        measures[row, 0], measures[row, 1], measures[row, 2] = step, error**0.5, size**0.5


@compiled
def project(directions: Array, vector: Array, block: int) -> Array:
    """One query's `Basis.project`. BLAS would leave threads spinning on the cores a scan needs."""
    result, narrow = np.zeros(len(directions)), vector.astype(np.float32)
    width, address = len(vector), directions.ctypes.data + np.uint64(4096)
    for i in range(len(directions)):
        for start in range(0, width, block):
            length, total = min(block, width - start), np.float32(0)
            for line in range(0, 2 * length, 64):
                prefetch(address + np.uint64(2 * (i * width + start) + line))
            for step in range(length):
                j = np.uint64(start + step)
                total += np.float32(directions[i, j]) * narrow[j]
            result[i] += total
    return result


@compiled
def to_weights(values: Array, damping: Array) -> tuple[Array, float, float, float]:
    """int16 weights for `values / damping`, with their step, and the norms of value and error.

    The step keeps any sum of weights times int8 codes inside an int32.
    """
    largest = total = size = error = 0.0
    for j in range(len(damping)):
        wanted = values[j] / damping[j]
        largest, total, size = max(largest, abs(wanted)), total + abs(wanted), size + wanted**2
    step = max(largest / 32767, total * 127 / 2**30, 1e-100)
    weights = np.empty(len(damping), np.int16)
    for j in range(len(damping)):
        wanted = values[j] / damping[j]
        rounded = np.rint(wanted / step)
        weights[j] = rounded
        error += (wanted - rounded * step) ** 2
    return weights, step, size**0.5, error**0.5


@compiled
def widen(halves: Halves, rows: Array) -> Array:
    """`Rows.wide`, in one pass."""
    bits = np.empty(halves[0].shape[1], np.uint32)
    wide = np.empty((len(rows), len(bits)))
    for i, row in enumerate(rows):
        vector = _unpack(halves, row, bits)
        for j in range(len(bits)):
            wide[i, j] = vector[j]
    return wide
