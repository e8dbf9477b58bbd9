"""Tell questions and greetings, which people repeat, from the statements that an erasure is for."""

import re
from collections.abc import Sequence

from manifold.ingest import erased
from manifold.storage.catalog.turns import TurnRow

SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f])|\s*\n\s*")
_QUESTION_MARKS = ("?", "\uff1f", "\u061f")
_GREETING = re.compile(
    r"(?:(?:hello|hi|hey|greetings|welcome|goodbye|bye|thanks|thank you|please|ok|okay"
    r"|good (?:morning|afternoon|evening|night|day)|have a (?:nice|good|great) day"
    r"|how are you(?: doing)?|(?:nice|good) to (?:meet|see) you|see you(?: later| soon)?"
    r"|you(?: are|.re) welcome|(?:very|so) much|a lot|for (?:your|the) help"
    r"|there|again|friend|everyone|today)\b\W*+)++",
    re.IGNORECASE,
)


def is_small_talk(text: str) -> bool:
    """Return whether each sentence of a text is a question or an English greeting."""
    sentences = filter(None, SENTENCE_END.split(text.strip()))
    return all(each.endswith(_QUESTION_MARKS) or _GREETING.fullmatch(each) for each in sentences)


def replies_to_greetings(turns: Sequence[TurnRow]) -> set[int]:
    """Return the replies that answer only the greeting with which a conversation opens."""
    prompts = [t for t in turns if t.reply not in (None, t.key) and not erased.is_system_prompt(t)]
    first = {turn.reply for turn in turns if turn.position == 0 and turn.parent is None}
    told = {turn.reply for turn in prompts if not _GREETING.fullmatch(turn.text.strip())}
    return {
        turn.reply
        for turn in prompts
        if turn.reply and turn.reply in first and turn.reply not in told
    }
