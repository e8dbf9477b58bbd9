"""The patched vLLM: one mount and one capture setting for all clients, and a folder of deposits."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from manifold import files, validation
from manifold.engines.protocol import (
    CONTROL_FOLDER,
    Capabilities,
    CaptureParams,
    Completion,
    Job,
    ModelCard,
    MountCount,
    Prompt,
)
from manifold.engines.vllm import completions, deposits
from manifold.engines.vllm.client import Json, ServedModel, VllmClient
from manifold.engines.vllm.lock import EngineLock
from manifold.engines.vllm.mounts import STALE_CACHE_WARNING, MountSession, UndoLog, foreign_mount
from manifold.errors import (
    Conflict,
    Incompatible,
    InvalidInput,
    ManifoldError,
    NotFound,
    Unavailable,
)
from manifold.schemas.responses import EngineReset

Folder = str | os.PathLike[str]

_log = logging.getLogger("manifold")
_UNKNOWN_MOUNT_WARNING = (
    "The engine does not tell whether it has a mount, as it would from --signal-inject-from. "
    "Start it with VLLM_SERVER_DEV_MODE=1 to have that checked."
)


class PatchedServer:
    """Runs jobs under the engine's lock, one prompt at a time. `VllmEngine` has the arguments."""

    capabilities = Capabilities()
    refusal = "The patched vLLM cannot {}. Use the in-process engine for that."

    def __init__(
        self,
        client: VllmClient,
        captures: Folder,
        exports: Folder | None,
        path_map: Mapping[Any, Folder],
        *,
        timeout: float,
        deposit_timeout: float,
    ) -> None:
        self._client = client
        self.captures = _absolute(captures)
        _require_folder(self.captures)
        self._exports = _absolute(exports or self.captures / CONTROL_FOLDER)
        self._path_map = {_absolute(here): _remote_path(there) for here, there in path_map.items()}
        self._timeout = timeout
        self._deposit_timeout = deposit_timeout
        self.undo_log = UndoLog(client, self._exports)

    def card(self, served: ServedModel) -> ModelCard:
        return self._client.model_card(served)

    def run(self, job: Job, served: ServedModel) -> list[Completion]:
        done = [self._run_prompt(job, served, prompt) for prompt in job.prompts]
        self._attach_deposits([each for each in done if each.deposit is not None])
        return done

    def reset(self) -> EngineReset:
        with self.lock(exclusive=True):
            if not (status := self._client.injection_status()):
                raise Incompatible(
                    f"{self._client.url} has no /signals routes, so it cannot be reset. Check the "
                    "address, and start the patched vLLM with VLLM_SERVER_DEV_MODE=1."
                )
            self.undo_log.add(unmount=True)
            restored = self.undo_log.read().get("control") or {}
            warnings = self.undo_log.undo()
        return EngineReset(
            unmounted=foreign_mount(status | {"exhausted": False}),
            restored=restored,
            emptied_cache=STALE_CACHE_WARNING not in warnings,
            warnings=warnings,
        )

    def lock(self, *, exclusive: bool) -> EngineLock:
        return EngineLock(self._exports, exclusive=exclusive, timeout=self._timeout)

    def mount_session(self) -> MountSession:
        return MountSession(self._client, self.undo_log, self._path_map)

    def _run_prompt(self, job: Job, served: ServedModel, prompt: Prompt) -> Completion:
        # Whoever sets the capture needs the lock alone from the reading of its settings onwards.
        sets_capture = bool(job.capture and (job.capture.layers or job.capture.policy))
        with self.lock(exclusive=bool(job.writes) or sets_capture):
            self.undo_log.undo()
            status = self._client.capture_status()
            wanted, current = _capture_changes(job, status)
            session = self.mount_session()
            try:
                if wanted:
                    session.set_capture(wanted, current)
                if job.writes:
                    done = self._complete_mounted(job, served, prompt, session)
                else:
                    done = self._complete_unmounted(job, served, prompt)
            finally:
                count, warnings = session.finish()
        if done.failure is not None:
            count = MountCount(count.applied, f"The request failed. {done.failure}")
        done.counts = [count] if job.writes else []
        done.warnings += warnings
        if done.request_id and job.capture:
            if status.get("enabled") is False or status.get("tier") == "off":
                done.warnings.append("The engine's capture is off, so there is no State.")
            else:
                done.deposit = b""  # Marks it as one whose deposit `run` waits for.
        return done

    def _complete_mounted(
        self, job: Job, served: ServedModel, prompt: Prompt, session: MountSession
    ) -> Completion:
        try:
            session.mount(job.writes[0], served.base)
            return self._complete(job, served, prompt)
        except ManifoldError as error:
            return Completion(None, failure=error)

    def _complete_unmounted(self, job: Job, served: ServedModel, prompt: Prompt) -> Completion:
        _require_no_mount(before := self._client.injection_status())
        done = self._complete(job, served, prompt)
        # A client that ignores the lock can mount while the request runs.
        _require_no_mount(status := self._client.injection_status(), before)
        if not status:
            done.warnings.append(_UNKNOWN_MOUNT_WARNING)
        return done

    def _complete(self, job: Job, served: ServedModel, prompt: Prompt) -> Completion:
        token_ids = self._client.returns_token_ids()
        body = completions.request_body(served, prompt, job.sampling, token_ids=token_ids)
        reply = completions.read_reply(self._client.complete(completions.route_for(prompt), body))
        return completions.completion_of(reply, job.sampling)

    def _attach_deposits(self, waiting: list[Completion]) -> None:
        awaited = {str(each.request_id): each for each in waiting}
        found, unreadable = deposits.wait_for(self.captures, awaited, self._deposit_timeout)
        for request, done in awaited.items():
            if request in found:
                done.deposit_name, done.deposit, sampled, _ = found[request][0]
                done.sampled = sampled or done.sampled
            elif request in unreadable:
                done.deposit = None
                done.warnings.append(
                    f"{unreadable[request]} Then `manifold ingest` the capture folder, and the "
                    "States take their place in the lineage."
                )
                _log.warning("%s", done.warnings[-1])
            else:
                done.deposit = None
                done.warnings.append(
                    f"No deposit came to {self.captures} within {self._deposit_timeout:g} s. The "
                    "engine may hold it until its next request; `manifold ingest` that folder "
                    "then, and the States take their place in the lineage."
                )


