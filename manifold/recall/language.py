"""The store's work on text, gathered so that it loads only when some text is asked about."""

from manifold.propositions import exchange, indexing
from manifold.recall.recall import Recall
from manifold.recall.text_search import TextSearch
from manifold.schemas.propositions import StoredProposition
from manifold.search.searcher import Searcher
from manifold.storage import Storage


class Language:
    def __init__(self, storage: Storage, searcher: Searcher) -> None:
        self._storage = storage
        self.texts = TextSearch(storage)
        self.recall = Recall(storage, searcher, self.texts)

    def propositions(self, conversation: str | None) -> list[StoredProposition]:
        return exchange.stored(self._storage, conversation)

    def import_propositions(self, data: bytes) -> int:
        return exchange.load(self._storage, data)

    def extract_again(self, replace_imported: bool) -> int:
        return indexing.extract_again(self._storage, replace_imported=replace_imported)
