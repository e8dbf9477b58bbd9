"""The report of `verify`."""

from typing import Literal

from pydantic import ConfigDict, Field

from manifold.schemas.base import Record

Remedy = Literal["table", "file", "cache", "backup", "checksum", "catalog", "store"]
"""Where a repair found a sound copy.

That is any data file of the `table`, a trace's own `file`, the search `cache` or the `backup`. A
row's `checksum` can undo one flipped bit, the rest of the `catalog` gives what can be derived, and
the `store` mends its backup.
"""


class Fault(Record):
    """One damaged State, checkpoint, file or row of the catalog."""

    state: str | None = Field(default=None, description="The damaged State's id.")
    checkpoint: str | None = Field(default=None, description="The damaged checkpoint's id.")
    file: str | None = Field(
        default=None, description="The damaged file within the store, or an object's URL."
    )
    row: str | None = Field(
        default=None, description="The catalog's damaged row, as in `12 of turns`."
    )
    problem: str = Field(description="What is wrong with it.")
    mended_from: Remedy | None = Field(
        default=None, description="Where a repair found a sound copy."
    )


class Verification(Record):
    """What a check of the store found, and what it repaired."""

    model_config = ConfigDict(frozen=False)

    states: int = Field(description="How many States were checked.")
    checkpoints: int = Field(default=0, description="How many checkpoints were checked.")
    damaged: list[Fault] = Field(description="The faults that remain.")
    mended: list[Fault] = Field(description="The faults that were repaired.")
    notes: list[str] = Field(description="Advice, and leftovers on disk that are not damage.")

    @property
    def is_sound(self) -> bool:
        """Whether no damage remains."""
        return not self.damaged
