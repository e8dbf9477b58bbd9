"""Mount edges: from a verified receipt's source to every State of its requests.

A receipt names requests, so it makes no difference whether it or the deposit comes first.
"""

from collections.abc import Iterable

from manifold.lineage import ancestry, links
from manifold.storage import Storage
from manifold.storage.catalog.edges import EdgeRow


def relink(storage: Storage, requests: Iterable[str]) -> None:
    """Inside a write. `requests` are spelt as the receipts might spell them."""
    for mount in storage.receipts.mounts_on(requests):
        if not mount.verified:
            continue
        children = storage.turns.captures(mount.request)
        # A client can reuse a completion id, and then nothing says which request was mounted.
        is_certain = len({child.request_id for child in children}) == 1
        cuts = storage.edges.cuts(child.id for child in children)
        for child in children:
            edge = EdgeRow(child.id, mount.source, "mount")
            if not is_certain:
                storage.edges.delete(edge)
            elif (edge.child, edge.parent) not in cuts:
                links.record(storage, edge)
        ancestry.refresh(storage, [child.id for child in children])
