"""The patched vLLM as an engine."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from manifold import validation
from manifold.codecs.chat import ReplyAccumulator
from manifold.engines.protocol import (
    CONTROL_FOLDER,
    Capabilities,
    Completion,
    Job,
    ModelCard,
    MountCount,
    Prompt,
)
from manifold.engines.vllm import capabilities, deposits
from manifold.engines.vllm.client import ServedModel, VllmClient
from manifold.engines.vllm.lock import EngineLock
from manifold.engines.vllm.mounts import UNKNOWN_MOUNT, UndoLog, require_no_mount
from manifold.errors import Incompatible, InvalidInput, ManifoldError, NotFound, Unavailable
from manifold.schemas import names
from manifold.schemas.responses import EngineReset

# MERGED: The checks on what a VllmEngine is given.


Folder = str | os.PathLike[str]

_LONGEST_WAIT = 10**6


def _absolute(given: Folder) -> Path:
    return Path(os.path.abspath(Path(given).expanduser()))  # noqa: PTH100 - keeps symlinks as given


def _remote_path(given: Folder) -> str:
    """A path on the engine's machine, which expands no `~` and has its own working folder."""
    if not str(given).startswith("/"):
        raise InvalidInput(
            f"The path map leads to {validation.quoted(str(given))}. Give the folder's absolute path "
            "on the engine's machine."
        )
    return str(given)


def _seconds(given: float, name: str) -> float:
    if not isinstance(given, int | float) or not 0 < given <= _LONGEST_WAIT:
        raise InvalidInput(
            f"{name} is {validation.quoted(given)}. Give seconds, above 0 and up to {_LONGEST_WAIT:,}."
        )
    return given


class VllmEngine:
    """The engine at `url`, whose deposits appear in the folder `captures`.

    States go to it through `exports`, by default a folder inside `captures`. That also holds the
    lock, so all clients of one engine must use the same. `path_map` maps folders here to their
    paths on the engine's machine. `model` is the served name, needed only to pick a LoRA.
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
        if not self.captures.is_dir():
            raise NotFound(
                f"There is no folder {self.captures}. Give the folder that the engine writes its "
                "deposits to, as this machine sees it."
            )
        self._model = model
        self._timeout = _seconds(timeout, "timeout")
        self._deposit_timeout = _seconds(deposit_timeout, "deposit_timeout")
        self._exports = _absolute(exports or self.captures / CONTROL_FOLDER)
        mapped = {_absolute(here): _remote_path(there) for here, there in (path_map or {}).items()}
        self._routes = VllmClient(url, api_key or os.environ.get("MANIFOLD_ENGINE_KEY"), timeout)
        self._custody = UndoLog(self._routes, self._exports, mapped)
        self.url = self._routes.url

    def __repr__(self) -> str:
        return f"<VllmEngine {self.url}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._routes.close()

    @property
    def capabilities(self) -> Capabilities:
        """What this engine can do: one mount, at `first` or `all` positions, and no logits."""
        return capabilities.CAPABILITIES

    def describe(self) -> ModelCard:
        return self._card(self._served(self._model))

    def reset(self) -> EngineReset:
        """Unmount whatever is mounted, by anyone, empty the prefix cache, and say what was done."""
        with self._ticket(alone=True):
            if not (status := self._routes.injection_status()):
                raise Incompatible(
                    f"{self.url} has no /signals routes, so it cannot be reset. Check the address, "
                    "and start the patched vLLM with VLLM_SERVER_DEV_MODE=1."
                )
            return self._custody.clear(status)

    def run(self, job: Job) -> list[Completion]:
        capabilities.require_supported(job)
        served = self._served(self._model)
        completions = [self._run_one(job, served, prompt) for prompt in job.prompts]
        self._attach_deposits([each for each in completions if each.deposit is not None])
        return completions

    def _run_one(self, job: Job, served: ServedModel, prompt: Prompt) -> Completion:
        # Whoever sets the capture must be alone from the look at its settings onwards.
        is_particular = bool(job.capture and (job.capture.layers or job.capture.policy))
        with self._ticket(alone=bool(job.writes) or is_particular):
            self._custody.undo()
            status = self._routes.capture_status()
            wanted, current = capabilities.capture_change(capabilities.needed(job, status), status)
            try:
                if wanted:
                    self._custody.set_capture(wanted, current)
                send = self._complete_mounted if job.writes else self._complete_unmounted
                done = send(job, served, prompt)
            finally:
                warnings = self._custody.undo_or_warn()
        done.warnings = list(dict.fromkeys(done.warnings + warnings))
        if done.request_id and job.capture and capabilities.is_capturing(status):
            done.deposit = b""  # One is expected.
        elif done.request_id and job.capture:
            done.warnings.append("The engine's capture is off, so there is no State.")
        return done

    def _complete_unmounted(self, job: Job, served: ServedModel, prompt: Prompt) -> Completion:
        require_no_mount(self._routes.injection_status())
        done = self._complete(job, served, prompt)
        # A client that ignores the lock can mount while the request runs.
        require_no_mount(status := self._routes.injection_status())
        if not status:
            done.warnings.append(UNKNOWN_MOUNT)
        return done

    def _complete_mounted(self, job: Job, served: ServedModel, prompt: Prompt) -> Completion:
        """A failure is handed back and not raised, so that the mount still gets its receipt."""
        mounted = None
        try:
            mounted = self._custody.mount(job.writes[0], served.base)
            done = self._complete(job, served, prompt)
        except ManifoldError as error:
            applied = mounted.count().applied if mounted else None
            count = MountCount(applied, f"The request failed. {error}")
            return Completion(None, counts=[count], failure=error)
        done.counts = [mounted.count()]
        done.warnings += mounted.warnings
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
        if self._routes.gives_tokens():
            body["return_token_ids"] = True
        if isinstance(prompt, str):
            document = self._routes.complete("/v1/completions", body | {"prompt": prompt})
        else:
            document = self._routes.complete("/v1/chat/completions", body | {"messages": prompt})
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
            done.finish_reason = choice.finish_reason
        return done

    def _attach_deposits(self, completions: list[Completion]) -> None:
        awaited = {str(each.request_id): each for each in completions}
        found = deposits.wait_for(self.captures, awaited, self._deposit_timeout)
        for request, done in awaited.items():
            if request in found:
                done.deposit_name, done.deposit, sampled, _ = found[request][0]
                done.sampled = sampled or done.sampled
            else:
                done.deposit = None
                done.warnings.append(
                    f"No deposit came to {self.captures} within {self._deposit_timeout:g} s. The "
                    "engine may hold it until its next request; `manifold ingest` that folder "
                    "then, and the States take their place in the lineage."
                )

    def _served(self, name: str | None) -> ServedModel:
        models = self._routes.models()
        for served in models:
            if name in (None, served.name, served.model):
                return served
        known = [served.name for served in models]
        raise NotFound(
            f"The engine does not serve {validation.quoted(name)}. It has: {', '.join(known)}.",
            known,
        )

    def _card(self, served: ServedModel) -> ModelCard:
        blocks = self._routes.capture_status().get("num_layers")
        return ModelCard(
            served.model,
            engine=f"vllm at {self.url}",
            blocks=blocks if isinstance(blocks, int) else None,
            tokenizer=names.short_model_name(served.base),
            is_unnamed_adapter=served.model != served.base,
        )

    def _ticket(self, *, alone: bool) -> EngineLock:
        return EngineLock(self._exports, alone=alone, patience=self._timeout)
