"""Find a request's deposits in the capture folder: by its id, never by being the newest."""

import os
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from manifold.codecs import safetensors, sigcap
from manifold.errors import InvalidInput
from manifold.schemas import names

_ID_LENGTH = 160  # The engine cuts an id to 180, after adding its own prefix and suffix.


class DepositFile(NamedTuple):
    """A deposit that was found, with the full request id from its metadata."""

    name: str
    data: bytes
    sampled: int | None
    """How many sampling rows the engine saw, which includes rejected speculative drafts."""
    request_id: str


def find(
    folder: Path, requests: Collection[str], earlier: Collection[str] = ()
) -> dict[str, list[DepositFile]]:
    """Return the deposits of each request that has any, leaving out the files in `earlier`."""
    files = set(_list_files(folder)).difference(earlier)
    found: dict[str, list[DepositFile]] = {}
    for request in requests:
        part = _name_part(request)
        for name in files:
            if part in name and (deposit := _read_if_for(folder / name, request)):
                found.setdefault(request, []).append(deposit)
    return found


def file_names(folder: Path, request: str) -> list[str]:
    """List the files that may belong to this request, going by their names alone."""
    part = _name_part(request)
    endings = ("-", ".") if len(part) < _ID_LENGTH else ("",)
    return sorted(
        name for name in _list_files(folder) if any(part + end in name for end in endings)
    )


def wait_for(
    folder: Path, requests: Collection[str], timeout: float, earlier: Collection[str] = ()
) -> dict[str, list[DepositFile]]:
    """Repeat `find` until every request has a deposit, or `timeout` seconds have passed."""
    deadline, pause = time.monotonic() + timeout, 0.005
    found = find(folder, requests, earlier)
    while (missing := set(requests) - found.keys()) and time.monotonic() < deadline:
        time.sleep(pause := min(2 * pause, 0.15))
        found |= find(folder, missing, earlier)
    return found


def _list_files(folder: Path) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if name.endswith(".safetensors")]  # noqa: PTH208
    except OSError:
        return []


def _name_part(request: str) -> str:
    return sigcap.sanitize_request_id(request)[:_ID_LENGTH]


def _read_if_for(path: Path, request: str) -> DepositFile | None:
    try:
        data = path.read_bytes()
        metadata = safetensors.read_header(data).get("__metadata__") or {}
    except (OSError, InvalidInput):
        return None
    if request not in names.request_id_forms(full_id := str(metadata.get("request_id"))):
        return None
    sampled = str(metadata.get("num_captured_positions", metadata.get("num_tokens")))
    return DepositFile(path.name, data, int(sampled) if sampled.isdecimal() else None, full_id)
