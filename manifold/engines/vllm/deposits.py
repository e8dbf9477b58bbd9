"""Finding a request's deposit. It is found by its id, never by being the newest file."""

import os
import re
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from manifold.codecs import safetensors
from manifold.schemas import names
from manifold.schemas.errors import InvalidInput

_ID_IN_A_NAME = 160  # The engine cuts an id to 180, after adding its own prefix and suffix.


class Deposit(NamedTuple):
    name: str
    data: bytes
    sampled: int | None
    """How many sampling rows the engine saw, which includes rejected speculative drafts."""


def find(folder: Path, requests: Collection[str]) -> dict[str, list[Deposit]]:
    """The deposits that have arrived, for each request that has any."""
    try:
        files = [name for name in os.listdir(folder) if name.endswith(".safetensors")]  # noqa: PTH208
    except OSError:
        return {}
    found: dict[str, list[Deposit]] = {}
    for request in requests:
        mark = re.sub(r"[^A-Za-z0-9._-]", "_", request)[:_ID_IN_A_NAME]
        for name in files:
            if mark in name and (deposit := _if_of(folder / name, request)):
                found.setdefault(request, []).append(deposit)
    return found


def wait_for(folder: Path, requests: Collection[str], patience: float) -> dict[str, list[Deposit]]:
    deadline, pause = time.monotonic() + patience, 0.005
    found = find(folder, requests)
    while (missing := set(requests) - found.keys()) and time.monotonic() < deadline:
        time.sleep(pause := min(2 * pause, 0.15))
        found |= find(folder, missing)
    return found


def _if_of(path: Path, request: str) -> Deposit | None:
    try:
        data = path.read_bytes()
        metadata = safetensors.read_header(data).get("__metadata__") or {}
    except (OSError, InvalidInput):
        return None
    if request not in names.spellings(str(metadata.get("request_id"))):
        return None
    sampled = str(metadata.get("num_captured_positions", metadata.get("num_tokens")))
    return Deposit(path.name, data, int(sampled) if sampled.isdecimal() else None)
