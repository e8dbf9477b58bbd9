"""A small client for Ray, for ingest and search: join a cluster, and run tasks and actors on it."""

import logging
import math
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

from manifold import extras, validation
from manifold.errors import InvalidInput, ManifoldError, Unavailable

_ADDRESS = re.compile(r"\[?([\w.:-]+?)\]?:(\d{1,5})", re.ASCII)
_CONNECT_SECONDS = 5
_POLL_SECONDS = 5
_SILENCE_SECONDS = 60
_PROBES = "probes"
"""An actor's concurrency group for signs of life, which then never queue behind its work."""

_lock = threading.Lock()
_users: set["Cluster"] = set()
"""Those who share the connection that Manifold made. The last to leave closes it."""


class ActorLost(Unavailable):
    """An actor's process or node has died, or it hangs."""


class Cluster:
    """Ray, as far as Manifold needs it. Every failure is raised as one of Manifold's errors.

    Args:
        ray: The module, connected.
        outcome: A sentence for those errors, which says what became of the job.
    """

    def __init__(self, ray: Any, outcome: str) -> None:
        self._ray = ray
        self._outcome = outcome
        self._remote = cache(ray.remote)  # Ray sends a function out again each time it is wrapped.
        self._remote_class = cache(ray.remote(concurrency_groups={_PROBES: 1}))
        self._started: set[Any] = set()  # The actors that have answered a call.

    def start(self, task: Callable[..., object], *arguments: object, **options: object) -> Any:
        """Start a task and return its reference. Ray retries it if its worker or result is lost."""
        return self._remote(task).options(**options).remote(*arguments)

    def start_actor(self, kind: type, threads: int) -> Any:
        """Start an actor, on another node than the last where that can be. Nothing restarts it."""
        options = {"scheduling_strategy": "SPREAD", "max_concurrency": threads}
        return self._remote_class(kind).options(**options).remote()

    def call(self, actor: Any, method: Callable[..., object], *arguments: object) -> Any:
        """Start a method of an actor, and return its reference."""
        return getattr(actor, method.__name__).remote(*arguments)

    def kill(self, actor: Any) -> None:
        self._started.discard(actor)
        self._ray.kill(actor)

    def on_each_node(self, task: Callable[..., object], *arguments: object) -> dict[str, Any]:
        """Run a task on every node, and return the results by a description of the node."""
        pinned = import_module("ray.util.scheduling_strategies").NodeAffinitySchedulingStrategy
        started = {
            f"{node['NodeManagerHostname']} ({node['NodeID'][:8]})": self.start(
                task, *arguments, num_cpus=0, scheduling_strategy=pinned(node["NodeID"], soft=True)
            )
            for node in self.working_nodes()
        }
        return {node: self.result(reference) for node, reference in started.items()}

    def result(self, reference: Any, actor: Any = None, timeout: float = math.inf) -> Any:
        """Wait for a task's result, for as long as the cluster has a node that could run it.

        For a call of an `actor`, raises ActorLost if the call takes over `timeout` seconds, or
        sooner if the actor has answered before and now gives no sign of life.
        """
        errors, deadline = self._ray.exceptions, time.monotonic() + timeout
        while True:
            try:
                found = self._ray.get(reference, timeout=_POLL_SECONDS)
                if actor is not None:
                    self._started.add(actor)
                return found
            except errors.GetTimeoutError:
                self.working_nodes()  # Ray would wait for ever, and any lock of ours with it.
                if actor in self._started and self._is_silent(actor, reference):
                    raise self._hangs(f"gave no sign of life for {_SILENCE_SECONDS} s") from None
                if time.monotonic() > deadline:
                    raise self._hangs(f"did not finish a call in {timeout:,.0f} s") from None
            except errors.RayError as error:
                cause = getattr(error, "cause", None) or error
                if isinstance(cause, ManifoldError):
                    raise cause from None
                last_line = (str(cause).strip() or repr(cause)).splitlines()[-1]
                kind = ActorLost if isinstance(error, errors.RayActorError) else Unavailable
                raise kind(
                    f"A Ray task failed for good ({last_line}). {self._outcome} Check that the "
                    "workers have this same Manifold and enough memory, then try again."
                ) from error

    def working_nodes(self) -> list[dict[str, Any]]:
        """List the live nodes that have a CPU. Raises Unavailable if there is none."""
        nodes = [n for n in self._ray.nodes() if n["Alive"] and n["Resources"].get("CPU", 0) >= 1]
        if not nodes:
            raise Unavailable(f"The Ray cluster has no node with a CPU. {self._outcome} Add one.")
        return nodes

    def _is_silent(self, actor: Any, reference: Any) -> bool:
        """Probe an actor, and return whether neither that nor its call is answered in time."""
        probe = actor.__ray_ready__.options(concurrency_group=_PROBES).remote()
        answered, _ = self._ray.wait([reference, probe], timeout=_SILENCE_SECONDS)
        return not answered

    def _hangs(self, symptom: str) -> ActorLost:
        return ActorLost(
            f"A Ray worker {symptom}. {self._outcome} Check that the nodes have a free CPU, enough "
            "memory and a working disk, then try again."
        )


@contextmanager
def connect(address: str, outcome: str) -> Iterator[Cluster]:
    """Connect to Ray. A process that is already connected uses that connection, and keeps it."""
    head = _parse_address(address)
    extras.require("ray", "Working on a cluster", "ray")
    ray = import_module("ray")
    cluster = Cluster(ray, outcome)
    with _lock:
        if not ray.is_initialized():
            _join(ray, address, head)
            _users.add(cluster)
        elif _users:
            _users.add(cluster)
    try:
        yield cluster
    finally:
        with _lock:
            if _users == {cluster}:
                ray.shutdown()
            _users.discard(cluster)


def _join(ray: Any, address: str, head: tuple[str, int] | None) -> None:
    try:
        if head:  # Ray itself takes minutes to give up.
            socket.create_connection(head, _CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise Unavailable(
            f"The Ray cluster at {address} cannot be joined ({error}). Check `ray status`, and "
            "run this on one of the cluster's nodes."
        ) from error


def _parse_address(address: str) -> tuple[str, int] | None:
    """Return the head's host and port, or None for `auto`."""
    if validation.label(address, "Ray's address") == "auto":
        return None
    if not (parts := _ADDRESS.fullmatch(address)) or int(parts[2]) >= 2**16:
        raise InvalidInput(
            f"{validation.quoted(address)} is not a Ray address. Give the head's HOST:PORT, as "
            "`ray start` prints it, or auto."
        )
    return parts[1], int(parts[2])
