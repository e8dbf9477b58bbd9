"""What an ingest is told, and what it reports."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from manifold.schemas import checks, names
from manifold.schemas.records import Record, validated

ModelString = Annotated[str, AfterValidator(names.model_string)]
Label = Annotated[str, AfterValidator(lambda text: checks.label(text, "A label"))]
Layer = Annotated[int, AfterValidator(checks.layer_number)]


class IngestOptions(Record):
    model_config = ConfigDict(extra="forbid", defer_build=False)

    model: ModelString | None = Field(
        default=None, description="Fills in a model that the source omits."
    )
    layer: Layer | None = Field(default=None, description="Fills in a layer that the source omits.")
    as_model: ModelString | None = Field(default=None, description="Overrides the source's model.")
    conversation_prefix: str = Field(
        default="", description="Goes before each conversation's name."
    )
    restore: bool = Field(
        default=False, description="Revive removed States, cut edges and old names."
    )
    dry_run: bool = Field(default=False, description="Report what would happen, and store nothing.")

    @classmethod
    def of(cls, *values: object) -> "IngestOptions":
        """From `Store.ingest`'s arguments, in order."""
        return validated(cls, **dict(zip(cls.model_fields, values, strict=True)))


class Notice(Record):
    """Why a file, or a part of one, was skipped or refused."""

    path: str
    reason: str
    code: str = Field(description="The kind of reason, for programs.")


class IngestReport(BaseModel):
    added: list[str] = Field(default=[], description="The ids of the new States.")
    turns: int = Field(default=0, description="How many turns were new.")
    named: list[str] = Field(default=[], description="Names given from alias files.")
    new_models: list[str] = Field(default=[], description="Models that this ingest created.")
    restored_edges: int = Field(default=0, description="Cut edges that `restore` brought back.")
    skipped: list[Notice] = []
    failed: list[Notice] = []

    def extend(self, other: "IngestReport") -> None:
        for name, value in other:
            setattr(self, name, getattr(self, name) + value)

    def __repr__(self) -> str:
        return (
            f"<IngestReport: {len(self.added)} added, {self.turns} turns, {len(self.named)} named, "
            f"{len(self.skipped)} skipped, {len(self.failed)} failed>"
        )

    __str__ = __repr__
