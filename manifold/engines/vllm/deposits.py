"""Finding a request's deposit. It is found by its id, never by being the newest file."""

import os
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from manifold.codecs import safetensors, sigcap
from manifold.errors import InvalidInput
from manifold.schemas import names

_ID_IN_A_NAME = 160  # The engine cuts an id to 180, after adding its own prefix and suffix.


class DepositFile(NamedTuple):
    name: str
    data: bytes
    sampled: int | None
    """How many sampling rows the engine saw, which includes rejected speculative drafts."""
    request_id: str


def find(
    folder: Path, requests: Collection[str], earlier: Collection[str] = ()
) -> dict[str, list[DepositFile]]:
    """For each request that has any, its deposits, leaving out the files in `earlier`."""
    files = set(_files(folder)).difference(earlier)
    found: dict[str, list[DepositFile]] = {}
    for request in requests:
        mark = _mark(request)
        for name in files:
            if mark in name and (deposit := _if_of(folder / name, request)):
                found.setdefault(request, []).append(deposit)
    return found


def named_after(folder: Path, request: str) -> list[str]:
    """The files that may be of this request, going by their names alone."""
    mark = _mark(request)
    endings = ("-", ".") if len(mark) < _ID_IN_A_NAME else ("",)
    return sorted(name for name in _files(folder) if any(mark + end in name for end in endings))


def wait_for(
    folder: Path, requests: Collection[str], patience: float, earlier: Collection[str] = ()
) -> dict[str, list[DepositFile]]:
    deadline, pause = time.monotonic() + patience, 0.005
    found = find(folder, requests, earlier)
    while (missing := set(requests) - found.keys()) and time.monotonic() < deadline:
        time.sleep(pause := min(2 * pause, 0.15))
        found |= find(folder, missing, earlier)
    return found


def _files(folder: Path) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if name.endswith(".safetensors")]  # noqa: PTH208
    except OSError:
        return []


def _mark(request: str) -> str:
    return sigcap.as_in_a_file_name(request)[:_ID_IN_A_NAME]


def _if_of(path: Path, request: str) -> DepositFile | None:
    try:
        data = path.read_bytes()
        metadata = safetensors.read_header(data).get("__metadata__") or {}
    except (OSError, InvalidInput):
        return None
    if request not in names.request_id_forms(full_id := str(metadata.get("request_id"))):
        return None
    sampled = str(metadata.get("num_captured_positions", metadata.get("num_tokens")))
    return DepositFile(path.name, data, int(sampled) if sampled.isdecimal() else None, full_id)
