"""Find a request's deposits in the capture folder: by its id, never by being the newest.

A folder or a file that cannot be read is an error, and never counts as a deposit yet to come.
"""

import os
import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from manifold import files
from manifold.codecs import safetensors, sigcap
from manifold.errors import InvalidInput, ManifoldError, Unavailable
from manifold.schemas import names, uncertainty

_ID_LENGTH = 160  # The engine cuts an id to 180, after adding its own prefix and suffix.
_WORD_START = re.compile(r"(?<![A-Za-z0-9])")
_FEW_FRAGMENTS = 64
_GRACE_SECONDS = 1
"""How long a wait goes on for a file that is shut, in case its writer is about to open it up."""


class DepositFile(NamedTuple):
    """A deposit that was found, with the full request id from its metadata."""

    name: str
    data: bytes
    sampled: int | None
    """How many sampling rows the engine saw, which includes rejected speculative drafts."""
    request_id: str


class Search(NamedTuple):
    """What came of waiting for some requests' deposits."""

    found: dict[str, list[DepositFile]]
    unreadable: dict[str, ManifoldError]
    """For each request whose deposit or folder cannot be read, the error that says why."""


def file_names(folder: Path, requests: Iterable[str]) -> defaultdict[str, list[str]]:
    """List the files that may belong to each request, going by their names alone.

    It reads the folder once, however many requests there are, and keeps only the matches. Raises
    Unavailable if the folder cannot be read.
    """
    owners = defaultdict(list)
    for request in set(requests):
        part = sigcap.sanitize_request_id(request)[:_ID_LENGTH]
        for ending in ("-", ".") if len(part) < _ID_LENGTH else ("",):
            owners[part + ending].append(request)
    lengths = set(map(len, owners))
    found = defaultdict(list)
    for name in _list_files(folder):
        if not owners:
            break
        if len(owners) <= _FEW_FRAGMENTS:
            fragments = {fragment for fragment in owners if fragment in name}
        else:  # Slower for each name, but no slower for more requests.
            starts = [match.start() for match in _WORD_START.finditer(name)]
            fragments = {name[at : at + n] for at in starts for n in lengths} & owners.keys()
        for request in {request for fragment in fragments for request in owners[fragment]}:
            found[request].append(name)
    return found


def read(folder: Path, request: str, candidates: Iterable[str]) -> list[DepositFile]:
    """Read those of the named files that are this request's, going by their metadata.

    Raises:
        Unavailable: The system refuses one of them.
        InvalidInput: One is no safetensors file, and none of the others is the request's.
    """
    found, broken = [], None
    for name in sorted(candidates):
        try:
            if deposit := _read_if_for(folder / name, request):
                found.append(deposit)
        except InvalidInput as error:
            broken = InvalidInput(f"The deposit {folder / name} cannot be read. {error}")
    if broken and not found:
        raise broken
    return found


def wait_for(
    folder: Path,
    requests: Collection[str],
    timeout: float,
    earlier: Collection[str] = (),
    other_ids: Mapping[str, str] | None = None,
) -> Search:
    """Wait until each request has a deposit or is refused one, or for `timeout` seconds.

    The files in `earlier` are left out. `other_ids` has a second id by which the engine may know
    a request, and which is tried if the first finds nothing.
    """
    deadline, pause = time.monotonic() + timeout, 0.005
    found, unreadable = _search(folder, requests, earlier, other_ids or {})
    while (missing := set(requests) - found.keys()) and time.monotonic() < deadline:
        if all(isinstance(unreadable.get(request), Unavailable) for request in missing):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        time.sleep(pause := min(2 * pause, 0.15))
        more, unreadable = _search(folder, missing, earlier, other_ids or {})
        found |= more
    return Search(found, unreadable)


def _search(
    folder: Path, requests: Collection[str], earlier: Collection[str], other_ids: Mapping[str, str]
) -> Search:
    try:
        candidates = file_names(folder, [*requests, *other_ids.values()])
    except Unavailable as error:
        return Search({}, dict.fromkeys(requests, error))
    search = Search({}, {})
    for request in requests:
        sought = request if request in candidates else other_ids.get(request, request)
        try:
            if deposits := read(folder, sought, set(candidates[sought]).difference(earlier)):
                search.found[request] = deposits
        except (InvalidInput, Unavailable) as error:
            search.unreadable[request] = error
    return search


def _list_files(folder: Path) -> Iterator[str]:
    try:
        with os.scandir(folder) as listing:
            yield from (file.name for file in listing if file.name.endswith(".safetensors"))
    except OSError as error:
        raise Unavailable(f"The capture folder {folder} {files.why_unreadable(error)}") from None


def _read_if_for(path: Path, request: str) -> DepositFile | None:
    try:
        with path.open("rb") as file:
            head = file.read(9)
            head += file.read(max(0, (safetensors.header_end(head) or 0) - len(head)))
            metadata = safetensors.read_header(head).get("__metadata__")
            metadata = metadata if isinstance(metadata, dict) else {}
            if request not in names.request_id_forms(full_id := str(metadata.get("request_id"))):
                return None
            file.seek(0)
            data = file.read()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise Unavailable(f"The deposit {path} {files.why_unreadable(error)}") from None
    return DepositFile(path.name, data, uncertainty.rows_seen(metadata), full_id)
