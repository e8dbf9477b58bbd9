"""The patched vLLM: one mount and one capture setting for all clients, and a folder of deposits."""

import logging
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from manifold import files, validation
from manifold.codecs import sigcap
from manifold.engines.protocol import (
    CONTROL_FOLDER,
    Capabilities,
    CaptureParams,
    Completion,
    Job,
    ModelCard,
    MountCount,
    Prompt,
    Write,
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
from manifold.schemas import names, uncertainty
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
        # The engine is given each request's id, since a proxy may put another in the reply.
        prompts = {secrets.token_hex(8): prompt for prompt in job.prompts}
        done = {key: self._run_prompt(job, served, each, key) for key, each in prompts.items()}
        awaited = {
            f"{'cmpl' if isinstance(prompts[key], str) else 'chatcmpl'}-{key}": each
            for key, each in done.items()
            if each.deposit is not None
        }
        self._attach_deposits(awaited, job.sampling.max_tokens or 1)
        return list(done.values())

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

    def _run_prompt(self, job: Job, served: ServedModel, prompt: Prompt, key: str) -> Completion:
        body, warnings = completions.request_body(self._client, served, prompt, job.sampling)

        def complete() -> Completion:
            route = completions.route_for(prompt)
            reply = completions.read_reply(self._client.complete(route, body | {"request_id": key}))
            return completions.completion_of(reply, job.sampling, warnings)

        # Whoever sets the capture needs the lock alone from the reading of its settings onwards.
        sets_capture = bool(job.capture and (job.capture.layers or job.capture.policy))
        with self.lock(exclusive=bool(job.writes) or sets_capture):
            self.undo_log.undo()
            status = self._client.capture_status()
            wanted, current = _capture_changes(job, status)
            session, prompt_tokens = self.mount_session(), None
            try:
                if wanted:
                    session.set_capture(wanted, current)
                if job.writes:
                    done = _complete_mounted(complete, session, job.writes[0], served)
                    prompt_tokens = len(done.prompt_token_ids or ()) or None
                else:
                    done = self._complete_unmounted(complete)
            finally:
                count, undo_warnings = session.finish(prompt_tokens=prompt_tokens)
        if done.failure is not None:
            count = MountCount(count.applied, f"The request failed. {done.failure}")
        done.counts = [count] if job.writes else []
        done.warnings += undo_warnings
        if done.request_id and job.capture:
            if status.get("enabled") is False or status.get("tier") == "off":
                done.warnings.append("The engine's capture is off, so there is no State.")
            else:
                done.deposit = b""  # Marks it as one whose deposit `run` waits for.
        return done

    def _complete_unmounted(self, complete: Callable[[], Completion]) -> Completion:
        _require_no_mount(before := self._client.injection_status())
        done = complete()
        # A client that ignores the lock can mount while the request runs.
        _require_no_mount(status := self._client.injection_status(), before)
        if not status:
            done.warnings.append(_UNKNOWN_MOUNT_WARNING)
        return done

    def _attach_deposits(self, awaited: dict[str, Completion], max_tokens: int) -> None:
        """Give each completion its deposit. `awaited` has them by the ids that were sent."""
        reply_ids = {sent: str(done.request_id) for sent, done in awaited.items()}
        found, unreadable = deposits.wait_for(
            self.captures, awaited, self._deposit_timeout, other_ids=reply_ids
        )
        for request, done in awaited.items():
            if request in found:
                _take_deposit(done, found[request][0], max_tokens)
                continue
            done.deposit = None
            if reply_ids[request] != request:
                if not names.is_completion_id(reply_ids[request]):
                    done.request_id = request
                done.warnings.append(
                    f"The request was sent as {request}, and its reply came as "
                    f"{validation.quoted(reply_ids[request])}. Have any proxy pass `request_id` "
                    "on and leave the reply's id alone, or the deposit may match neither."
                )
            if request in unreadable:
                done.warnings.append(
                    f"{unreadable[request]} Then `manifold ingest` the capture folder, and the "
                    "States take their place in the lineage."
                )
                _log.warning("%s", done.warnings[-1])
            else:
                done.warnings.append(
                    f"No deposit came to {self.captures} within {self._deposit_timeout:g} s. The "
                    "engine may hold it until its next request; `manifold ingest` that folder "
                    "then, and the States take their place in the lineage."
                )


def _complete_mounted(
    complete: Callable[[], Completion], session: MountSession, write: Write, served: ServedModel
) -> Completion:
    try:
        session.mount(write, served.base)
        return complete()
    except ManifoldError as error:
        return Completion(None, failure=error)


def _take_deposit(done: Completion, file: deposits.DepositFile, max_tokens: int) -> None:
    done.deposit_name, done.deposit = file.name, file.data
    if done.request_id not in names.request_id_forms(file.request_id):
        done.request_id = names.completion_id(file.request_id)
    if tokens := done.sampled:
        done.deposit, found = sigcap.with_verdict(file.data, tokens, is_cut=tokens == max_tokens)
        done.warnings += [uncertainty.MEANINGS[found]] if found else []
    # Drafts take a mount too. But fewer rows than tokens mean that some tokens took none.
    done.sampled = max(file.sampled or 0, tokens or 0) or None


def _capture_changes(job: Job, status: Json) -> tuple[dict[str, str], dict[str, str]]:
    """Return the capture settings that the job must change, and their current values."""
    capture = job.capture or CaptureParams()
    if job.sampling.max_tokens == 0 and not status.get("enabled"):
        # A prompt that is read in one step has one sampled position, whatever the policy.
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
