"""Propositions: the sentences of a turn that are worth finding again."""

from pydantic import Field

from manifold.schemas.records import Many, Record
from manifold.schemas.words import Kind


class Proposition(Record):
    text: str = Field(description="Verbatim: the source text at `span`.")
    kind: Kind
    negated: bool
    keys: Many[str] = Field(description="Meaningful lemmas, and pairs of them.")
    span: tuple[int, int] = Field(description="Start and end, in characters of the source text.")
    binds: tuple[str, str] | None = Field(
        default=None, description="The two sides of a relationship, where they are plain to see."
    )
    extractor: str
    extractor_version: str


class StoredProposition(Proposition):
    """A proposition with its turn and that turn's States. One of these is a line of an export."""

    conversation: str
    position: int
    states: Many[str] = Field(default=[], description="Ids. An import works them out afresh.")
