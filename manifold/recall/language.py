"""The store's work on text, gathered so that it loads only when some text is asked about."""

from manifold.propositions import indexing, stored
from manifold.recall.retriever import Retriever
from manifold.recall.text_search import TextSearch
from manifold.schemas.turns import StoredProposition
from manifold.search.searcher import Searcher
from manifold.storage import Storage


class Language:
    def __init__(self, storage: Storage, searcher: Searcher) -> None:
        self._storage = storage
        self.texts = TextSearch(storage)
        self.recall = Retriever(storage, searcher, self.texts)

    def propositions(self, conversation: str | None) -> list[StoredProposition]:
        return stored.list_propositions(self._storage, conversation)

    def import_propositions(self, data: bytes) -> int:
        return stored.import_propositions(self._storage, data)

    def extract_again(self, replace_imported: bool) -> int:
        return indexing.extract_again(self._storage, replace_imported=replace_imported)