def _capture_changes(job: Job, status: Json) -> tuple[dict[str, str], dict[str, str]]:
    """Return the capture settings that the job must change, and their current values."""
    capture = job.capture or CaptureParams()
    if job.sampling.max_tokens == 0 and not status.get("enabled"):
        # A prompt that is only read has one sampled position, the same row under any policy.
        capture = replace(capture, policy=None)
    if capture.layers is None and capture.policy is None:
        return {}, {}
    if not status.get("enabled"):
        raise Incompatible(
            "The engine does not let its capture be set. Start it with capture on and "
            "VLLM_SERVER_DEV_MODE=1, or leave out the layers and the policy."
        )
    layers = range(status.get("num_layers", 0)) if capture.layers == "all" else capture.layers
    wanted = {"layers": layers and _joined(layers), "tokens": capture.policy}
    current = {"layers": _joined(status.get("layers", ())), "tokens": str(status.get("tokens"))}
    changed = {key: str(value) for key, value in wanted.items() if value and value != current[key]}
    return changed, {key: current[key] for key in changed}


def _joined(layers: Sequence[int]) -> str:
    return ",".join(map(str, layers))


def _require_no_mount(status: Json, before: Json | None = None) -> None:
    if source := foreign_mount(status, before):
        raise Conflict(
            f"The engine has {validation.quoted(source)} mounted, so this run is no control. "
            "--signal-inject-from leaves its file mounted. Run `manifold engine reset`."
        )


def _require_folder(captures: Path) -> None:
    try:
        if captures.is_dir():
            return
    except OSError as error:
        raise Unavailable(f"The capture folder {captures} {files.why_unreadable(error)}") from None
    raise NotFound(
        f"There is no folder {captures}. Give the folder that the engine writes its deposits to, "
        "as this machine sees it."
    )


def _absolute(folder: Folder) -> Path:
    return Path(os.path.abspath(Path(folder).expanduser()))  # noqa: PTH100 - keeps symlinks


def _remote_path(folder: Folder) -> str:
    """Check a path on the engine's machine, which expands no `~` and has its own working folder."""
    if not str(folder).startswith("/"):
        raise InvalidInput(
            f"The path map leads to {validation.quoted(str(folder))}. Give the folder's absolute "
            "path on the engine's machine."
        )
    return str(folder)
