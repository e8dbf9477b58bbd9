"""Read a stored conversation's turns, and a turn's tokens."""

from manifold import validation
from manifold.codecs import tokenizers, u24
from manifold.errors import NotFound
from manifold.schemas.turns import Tokens, Turn
from manifold.storage.catalog.turns import TurnRow
from manifold.storage.storage import Storage


def rows(storage: Storage, conversation: str) -> list[TurnRow]:
    """Return a conversation's catalog rows in order. Raises NotFound if it has none."""
    if found := storage.turns.of_conversation(validation.label(conversation, "A conversation")):
        return found
    raise not_found(conversation)


def turns(storage: Storage, conversation: str) -> list[Turn]:
    """Return a conversation's turns in order. Raises NotFound if it has none."""
    return [row.record() for row in rows(storage, conversation)]


def tokens(storage: Storage, conversation: str, position: int) -> Tokens:
    """Return the token ids of the turn at `position`, counted from 1, and their decoded text."""
    validation.whole_number(position, "A turn's position", 1, 2**31)
    turn = storage.turns.at(validation.label(conversation, "A conversation"), int(position) - 1)
    if turn is None or turn.tokens is None:
        raise NotFound(
            f"The store has no tokens for turn {position} of {validation.quoted(conversation)}. "
            "They come from `token_ids` in a transcript."
        )
    token_ids = u24.decode(turn.tokens)
    text = tokenizers.decode(turn.tokenizer, token_ids) if turn.tokenizer else None
    return Tokens(tokenizer=turn.tokenizer, token_ids=token_ids, text=text)


def not_found(conversation: str) -> NotFound:
    """Build the error for a conversation that the store lacks."""
    return NotFound(
        f"There is no conversation {validation.quoted(conversation)}. `manifold show` gives a "
        "State's conversation."
    )
