"""The exceptions for every failure that a caller can expect.

ManifoldError
├── InvalidInput      the request is wrong in itself
│   └── TooLarge      it passes a stated limit
├── NotFound          nothing goes by that ref or name
├── Conflict          it clashes with what is stored, or fits several things
├── Incompatible      it mixes spaces, widths or format versions
├── NoAncestry        the answer needs lineage that was never recorded
├── Unverified        the engine's counter does not prove a mount
├── Damaged           the store's files are missing or fail their checksums
├── Unauthorized      the server wants a key
├── Forbidden         the server will not do that for this caller
└── Unavailable       the disk, the lock or the server failed; try again
"""

from collections.abc import Iterable
from typing import ClassVar


class ManifoldError(Exception):
    """The base of every expected failure. Its text names the cause and what to do about it.

    A remote store raises the same classes as a local one.

    Attributes:
        code: The error's name in JSON, such as `not_found`.
        status: The HTTP status that the server answers it with.
        candidates: What the caller may have meant: ids for an ambiguous ref, or names for a typo.
            It is often empty.
    """

    code: ClassVar[str] = "error"
    status: ClassVar[int] = 400

    def __init__(self, message: str, candidates: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.candidates = list(candidates)


class InvalidInput(ManifoldError):
    """The request is wrong in itself, whatever the store holds."""

    code = "invalid_input"
    status = 422


class TooLarge(InvalidInput):
    """The input exceeds a limit, which the message states."""

    code = "too_large"
    status = 413


class NotFound(ManifoldError):
    """Nothing has that ref or name. `candidates` may hold similar names."""

    code = "not_found"
    status = 404


class Conflict(ManifoldError):
    """The request clashes with what is stored, or a ref fits several States.

    For an ambiguous ref, `candidates` holds their ids.
    """

    code = "conflict"
    status = 409


class Incompatible(ManifoldError):
    """The request mixes spaces, widths or format versions."""

    code = "incompatible"
    status = 409


class NoAncestry(ManifoldError):
    """The answer needs lineage that was never recorded, or that has a gap."""

    code = "no_ancestry"
    status = 409


class Unverified(ManifoldError):
    """The engine's counter does not prove that a mount was applied.

    `candidates` holds the ids of the receipts.
    """

    code = "unverified"
    status = 409


class Damaged(ManifoldError):
    """The store's files are missing or fail their checksums. `Store.verify` says which."""

    code = "damaged"
    status = 409


class Unauthorized(ManifoldError):
    """The server requires a key, and got none or a wrong one."""

    code = "unauthorized"
    status = 401


class Forbidden(ManifoldError):
    """The server refuses this caller: its key may only read, say, or it is a web page."""

    code = "forbidden"
    status = 403


class Unavailable(ManifoldError):
    """The disk, the write lock, a server or an engine failed, or an extra is not installed.

    The same call may work later.
    """

    code = "unavailable"
    status = 503


def error_class(code: str) -> type[ManifoldError]:
    """Return the class with this `code`, so that an error crosses HTTP as itself."""
    classes = [ManifoldError]
    for candidate in classes:
        if candidate.code == code:
            return candidate
        classes.extend(candidate.__subclasses__())
    return ManifoldError
