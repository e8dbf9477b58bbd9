"""Read-only queries for browsing: pages of States, name search, excerpts, labels and turns."""

import math
from collections.abc import Sequence

import numpy as np

from manifold import limits, validation
from manifold.codecs import tokenizers, u24
from manifold.errors import Conflict, InvalidInput, NotFound, TooLarge
from manifold.schemas import metadata, names, tensors
from manifold.schemas.display import one_line
from manifold.schemas.literals import Site
from manifold.schemas.responses import Excerpts, Norms, ShownLabel, ShownLabels, StatePage
from manifold.schemas.states import Ref, State
from manifold.schemas.turns import Tokens, Turn
from manifold.schemas.where import Where, parse, write_term
from manifold.storage import filtering, refs
from manifold.storage.catalog.turns import TurnRow
from manifold.storage.storage import Storage

_EXCERPT_LENGTH = 120
_EXCERPT_READ = 8 * _EXCERPT_LENGTH  # More, since each run of whitespace shrinks to one space.
_LABELS_LISTED = 12


def list_states(
    storage: Storage,
    model: str | None,
    layer: int | None,
    site: Site | None,
    named_only: bool,
    where: Where,
    after: str | None,
    limit: int,
    newest_first: bool = False,
) -> StatePage:
    """Return a page of States in order of arrival, or its reverse.

    `after` is the previous page's `next`. It marks a State and not a count, so States that come or
    go meanwhile make no other appear twice or be skipped.
    """
    limit = validation.whole_number(limit, "The page size", 1, limits.PAGE)
    start = None if after is None else parse_cursor(after)
    with storage.read():
        spaces = space_keys(storage, model, layer, site)
        among = filtering.seqs(storage, parse(where), spaces)
        states, last, total = storage.states.page(
            spaces, named_only, among, start, limit, newest_first
        )
    return StatePage(states=states, total=total, next=None if last is None else str(last))


def space_keys(
    storage: Storage, model: str | None, layer: int | None, site: Site | None
) -> list[int] | None:
    """Return the keys of the spaces that fit, or None if nothing narrows them."""
    layer = None if layer is None else validation.layer_number(layer)
    site = None if site is None else validation.one_of(site, Site, "site")
    wanted = None if model is None else storage.models.get(model).key, layer, site
    return None if wanted == (None, None, None) else storage.models.space_keys_at(*wanted)


def parse_cursor(after: str) -> int:
    """Read the `next` of a page."""
    if not (after.isascii() and after.isdigit() and len(after) < 19):
        raise InvalidInput(f"{validation.quoted(after)} is not a cursor. Pass a page's `next`.")
    return int(after)


def find_by_name(storage: Storage, text: str, limit: int) -> list[State]:
    """Return the States that `text` may mean as a ref, and then those whose names contain it."""
    limit = validation.whole_number(limit, "The limit", 1, limits.NAMES_FOUND)
    text = validation.text(text, "The text").strip()
    with storage.read():
        found = _ref_candidates(storage, text, limit) if text else []
        if key := names.name_key(text):
            found += storage.states.with_name_containing(key, limit)
    return list({state.id: state for state in found}.values())[:limit]


def _ref_candidates(storage: Storage, text: str, limit: int) -> list[State]:
    try:
        state = refs.lookup(storage, text)
    except Conflict as several:
        return storage.states.by_ids(several.candidates[:limit])
    except NotFound:
        return []
    return [state] if state else []


def excerpts(storage: Storage, ids: Sequence[str]) -> Excerpts:
    """Return each State's first labels, and a line of its text, its last prompt or its reply."""
    if len(ids) > limits.PAGE:
        raise TooLarge(f"That is over {limits.PAGE:,} States. Ask for the rest in another call.")
    with storage.read():
        texts = storage.turns.prompt_starts(ids, _EXCERPT_READ)
        texts |= storage.labels.texts(ids, added_only=True)
        stored = storage.labels.metadata(ids)
    labels = {
        state: {key: _excerpt(metadata.as_text(own[key])) for key in keys[:_LABELS_LISTED]}
        for state, own in stored.items()
        if (keys := [key for key in own if not metadata.is_reserved(key)])
    }
    lines = {state: line for state, text in texts.items() if (line := _excerpt(text))}
    return Excerpts(excerpts=lines, labels=labels)


def _excerpt(text: str) -> str:
    return one_line(text[:_EXCERPT_READ], _EXCERPT_LENGTH)


def shown_labels(storage: Storage, ref: Ref) -> ShownLabels:
    """Return the text that a State was added with, and each label with the term that finds it."""
    with storage.read():
        state = refs.resolve(storage, ref).id
        text = storage.labels.texts([state], added_only=True).get(state)
        stored = storage.labels.metadata([state]).get(state, {})
    labels = [
        ShownLabel(key=key, value=metadata.as_text(value), term=write_term(key, "=", value))
        for key, value in stored.items()
        if not metadata.is_reserved(key)
    ]
    return ShownLabels(text=text, labels=labels)


def row_norms(storage: Storage, ref: Ref) -> Norms:
    """Return the Euclidean norm of each row of a State, and which rows are attention sinks."""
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


def conversation_rows(storage: Storage, conversation: str) -> list[TurnRow]:
    """Return a conversation's catalog rows in order. Raises NotFound if it has none."""
    if found := storage.turns.of_conversation(validation.label(conversation, "A conversation")):
        return found
    raise conversation_not_found(conversation)


def conversation_turns(storage: Storage, conversation: str) -> list[Turn]:
    """Return a conversation's turns in order. Raises NotFound if it has none."""
    return [row.record() for row in conversation_rows(storage, conversation)]


def turn_tokens(storage: Storage, conversation: str, position: int) -> Tokens:
    """Return the token ids of the turn at `position`, counted from 1, and their decoded text."""
    validation.whole_number(position, "A turn's position", 1, 2**31)
    with storage.read():
        turn = storage.turns.at(validation.label(conversation, "A conversation"), int(position) - 1)
        tokens = storage.turns.tokens(turn) if turn else None
    if turn is None or tokens is None:
        raise NotFound(
            f"The store has no tokens for turn {position} of {validation.quoted(conversation)}. "
            "They come from `token_ids` in a transcript."
        )
    token_ids = u24.decode(tokens)
    text = tokenizers.decode(turn.tokenizer, token_ids) if turn.tokenizer else None
    return Tokens(tokenizer=turn.tokenizer, token_ids=token_ids, text=text)


def conversation_not_found(conversation: str) -> NotFound:
    """Build the error for a conversation that the store lacks."""
    return NotFound(
        f"There is no conversation {validation.quoted(conversation)}. `manifold conversations` "
        "lists them."
    )
