"""What a check of the store found, and what an erasure left."""

from typing import Literal

from pydantic import ConfigDict, Field

from manifold.schemas.base import Record

Remedy = Literal["table", "file", "cache", "backup"]


class Fault(Record):
    state: str | None = Field(default=None, description="The damaged State's id.")
    file: str | None = Field(default=None, description="The damaged file, within the store.")
    problem: str
    mended_from: Remedy | None = None


class Verification(Record):
    model_config = ConfigDict(frozen=False)

    states: int = Field(description="How many were read.")
    damaged: list[Fault]
    mended: list[Fault]
    notes: list[str]

    @property
    def is_sound(self) -> bool:
        return not self.damaged


class Erasure(Record):
    state: str = Field(description="The erased State's id.")
    turns: int = Field(description="How many turns lost their text.")
    remains: list[str] = Field(description="Where the store still holds the same bytes, and why.")
    notes: list[str]
