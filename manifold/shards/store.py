"""Open a backup as a read-only store whose tensors are spread over a Ray cluster."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, ParamSpec, TypeVar

import numpy as np
from pydantic import BaseModel

from manifold import cluster, validation
from manifold.backend import LocalBackend, Operation
from manifold.backup import replication
from manifold.backup.push import Progress
from manifold.backup.repository import Repository, retrying
from manifold.errors import Forbidden, InvalidInput
from manifold.schemas.backup import Transfer
from manifold.schemas.checkpoints import StoredFile
from manifold.schemas.tensors import Array
from manifold.shards.searcher import ShardedSearcher
from manifold.shards.shard import Shard, temporary_folder
from manifold.shards.shard_set import ShardSet
from manifold.storage import Storage
from manifold.storage.catalog.models import ModelRow
from manifold.storage.catalog.revisions import Remote
from manifold.storage.catalog.search_pool import PoolMember
from manifold.storage.catalog.states import VectorRef
from manifold.storage.catalog.tensor_locations import TensorLocation
from manifold.storage.storage import Arrival
from manifold.store import Store

if TYPE_CHECKING:
    from manifold.storage.lance_table import LanceTable

P = ParamSpec("P")
R = TypeVar("R", bound=BaseModel)
T = TypeVar("T")

_MAX_SHARDS = 1024


def open_sharded(
    url: str | os.PathLike[str],
    ray: str = "auto",
    *,
    shards: int | None = None,
    follow: bool = True,
    endpoint_url: str | None = None,
    progress: Progress | None = None,
) -> Store:
    """Open a backup for exact search on a Ray cluster, where each actor holds a shard of it.

    The store is read-only, and a context manager. Closing it ends the actors.

    A shard that dies or hangs is replaced while queries wait, and they raise `Unavailable` if its
    replacements fail too. It hangs if it gives no sign of life for a minute, or if one call takes
    more than ten minutes and a second for each 10 MB that it has loaded. Ray may be unable to end
    a frozen process, whose files then stay on its node, beyond the reach of an erasure.

    Hits and their order are those of a pulled store, though `standardized` scores may differ in
    their last digits. `mutual_neighbors` and checkpoints are refused, and other reads fetch their
    tensors to this process, which must run on one of the nodes. Each node reads the bucket with its
    own AWS keys.

    The shards' files are in `manifold/shards` in each node's cache folder. After a kill they stay
    until an actor next starts on that node, so on any other node delete them yourself.

    Args:
        url: The backup: `s3://bucket/prefix`, or a folder that every node has at that path.
        ray: The head's HOST:PORT, or "auto". A process that is connected keeps its connection.
        shards: How many actors to start. The default is one for each node that has a CPU.
        follow: Move to each new snapshot within seconds. If false, only `store.pull()` does.
        endpoint_url: The S3 endpoint, for R2 and its like.
        progress: Called with the number of States loaded, and their total.

    Returns:
        The store, once the shards hold the newest snapshot.

    Raises:
        NotFound: There is no backup at that URL.
        Damaged: The backup is damaged.
        Unavailable: The cluster cannot be joined, or its nodes cannot read the backup.
    """
    if shards is not None:
        shards = validation.whole_number(shards, "shards", 1, _MAX_SHARDS)
    repository = Repository(url, endpoint_url, [])
    repository.choose(None)  # A wrong URL is refused before any actor starts.
    with ExitStack() as stack:
        joined = stack.enter_context(cluster.connect(ray, "Nothing was searched."))
        folder = stack.enter_context(temporary_folder())
        count = shards or len(joined.working_nodes())
        storage = _ShardedStorage(folder, joined, count, Remote(repository.url, endpoint_url))
        stack.callback(storage.close)
        stack.callback(storage.shards.close)
        storage.shards.pull(progress)
        if follow:
            stack.enter_context(replication.follow(storage, storage.shards.pull))
        return _ShardedStore(storage, stack.pop_all())


class _ShardedStorage(Storage):
    """The driver's store: a snapshot's catalog, whose tensors are read from the shards."""

    def __init__(self, root: Path, joined: cluster.Cluster, count: int, backup: Remote) -> None:
        super().__init__(root)
        self.shards = ShardSet(joined, count, self, backup)

    def __reduce__(self) -> NoReturn:
        raise InvalidInput(
            "A sharded store cannot be handed to another process. Serve it with `manifold serve "
            "--ray`, and use manifold.connect there."
        )

    def read_tensors(self, reader: Callable[[], T]) -> T:
        return retrying(super().read_tensors)(reader)

    def vectors(
        self, model: ModelRow, refs: Sequence[VectorRef | PoolMember | TensorLocation]
    ) -> Array:
        rows = self.shards.read(Shard.vectors, model, refs)
        return np.array(rows, np.float32).reshape(len(refs), model.width)

    def tensor_bytes(self, locations: Sequence[TensorLocation]) -> list[bytes]:
        if not locations:
            return []
        model = self.models.by_key(locations[0].model)
        return self.shards.read(Shard.tensor_bytes, model, locations)

    def announce(self, arrivals: Mapping[int, Arrival]) -> None:
        """Do nothing, since the shards keep the search caches."""

    def ensure_vector_index(self, model: ModelRow) -> None:
        """Do nothing, since the shards answer an approximate search exactly."""

    @contextmanager
    def write(self) -> Iterator[None]:
        """Allow upkeep, such as indexing text, and undo any change that counts as work."""
        with super().write():
            yield
            if self.revisions.current() is None:
                _refuse_write()

    def table(self, model: ModelRow) -> "LanceTable":
        _refuse_write()


class _ShardedBackend(LocalBackend):
    def __init__(self, storage: _ShardedStorage) -> None:
        super().__init__(storage)
        self._shards = storage.shards
        self.searcher = ShardedSearcher(storage, self._shards)

    def call(self, operation: Operation[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        if not operation.read_only:
            _refuse_write()
        return retrying(super().call)(operation, *args, **kwargs)

    def read_segment(self, file: StoredFile) -> NoReturn:
        raise Forbidden("Shards hold no checkpoints. Pull the backup, or serve a replica of it.")


class _ShardedStore(Store):
    storage: _ShardedStorage

    def __init__(self, storage: _ShardedStorage, resources: ExitStack) -> None:
        super().__init__(storage, _ShardedBackend(storage))
        self._resources = resources

    def close(self) -> None:
        """End the actors, and delete their files and the catalog. It cannot be used again."""
        super().close()
        self._resources.close()

    def push(self, *args: object, **kwargs: object) -> NoReturn:
        _refuse_write()

    def pull(
        self,
        url: str | os.PathLike[str] | None = None,
        *,
        snapshot: int | None = None,
        partial: bool = False,
        endpoint_url: str | None = None,
        progress: Progress | None = None,
    ) -> Transfer:
        """Move to the backup's newest snapshot now. Of the options, it takes only `progress`."""
        if partial or (url, snapshot, endpoint_url) != (None, None, None):
            raise InvalidInput(
                "A sharded store pulls only the whole newest snapshot of its own backup. For "
                "anything else, pull into a folder."
            )
        return self.storage.shards.pull(progress)


def _refuse_write() -> NoReturn:
    raise Forbidden(
        "This store is a read-only copy of a backup, spread over a cluster. Do that on the store "
        "that pushes to the backup, and any change will arrive here."
    )
