"""The compiled loops that turn rows and queries into integers."""

import numpy as np

from manifold.schemas.tensors import Array
from manifold.search.sketch.compiling import compiled, prefetch


@compiled
def split(vectors: Array, norms: Array, axis: Array, along: Array, across: Array) -> None:
    """Each unit vector's length along `axis`, and what is left. The subtraction is in float64."""
    for row in range(len(vectors)):
        vector, rest, shrink, total = vectors[row], across[row], 1 / norms[row], 0.0
        for j in range(len(axis)):
            total += vector[j] * axis[j]
        along[row] = total * shrink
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
    for i in range(len(directions)):
        for start in range(0, len(vector), block):
            part, values = directions[i, start : start + block], narrow[start : start + block]
            for offset in range(0, 2 * len(part), 64):
                prefetch(part.ctypes.data + np.uint64(4096 + offset))
            total = np.float32(0)
            for j in range(len(part)):
                total += np.float32(part[j]) * values[j]
            result[i] += total
    return result


@compiled
def to_weights(values: Array, damping: Array) -> tuple[Array, float, float, float]:
    """int16 weights for `values / damping`, with their step, and the norms of value and error.

    The step keeps any sum of weights times int8 codes inside an int32.
    """
    wanted = values[: len(damping)] / damping
    magnitudes = np.abs(wanted)
    step = max(magnitudes.max() / 32767, magnitudes.sum() * 127 / 2**30, 1e-100)
    weights, size, error = np.empty(len(wanted), np.int16), 0.0, 0.0
    for j in range(len(wanted)):
        rounded = np.rint(wanted[j] / step)
        weights[j] = rounded
        size += wanted[j] ** 2
        error += (wanted[j] - rounded * step) ** 2
    return weights, step, size**0.5, error**0.5
