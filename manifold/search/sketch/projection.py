"""The matrix product that projects rows onto a basis's directions.

A sketch is built beside a writer or beside queries, so this keeps to one core and never takes the
GIL. BLAS would spread over every core, and spin on each until the slowest had finished.
"""

import numpy as np

from manifold.schemas.tensors import Array
from manifold.search.sketch.encoding import SUM_BLOCK
from manifold.search.sketch.kernels import compiled, inlined

Four = tuple[np.float32, np.float32, np.float32, np.float32]


@compiled
def project(directions: Array, vectors: Array) -> Array:
    """Return `vectors @ directions.T`, summed in float32 a block of columns at a time.

    It takes four vectors by four directions at once, so that each value loaded is used four times.
    What that computes past either edge is cut off.
    """
    count, last, zero = len(directions), len(vectors) - 1, np.float32(0)
    block = np.zeros((count + 3, SUM_BLOCK), np.float32)
    total = np.zeros((len(vectors) + 3, count + 3), np.float32)
    for start in range(0, vectors.shape[1], SUM_BLOCK):
        length = min(SUM_BLOCK, vectors.shape[1] - start)
        for row in range(count):
            direction = directions[row][start:]
            for j in range(length):
                block[row, j] = direction[j]
        for i in range(0, len(vectors), 4):
            a, b = vectors[i][start:], vectors[min(i + 1, last)][start:]
            c, d = vectors[min(i + 2, last)][start:], vectors[min(i + 3, last)][start:]
            for row in range(0, count, 4):
                w = x = y = z = (zero, zero, zero, zero)
                for j in range(length):
                    four = block[row, j], block[row + 1, j], block[row + 2, j], block[row + 3, j]
                    w, x = _add(w, a[j], four), _add(x, b[j], four)
                    y, z = _add(y, c[j], four), _add(z, d[j], four)
                for offset, sums in enumerate((w, x, y, z)):
                    for k in range(4):
                        total[i + offset, row + k] += sums[k]
    return total[: len(vectors), :count]


@inlined
def _add(sums: Four, value: np.float32, weights: Four) -> Four:
    return (
        sums[0] + value * weights[0],
        sums[1] + value * weights[1],
        sums[2] + value * weights[2],
        sums[3] + value * weights[3],
    )
