"""The plain files in an uncompressed tar archive.

`tarfile` decodes each header. Its own walk is not used, because on several Pythons a crafted
archive makes that loop for ever, recurse without end, or take quadratic time.
"""

import tarfile
from collections.abc import Iterator

from manifold import limits
from manifold.errors import InvalidInput, TooLarge

_BLOCK = tarfile.BLOCKSIZE
_PLAIN = (tarfile.REGTYPE, tarfile.AREGTYPE, tarfile.CONTTYPE)
_WITHOUT_DATA = (tarfile.LNKTYPE, tarfile.SYMTYPE, tarfile.DIRTYPE)


def looks_like(data: bytes) -> bool:
    return data[257:263] in (b"ustar\0", b"ustar ")


def files(data: bytes) -> list[tuple[str, memoryview, dict[bytes, bytes]]]:
    """Return each file's name, content and pax records, without links, folders or sparse files."""
    found = []
    pax: dict[bytes, bytes] = {}  # What the headers before an entry say of it.
    try:
        for entry, content in _entries(memoryview(data)):
            if entry.type == tarfile.XHDTYPE:
                pax |= _pax_records(_header_text(content))
            elif entry.type == tarfile.GNUTYPE_LONGNAME:
                pax[b"path"] = _header_text(content).partition(b"\0")[0]
            elif entry.type != tarfile.GNUTYPE_LONGLINK:
                if entry.type in _PLAIN and not any(b"GNU.sparse" in key for key in pax):
                    name = pax.get(b"path", b"").decode(errors="replace") or entry.name
                    found.append((name, content, pax))
                pax = {}
    except (tarfile.TarError, ValueError) as error:
        raise InvalidInput(f"The tar archive is broken ({error}). Send it again.") from None
    return found


def _entries(data: memoryview) -> Iterator[tuple[tarfile.TarInfo, memoryview]]:
    offset = 0
    for _ in range(limits.ARCHIVE_ENTRIES + 1):
        block = bytes(data[offset : offset + _BLOCK])
        if not block.strip(b"\0"):
            return
        entry = tarfile.TarInfo.frombuf(block, "utf-8", "replace")
        start, size = offset + _BLOCK, 0 if entry.type in _WITHOUT_DATA else entry.size
        if not 0 <= size <= len(data) - start:
            raise ValueError("it ends inside a file")
        yield entry, data[start : start + size]
        offset = start + size + -size % _BLOCK
    raise TooLarge(f"The archive has over {limits.ARCHIVE_ENTRIES:,} entries. Send it in parts.")


def _header_text(content: memoryview) -> bytes:
    if len(content) > limits.ARCHIVE_HEADER_BYTES:
        raise TooLarge(
            f"The archive has a header of over {limits.ARCHIVE_HEADER_BYTES:,} bytes. "
            "Pack it with shorter names, and without extended attributes."
        )
    return bytes(content)


def _pax_records(text: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the key and value of each record, which is `<its length> <key>=<value>\\n`."""
    while text.strip(b"\0"):
        digits = text[:20].partition(b" ")[0]
        if not (digits.isdigit() and len(digits) + 1 < (length := int(digits)) <= len(text)):
            raise ValueError("an extended header is malformed")
        key, _, value = text[len(digits) + 1 : length - 1].partition(b"=")
        yield key, value
        text = text[length:]
