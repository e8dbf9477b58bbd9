"""What pushes and pulls report, and what is not yet backed up."""

from datetime import datetime

from pydantic import Field

from manifold import validation
from manifold.errors import Damaged, InvalidInput
from manifold.schemas.base import Record


class DamagedBackup(Damaged):
    """The damage is in the bucket, and not in the store."""


def is_bucket_url(store: str) -> bool:
    return store.lower().startswith("s3:/")  # pathlib leaves one slash of the two.


def require_folder(store: str) -> None:
    if is_bucket_url(store):
        raise InvalidInput(
            f"{validation.quoted(store)} is a backup, and a store is a folder. Make one from it with "
            "`manifold pull URL --store FOLDER`, or read it through `manifold serve --store URL`."
        )


class Snapshot(Record):
    """The whole store at one moment, as a bucket holds it."""

    number: int
    created_at: datetime
    states: int
    turns: int


class SnapshotList(Record):
    url: str
    snapshots: list[Snapshot]


class Transfer(Record):
    """A push or a pull. Afterwards the bucket and the store both hold `snapshot`."""

    url: str
    snapshot: Snapshot
    changed: bool = Field(description="False if there was nothing new.")
    objects: int = Field(description="How many objects were written, or read from.")
    bytes: int
    mended: bool = Field(
        default=False, description="Whether a push sent again what the bucket had lost."
    )


class Contact(Record):
    last_contact: datetime | None = Field(
        default=None, description="When a push or a pull last went well, with news or without."
    )
    error: str | None = Field(
        default=None, description="Why one in the background has failed since then."
    )


class Status(Contact):
    """What is not yet backed up, as far as the store knows without asking the bucket."""

    url: str | None = Field(description="Where it last pushed to or pulled from.")
    snapshot: Snapshot | None = Field(description="The last one that it pushed or pulled there.")
    backed_up: bool = Field(description="Whether that snapshot holds all that the store does.")
    states: int
    new_states: int = Field(description="States that the snapshot lacks.")
    new_turns: int
    spooled: int = Field(description="Exchanges that a gateway has yet to record.")
