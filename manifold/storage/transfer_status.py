"""The outcome of the last push or pull, kept in small files for any process to read.

They are only for messages, `manifold status` and the timing of a mend, so losing them does no harm.
"""

import os
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from manifold.schemas.backup import Contact
from manifold.storage import layout

_CONTACT = Path(layout.CACHE, "contact.json")
_FIRST_PULL = Path(layout.CACHE, "first-pull")
_CONTACT_BYTES = 4096
_ERROR_BYTES = 1500


def last_contact(root: Path) -> Contact:
    """Return when a transfer last succeeded, and why one has failed since."""
    try:
        return Contact.model_validate_json((root / _CONTACT).read_bytes())
    except (OSError, ValueError):
        return Contact()


def record_success(root: Path) -> None:
    """Note that a transfer has just succeeded, which clears the last failure."""
    _write(root, Contact(last_contact=datetime.now(UTC)))


def record_failure(root: Path, error: str) -> None:
    """Note why a transfer in the background has failed."""
    error = error.encode(errors="replace")[:_ERROR_BYTES].decode(errors="ignore")
    _write(root, Contact(last_contact=last_contact(root).last_contact, error=error))


def is_damaged(root: Path, url: str) -> bool:
    """Return whether damage was found in this backup, and has not been mended since."""
    return _damage_mark(root, url).exists()


def record_damage(root: Path, url: str, *, is_damaged: bool) -> None:
    """Note whether the backup has damage that waits for a push."""
    mark = _damage_mark(root, url)
    with suppress(OSError):
        if is_damaged:
            mark.parent.mkdir(exist_ok=True)
            mark.touch()
        else:
            mark.unlink(missing_ok=True)


def unfinished_first_pull(root: Path) -> str | None:
    """Return the URL of a pull into the empty store that was begun and not finished."""
    try:
        return (root / _FIRST_PULL).read_text("utf-8", "replace")
    except OSError:
        return None


def begin_first_pull(root: Path, url: str) -> None:
    (root / _FIRST_PULL).write_text(url, "utf-8")


def end_first_pull(root: Path) -> None:
    (root / _FIRST_PULL).unlink(missing_ok=True)


def _damage_mark(root: Path, url: str) -> Path:
    return layout.remote_file(root, url, "damaged")


def _write(root: Path, contact: Contact) -> None:
    # In place and at a fixed length, since a full disk is one of the failures to record.
    with suppress(OSError):
        (root / layout.CACHE).mkdir(exist_ok=True)
        with os.fdopen(os.open(root / _CONTACT, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.write(contact.model_dump_json().encode().ljust(_CONTACT_BYTES))
            file.truncate()
