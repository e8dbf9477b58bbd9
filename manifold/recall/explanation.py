"""Say why a recall query got no offer. Only what the query's own scope holds is looked at."""

from manifold import validation
from manifold.recall.retriever import Retriever
from manifold.recall.text_search import TextSearch
from manifold.schemas.recall import RecallQuery, TextQuery
from manifold.storage import Storage

_FILTERS = ("kind", "speaker", "conversation", "within", "where")


def why_no_offer(
    storage: Storage, retriever: Retriever, text_search: TextSearch, query: RecallQuery
) -> str:
    """Return the reason, with its cure if it has one, for a query that found nothing."""
    scope = query.viewer().scope
    where = f"in the scope {validation.quoted(scope)}" if scope else "without a scope"
    if query.text is None:
        return f"No State {where} is in that space and passes the filters."
    if not storage.conversations.count(query.viewer()):
        return f"There is no conversation {where}, and recall looks in no other scope."

    def first_turn(**changes: object) -> str | None:
        offers = retriever.offers(query.model_copy(update={"stateless": True, **changes}))
        return next((each.evidence.turn.id for each in offers if each.evidence.turn), None)

    if not query.wants_stateless() and (turn := first_turn()):
        return f"The turn {turn} matches, but has no State in that space. Add `--stateless`."
    given = [name for name in _FILTERS if getattr(query, name)]
    if given and (turn := first_turn(attend=False, **dict.fromkeys(given))):
        names = " or ".join(f"`{name}`" for name in given)
        return f"The turn {turn} matches, but {names} leaves it out."
    for hit in text_search.search(TextQuery(text=query.text, scope=scope or "", k=10)):
        if hit.direct and hit.turn.conversation:
            return (
                f"Nothing said {where} answers that. The turn {hit.turn.id} is the nearest by its "
                "words, but recall offers only a sentence that states an answer."
            )
    return f"Nothing said {where} has those words."
