"""Records of checkpoints, and of how a reply was given its history."""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, ConfigDict, Field

from manifold.errors import InvalidInput
from manifold.schemas import hashing, names
from manifold.schemas.base import FailFastList, Label, ModelString, Record
from manifold.schemas.states import Ref, State, ref_text

ResumeMethod = Literal["replay", "checkpoint", "compact"]

_Count = Annotated[int, Field(ge=0, lt=2**63)]


class Checkpoint(Record):
    """What a model needs to go on from a turn without reading its history again."""

    id: str = Field(description="Its id, which is also a ref to resume from.")
    name: str | None = Field(description="The name that `compact` gave it.")
    kind: Literal["exact", "compact"] = Field(
        description="A compact one is lossy, and is used only by its name or id."
    )
    model: str = Field(description="The model that made it.")
    turn: str = Field(description="The turn that it ends with, such as `chat#4`.")
    scope: str | None = Field(description="Whose it is, which is as for that turn.")
    tokens: int = Field(description="How many tokens of history it stands for.")
    size: int = Field(description="The bytes that it adds to its parent's.")
    total_size: int = Field(description="The bytes that resuming reads, with its parents'.")
    parent: str | None = Field(description="The checkpoint that it extends, which may be removed.")
    source: str | None = Field(
        description="What was compacted: a turn's whole cache, or a compact checkpoint, by its id."
    )
    method: str | None = Field(description="How a compact one was made smaller.")
    ratio: float | None = Field(description="The ratio that `compact` was given.")
    created_at: datetime = Field(description="When it was stored.")

    def __str__(self) -> str:
        return f"{self.name} ({self.id[:8]})" if self.name else self.id[:8]


class CheckpointList(Record):
    """Checkpoints, oldest first."""

    checkpoints: list[Checkpoint]


class StoredFile(Record):
    """Bytes that the store keeps under their hash."""

    hash: str = Field(pattern=r"^[0-9a-f]{32}$", description="Their xxh3-128.")
    size: _Count


class Chain(Record):
    """The checkpoint to start from, if there is one, and the files that it needs."""

    checkpoint: Checkpoint | None = None
    segments: dict[str, StoredFile] = Field(
        default={}, description="By their checkpoints' ids, the oldest first and its own last."
    )
    variant: str | None = Field(default=None, description="Its weights, dtype and prefixes.")


class CheckpointDraft(Record):
    """A new checkpoint, whose segment has been uploaded. The segment itself says the rest."""

    model_config = ConfigDict(extra="forbid", defer_build=False)

    turn: _Count = Field(description="The `key` of the history that it has read.")
    model: ModelString
    parts: FailFastList[StoredFile] = Field(min_length=1, description="The segment, in order.")
    parent: Label | None = Field(default=None, description="The checkpoint that it extends.")
    source: Label | None = Field(default=None, description="A compact one that it was made from.")
    mounted: FailFastList[Label] = Field(default=[], description="The States read as prefixes.")
    name: Annotated[str, AfterValidator(names.valid_name)] | None = None


class ResumeReceipt(Record):
    """How a model was given the history before a reply, by the engine's own count."""

    method: ResumeMethod = Field(description="`checkpoint` is exact, and `compact` is lossy.")
    checkpoint: Label | None = Field(default=None, description="The id of the one that was used.")
    reused_tokens: _Count = Field(default=0, description="The prompt's tokens that came from that.")
    read_tokens: _Count | None = Field(
        default=None, description="The prompt's tokens that the engine read, if it said."
    )
    reason: Label | None = Field(
        default=None, description="Why a checkpoint was used only in part, or not at all."
    )


def checkpoint_ref(ref: Ref | Checkpoint) -> str:
    """Return a ref as checked text. A checkpoint gives its id, as a State does."""
    if not isinstance(ref, State) and hasattr(ref, "request_id"):
        raise InvalidInput("A run is not a ref. Give its `request_id`, or its `checkpoint`.")
    return ref.id if isinstance(ref, Checkpoint) else ref_text(ref)


def variant_of(weights: str, dtype: str, mounted: Sequence[str]) -> str:
    """Name what tells apart one model's checkpoints of one turn."""
    return hashing.content_hash(" ".join([weights, dtype, *mounted]).encode())
