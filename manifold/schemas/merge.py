"""What a merge reports."""

from pydantic import Field

from manifold.schemas.base import Record
from manifold.schemas.literals import EdgeKind


class MergeNotice(Record):
    """Something that a merge did not bring, or brought in another form."""

    subject: str = Field(description="The State, conversation or model.")
    code: str = Field(description="The kind of reason, for programs.")
    reason: str = Field(description="The cause, and what to do about it.")


class Ancestor(Record):
    """A State that a selection needs only because something was made from it or ran under it."""

    id: str = Field(description="The State's id.")
    name: str | None = Field(description="Its name in the source.")
    via: EdgeKind = Field(description="The kind of edge by which its line leaves the selection's.")
    has_text: bool = Field(description="Its text comes too, since `ancestor_text` is set.")
    comes: bool = Field(description="False for a memory trace, which comes only with its text.")


class MergeReport(Record):
    """What a merge did, or what a dry run would do.

    Attributes:
        dry_run: Nothing was stored.
        states: How many States are new here.
        present: How many were here already.
        updated: How many of those gained a name, text, metadata or an edge.
        removed: How many stayed out because they were removed here, or hold erased words.
        conversations: How many conversations are new here.
        turns: How many turns are.
        receipts: How many receipts are.
        ancestors: The States that came only by mount, derived, mapped or recalled edges.
        clashes: What the two stores disagree on. Each stays as it is here until you settle it.
        damaged: What the source could not give intact.
        notes: What came in another form, and what stayed as you had made it here.
        left_behind: How many checkpoints, maps and so on the source has, which no merge brings.
    """

    dry_run: bool = False
    states: int = 0
    present: int = 0
    updated: int = 0
    removed: int = 0
    conversations: int = 0
    turns: int = 0
    receipts: int = 0
    ancestors: list[Ancestor] = Field(default=[])
    clashes: list[MergeNotice] = Field(default=[])
    damaged: list[MergeNotice] = Field(default=[])
    notes: list[MergeNotice] = Field(default=[])
    left_behind: dict[str, int] = Field(default={})

    @property
    def ok(self) -> bool:
        """Whether nothing clashed and nothing was damaged."""
        return not (self.clashes or self.damaged)
