"""The records of an export: its report, and the labels and lineage that travel with a State."""

from typing import Annotated, Literal

from pydantic import Field, StringConstraints, TypeAdapter, ValidationError

from manifold import limits
from manifold.errors import InvalidInput
from manifold.schemas.base import FailFastList, Record
from manifold.schemas.literals import EdgeKind, ExportFormat
from manifold.schemas.metadata import Metadata

_Id = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{32}$")]
_Scope = Annotated[str, StringConstraints(max_length=limits.LABEL_LENGTH)]
_Gap = Annotated[str, StringConstraints(min_length=1, max_length=4 * limits.LABEL_LENGTH)]
_SCOPES = TypeAdapter(FailFastList[_Scope])

SCOPES_COLUMN = "manifold.scopes"
"""The column of a table that says whose each State is, as a JSON list."""
SCOPES_KEY = "exported_scopes"
"""The metadata key under which an ingest reads that column."""


def parse_scopes(cell: object) -> list[str]:
    """Read a cell of `SCOPES_COLUMN`."""
    try:
        return _SCOPES.validate_json(str(cell))
    except ValidationError:
        raise InvalidInput(f"Its `{SCOPES_COLUMN}` column was changed. Export it again.") from None


class Exported(Record):
    """What an export wrote."""

    path: str = Field(description="The file, or the folder of sigcap files.")
    format: ExportFormat = Field(description="As given, or as the suffix implied.")
    dtype: str | None = Field(description="Of the values; None for sigcap, which keeps each one's.")
    states: list[str] = Field(description="Their ids, in the order of the selection.")
    warnings: list[str] = Field(description="What was rounded, or may be misread by others.")


class Place(Record):
    """Where a State's rows came from, and its labels, for the columns of an exported table."""

    key: str | None = Field(description="The name of the array that it was cut from.")
    place: str | None = Field(description="Its index in that array, such as `[3, :]`.")
    token_ids: list[int] | None = Field(description="The token of each row, if known.")
    text: str | None = Field(None, description="The text that it was added or captured with.")
    labels: Metadata = Field({}, description="Its metadata, without the reserved keys.")
    scopes: list[str] = Field([], description='Whose it is; "" stands for no scope.')


class Places(Record):
    places: list[Place]


class ExportedLineage(Record):
    """A State's name, scope and lineage, as a sigcap file carries them to another store."""

    id: _Id
    name: str | None = None
    root: Literal["declared", "turn"] | None = Field(None, description="Why it is a root, if so.")
    parents: dict[EdgeKind, FailFastList[_Id]] = Field({}, description="Ids, by the kind of edge.")
    gaps: FailFastList[_Gap] = Field([], description="Earlier turns or requests that had no State.")
    scopes: FailFastList[_Scope] = Field([], description='Whose it is; "" stands for no scope.')
