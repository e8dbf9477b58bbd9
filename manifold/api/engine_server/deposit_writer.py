"""The engine server's capture settings, and the deposit that it writes for each request."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from manifold import files, validation
from manifold.codecs import safetensors
from manifold.codecs.sigcap import deposit_file_name
from manifold.engines.protocol import CaptureParams
from manifold.errors import InvalidInput, Unavailable
from manifold.schemas.literals import CapturePolicy

CaptureTier = Literal["off", "logit", "residual_raw"]

_LAYER_LIST = re.compile(r" *[0-9]{1,6} *(, *[0-9]{1,6} *)*")


class ControlRequest(BaseModel):
    """The body of `POST /signals/control`. A setting that is left out stays as it is."""

    tier: str | None = Field(default=None, description="off, logit or residual_raw.")
    tokens: str | None = Field(default=None, description="last, first, mean or all.")
    layers: str | None = Field(default=None, description="last, all, or a list such as 0,15,29.")


class CaptureStatus(BaseModel):
    """What is being captured, and the folder that deposits go to."""

    enabled: bool = True
    backend: str = "hook"
    tier: CaptureTier
    max_tier: CaptureTier = "residual_raw"
    tokens: CapturePolicy
    layers: list[int]
    hooked_layers: list[int]
    num_layers: int
    output_dir: str
    open_deposits: int
    recording: bool


@dataclass(frozen=True, slots=True)
class _CaptureSettings:
    tier: CaptureTier
    tokens: CapturePolicy
    layers: tuple[int, ...]


class DepositWriter:
    """Holds the capture settings, and writes deposits to `folder`. `blocks` counts the layers."""

    def __init__(self, folder: Path, blocks: int, *, layers: str, tokens: str) -> None:
        self._folder = folder.absolute()
        self._blocks = blocks
        self._settings = _CaptureSettings(
            "residual_raw", _parse_policy(tokens), _parse_layers(layers, blocks)
        )
        self._open_deposits = 0
        with self._disk_errors():
            self._folder.mkdir(parents=True, exist_ok=True)

    def configure(self, request: ControlRequest) -> None:
        """Change the settings for later requests. If any is invalid, none changes."""
        settings = self._settings
        if request.tier is not None:
            tier = validation.one_of(request.tier, CaptureTier, "tier of this engine")
            settings = replace(settings, tier=tier)
        if request.tokens is not None:
            settings = replace(settings, tokens=_parse_policy(request.tokens))
        if request.layers is not None:
            settings = replace(settings, layers=_parse_layers(request.layers, self._blocks))
        self._settings = settings

    def status(self) -> CaptureStatus:
        """Return the current settings, as `/signals/status` reports them."""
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
    def for_request(
        self, request_id: str
    ) -> Iterator[tuple[CaptureParams | None, Callable[[bytes], None]]]:
        """Yield what a request that begins now captures, and a function that writes its deposit."""
        settings = self._settings
        path = self._folder / deposit_file_name(request_id, datetime.now())

        def write_deposit(deposit: bytes) -> None:
            # Not synced: the deposit only has to be whole when a reader sees its name.
            draft = path.with_name(f"{path.name}.partial")
            with self._disk_errors(), files.atomic_write(path, durable=False, draft=draft) as file:
                file.write(_logit_only(deposit) if settings.tier == "logit" else deposit)

        is_off = settings.tier == "off"
        capture = None if is_off else CaptureParams(settings.layers, settings.tokens)
        self._open_deposits += capture is not None
        try:
            yield capture, write_deposit
        finally:
            self._open_deposits -= capture is not None

    @contextmanager
    def _disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Unavailable(
                f"Cannot write deposits to {self._folder} ({error.strerror}). Make it a writable "
                "folder, or choose another with --captures."
            ) from None


def _parse_policy(tokens: str) -> CapturePolicy:
    policy: CapturePolicy = validation.one_of(tokens, CapturePolicy, "choice of tokens")
    return policy


def _parse_layers(layers: str, blocks: int) -> tuple[int, ...]:
    if layers == "last":
        return (blocks - 1,)
    if layers == "all":
        return tuple(range(blocks))
    listed = sorted(set(map(int, layers.split(",")))) if _LAYER_LIST.fullmatch(layers) else []
    if not listed or listed[-1] >= blocks:
        raise InvalidInput(
            f"{validation.quoted(layers)} is not a choice of this model's layers. Use last, all, "
            f"or numbers from 0 to {blocks - 1} with commas between."
        )
    return tuple(listed)


def _logit_only(deposit: bytes) -> bytes:
    """Strip a deposit down to what the tier `logit` holds."""
    tensors, metadata = safetensors.decode(deposit)
    kept = {name: tensor for name, tensor in tensors.items() if name.startswith("logit")}
    return safetensors.encode(kept, {**metadata, "tier": "logit", "dtypes": "float32"})
