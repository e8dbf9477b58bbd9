"""Changing what is server-wide on the engine, and always changing it back.

A note of what must be undone goes on disk before the change. If its maker is killed, or the engine
cannot be reached, whoever next holds the lock finds the note and undoes the change first.
"""

import json
import logging
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from manifold import validation
from manifold.codecs import safetensors, sigcap
from manifold.engines.protocol import MountCount, Write
from manifold.engines.vllm import lock
from manifold.engines.vllm.client import VllmClient
from manifold.errors import Conflict, Incompatible, InvalidInput, ManifoldError
from manifold.schemas.responses import EngineReset

_log = logging.getLogger("manifold")
_SETTLING_SECONDS = 5
_STALE_CACHE = (
    "The engine's prefix cache could not be reset, so mounted keys and values may reach other "
    "requests. Start the engine with --no-enable-prefix-caching."
)

UNKNOWN_MOUNT = (
    "The engine does not tell whether it has a mount, as it would from --signal-inject-from. "
    "Start it with VLLM_SERVER_DEV_MODE=1 to have that checked."
)


class UndoLog:
    """Every method needs the lock: `undo` in either form, and the others held alone."""

    def __init__(self, routes: VllmClient, folder: Path, path_map: Mapping[Path, str]) -> None:
        self._routes = routes
        self._folder = folder
        self._path_map = path_map
        self._note = folder / "undo.json"

    def is_owed(self) -> bool:
        return self._note.exists()

    def set_capture(self, wanted: dict[str, str], current: dict[str, str]) -> None:
        self._owe(control=current)
        self._routes.control(wanted)

    def mount(self, write: Write, model: str) -> "ActiveMount":
        if other := foreign_source(self._routes.injection_status()):
            _log.warning("Replacing a mount that Manifold did not make: %s", other)
        export = self._folder / f"{uuid.uuid4().hex}.safetensors"
        # No `max_requests`, which would hide another client's request from the count, and no
        # `at`, which older engines drop silently: the file says that it is of the write layer.
        asked = {
            "source": self._as_the_engine_sees(export),
            "layer": write.layer,
            "mode": write.mode,
            "positions": write.positions,
            "alpha": write.alpha,
        }
        self._owe(unmount=True)
        try:
            export.write_bytes(_one_row_file(write, model))
            self._routes.inject(asked)
        except OSError as error:
            raise lock.unwritable(self._folder, error) from None
        except InvalidInput as error:
            raise InvalidInput(
                f"{error} If it cannot find the file, it sees {self._folder} under another path; "
                "give that with --path-map."
            ) from None
        except Incompatible:  # It has no injection at all, so it has none to undo.
            self._owe(unmount=False)
            raise
        finally:
            export.unlink(missing_ok=True)
        warnings = [] if self._routes.reset_prefix_cache() else [_STALE_CACHE]
        return ActiveMount(self._routes, asked, warnings)

    def undo(self) -> list[str]:
        """Leave the engine as it was found, or raise and keep the note. Returns warnings."""
        owed, warnings = self._owed(), []
        if owed.get("unmount"):
            with suppress(Incompatible):  # It was restarted without injection.
                self._routes.inject({})
            if not self._routes.reset_prefix_cache():
                warnings.append(_STALE_CACHE)
        if owed.get("control"):
            with suppress(Incompatible, InvalidInput):  # It was restarted with other hooks.
                self._routes.control(owed["control"])
        for export in self._folder.glob(f"{'[0-9a-f]' * 32}.safetensors"):
            export.unlink(missing_ok=True)
        self._note.unlink(missing_ok=True)
        return warnings

    def clear(self, status: dict[str, Any]) -> EngineReset:
        self._owe(unmount=True)
        restored = self._owed().get("control") or {}
        warnings = self.undo()
        return EngineReset(
            unmounted=foreign_source(status | {"exhausted": False}),
            restored=restored,
            emptied_cache=_STALE_CACHE not in warnings,
            warnings=warnings,
        )

    def undo_or_warn(self) -> list[str]:
        try:
            return self.undo()
        except ManifoldError as error:
            return [f"The engine could not be reset, and will be before the next request. {error}"]

    def _owed(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._note.read_bytes()))
        except FileNotFoundError:
            return {}
        except (OSError, TypeError, ValueError):  # Unmounting is safe whatever it said.
            return {"unmount": True}

    def _owe(self, **steps: object) -> None:
        draft = self._note.with_suffix(".partial")  # A kill must not cost what was owed before.
        try:
            draft.write_text(json.dumps(self._owed() | steps))
            draft.replace(self._note)
        except OSError as error:
            raise lock.unwritable(self._folder, error) from None

    def _as_the_engine_sees(self, path: Path) -> str:
        for here in sorted(self._path_map, key=lambda here: -len(here.parts)):
            if path.is_relative_to(here):
                return f"{self._path_map[here].rstrip('/')}/{path.relative_to(here).as_posix()}"
        return str(path)


class ActiveMount:
    def __init__(self, routes: VllmClient, asked: dict[str, Any], warnings: list[str]) -> None:
        self._routes = routes
        self._asked = asked
        self.warnings = warnings

    def settle(self) -> None:
        """Give an abandoned request time to stop, since a counter may rise only as one ends."""
        deadline = time.monotonic() + _SETTLING_SECONDS
        with suppress(ManifoldError):  # Reading the count will say so.
            while time.monotonic() < deadline and (
                self._routes.injection_status().get("seeded_requests")
                or self._routes.capture_status().get("open_deposits")
            ):
                time.sleep(0.02)

    def count(self) -> MountCount:
        """Read before unmounting, which clears the counter."""
        try:
            status = self._routes.injection_status()
        except ManifoldError as error:
            return MountCount(None, f"The engine's counter could not be read. {error}")
        applied = status.get("applied")
        applied = applied if type(applied) is int and 0 <= applied < 2**53 else None
        if status.get("enabled") is False:
            return MountCount(
                applied, "The mount was gone by the end: someone unmounted or restarted."
            )
        for key, value in self._asked.items():
            if status.get(key, value) != value:
                return MountCount(
                    applied,
                    f"The engine's mount has the {key} {status[key]!r}, not {value!r}. Another "
                    "client replaced it, or the engine is too old for that setting.",
                )
        return MountCount(applied)


def foreign_source(status: dict[str, Any]) -> str | None:
    """What is mounted, at a moment when Manifold has nothing mounted."""
    is_live = status.get("enabled") is True and not status.get("exhausted")
    return str(status.get("source") or "a State") if is_live else None


def require_no_mount(status: dict[str, Any]) -> None:
    if source := foreign_source(status):
        raise Conflict(
            f"The engine has {validation.quoted(source)} mounted, so this run is no control. "
            "--signal-inject-from leaves its file mounted. Run `manifold engine reset`."
        )


def _one_row_file(write: Write, model: str) -> bytes:
    tensors = {"residual": write.rows, "residual.index": np.array([[0, write.layer]], np.float32)}
    return safetensors.encode(
        tensors, {"format": sigcap.FORMAT, "token_reduce": "built", "model": model}
    )
