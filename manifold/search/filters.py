"""Which States a search may return."""

import numpy as np

from manifold.schemas.search import Selection
from manifold.schemas.tensors import Array
from manifold.search.index import SpaceIndex, View
from manifold.search.rows import label_code


def pool_of(index: SpaceIndex, view: View, among: Selection) -> Array:
    """A new mask over the view's rows."""
    rows = view.rows
    pool = np.array(rows.live)
    if among.named_only:
        pool &= index.named(view)
    if among.policy is not None:
        pool &= rows.policy == label_code(among.policy)
    if among.session is not None:
        pool &= rows.session == label_code(among.session)
    if among.since is not None:
        pool &= rows.created_at >= among.since
    if among.until is not None:
        pool &= rows.created_at < among.until
    return pool
