"""What the API process and a worker tell each other.

The protocol's positions end here. A worker knows only indices, which count a sequence's tokens
from 0, with any placeholders.
"""

from typing import Literal

from pydantic import BaseModel

from manifold_vllm.wire import Mode

RPC = "manifold_call"
"""The workers' method that calls a method of their `Hooks`."""
WINDOW = 256
"""How many of its newest rows a reduced capture keeps apart.

The engine computes past a reply's end: a spare step, rejected drafts, and whatever it gets through
before the API process has seen a stop string.
"""


class Write(BaseModel):
    """A mount, with its rows scaled and in the model's dtype."""

    layer: int
    mode: Mode
    rows: bytes
    indices: list[int]
    """Where the rows go: a row each, or one row at all of them."""
    goes_on: bool = False
    """The one row also goes at every later index."""


class Read(BaseModel):
    """A capture of the indices from `start` up to `stop`, or to the sequence's end before that."""

    layers: list[int]
    start: int
    stop: int
    keep: Literal["all", "last", "mean"] = "all"

    @property
    def most_rows(self) -> int:
        """How many rows a worker holds for it at most, over all its layers."""
        count = self.stop - self.start
        return len(self.layers) * (count if self.keep == "all" else min(count, WINDOW))


class Plan(BaseModel):
    """What to do in each of one prompt's sequences. It travels in the sampling parameters."""

    key: str
    """Random, since clients can repeat a request's id."""
    sequences: int = 1
    writes: list[Write] = []
    reads: list[Read] = []
    skipped: tuple[int, int] = (0, 0)
    """The range of the placeholders before the prompt, which no read takes."""
    cacheable: int
    """How many leading tokens may come from the prefix cache, as nothing is done to them."""


class Report(BaseModel):
    """What one worker did in one sequence."""

    counts: list[int] = []
    rows: list[bytes] = []
    """For each read, on the first worker alone."""
    failure: str | None = None
