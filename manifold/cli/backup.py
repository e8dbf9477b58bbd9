"""`manifold push`, `pull`, `snapshots` and `status`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Annotated

import typer

import manifold
from manifold.cli import terminal
from manifold.cli.session import Session, command
from manifold.validation import counted

if TYPE_CHECKING:
    from manifold.schemas.backup import Snapshot, Status, Transfer

app = typer.Typer()

Url = Annotated[
    str | None, typer.Argument(help="s3://bucket/prefix. Default: the one that was last used.")
]
EndpointUrl = Annotated[
    str | None,
    typer.Option(metavar="URL", help="The address of R2, or of another S3 that is not AWS."),
]
Push = Annotated[
    str | None,
    typer.Option(metavar="URL", help="Keep s3://bucket/prefix up to date, in the background."),
]


def pushing(
    store: "manifold.Store", url: str | None, endpoint_url: str | None
) -> AbstractContextManager[None]:
    """What `--push` does."""
    if url is None:
        return nullcontext()
    from manifold.backup import replication

    return replication.push_in_background(store.storage, url, endpoint_url)


@command(app)
def push(session: Session, url: Url = None, endpoint_url: EndpointUrl = None) -> None:
    """Back the store up to R2 or S3, as a new snapshot."""
    with session.open() as store, terminal.progress("Pushing") as progress:
        done = store.push(url, endpoint_url=endpoint_url, progress=progress)
    mended = ["The bucket had lost part of the backup, which was sent again."] * done.mended
    session.show(done, [*mended, _summary(done, "Pushed", "to")])


@command(app)
def pull(
    session: Session,
    url: Url = None,
    snapshot: Annotated[int | None, typer.Option(help="Its number. Default: the newest.")] = None,
    endpoint_url: EndpointUrl = None,
) -> None:
    """Restore a backup, or catch up with it. Never overwrites work."""
    from manifold.backup.pull import suggest_earlier_snapshot
    from manifold.backup.repository import Repository

    try:
        store = session.open()
    except manifold.NotFound:
        if url is None:
            raise
        with suggest_earlier_snapshot(archive := Repository(url, endpoint_url, []), snapshot):
            archive.choose(snapshot)  # A mistyped URL makes no store.
        store = session.open(create=True)
    with store, terminal.progress("Pulling") as progress:
        done = store.pull(url, snapshot=snapshot, endpoint_url=endpoint_url, progress=progress)
    session.show(done, [_summary(done, "Pulled", "from")])


@command(app)
def snapshots(session: Session, url: Url = None, endpoint_url: EndpointUrl = None) -> None:
    """List the snapshots in a backup."""
    from manifold.backup.repository import Repository
    from manifold.schemas.backup import SnapshotList

    try:
        with session.open() as store:
            archive = Repository.for_store(store.storage, url, endpoint_url)
    except (manifold.NotFound, manifold.Damaged):  # Which is when a backup is wanted most.
        if url is None:
            raise
        archive = Repository(url, endpoint_url, [])
    found = archive.snapshots()
    rows = [(each.number, _when(each), f"{each.states:,}", f"{each.turns:,}") for each in found]
    lines = terminal.table([("snapshot", "pushed", "States", "turns"), *rows], right=(0, 2, 3))
    session.show(
        SnapshotList(url=archive.url, snapshots=found),
        lines if found else [f"There are no snapshots at {archive.url}."],
    )


@command(app)
def status(session: Session) -> None:
    """Show what is not yet backed up. Needs no network."""
    with session.open() as store:
        found = store.status()
    session.show(found, _standing(found))


def _summary(done: "Transfer", verb: str, preposition: str) -> str:
    from rich.filesize import decimal

    snapshot = done.snapshot
    if not done.changed:
        return f"Nothing new: the store is snapshot {snapshot.number} at {done.url}."
    return (
        f"{verb} snapshot {snapshot.number} ({counted(snapshot.states, 'State')}, "
        f"{counted(snapshot.turns, 'turn')}) {preposition} {done.url}: {decimal(done.bytes)} in "
        f"{counted(done.objects, 'object')}."
    )


def _standing(found: "Status") -> Iterator[str]:
    new = f"{counted(found.new_states, 'State')} and {counted(found.new_turns, 'turn')}"
    if found.url is None:
        yield f"No backup of {new}. Make one with `manifold push s3://bucket/prefix`."
    elif found.snapshot is None:
        yield f"No whole backup of {new}: a push to {found.url} has not finished."
    else:
        last = found.snapshot
        yield f"Last backup: snapshot {last.number} at {found.url}, {_when(last)}."
        if found.backed_up:
            yield f"It holds the whole store ({counted(found.states, 'State')})."
        elif found.new_states or found.new_turns:
            yield f"Not yet backed up: {new}, and any other change since. Run `manifold push`."
        else:
            yield "Not yet backed up: edits, such as names, edges or removals. Run `manifold push`."
    if found.error:
        since = f" since {found.last_contact:%Y-%m-%d %H:%M:%S %Z}" if found.last_contact else ""
        yield f"The last try in the background failed, and none has worked{since}. {found.error}"
    if found.spooled:
        yield (
            f"Not yet recorded, so in no backup: {counted(found.spooled, 'exchange')} in spool/. "
            "A running `manifold gateway` records them."
        )


def _when(snapshot: "Snapshot") -> str:
    return f"{snapshot.created_at:%Y-%m-%d %H:%M:%S %Z}"
