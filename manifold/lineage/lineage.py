"""`store.lineage`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from manifold.lineage import links
from manifold.schemas.lineage import Edge, Walk, lineage_graph
from manifold.schemas.responses import Graph
from manifold.schemas.states import Ref, State
from manifold.storage import Storage, refs

if TYPE_CHECKING:
    import networkx as nx


class Lineage:
    """The recorded edges between States.

    The walks are imported on use, so that commands that need none do not wait for networkx.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def link(self, parent: Ref, child: Ref) -> Edge:
        """Declare that `child` came from `parent`. A parent given by full id may arrive later."""
        return self.link_many([(parent, child)])[0]

    def link_many(self, pairs: Iterable[tuple[Ref, Ref]]) -> list[Edge]:
        """Link each (parent, child) in one commit: all of them, or none."""
        with self._storage.write():
            return [links.link(self._storage, parent, child) for parent, child in pairs]

    def unlink(self, parent: Ref, child: Ref) -> State:
        """Cut the edges between two States, for good: ingest does not bring them back."""
        with self._storage.write():
            links.unlink(self._storage, parent, child)
            return self._get(child)

    def declare_root(self, ref: Ref) -> State:
        """Record that a State has no parents."""
        with self._storage.write():
            links.declare_root(self._storage, ref)
            return self._get(ref)

    def ancestors(self, ref: Ref, kinds: Iterable[str] | None = None) -> Walk:
        """Nearest first. Raises NoAncestry if the ancestry is `unknown` or `broken`."""
        from manifold.lineage import walks

        with self._storage.read():
            return walks.ancestors(self._storage, self._get(ref), kinds)

    def descendants(self, ref: Ref, kinds: Iterable[str] | None = None) -> Walk:
        """Nearest first. `complete` is false if a recorded child is not in the store."""
        from manifold.lineage import walks

        with self._storage.read():
            return walks.descendants(self._storage, self._get(ref), kinds)

    def path(self, a: Ref, b: Ref) -> Walk:
        """The States from `a` to `b`, both included. Raises NoAncestry if no edges join them."""
        from manifold.lineage import walks

        with self._storage.read():
            return walks.path(self._storage, self._get(a), self._get(b))

    def common_ancestors(self, a: Ref, b: Ref) -> Walk:
        """Nearest first; `a` or `b` counts if the other descends from it. Raises as `ancestors`."""
        from manifold.lineage import walks

        with self._storage.read():
            return walks.common_ancestors(self._storage, self._get(a), self._get(b))

    def graph(self) -> "nx.DiGraph[str]":
        """Every State's id, with edges from parent to child."""
        whole = self._whole()
        return lineage_graph(whole.states, whole.edges)

    def _whole(self) -> Graph:
        with self._storage.read():
            rows = self._storage.edges.between_present_states()
            edges = [Edge(parent=row.parent, child=row.child, kind=row.kind) for row in rows]
            return Graph(states=self._storage.states.all(), edges=edges)

    def _get(self, ref: Ref) -> State:
        return refs.resolve(self._storage, ref)
