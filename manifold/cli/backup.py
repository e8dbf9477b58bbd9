"""`manifold push`, `pull`, `snapshots`, `prune` and `status`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Annotated

import typer

import manifold
from manifold.cli import terminal
from manifold.cli.session import Session, command
from manifold.validation import counted, format_ranges

if TYPE_CHECKING:
    from manifold.schemas.backup import Pruning, Snapshot, Status, Transfer
    from manifold.store import BaseStore

app = typer.Typer()

BackupUrl = Annotated[
    str | None, typer.Argument(help="A folder, or s3://bucket/prefix. Default: the last one.")
]
EndpointUrl = Annotated[
    str | None,
    typer.Option(
        metavar="URL",
        help="The address of R2, or of another S3 that is not AWS. A push or a pull remembers it. "
        "Default: $AWS_ENDPOINT_URL.",
    ),
]
Push = Annotated[
    str | None,
    typer.Option(
        metavar="URL",
        help="Push to this backup in the background, with rests of 10 seconds to 5 minutes, and "
        "once more on stopping. The command exits with 1 if anything is then left out of it.",
    ),
]


@command(app, needs_folder=True)
def push(session: Session, url: BackupUrl = None, endpoint_url: EndpointUrl = None) -> None:
    """Back the store up to a folder, R2 or S3, as a new snapshot.

    Only what changed is sent, and writers go on meanwhile. If it is killed, push again. A store
    that does not descend from the newest snapshot is refused: pull first, push to a new prefix, or
    use `merge`.
    """
    with session.open_folder() as store, terminal.progress("Pushing") as progress:
        transfer = store.push(url, endpoint_url=endpoint_url, progress=progress)
    mended = ["Part of the backup was lost or damaged, and was sent again."] * transfer.mended
    session.show(transfer, [*mended, _transfer_line(transfer, "Pushed", "to")])


@command(app, needs_folder=True)
def pull(
    session: Session,
    url: BackupUrl = None,
    snapshot: Annotated[int | None, typer.Option(help="Its number. Default: the newest.")] = None,
    partial: Annotated[
        bool,
        typer.Option("--partial", help="From a damaged backup, restore all that is sound."),
    ] = False,
    endpoint_url: EndpointUrl = None,
) -> None:
    """Restore a backup, or catch up with it. Never overwrites work.

    To go back to an earlier snapshot, or to check one, pull it into a new folder. With --partial,
    the command lists the States that were lost and exits with 1.
    """
    from manifold.backup.pull import suggest_cures
    from manifold.backup.repository import Repository

    try:
        store = session.open_folder()
    except manifold.NotFound:
        if url is None:
            raise
        repository = Repository(url, endpoint_url, [], tolerant=partial)
        with suggest_cures(repository, snapshot):
            repository.choose(snapshot)  # A mistyped URL makes no store.
        store = session.open_folder(create=True)
    with store, terminal.progress("Pulling") as progress:
        transfer = store.pull(
            url, snapshot=snapshot, partial=partial, endpoint_url=endpoint_url, progress=progress
        )
    session.show(transfer, _pull_lines(transfer))
    raise typer.Exit(1 if transfer.lost or transfer.lost_checkpoints else 0)


@command(app)
def snapshots(session: Session, url: BackupUrl = None, endpoint_url: EndpointUrl = None) -> None:
    """List the snapshots in a backup."""
    from manifold.backup.repository import Repository
    from manifold.schemas.backup import SnapshotList

    repository = None
    if url is None or not session.is_remote:
        session.require_folder("Finding the last backup", "Or give the backup's URL.")
        try:
            with session.open_folder() as store:
                repository = Repository.for_store(store.storage, url, endpoint_url, tolerant=True)
        except (manifold.NotFound, manifold.Damaged):  # A URL is enough without a usable store.
            if url is None:
                raise
    repository = repository or Repository(str(url), endpoint_url, [], tolerant=True)
    listed = repository.snapshots()
    rows = [
        (each.number, _pushed_at(each), f"{each.states:,}", f"{each.turns:,}") for each in listed
    ]
    lines = terminal.table([("snapshot", "pushed", "States", "turns"), *rows], right=(0, 2, 3))
    damaged = [f"DAMAGED {each}" for each in repository.damaged_urls]
    session.show(
        SnapshotList(url=repository.url, snapshots=listed, damaged=repository.damaged_urls),
        [*lines, *damaged]
        if listed
        else damaged or [f"There are no snapshots at {repository.url}."],
    )


@command(app)
def prune(
    session: Session,
    keep: Annotated[int, typer.Option(metavar="N", help="How many of the newest snapshots stay.")],
    url: BackupUrl = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do it, and do not only say.")] = False,
    endpoint_url: EndpointUrl = None,
) -> None:
    """Shed a backup's old snapshots, and all that was erased.

    A snapshot from before the last erasure goes whatever --keep says. A bucket that keeps versions
    of objects still has the deleted ones until you expire them.
    """
    from rich.filesize import decimal

    with session.open() as store, terminal.progress("Pruning") as progress:
        done = store.prune(
            url, keep=keep, dry_run=not yes, endpoint_url=endpoint_url, progress=progress
        )
    if not yes:
        raise manifold.InvalidInput(
            f"That would write the store as snapshot {done.snapshot} at {done.url}, and "
            f"{_describe_pruning(done, 'keep')} Add --yes to do it."
        )
    sizes = f"Sent {decimal(done.bytes_written)}, and deleted {decimal(done.bytes_deleted)}."
    wrote = f"Wrote snapshot {done.snapshot} at {done.url}, and {_describe_pruning(done, 'kept')}"
    session.show(done, [wrote, sizes])


@command(app)
def status(session: Session) -> None:
    """Show what is not yet backed up. Needs no network."""
    with session.open() as store:
        report = store.status()
    session.show(report, _status_lines(report))


def background_push(
    store: "BaseStore", url: str | None, endpoint_url: str | None
) -> AbstractContextManager[None]:
    """Keep the backup at `url` up to date while the block runs, if `--push` gave one."""
    if url is None:
        return nullcontext()
    from manifold.backup import replication
    from manifold.store import local_storage

    return replication.push_in_background(local_storage(store), url, endpoint_url)


def _transfer_line(transfer: "Transfer", verb: str, preposition: str) -> str:
    from rich.filesize import decimal

    snapshot = transfer.snapshot
    if not transfer.changed:
        return f"Nothing new: the store is snapshot {snapshot.number} at {transfer.url}."
    return (
        f"{verb} snapshot {snapshot.number} ({counted(snapshot.states, 'State')}, "
        f"{counted(snapshot.turns, 'turn')}) {preposition} {transfer.url}: "
        f"{decimal(transfer.bytes)} in {counted(transfer.objects, 'object')}."
    )


def _describe_pruning(done: "Pruning", keep: str) -> str:
    def listed(numbers: list[int]) -> str:
        return f"snapshot{'s' * (len(numbers) > 1)} {format_ranges(numbers)}"

    text = f"shed {listed(done.shed)}" if done.shed else "shed none"
    if done.kept:
        kept = listed([each.number for each in done.kept])
        text += f", but {keep} {kept} (from {_pushed_at(done.kept[0])} on)"
    if done.before_erasure:
        text += (
            f". What was erased may be in {listed(done.before_erasure)}, so --keep does not apply"
        )
    return f"{text}."


def _pull_lines(transfer: "Transfer") -> Iterator[str]:
    yield from (f"DAMAGED {url}" for url in transfer.damaged)
    yield from (f"LOST {state}" for state in transfer.lost)
    yield from (f"LOST checkpoint {each}" for each in transfer.lost_checkpoints)
    yield _transfer_line(transfer, "Pulled", "from")
    if transfer.lost:
        yield _partial_copy_line(transfer.lost)
    elif transfer.damaged and not transfer.lost_checkpoints:
        yield "Nothing was lost. Mend the backup with `manifold push`."


def _partial_copy_line(lost: list[str]) -> str:
    return (
        f"The store lacks {counted(len(lost), 'State')} that the backup had lost, and cannot push "
        "there. Pull again once it is mended, or push to a new prefix."
    )


def _status_lines(status: "Status") -> Iterator[str]:
    new = f"{counted(status.new_states, 'State')} and {counted(status.new_turns, 'turn')}"
    if status.url is None:
        yield f"No backup of {new}. Make one with `manifold push FOLDER`, or s3://bucket/prefix."
    elif status.snapshot is None:
        yield f"No whole backup of {new}: a push to {status.url} has not finished."
    else:
        last = status.snapshot
        yield f"Last backup: snapshot {last.number} at {status.url}, {_pushed_at(last)}."
        if status.lost:
            yield _partial_copy_line(status.lost)
        elif status.damaged:
            yield "It is damaged. Run `manifold push`, which mends it."
        elif status.backed_up:
            yield f"It holds the whole store ({counted(status.states, 'State')})."
        elif status.new_states or status.new_turns:
            yield f"Not yet backed up: {new}, and any other change since. Run `manifold push`."
        else:
            yield "Not yet backed up: edits, such as names, edges or removals. Run `manifold push`."
    if status.error:
        since = f" since {status.last_contact:%Y-%m-%d %H:%M:%S %Z}" if status.last_contact else ""
        yield f"The last try in the background failed, and none has worked{since}. {status.error}"
    if status.spooled:
        yield (
            f"Not yet recorded, so in no backup: {counted(status.spooled, 'exchange')} in spool/. "
            "A running `manifold gateway` records them."
        )


def _pushed_at(snapshot: "Snapshot") -> str:
    return f"{snapshot.created_at:%Y-%m-%d %H:%M:%S %Z}"
