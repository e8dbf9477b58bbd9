"""What an export reports, and what a State takes along to another store."""

from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from manifold import limits
from manifold.schemas.base import FailFastList, Record
from manifold.schemas.literals import EdgeKind, ExportFormat

_Id = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{32}$")]
_Missing = Annotated[str, StringConstraints(min_length=1, max_length=4 * limits.LABEL_LENGTH)]


class Exported(Record):
    """What an export wrote."""

    path: str
    format: ExportFormat
    dtype: str | None = Field(description="Of the values; None for sigcap, which keeps each one's.")
    states: list[str] = Field(description="Their ids, in the order of the selection.")
    warnings: list[str]


class Place(Record):
    """What a table says of a State's rows, beyond the State's own fields."""

    key: str | None = Field(description="Of the array that it was cut from.")
    place: str | None = Field(description="Its index in that array, such as `[3, :]`.")
    token_ids: list[int] | None


class Places(Record):
    places: list[Place]


class ExportedLineage(Record):
    """What one store records of a State beyond the State itself."""

    id: _Id
    name: str | None = None
    root: Literal["declared", "turn"] | None = Field(None, description="Why it is a root, if so.")
    parents: dict[EdgeKind, FailFastList[_Id]] = Field({}, description="Ids, by the kind of edge.")
    gaps: FailFastList[_Missing] = Field(
        [], description="Earlier turns or requests that had no State."
    )
