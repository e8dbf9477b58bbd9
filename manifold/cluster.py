"""A small client for Ray, for ingest and search: join a cluster, and run tasks and actors on it."""

import logging
import re
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

from manifold import extras, validation
from manifold.errors import InvalidInput, ManifoldError, Unavailable

_ADDRESS = re.compile(r"\[?([\w.:-]+?)\]?:(\d{1,5})", re.ASCII)
_TIMEOUT = 5

_lock = threading.Lock()
_users: set["Cluster"] = set()
"""Those who share the connection that Manifold made. The last to leave closes it."""


class ActorLost(Unavailable):
    """An actor's process or node has died."""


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

    def start(self, task: Callable[..., object], *arguments: object, **options: object) -> Any:
        """Start a task and return its reference. Ray retries it if its worker or result is lost."""
        return self._remote(task).options(**options).remote(*arguments)

    def start_actor(self, kind: type, threads: int) -> Any:
        """Start an actor, on another node than the last where that can be. Nothing restarts it."""
        return self.start(kind, scheduling_strategy="SPREAD", max_concurrency=threads)

    def call(self, actor: Any, method: Callable[..., object], *arguments: object) -> Any:
        """Start a method of an actor, and return its reference."""
        return getattr(actor, method.__name__).remote(*arguments)

    def kill(self, actor: Any) -> None:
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

    def result(self, reference: Any) -> Any:
        """Wait for a task's result, for as long as the cluster has a node that could run it."""
        errors = self._ray.exceptions
        while True:
            try:
                return self._ray.get(reference, timeout=_TIMEOUT)
            except errors.GetTimeoutError:
                self.working_nodes()  # Ray would wait for ever, and any lock of ours with it.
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
            socket.create_connection(head, _TIMEOUT).close()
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
