"""Mount on the patched vLLM, read its counter, and undo the change.

A mount and the capture settings are server-wide, so a note of how to undo a change goes on disk
before the change is made. If its maker is killed, or the engine cannot be reached, whoever next
holds the lock finds the note and undoes the change first.

The engine keeps mounted keys and values in its prefix cache, so the cache is reset on both sides of
a mount. A plain 200 is trusted to mean that it was, so `--no-enable-prefix-caching` is safest.
"""

import json
import logging
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from manifold import files
from manifold.codecs import safetensors, sigcap
from manifold.engines.protocol import MountCount, Write
from manifold.engines.vllm import lock
from manifold.engines.vllm.client import Json, VllmClient
from manifold.engines.vllm.patched_config import PatchedConfig
from manifold.errors import Incompatible, InvalidInput, ManifoldError

_log = logging.getLogger("manifold")
_ABORT_SECONDS = 5

STALE_CACHE_WARNING = (
    "The engine's prefix cache could not be reset, so mounted keys and values may reach other "
    "requests. Start the engine with --no-enable-prefix-caching."
)


class UndoLog:
    """The changes to the engine that are still to be undone, kept in `undo.json` in `folder`.

    The caller must hold the engine's lock: exclusively to `add`, and in either mode to undo.
    """

    def __init__(self, client: VllmClient, folder: Path) -> None:
        self.folder = folder
        self._client = client
        self._path = folder / "undo.json"

    def is_pending(self) -> bool:
        return self._path.exists()

    def read(self) -> Json:
        """Return the pending steps: `unmount`, and the capture settings to restore as `control`."""
        try:
            return dict(json.loads(self._path.read_bytes()))
        except FileNotFoundError:
            return {}
        except (OSError, TypeError, ValueError):  # Unmounting is safe whatever the note said.
            return {"unmount": True}

    def add(self, **steps: object) -> None:
        """Note more steps. The write is atomic, so that a kill cannot lose the earlier ones."""
        draft = self._path.with_suffix(".partial")
        try:
            with files.atomic_write(self._path, durable=False, draft=draft) as file:
                file.write(json.dumps(self.read() | steps).encode())
        except OSError as error:
            raise lock.unwritable(self.folder, error) from None

    def undo(self) -> list[str]:
        """Carry out the pending steps and return any warnings. On an error, the steps stay."""
        steps, warnings = self.read(), []
        if steps.get("unmount"):
            with suppress(Incompatible):  # The engine was restarted without injection.
                self._client.inject({})
            if not self._client.reset_prefix_cache():
                warnings.append(STALE_CACHE_WARNING)
        if steps.get("control"):
            with suppress(Incompatible, InvalidInput):  # It was restarted with other hooks.
                self._client.set_capture(steps["control"])
        for export in self.folder.glob(f"{'[0-9a-f]' * 32}.safetensors"):
            export.unlink(missing_ok=True)
        self._path.unlink(missing_ok=True)
        return warnings


