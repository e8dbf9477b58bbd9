"""The records of backups: snapshots, the results of pushes and pulls, and a store's status."""

from datetime import datetime

from pydantic import Field

from manifold import files, validation
from manifold.errors import Damaged, InvalidInput
from manifold.schemas.base import Record


class DamagedBackup(Damaged):
    """The damage is in the bucket, and not in the store."""


class Snapshot(Record):
    """The whole store at one moment, as a bucket holds it."""

    number: int = Field(description="Its place in the backup, from 1.")
    created_at: datetime = Field(description="When it was pushed.")
    states: int = Field(description="How many States it holds.")
    turns: int = Field(description="How many turns it holds.")


class SnapshotList(Record):
    """The snapshots of one backup."""

    url: str = Field(description="The backup: s3://bucket/prefix, or a folder.")
    snapshots: list[Snapshot] = Field(description="Oldest first.")
    damaged: list[str] = Field(default=[], description="The URLs of damaged manifests.")


class Transfer(Record):
    """The result of a push or a pull."""

    url: str = Field(description="The backup: s3://bucket/prefix, or a folder.")
    snapshot: Snapshot = Field(description="What the bucket and the store now both hold.")
    changed: bool = Field(description="False if there was nothing new.")
    objects: int = Field(description="How many objects were written, or read from.")
    bytes: int = Field(description="How many bytes were written, or read.")
    mended: bool = Field(
        default=False, description="Whether a push sent again what was lost or damaged."
    )
    damaged: list[str] = Field(
        default=[], description="The URLs of the damaged objects that a partial pull met."
    )
    lost: list[str] = Field(
        default=[], description="The ids of the States that a partial pull had to leave out."
    )
    lost_checkpoints: list[str] = Field(default=[], description="Those of such checkpoints.")


class Pruning(Record):
    """What a prune did, or in a dry run would do."""

    url: str = Field(description="The backup: s3://bucket/prefix, or a folder.")
    snapshot: int = Field(description="The number of the new snapshot, which is the whole store.")
    kept: list[Snapshot] = Field(description="The earlier snapshots that stay, oldest first.")
    shed: list[int] = Field(description="The numbers of those that go.")
    before_erasure: list[int] = Field(
        description="Those of them that go only because they may hold something erased."
    )
    bytes_written: int = Field(default=0, description="What was sent; 0 in a dry run.")
    bytes_deleted: int = Field(default=0, description="What was deleted; 0 in a dry run.")


class Contact(Record):
    """The outcome of a store's latest pushes and pulls."""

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
    damaged: bool = Field(
        default=False, description="Whether damage was found there, which no push has yet mended."
    )
    lost: list[str] = Field(
        default=[], description="The ids of the States that a partial pull from there left out."
    )
    states: int = Field(description="How many States the store holds.")
    new_states: int = Field(description="States that the snapshot lacks.")
    new_turns: int = Field(description="Turns that the snapshot lacks.")
    spooled: int = Field(description="Exchanges that a gateway has yet to record.")


def is_bucket_url(store: str) -> bool:
    """Return whether what was given as a store is a backup's URL."""
    return store.lower().startswith("s3:/")  # pathlib leaves one slash of the two.


def require_folder(store: str) -> None:
    """Raise InvalidInput if a URL was given where a store's folder is needed."""
    if is_bucket_url(store):
        raise InvalidInput(
            f"{validation.quoted(store)} is a backup, and a store is a folder. Make one from it "
            "with `manifold pull URL --store FOLDER`, or read it through `manifold serve --store "
            "URL`."
        )
    if files.is_url(store):
        raise InvalidInput(
            f"{validation.quoted(store)} is a URL, and a store is a folder on this machine. Reach "
            "a server with `manifold.connect(url)` or `--store http://HOST:PORT`, or copy a backup "
            "into a folder with `manifold pull s3://BUCKET/PREFIX --store FOLDER`."
        )
