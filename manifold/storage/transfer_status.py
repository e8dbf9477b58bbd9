"""How pushes and pulls have fared, for any process to see. Nothing depends on these notes."""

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


def contact(root: Path) -> Contact:
    try:
        return Contact.model_validate_json((root / _CONTACT).read_bytes())
    except (OSError, ValueError):
        return Contact()


def succeeded(root: Path) -> None:
    _keep(root, Contact(last_contact=datetime.now(UTC)))


def failed(root: Path, error: str) -> None:
    error = error.encode(errors="replace")[:_ERROR_BYTES].decode(errors="ignore")
    _keep(root, Contact(last_contact=contact(root).last_contact, error=error))


def unfinished_first_pull(root: Path) -> str | None:
    """The URL of a pull into the empty store that was begun and not finished."""
    try:
        return (root / _FIRST_PULL).read_text("utf-8", "replace")
    except OSError:
        return None


def begin_first_pull(root: Path, url: str) -> None:
    (root / _FIRST_PULL).write_text(url, "utf-8")


def end_first_pull(root: Path) -> None:
    (root / _FIRST_PULL).unlink(missing_ok=True)


def _keep(root: Path, note: Contact) -> None:
    """In place and at one length, since a full disk is among the failures to be told."""
    with suppress(OSError):
        (root / layout.CACHE).mkdir(exist_ok=True)
        with os.fdopen(os.open(root / _CONTACT, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.write(note.model_dump_json().encode().ljust(_CONTACT_BYTES))
            file.truncate()
