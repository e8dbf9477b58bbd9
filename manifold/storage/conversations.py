"""Reading conversations back: their turns, and a turn's tokens."""

from manifold.codecs import tokenizers, u24
from manifold.schemas import checks
from manifold.schemas.errors import NotFound
from manifold.schemas.turns import Tokens, Turn
from manifold.storage.catalog.turns import TurnRow
from manifold.storage.storage import Storage


def rows(storage: Storage, conversation: str) -> list[TurnRow]:
    if found := storage.turns.of_conversation(checks.label(conversation, "A conversation")):
        return found
    raise no_such(conversation)


def no_such(conversation: str) -> NotFound:
    return NotFound(
        f"There is no conversation {checks.quoted(conversation)}. `manifold show` gives a "
        "State's conversation."
    )


def turns(storage: Storage, conversation: str) -> list[Turn]:
    return [row.record() for row in rows(storage, conversation)]


def tokens(storage: Storage, conversation: str, position: int) -> Tokens:
    checks.whole_number(position, "A turn's position", 1, 2**31)
    turn = storage.turns.at(checks.label(conversation, "A conversation"), int(position) - 1)
    if turn is None or turn.tokens is None:
        raise NotFound(
            f"The store has no tokens for turn {position} of {checks.quoted(conversation)}. They "
            "come from `token_ids` in a transcript."
        )
    token_ids = u24.decode(turn.tokens)
    text = tokenizers.decode(turn.tokenizer, token_ids) if turn.tokenizer else None
    return Tokens(tokenizer=turn.tokenizer, token_ids=token_ids, text=text)
