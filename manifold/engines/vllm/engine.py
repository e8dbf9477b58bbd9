"""`VllmEngine`: an engine over HTTP, of whichever kind the server turns out to be."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from manifold import validation
from manifold.engines.protocol import Capabilities, Completion, Job, ModelCard
from manifold.engines.vllm.client import ServedModel, VllmClient
from manifold.engines.vllm.lock import EngineLock
from manifold.engines.vllm.mounts import MountSession, UndoLog
from manifold.engines.vllm.patched import Folder, PatchedServer
from manifold.engines.vllm.per_request import PerRequestServer
from manifold.engines.vllm.plain import PlainServer
from manifold.errors import Incompatible, InvalidInput, NotFound
from manifold.schemas.responses import EngineReset

Server = PerRequestServer | PatchedServer | PlainServer

_LONGEST_TIMEOUT = 10**6


class VllmEngine:
    """A client of an OpenAI-compatible server, to pass to `store.generate` and `store.capture`.

    It finds out what the server is. One of the per-request protocol, such as `manifold engine
    serve`, captures and mounts with no other setting. The patched vLLM needs `captures`. Any other
    only generates.

    Making one sends no request. Close it after use, or use it as a context manager.

    On vLLM, raw text gets one BOS if the model needs one, as on the torch engine. A request gives
    every sampling setting, with `top_k`, `min_p` and the penalties off, so that none comes from the
    checkpoint. If the server refuses those, it is asked again without them, and the run warns.

    Args:
        url: The engine's address, with or without `/v1`.
        captures: The folder that the patched vLLM writes its deposits to, as this machine sees it.
        model: The served name, needed only to pick one of several. The default is the first listed.
        api_key: The engine's key. The default is `$MANIFOLD_ENGINE_KEY`.
        exports: With `captures`: the folder for the lock, and for States on their way to the
            engine. All its clients must use the same one. The default is `.manifold` in `captures`.
            The lock is an `flock`, which is untested across machines.
        path_map: With `captures`: folders here, each with its absolute path on the engine's
            machine. The longest match wins.
        timeout: Seconds to wait for a reply, and with `captures` also for the lock.
        deposit_timeout: With `captures`: seconds to wait for a request's deposit. After that the
            run has a warning and no States, and a later ingest of the folder adds them with their
            edges.

    Attributes:
        url: The engine's address, without `/v1`.
        deposit_timeout: As given.
        client: The engine's HTTP routes, which the gateway shares.

    Raises:
        NotFound: There is no folder `captures`.
        Unavailable: A folder above `captures` may not be entered.
        InvalidInput: The URL, the key, a timeout or a mapped path is malformed.
    """

    def __init__(
        self,
        url: str,
        captures: Folder | None = None,
        *,
        model: str | None = None,
        api_key: str | None = None,
        exports: Folder | None = None,
        path_map: Mapping[Any, Folder] | None = None,
        timeout: float = 600,
        deposit_timeout: float = 30,
    ) -> None:
        if captures is None and (exports or path_map):
            raise InvalidInput(
                "exports and path_map are for the patched vLLM. Give its capture folder too "
                "(--captures), or leave them out."
            )
        self._model = model
        self.deposit_timeout = _seconds(deposit_timeout, "deposit_timeout")
        key = api_key or os.environ.get("MANIFOLD_ENGINE_KEY")
        self.client = VllmClient(url, key, _seconds(timeout, "timeout"))
        self.url = self.client.url
        self._plain = PlainServer(self.client)
        self._patched: PatchedServer | None = None
        if captures is not None:
            timeouts = {"timeout": timeout, "deposit_timeout": deposit_timeout}
            self._patched = PatchedServer(
                self.client, captures, exports, path_map or {}, **timeouts
            )
        self._server: Server | None = None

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
        """What this engine can do. The first use asks the server, and may raise Unavailable."""
        return (self._server or self.detect()).capabilities

    def detect(self) -> Server:
        """Ask the server what it is, which a restart may have changed.

        Returns:
            What runs jobs on it, from here on.

        Raises:
            Incompatible: The server speaks another version of the per-request protocol.
            Unavailable: The server does not answer.
        """
        if self._patched and self.client.capture_status():
            self._server = self._patched
        elif description := self.client.description():
            self._server = PerRequestServer(self.client, description)
        else:  # Without dev mode, only its folder tells the patched vLLM from any other server.
            self._server = self._patched or self._plain
        return self._server

    def describe(self) -> ModelCard:
        """Ask the engine which model it runs.

        Returns:
            The model's card. Only the per-request protocol reports the width and the architecture.

        Raises:
            NotFound: The engine does not serve `model`.
            Unavailable: The engine does not answer.
        """
        served = self._served_model()
        return self.detect().card(served)

    def run(self, job: Job) -> list[Completion]:
        """Run a job's prompts, and collect their deposits. Nothing is stored.

        Args:
            job: The prompts, with their sampling, captures and mounts.

        Returns:
            A completion for each prompt, in order. If a mounted request fails, the error is its
            completion's `failure`, so that the mount still gets a receipt.

        Raises:
            Incompatible: The job needs a capability that this engine lacks.
            Conflict: The job has no mount, and someone else's is on the patched vLLM.
            Unavailable: The engine does not answer, or its lock is not free in time.
        """
        served = self._served_model()
        server = self._server or self.detect()
        require_supported(job, server)
        return server.run(job, served)

    # The patched vLLM's own parts. Each raises InvalidInput if there is no `captures`.

    @property
    def captures(self) -> Path:
        """The capture folder's absolute path."""
        return self._require_patched().captures

    @property
    def undo_log(self) -> UndoLog:
        """The changes to the engine that are still to be undone."""
        return self._require_patched().undo_log

    def reset(self) -> EngineReset:
        """Unmount whatever anyone has mounted, and empty the prefix cache.

        Capture settings that a killed run left changed are restored too.

        Returns:
            What was unmounted and restored, and whether the cache was emptied.

        Raises:
            Incompatible: The engine has no `/signals` routes.
            Unavailable: The engine does not answer, or its lock is not free in time.
        """
        return self._require_patched().reset()

    def lock(self, *, exclusive: bool) -> EngineLock:
        """Open the lock that all of the engine's clients share. `run` takes it by itself.

        Args:
            exclusive: Keep all others out, as a change to the mount or the capture must.

        Returns:
            The lock, not yet acquired.
        """
        return self._require_patched().lock(exclusive=exclusive)

    def mount_session(self) -> MountSession:
        """Begin one request's mount, count and undo, for a caller that sends the request itself.

        Returns:
            A session that has changed nothing yet. Use it only under the `lock`.
        """
        return self._require_patched().mount_session()

    def _require_patched(self) -> PatchedServer:
        if self._patched is None:
            raise InvalidInput(
                "Only the patched vLLM has a folder, a lock and a mount that outlives a request. "
                "Give its capture folder as `captures`."
            )
        return self._patched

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


def require_supported(job: Job, server: Server | type[PatchedServer] = PatchedServer) -> None:
    """Raise Incompatible, with the cure, unless the server can do the job exactly as asked."""
    if missing := next(server.capabilities.missing_for(job), None):
        raise Incompatible(server.refusal.format(missing))


def _seconds(given: float, name: str) -> float:
    if not isinstance(given, int | float) or not 0 < given <= _LONGEST_TIMEOUT:
        raise InvalidInput(
            f"{name} is {validation.quoted(given)}. Give seconds, above 0 and up to "
            f"{_LONGEST_TIMEOUT:,}."
        )
    return given
