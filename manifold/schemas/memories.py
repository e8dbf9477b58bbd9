"""Records of what is recalled for a reply, and of how it reaches the model."""

from pydantic import Field

from manifold.schemas.base import Record
from manifold.schemas.literals import DeliveryMode
from manifold.schemas.turns import Turn


class RecalledPassage(Record):
    """A stretch of a turn that is put before a model."""

    turn: Turn = Field(description="The turn in which it was said.")
    start: int = Field(description="Its first character in the turn's text, counted from 0.")
    end: int = Field(description="Where it ends.")
    text: str = Field(description="What it says. This is empty once the turn is erased.")


class Recalled(Record):
    """What was recalled for one reply."""

    passages: list[RecalledPassage] = Field(description="In the order in which they were said.")
    delivered: DeliveryMode | None = Field(
        description="`state` or `text`. It is null if nothing was recalled, or if the engine's "
        "count did not prove the mounts."
    )
    reason: str | None = Field(
        default=None, description="Why it did not go as a State. The store does not keep this."
    )
    forgotten: int = Field(
        default=0, description="How many more were of turns since forgotten, or in another scope."
    )


class FoundPassage(RecalledPassage):
    """A passage that answers a request, with its rows for the model that will read it."""

    key: int = Field(description="Its turn's key in this store, for an exchange's `recalled`.")
    trace: str | None = Field(default=None, description="The id of the trace that has its rows.")
    rows: list[list[int]] = Field(default=[], description="That trace's rows for each line.")
    reason: str | None = Field(default=None, description="Why it has no `trace`.")


class FoundPassages(Record):
    """The passages that answer a request, in the order in which they were said."""

    passages: list[FoundPassage]
