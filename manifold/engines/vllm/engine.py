"""`VllmEngine`: the patched vLLM behind the `Engine` protocol."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from manifold import files, validation
from manifold.codecs.replies import ReplyAccumulator
from manifold.engines.protocol import (
    CONTROL_FOLDER,
    Capabilities,
    CaptureParams,
    Completion,
    Job,
    ModelCard,
    MountCount,
    Prompt,
    is_prefilled,
)
from manifold.engines.vllm import deposits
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
_LONGEST_TIMEOUT = 10**6
_UNKNOWN_MOUNT_WARNING = (
    "The engine does not tell whether it has a mount, as it would from --signal-inject-from. "
    "Start it with VLLM_SERVER_DEV_MODE=1 to have that checked."
)


class VllmEngine:
    """A client of the patched vLLM, to pass to `store.generate` and `store.capture`.

    Making one sends no request. Close it after use, or use it as a context manager.

    Args:
        url: The engine's address, with or without `/v1`.
        captures: The folder that the engine writes its deposits to, as this machine sees it.
        model: The served name, needed only to pick a LoRA. The default is the first listed.
        api_key: The engine's key. The default is `$MANIFOLD_ENGINE_KEY`.
        exports: The folder for the lock, and for States on their way to the engine. All clients
            of one engine must use the same one. The default is `.manifold` in `captures`.
        path_map: Folders here, each with its absolute path on the engine's machine. The longest
            match wins.
        timeout: Seconds to wait for the lock, and again for a reply.
        deposit_timeout: Seconds to wait for a request's deposit.

    Attributes:
        url: The engine's address, without `/v1`.
        captures: The capture folder's absolute path.
        deposit_timeout: As given.
        client: The engine's HTTP routes, which the gateway shares.
        undo_log: The changes that are still to be undone, which the gateway shares too.

    Raises:
        NotFound: There is no folder `captures`.
        Unavailable: A folder above `captures` may not be entered.
        InvalidInput: The URL, the key, a timeout or a mapped path is malformed.
    """

    def __init__(
        self,
        url: str,
        captures: Folder,
        *,
        model: str | None = None,
        api_key: str | None = None,
        exports: Folder | None = None,
        path_map: Mapping[Any, Folder] | None = None,
        timeout: float = 600,
        deposit_timeout: float = 30,
    ) -> None:
        self.captures = _absolute(captures)
        _require_folder(self.captures)
        self._model = model
        self._timeout = _seconds(timeout, "timeout")
        self.deposit_timeout = _seconds(deposit_timeout, "deposit_timeout")
        self._exports = _absolute(exports or self.captures / CONTROL_FOLDER)
        self._path_map = {
            _absolute(here): _remote_path(there) for here, there in (path_map or {}).items()
        }
        self.client = VllmClient(url, api_key or os.environ.get("MANIFOLD_ENGINE_KEY"), timeout)
        self.undo_log = UndoLog(self.client, self._exports)
        self.url = self.client.url

    def __repr__(self) -> str:
        return f"<VllmEngine {self.url}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections to the engine, which keeps running."""
        self.client.close()

    @property
    def capabilities(self) -> Capabilities:
        """What this engine can do: one mount, at `first` or `all` positions, and no logits."""
        return CAPABILITIES

    def describe(self) -> ModelCard:
        """Ask the engine which model it runs.

        Returns:
            The model's card. vLLM does not report the width or the architecture.

        Raises:
            NotFound: The engine does not serve `model`.
            Unavailable: The engine does not answer.
        """
        return self.client.model_card(self._served_model())

    def run(self, job: Job) -> list[Completion]:
        """Run a job's prompts one at a time, and wait for their deposits. Nothing is stored.

        Args:
            job: The prompts, with their sampling, capture and mount.

        Returns:
            A completion for each prompt, in order. If a mounted request fails, the error is its
            completion's `failure`, so that the mount still gets a receipt.

        Raises:
            Incompatible: The job needs a capability that this engine lacks.
            Conflict: The job has no mount, and someone else's is on the engine.
            Unavailable: The engine does not answer, or its lock is not free in time.
        """
        require_supported(job)
        served = self._served_model()
        completions = [self._run_prompt(job, served, prompt) for prompt in job.prompts]
        self._attach_deposits([each for each in completions if each.deposit is not None])
        return completions

    def reset(self) -> EngineReset:
        """Unmount whatever anyone has mounted, and empty the prefix cache.

        Capture settings that a killed run left changed are restored too.

        Returns:
            What was unmounted and restored, and whether the cache was emptied.

        Raises:
            Incompatible: The engine has no `/signals` routes.
            Unavailable: The engine does not answer, or its lock is not free in time.
        """
        with self.lock(exclusive=True):
            if not (status := self.client.injection_status()):
                raise Incompatible(
                    f"{self.url} has no /signals routes, so it cannot be reset. Check the address, "
                    "and start the patched vLLM with VLLM_SERVER_DEV_MODE=1."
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
        """Open the lock that all of the engine's clients share. `run` takes it by itself.

        Args:
            exclusive: Keep all others out, as a change to the mount or the capture must.

        Returns:
            The lock, not yet acquired.
        """
        return EngineLock(self._exports, exclusive=exclusive, timeout=self._timeout)

    def mount_session(self) -> MountSession:
        """Begin one request's mount, count and undo, for a caller that sends the request itself.

        Returns:
            A session that has changed nothing yet. Use it only under the `lock`.
        """
        return MountSession(self.client, self.undo_log, self._path_map)

    def _run_prompt(self, job: Job, served: ServedModel, prompt: Prompt) -> Completion:
        # Whoever sets the capture needs the lock alone from the reading of its settings onwards.
        sets_capture = bool(job.capture and (job.capture.layers or job.capture.policy))
        with self.lock(exclusive=bool(job.writes) or sets_capture):
            self.undo_log.undo()
            status = self.client.capture_status()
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
        _require_no_mount(before := self.client.injection_status())
        done = self._complete(job, served, prompt)
        # A client that ignores the lock can mount while the request runs.
        _require_no_mount(status := self.client.injection_status(), before)
        if not status:
            done.warnings.append(_UNKNOWN_MOUNT_WARNING)
        return done

    def _complete(self, job: Job, served: ServedModel, prompt: Prompt) -> Completion:
        sampling = job.sampling
        body: dict[str, Any] = {
            "model": served.name,
            "max_tokens": sampling.max_tokens or 1,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
        }
        optional = {"min_tokens": sampling.min_tokens, "stop": sampling.stop}
        body |= {key: value for key, value in optional.items() if value}
        if sampling.seed is not None:
            body["seed"] = sampling.seed
        if self.client.returns_token_ids():
            body["return_token_ids"] = True
        if isinstance(prompt, str):
            document = self.client.complete("/v1/completions", body | {"prompt": prompt})
        else:
            if is_prefilled(prompt):
                body |= {"continue_final_message": True, "add_generation_prompt": False}
            document = self.client.complete("/v1/chat/completions", body | {"messages": prompt})
        reply = ReplyAccumulator()
        try:
            reply.feed(document)
            if not (isinstance(reply.id, str) and reply.id and reply.choices):
                raise ValueError("it has no id or no choice")
        except ValueError as error:
            raise Unavailable(
                f"The engine's reply is of no use ({error}). Check the URL."
            ) from None
        choice = reply.choices[0]
        done = Completion(reply.id, sampled=reply.sampled())
        done.prompt_token_ids = reply.prompt_token_ids or choice.prompt_token_ids
        if sampling.max_tokens:
            done.text, done.token_ids = choice.text, choice.token_ids
            done.finish_reason, done.reasoning = choice.finish_reason, choice.reasoning
        return done

    def _attach_deposits(self, completions: list[Completion]) -> None:
        awaited = {str(each.request_id): each for each in completions}
        found, unreadable = deposits.wait_for(self.captures, awaited, self.deposit_timeout)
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
                    f"No deposit came to {self.captures} within {self.deposit_timeout:g} s. The "
                    "engine may hold it until its next request; `manifold ingest` that folder "
                    "then, and the States take their place in the lineage."
                )

    def _served_model(self) -> ServedModel:
        models = self.client.models()
        for served in models:
            if self._model in (None, served.name, served.model):
                return served
        known = [served.name for served in models]
        raise NotFound(
            f"The engine does not serve {validation.quoted(self._model)}. It has: "
            f"{', '.join(known)}.",
            known,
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


def _seconds(given: float, name: str) -> float:
    if not isinstance(given, int | float) or not 0 < given <= _LONGEST_TIMEOUT:
        raise InvalidInput(
            f"{name} is {validation.quoted(given)}. Give seconds, above 0 and up to "
            f"{_LONGEST_TIMEOUT:,}."
        )
    return given


CAPABILITIES = Capabilities()
"""The patched vLLM does just what every engine must."""


def require_supported(job: Job) -> None:
    """Raise Incompatible unless the patched vLLM can do the job exactly as asked."""
    if missing := next(CAPABILITIES.missing_for(job), None):
        raise Incompatible(
            f"The patched vLLM cannot {missing}. Use the in-process engine for that."
        )
