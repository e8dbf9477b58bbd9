"""Text search, recall, turns and propositions."""

from urllib.parse import quote

from fastapi import APIRouter, Response

from manifold.api.middleware.responses import json_response
from manifold.api.server.files import BINARY, Upload
from manifold.codecs import u24
from manifold.schemas.recall import RecallQuery, TextQuery
from manifold.schemas.responses import Count, OfferList, PropositionList, TextHits, TurnList
from manifold.schemas.turns import Tokens
from manifold.store import Store

READING_POSTS = {"/v1/recall", "/v1/search/text"}
UPLOADS = {"/v1/propositions"}


def router(store: Store) -> APIRouter:
    routes = APIRouter(tags=["recall"])

    @routes.post("/recall", response_model=OfferList)
    def recall(question: RecallQuery) -> Response:
        """States of the caller's space, each with its evidence and a mount plan or a reason."""
        return json_response(OfferList(offers=store.recall(**dict(question))))

    @routes.post("/search/text", response_model=TextHits)
    def search_text(question: TextQuery) -> Response:
        """The turns that best match some plain text."""
        return json_response(TextHits(hits=store.search_text(**dict(question))))

    @routes.get("/turns", response_model=TurnList)
    def turns(conversation: str) -> Response:
        """A conversation's turns, in order."""
        return json_response(TurnList(turns=store.turns(conversation)))

    @routes.get("/turns/tokens", response_model=Tokens)
    def tokens(conversation: str, position: int) -> Response:
        """A turn's token ids, and their text if the server has the tokenizer."""
        return json_response(store.tokens(conversation, position))

    @routes.get("/turns/tokens.u24", response_class=Response)
    def packed_tokens(conversation: str, position: int) -> Response:
        """The same as little-endian U24, with the tokenizer, percent-encoded, in `X-Tokenizer`."""
        found = store.tokens(conversation, position)
        headers = {"X-Tokenizer": quote(found.tokenizer or "")}
        return Response(u24.encode(found.token_ids), 200, headers, "application/octet-stream")

    @routes.get("/propositions", response_model=PropositionList)
    def propositions(conversation: str | None = None) -> Response:
        """The stored propositions of one conversation, or of all."""
        return json_response(PropositionList(propositions=store.propositions(conversation)))

    @routes.post("/propositions", response_model=Count, openapi_extra=BINARY)
    def import_propositions(body: Upload) -> Response:
        """Replace the propositions of the turns that a JSON Lines file names."""
        return json_response(Count(count=store.import_propositions(body)))

    @routes.post("/propositions/extract", response_model=Count)
    def extract_again(replace_imported: bool = False) -> Response:
        """Extract every turn's propositions again. The reply counts the turns."""
        return json_response(Count(count=store.extract_again(replace_imported=replace_imported)))

    return routes