class MountSession:
    """One request's changes to the engine: mount, send the request, and then `finish`.

    The caller holds the engine's lock throughout, exclusively if anything is changed, and calls
    `finish` whatever happens. Every method blocks.
    """

    def __init__(self, client: VllmClient, undo_log: UndoLog, path_map: Mapping[Path, str]) -> None:
        self._client = client
        self._undo_log = undo_log
        self._path_map = path_map
        self._mounted: Json | None = None
        """The settings that were sent, once the mount is in place."""
        self._config = PatchedConfig()
        self._tokens_before: int | None = None
        """The engine's total of prompt tokens when the mount was made."""
        self._warnings: list[str] = []

    def set_capture(self, wanted: dict[str, str], current: dict[str, str]) -> None:
        """Change the capture settings. `finish` restores the `current` ones."""
        self._undo_log.add(control=current)
        self._client.set_capture(wanted)

    def mount(self, write: Write, model: str) -> None:
        """Export the row to a file, have the engine mount it, and reset the prefix cache.

        Raises Incompatible, and changes nothing, if the engine would make some other write.
        """
        self._config = PatchedConfig.of(self._client)
        self._config.require_exact(write, self._client)
        if self._config.chunk_tokens is not None:
            self._tokens_before = self._client.prompt_tokens_read()
        if other := foreign_mount(self._client.injection_status()):
            _log.warning("Replacing a mount that Manifold did not make: %s", other)
        folder = self._undo_log.folder
        export = folder / f"{uuid.uuid4().hex}.safetensors"
        # No `max_requests`, which would hide another client's request from the count, and no
        # `at`, which older engines drop silently: the file says that it is of the write layer.
        settings = {
            "source": self._path_on_engine(export),
            "layer": write.layer,
            "mode": write.mode,
            "positions": write.positions,
            "alpha": write.alpha,
        }
        self._undo_log.add(unmount=True)
        try:
            export.write_bytes(_encode_row(write, model))
            self._client.inject(settings)
        except OSError as error:
            raise lock.unwritable(folder, error) from None
        except InvalidInput as error:
            raise InvalidInput(
                f"{error} If it cannot find the file, it sees {folder} under another path; "
                "give that with --path-map."
            ) from None
        except Incompatible:  # The engine has no injection at all, so it has none to undo.
            self._undo_log.add(unmount=False)
            raise
        finally:
            export.unlink(missing_ok=True)
        if not self._client.reset_prefix_cache():
            self._warnings.append(STALE_CACHE_WARNING)
        self._mounted = settings

    def finish(
        self, *, aborted: bool = False, prompt_tokens: int | None = None
    ) -> tuple[MountCount, list[str]]:
        """Read the counter, undo every change, and return the count and any warnings.

        With `aborted`, first give the request time to stop, since a counter may rise only as a
        request ends. An undo that fails is a warning, and is left to the lock's next holder.
        `prompt_tokens` is the length of the request's prompt, for an engine without metrics.
        """
        count = MountCount(None)
        try:
            if self._mounted is not None:
                if aborted:
                    self._wait_until_idle()
                count = self._read_count(self._mounted, prompt_tokens)  # Unmounting clears it.
        finally:
            try:
                self._warnings += self._undo_log.undo()
            except ManifoldError as error:
                self._warnings.append(
                    f"The engine could not be reset, and will be before the next request. {error}"
                )
        return count, list(dict.fromkeys(self._warnings))

    def _wait_until_idle(self) -> None:
        deadline = time.monotonic() + _ABORT_SECONDS
        with suppress(ManifoldError):  # Reading the count will report it.
            while time.monotonic() < deadline and (
                self._client.injection_status().get("seeded_requests")
                or self._client.capture_status().get("open_deposits")
            ):
                time.sleep(0.02)

    def _read_count(self, sent: Json, prompt_tokens: int | None) -> MountCount:
        """Read the counter, and doubt it unless the mount is still the one that was sent."""
        try:
            status = self._client.injection_status()
            if self._tokens_before is not None:
                read = (self._client.prompt_tokens_read() or 0) - self._tokens_before
                prompt_tokens = max(read, prompt_tokens or 0) or None
        except ManifoldError as error:
            return MountCount(None, f"The engine's counter could not be read. {error}")
        applied = status.get("applied")
        applied = applied if type(applied) is int and 0 <= applied < 2**53 else None
        if status.get("enabled") is False:
            doubt = "The mount was gone by the end: someone unmounted or restarted."
            return MountCount(applied, doubt)
        for key, value in sent.items():
            if status.get(key, value) != value:
                return MountCount(
                    applied,
                    f"The engine's mount has the {key} {status[key]!r}, not {value!r}. Another "
                    "client replaced it, or the engine is too old for that setting.",
                )
        # With the right count it ran alone, so only its length can have split its prompt.
        return MountCount(applied, self._config.chunk_doubt(prompt_tokens) if applied else None)

    def _path_on_engine(self, path: Path) -> str:
        for here in sorted(self._path_map, key=lambda here: -len(here.parts)):
            if path.is_relative_to(here):
                return f"{self._path_map[here].rstrip('/')}/{path.relative_to(here).as_posix()}"
        return str(path)


def foreign_mount(status: Json, before: Json | None = None) -> str | None:
    """Return the source of the live mount, if any. Call it while Manifold has nothing mounted.

    Given the status `before` a request, a mount that has been used up since then counts too.
    """
    is_spent = status.get("exhausted") and before in (None, status)
    is_live = status.get("enabled") is True and not is_spent
    return str(status.get("source") or "a State") if is_live else None


def _encode_row(write: Write, model: str) -> bytes:
    tensors = {"residual": write.rows, "residual.index": np.array([[0, write.layer]], np.float32)}
    return safetensors.encode(
        tensors, {"format": sigcap.FORMAT, "token_reduce": "built", "model": model}
    )
