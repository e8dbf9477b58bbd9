"""Where a store's calls run: in this process, or on a server.

A call of `Store` hands an `Operation` to its backend. `LocalBackend` runs the operation's
function. `api.client.RemoteBackend` sends its arguments to a server, which runs the same function.
"""

import inspect
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    BinaryIO,
    Concatenate,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    TypeVar,
)

from pydantic import BaseModel, ConfigDict, Field, create_model

from manifold.codecs.segments import Content
from manifold.export import reader as export
from manifold.ingest import pipeline
from manifold.ingest.find import FileFinder, Progress
from manifold.ingest.sources import Paths, SourceFile
from manifold.runs import recording
from manifold.schemas.checkpoints import StoredFile
from manifold.schemas.exchanges import Recorded, Recording
from manifold.schemas.exports import Place
from manifold.schemas.filters import FILTERS
from manifold.schemas.ingest import IngestOptions, IngestReport
from manifold.schemas.metadata import Labels
from manifold.schemas.states import Space, State
from manifold.schemas.tensors import Array
from manifold.schemas.where import Where, WithExperiments
from manifold.search.positions import PositionSearch
from manifold.search.searcher import Searcher
from manifold.storage import Storage, checkpoints, row_copies
from manifold.storage.catalog.database import SYMPTOMS

if TYPE_CHECKING:
    from manifold.recall.retriever import Retriever
    from manifold.recall.text_search import TextSearch

P = ParamSpec("P")
R = TypeVar("R", bound=BaseModel)
T = TypeVar("T")

Method = Literal["GET", "POST", "PUT", "DELETE"]

LocalOnly = Annotated[T, "local only"]
"""Marks a parameter that cannot travel, such as a callback. A server uses its default."""

InHeader = Annotated[T, "in the header"]
"""Marks a list of labels that travels in the header of the uploaded tensor's file."""


@dataclass(frozen=True)
class Upload:
    """Marks the parameter that travels as the request's body, while the rest go in the query."""

    max_rows: Callable[[Mapping[str, Any]], int] | None = None
    """If set, the upload is a tensor, and this gives its limit from the other arguments."""


class Request(BaseModel):
    """The arguments of a request."""

    # A misspelt filter that was ignored would give a wrong answer that looks right.
    model_config = ConfigDict(extra="forbid")


@dataclass(frozen=True)
class Operation(Generic[P, R]):
    """A function on a local store, and the HTTP route that offers it.

    The function's signature is the route's schema, and its docstring the route's description.
    `ref` goes in the path if the path has a place for it. The other parameters go in the query, or
    in a JSON body if `json` is set. A parameter that is a pydantic model stands for its fields,
    and `**filters` stands for the search filters.
    """

    function: Callable[Concatenate["LocalBackend", P], R]
    method: Method
    path: str
    tag: str
    json: bool
    read_only: bool
    queue: str | None

    @cached_property
    def signature(self) -> inspect.Signature:
        """The function's signature, without its first parameter."""
        whole = inspect.signature(self.function)
        return whole.replace(parameters=list(whole.parameters.values())[1:])

    @cached_property
    def has_ref_in_path(self) -> bool:
        return "{ref}" in self.path

    @cached_property
    def upload(self) -> tuple[str, Upload] | None:
        """The name and the marker of the parameter that is uploaded, if there is one."""
        for name, parameter in self.signature.parameters.items():
            for marker in _markers(parameter):
                if isinstance(marker, Upload):
                    return name, marker
        return None

    @cached_property
    def in_header(self) -> str | None:
        """The name of the parameter that is marked `InHeader`, if there is one."""
        parameters = self.signature.parameters.values()
        return next((each.name for each in parameters if "in the header" in _markers(each)), None)

    @cached_property
    def record(self) -> inspect.Parameter | None:
        """The parameter that is a pydantic model, if there is one."""
        for parameter in self.signature.parameters.values():
            kind = parameter.annotation
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                return parameter
        return None

    @cached_property
    def request(self) -> type[BaseModel]:
        """The model of the query or the JSON body. The client and the server both check it."""
        if self.record:
            return self.record.annotation  # type: ignore[no-any-return]
        fields: dict[str, Any] = {}
        for name, parameter in self.signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                fields |= {
                    key: (each.value_type | None, Field(None, description=each.help))
                    for key, each in FILTERS.items()
                }
                fields |= {"where": (Where, None), "experiments": (WithExperiments, False)}
            elif self._is_field(parameter):
                default = ... if parameter.default is parameter.empty else parameter.default
                fields[name] = (parameter.annotation, default)
        title = self.function.__name__.title().replace("_", "")
        return create_model(f"{title}Request", __base__=Request, **fields)

    def arguments(self, request: BaseModel) -> dict[str, Any]:
        """Return the keyword arguments that a checked `request` stands for."""
        return {self.record.name: request} if self.record else dict(request)

    def _is_field(self, parameter: inspect.Parameter) -> bool:
        if parameter.name == "ref" and self.has_ref_in_path:
            return False
        elsewhere = ("local only", "in the header")
        return not any(isinstance(m, Upload) or m in elsewhere for m in _markers(parameter))


