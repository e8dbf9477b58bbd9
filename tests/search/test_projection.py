"""The compiled projection stays within the rounding that the sketch's bounds allow for."""

import numpy as np
import pytest

from manifold.search.sketch import projection
from manifold.search.sketch.encoding import SUM_BLOCK


@pytest.mark.parametrize("rows", [1, 4, 7])
@pytest.mark.parametrize(("count", "width"), [(1, 3), (6, SUM_BLOCK), (64, 2 * SUM_BLOCK + 5)])
def test_it_matches_float64_at_every_edge(rows, count, width):
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((rows, width), np.float32)
    directions = rng.integers(-32767, 32768, (count, width), np.int16)
    directions.flags.writeable = False  # As a cache's columns are, which spares compiling again.
    wide = directions.T.astype(np.float64)
    found = projection.project(directions, vectors)
    assert found.shape == (rows, count)
    assert (
        abs(found - vectors @ wide) <= (SUM_BLOCK + 3) * 2.0**-24 * abs(vectors) @ abs(wide)
    ).all()
