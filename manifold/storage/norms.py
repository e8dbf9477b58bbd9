"""The length of each of a State's rows."""

import math

import numpy as np

from manifold.schemas import tensors
from manifold.schemas.states import Ref
from manifold.schemas.views import Norms
from manifold.storage import refs
from manifold.storage.storage import Storage


def of(storage: Storage, ref: Ref) -> Norms:
    payload = storage.payload(refs.resolve(storage, ref))
    norms = tensors.row_norms(payload.tensor)
    with np.errstate(over="ignore"):
        # A float64's square can overflow or vanish. hypot is slow, and takes no squares.
        for row in np.flatnonzero((norms < 1e-150) | (norms > 1e150)):
            norms[row] = np.hypot.reduce(payload.tensor[row].astype(np.float64), initial=0)
        sinks = tensors.are_sinks(norms)
    return Norms(
        norms=[norm if math.isfinite(norm) else None for norm in norms.tolist()],
        positions=None if payload.positions is None else payload.positions.ravel().tolist(),
        sinks=np.flatnonzero(sinks).tolist(),
    )