def _markers(parameter: inspect.Parameter) -> tuple[object, ...]:
    return getattr(parameter.annotation, "__metadata__", ())


class Backend(Protocol):
    """What `BaseStore` needs. All but `call` move files or tensors, which JSON cannot carry."""

    recheck_seconds: float
    """How long a dataset goes between two calls of `count_edits`, unless `writes` rises."""
    writes: int
    """How many operations that may change the store have been called here."""

    def call(self, operation: Operation[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run an operation, and return its result."""

    def ingest(
        self,
        paths: Paths,
        options: IngestOptions,
        endpoint_url: str | None,
        ray: str | None,
        progress: Progress | None,
    ) -> IngestReport:
        """Ingest files that the caller's machine can read."""

    def ingest_files(
        self, files: Iterable[SourceFile], options: IngestOptions, report: IngestReport
    ) -> IngestReport:
        """Ingest files that have been read, and add what happened to `report`."""

    def record_exchanges(self, what: Recording, deposits: Sequence[SourceFile]) -> Recorded:
        """Store what an engine did: its turns, its receipts and its deposits."""

    def read_tensors(self, states: Sequence[State]) -> list[Array]:
        """Return each State's tensor."""

    def read_places(self, states: Sequence[State]) -> list[Place]:
        """Return where each State was in its source file, and its token ids."""

    def read_deposit(self, state: State) -> bytes:
        """Return a State as a sigcap file."""

    def read_segment(self, file: StoredFile) -> Content:
        """Return a segment of a checkpoint. Raises Damaged unless it matches its hash."""

    def upload_segment(self, content: Content) -> list[StoredFile]:
        """Put a new segment in the store, and return the parts that a draft is to name."""

    def read_labels(self, ids: list[str]) -> list[Labels]:
        """Return the text and the metadata of each State."""

    def count_edits(self, space: Space) -> int:
        """Return a number that rises when a State of the space is edited or removed."""

    def create_copy(self, space: Space) -> BinaryIO:
        """Make an empty file for a dataset's rows, which is deleted once the returned object is."""

    def close(self) -> None:
        """Release files, memory and connections. A later call opens what it needs again."""


class LocalBackend:
    """An open store folder, with the indexes that this process keeps on it. A `Backend`."""

    recheck_seconds = 0.01
    writes = 0

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.searcher = Searcher(storage)
        self.position_search = PositionSearch(storage)
        _OPEN_BACKENDS.add(self)

    def reset_after_fork(self) -> None:
        """Start with new indexes, since the parent's threads may have held the old ones' locks."""
        self.searcher = Searcher(self.storage)
        self.position_search = PositionSearch(self.storage)
        for name in ("text_search", "retriever"):
            vars(self).pop(name, None)

    # The text indexes are imported on use, so that work on tensors does not wait for them.
    @cached_property
    def text_search(self) -> "TextSearch":
        from manifold.recall.text_search import TextSearch

        return TextSearch(self.storage)

    @cached_property
    def retriever(self) -> "Retriever":
        from manifold.recall.retriever import Retriever

        return Retriever(self.storage, self.searcher, self.text_search)

    def call(self, operation: Operation[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return operation.function(self, *args, **kwargs)
        except SYMPTOMS as error:
            self.storage.db.diagnose(error)
            raise
        finally:
            self.writes += not operation.read_only

    def ingest(
        self,
        paths: Paths,
        options: IngestOptions,
        endpoint_url: str | None,
        ray: str | None,
        progress: Progress | None,
    ) -> IngestReport:
        finder = FileFinder(endpoint_url)
        return pipeline.ingest_paths(self.storage, finder, paths, options, ray, progress)

    def ingest_files(
        self, files: Iterable[SourceFile], options: IngestOptions, report: IngestReport
    ) -> IngestReport:
        return pipeline.ingest(self.storage, files, options, report)

    def record_exchanges(self, what: Recording, deposits: Sequence[SourceFile]) -> Recorded:
        return recording.record(self.storage, what, deposits)

    def read_tensors(self, states: Sequence[State]) -> list[Array]:
        return export.read_tensors(self.storage, states)

    def read_places(self, states: Sequence[State]) -> list[Place]:
        return export.read_places(self.storage, states)

    def read_deposit(self, state: State) -> bytes:
        return export.read_deposit(self.storage, state)

    def read_segment(self, file: StoredFile) -> Content:
        return checkpoints.read(self.storage, file.hash)

    def upload_segment(self, content: Content) -> list[StoredFile]:
        return [checkpoints.write(self.storage, content)]

    def read_labels(self, ids: list[str]) -> list[Labels]:
        return self.storage.read_labels(ids)

    def count_edits(self, space: Space) -> int:
        return self.storage.space_row(space).edits

    def create_copy(self, space: Space) -> BinaryIO:
        return row_copies.create(self.storage.cache_folder(self.storage.space_row(space).key))

    def close(self) -> None:
        self.searcher.close()
        self.position_search.close()
        self.storage.close()


def _reset_backends() -> None:
    for backend in _OPEN_BACKENDS:
        backend.reset_after_fork()


_OPEN_BACKENDS: weakref.WeakSet[LocalBackend] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_backends)
