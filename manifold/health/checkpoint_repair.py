"""Check every checkpoint's file against its hash, and restore the damaged ones from the backup."""

from manifold.errors import ManifoldError
from manifold.schemas.health import Fault, Remedy, Verification
from manifold.storage import Storage

_HINT = (
    "Make a damaged exact checkpoint again, or remove it with `manifold checkpoints ID --remove`. "
    "A compact one can be made again from its turn."
)


def verify_checkpoints(storage: Storage, report: Verification, *, repair: bool) -> None:
    """Add a fault to the report for each checkpoint that needs a damaged file."""
    files = storage.checkpoint_files
    report.checkpoints = len(storage.checkpoints.all())
    suspects = [digest for digest in storage.checkpoints.files() if files.view(digest) is None]
    if not (suspects or repair):
        return
    # A writer may have been at work. Only what is also wrong under the lock is damage.
    with storage.write():
        needed = storage.checkpoints.files()
        damaged = [digest for digest in suspects if digest in needed and files.view(digest) is None]
        restored = _restore(storage, damaged, report) if repair and damaged else set()
        for digest in damaged:
            if digest in restored:
                report.mended += _faults(storage, digest, "backup")
            else:
                report.damaged += _faults(storage, digest, None)
        if repair:
            files.sweep(needed)
            report.notes += [_HINT] * (len(restored) < len(damaged))


def _restore(storage: Storage, digests: list[str], report: Verification) -> set[str]:
    from manifold.backup import checkpoint_packs  # boto3 takes long to import.

    restored: set[str] = set()
    try:
        restored.update(checkpoint_packs.salvage(storage, digests))
    except ManifoldError as error:
        report.notes.append(f"The backup could not be read. {error}")
    return restored


def _faults(storage: Storage, digest: str, remedy: Remedy | None) -> list[Fault]:
    rows = storage.checkpoints.all(with_removed=True)
    file = str(storage.checkpoint_files.path(digest).relative_to(storage.root))
    problem = "A file that the checkpoint needs is missing or changed."
    return [
        Fault(checkpoint=row.id, file=file, problem=problem, mended_from=remedy)
        for row in storage.checkpoints.with_descendants(r.key for r in rows if r.hash == digest)
        if not row.is_removed
    ]
