"""What the server captures, and the deposit that each request leaves."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from manifold import validation
from manifold.codecs import safetensors
from manifold.codecs.sigcap import deposit_file_name
from manifold.engines.protocol import CaptureParams
from manifold.errors import InvalidInput, Unavailable
from manifold.schemas.literals import CapturePolicy

Tier = Literal["off", "logit", "residual_raw"]

_LAYER_LIST = re.compile(r" *[0-9]{1,6} *(, *[0-9]{1,6} *)*")


class CaptureStatus(BaseModel):
    enabled: bool = True
    backend: str = "hook"
    tier: Tier
    max_tier: Tier = "residual_raw"
    tokens: CapturePolicy
    layers: list[int]
    hooked_layers: list[int]
    num_layers: int
    output_dir: str
    open_deposits: int
    recording: bool


@dataclass(frozen=True, slots=True)
class _CaptureSettings:
    tier: Tier
    tokens: CapturePolicy
    layers: tuple[int, ...]


class DepositWriter:
    def __init__(self, folder: Path, blocks: int, *, layers: str, tokens: str) -> None:
        self._folder = folder.absolute()
        self._blocks = blocks
        self._settings = _CaptureSettings("residual_raw", _policy(tokens), _layers(layers, blocks))
        self._open_deposits = 0
        with self._writing():
            self._folder.mkdir(parents=True, exist_ok=True)

    def change(self, *, tier: str | None, tokens: str | None, layers: str | None) -> None:
        """All that is given changes, or nothing does."""
        settings = self._settings
        if tier is not None:
            settings = replace(settings, tier=validation.one_of(tier, Tier, "tier of this engine"))
        if tokens is not None:
            settings = replace(settings, tokens=_policy(tokens))
        if layers is not None:
            settings = replace(settings, layers=_layers(layers, self._blocks))
        self._settings = settings

    def status(self) -> CaptureStatus:
        return CaptureStatus(
            tier=self._settings.tier,
            tokens=self._settings.tokens,
            layers=list(self._settings.layers),
            hooked_layers=list(range(self._blocks)),
            num_layers=self._blocks,
            output_dir=str(self._folder),
            open_deposits=self._open_deposits,
            recording=self._settings.tier != "off",
        )

    @contextmanager
    def recording(
        self, request_id: str
    ) -> Iterator[tuple[CaptureParams | None, Callable[[bytes], None]]]:
        """What a request that begins now captures, and a function that files its deposit."""
        settings = self._settings
        path = self._folder / deposit_file_name(request_id, datetime.now())

        def file(deposit: bytes) -> None:
            partial = path.with_name(f"{path.name}.partial")
            with self._writing():
                partial.write_bytes(_logit_only(deposit) if settings.tier == "logit" else deposit)
                partial.replace(path)

        capture = (
            None if settings.tier == "off" else CaptureParams(settings.layers, settings.tokens)
        )
        self._open_deposits += capture is not None
        try:
            yield capture, file
        finally:
            self._open_deposits -= capture is not None

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Unavailable(
                f"Cannot write deposits to {self._folder} ({error.strerror}). Make it a writable "
                "folder, or choose another with --captures."
            ) from None


def _policy(tokens: str) -> CapturePolicy:
    policy: CapturePolicy = validation.one_of(tokens, CapturePolicy, "choice of tokens")
    return policy


def _layers(layers: str, blocks: int) -> tuple[int, ...]:
    if layers == "last":
        return (blocks - 1,)
    if layers == "all":
        return tuple(range(blocks))
    listed = sorted(set(map(int, layers.split(",")))) if _LAYER_LIST.fullmatch(layers) else []
    if not listed or listed[-1] >= blocks:
        raise InvalidInput(
            f"{validation.quoted(layers)} is not a choice of this model's layers. Use last, all, or "
            f"numbers from 0 to {blocks - 1} with commas between."
        )
    return tuple(listed)


def _logit_only(deposit: bytes) -> bytes:
    tensors, metadata = safetensors.decode(deposit)
    kept = {name: tensor for name, tensor in tensors.items() if name.startswith("logit")}
    return safetensors.encode(kept, {**metadata, "tier": "logit", "dtypes": "float32"})
