"""Rank the sentences that answer a message. Every face of recall uses this one ranking.

Nothing here is stored. What supersedes what is worked out among the turns that the caller sees, so
erasing a statement, or leaving its branch, brings the older one back.
"""

from collections.abc import Collection

from manifold.propositions import stored
from manifold.recall.findings import Memory
from manifold.recall.need_search import NeedSearch
from manifold.recall.reader import Reader
from manifold.recall.rules import questions
from manifold.recall.shortlist import Options
from manifold.recall.visibility import View, Views
from manifold.schemas.scopes import Viewer
from manifold.storage import Storage


class Memories:
    """Finds a store's memories."""

    def __init__(self, storage: Storage, views: Views) -> None:
        self._storage = storage
        self._views = views

    def find(
        self, message: str, scope: str | None = None, abandoned: Collection[int] = ()
    ) -> list[Memory]:
        """Return the sentences that answer a message, best first, whether or not they have States.

        Args:
            message: What the user said, of any length.
            scope: The caller's scope. Without one, only unscoped turns are seen.
            abandoned: The keys of the turns that the caller's branch has left behind.
        """
        stored.index_pending(self._storage)
        with self._storage.read():
            return self.rank(message, self._views.of(Viewer(scope), abandoned=abandoned), Options())

    def rank(self, message: str, view: View, options: Options) -> list[Memory]:
        """Like `find`, for any view. Call it inside a catalog read.

        Where the message asks several things, the best answer to each comes before any second best.
        """
        reader = Reader(self._storage, view)
        if questions.asks_about_oneself(message):
            needs = questions.about_oneself(reader.latest_about_oneself())
        else:
            needs = questions.read(message, view.holds, view.names_speaker)
        rankings = [
            NeedSearch(reader, view, need, number, options).memories()
            for number, need in enumerate(needs)
        ]
        ranked = sorted(
            ((place, memory) for ranking in rankings for place, memory in enumerate(ranking)),
            key=lambda pair: (pair[1].superseded_by is not None and len(needs) > 1, pair[0]),
        )
        distinct: dict[tuple[int, tuple[int, int]], Memory] = {}
        for _, memory in ranked:
            place = memory.turn.key, memory.passage.span
            if place not in distinct or (
                memory.superseded_by and not distinct[place].superseded_by
            ):
                distinct.pop(place, None)
                distinct[place] = memory
        return list(distinct.values())
