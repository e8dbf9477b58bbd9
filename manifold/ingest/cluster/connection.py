"""Ray, as far as ingest needs it. Every failure comes out as one of Manifold's."""

import logging
import re
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

from manifold import extras, validation
from manifold.errors import InvalidInput, ManifoldError, Unavailable

_ADDRESS = re.compile(r"\[?([\w.:-]+?)\]?:(\d{1,5})", re.ASCII)
_PATIENCE = 5
_NOTHING_STORED = "Nothing was stored."


class Cluster:
    def __init__(self, ray: Any) -> None:
        self._ray = ray
        self._remote = cache(ray.remote)  # Ray sends a function out again each time it is wrapped.

    def start(self, task: Callable[..., object], *arguments: object, **options: object) -> Any:
        """A reference to each result. Ray runs a task again if its worker or its result is lost."""
        return self._remote(task).options(**options).remote(*arguments)

    def on_each_node(self, task: Callable[..., object], *arguments: object) -> dict[str, Any]:
        """Each result, by a description of its node."""
        pinned = import_module("ray.util.scheduling_strategies").NodeAffinitySchedulingStrategy
        started = {
            f"{node['NodeManagerHostname']} ({node['NodeID'][:8]})": self.start(
                task, *arguments, num_cpus=0, scheduling_strategy=pinned(node["NodeID"], soft=True)
            )
            for node in self._working_nodes()
        }
        return {node: self.result(reference) for node, reference in started.items()}

    def result(self, reference: Any) -> Any:
        errors = self._ray.exceptions
        while True:
            try:
                return self._ray.get(reference, timeout=_PATIENCE)
            except errors.GetTimeoutError:
                self._working_nodes()  # Ray would wait for ever, and the write lock with it.
            except errors.RayError as error:
                cause = getattr(error, "cause", error)
                if isinstance(cause, ManifoldError):
                    raise cause from None
                last_line = (str(cause).strip() or repr(cause)).splitlines()[-1]
                raise Unavailable(
                    f"A Ray task failed for good ({last_line}). {_NOTHING_STORED} Check that the "
                    "workers have this same Manifold and enough memory, then try again."
                ) from error

    def _working_nodes(self) -> list[dict[str, Any]]:
        nodes = [n for n in self._ray.nodes() if n["Alive"] and n["Resources"].get("CPU", 0) >= 1]
        if not nodes:
            raise Unavailable(f"The Ray cluster has no node with a CPU. {_NOTHING_STORED} Add one.")
        return nodes


@contextmanager
def connected(address: str) -> Iterator[Cluster]:
    """A process that is already connected to Ray uses that connection, and keeps it."""
    head = _head(address)
    ray = _import_ray()
    is_ours = not ray.is_initialized()
    if is_ours:
        try:
            if head:  # Ray itself takes minutes to give up.
                socket.create_connection(head, _PATIENCE).close()
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            raise Unavailable(
                f"The Ray cluster at {address} cannot be joined ({error}). Check `ray status`, and "
                "run the ingest on one of the cluster's nodes."
            ) from error
    try:
        yield Cluster(ray)
    finally:
        if is_ours:
            ray.shutdown()


def _head(address: str) -> tuple[str, int] | None:
    if validation.label(address, "Ray's address") == "auto":
        return None
    if not (parts := _ADDRESS.fullmatch(address)) or int(parts[2]) >= 2**16:
        raise InvalidInput(
            f"{validation.quoted(address)} is not a Ray address. Give the head's HOST:PORT, as "
            "`ray start` prints it, or auto."
        )
    return parts[1], int(parts[2])


def _import_ray() -> Any:
    extras.require("ray", "Ingesting on a cluster", "ray")
    return import_module("ray")
