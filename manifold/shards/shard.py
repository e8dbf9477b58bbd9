"""One Ray actor's share of a backup: an ordinary store that holds the States of some packs.

It keeps their seqs, and knows nothing of names, labels or snapshots. Each query says which States
count, so loading the next snapshot changes no answer about this one.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from itertools import chain, groupby
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import platformdirs

from manifold.backup.repository import Repository
from manifold.backup.tensor_download import TensorDownloader
from manifold.backup.tensor_packs import PackRequest
from manifold.schemas.backup import DamagedBackup
from manifold.schemas.literals import Metric
from manifold.schemas.states import Space, StateDraft
from manifold.schemas.tensors import Array
from manifold.search import metrics
from manifold.search.index import SpaceIndex, SpaceView
from manifold.search.indexes import Indexes
from manifold.search.metrics import Moments, Scorer
from manifold.storage import Storage, layout, scrubbing
from manifold.storage.catalog.models import ModelRow
from manifold.storage.catalog.revisions import Remote
from manifold.storage.catalog.search_pool import PoolFilter
from manifold.storage.catalog.states import VectorRef
from manifold.storage.catalog.tensor_locations import Provenance, TensorLocation

T = TypeVar("T")


class SpaceAt(NamedTuple):
    """A space as of one snapshot."""

    space: Space
    """Its model is named by `model_name`."""
    last_seq: int
    removed: Array
    """The seqs of States that the snapshot lacks, and a shard may still hold."""


class Standardization(NamedTuple):
    """The `Moments` of a whole space, without its rows."""

    mean: Array
    scale: Array


class Candidates(NamedTuple):
    """One shard's best States for one query."""

    seqs: Array
    ids: Array
    """Two words for each, which sort as the States' ids do."""
    scores: Array


def model_name(model: ModelRow) -> str:
    """Return the name under which shards keep a model. It outlasts a rename."""
    return f"model-{model.key}-{model.width}"


def temporary_folder() -> AbstractContextManager[Path]:
    """Reserve a folder in this machine's cache, for a shard or for the driver's catalog."""
    home = platformdirs.user_cache_path("manifold", appauthor=False)
    return layout.temporary_folder(home / "shards")


class Shard:
    """The actor. Any number of queries may run beside one call of `add` or `remove`.

    A query returns how many of the snapshot's searchable States the shard holds, by which the
    driver knows that none is missing, and then its result, which is None if it holds none.
    """

    def __init__(self) -> None:
        self._exit = ExitStack()
        folder = self._exit.enter_context(temporary_folder())
        self._storage = self._exit.enter_context(closing(Storage(folder)))
        self._indexes = self._exit.enter_context(closing(Indexes(self._storage)))
        self._moments: dict[Space, Moments] = {}
        self._unscrubbed: set[int] = set()

    def ping(self) -> None:
        """Do nothing, which a dead actor cannot."""

    def close(self) -> None:
        """Delete the shard's files."""
        self._exit.close()

    def add(
        self,
        backup: Remote,
        model: ModelRow,
        requests: list[PackRequest],
        provenance: dict[int, Provenance],
    ) -> None:
        """Download and store a model's States, all or none. They must follow those that it has."""
        drafts, storage = _download(backup, requests, provenance), self._storage
        for seq, draft in drafts.items():
            # A State that is removed and restored is here twice until the old snapshot goes.
            draft.id = f"{draft.id[:20]}{seq:012x}"
        with storage.write():
            own = storage.models.get_or_create(model_name(model), model.width)
            storage.append(own, list(drafts.values()), list(drafts))

    def remove(self, seqs: list[int], scrub: bool) -> None:
        """Remove States. `scrub` takes the bytes of all that were ever removed off the disk."""
        storage = self._storage
        states = sorted(storage.states.by_seqs(seqs), key=lambda state: state.model)
        spaces = {state.space for state in states}
        self._unscrubbed |= {storage.space_row(space).key for space in spaces}
        for _, of_model in groupby(states, lambda state: state.model):
            with storage.write():
                storage.remove(removed := list(of_model))
                storage.states.drop_tombstones(state.id for state in removed)
        if scrub:
            layout.delete_abandoned_folders(storage.root.parent)
        if scrub and self._unscrubbed:
            scrubbing.scrub(storage, self._unscrubbed)
            self._unscrubbed, self._moments = set(), {}

    def vectors(self, model: ModelRow, refs: list[VectorRef]) -> Array:
        return self._storage.vectors(self._storage.models.get(model_name(model)), refs)

    def tensor_bytes(self, model: ModelRow, locations: list[TensorLocation]) -> list[bytes]:
        key = self._storage.models.get(model_name(model)).key
        return self._storage.tensor_bytes([each._replace(model=key) for each in locations])

    def sums(self, at: SpaceAt, pool: PoolFilter, mean: Array | None) -> tuple[int, Array | None]:
        """Sum a pool's vectors, or else their squared distances from `mean`."""

        def add_up(index: SpaceIndex, view: SpaceView, present: Array) -> Array:
            members = np.flatnonzero(view.rows.mask(present, pool))
            total = np.zeros(view.rows.width)
            for part in view.rows.float64_chunks(members):
                total += (part if mean is None else np.square(part - mean)).sum(axis=0)
            return total

        return self._query(at, add_up)

    def top_k(
        self,
        at: SpaceAt,
        pool: PoolFilter,
        vectors: Array,
        metric: Metric,
        k: int,
        standardization: Standardization | None,
    ) -> tuple[int, tuple[int, list[Candidates]] | None]:
        """Count a pool, and find its best k States for each vector."""

        def search(
            index: SpaceIndex, view: SpaceView, present: Array
        ) -> tuple[int, list[Candidates]]:
            rows, scorers = view.rows, list[Scorer]()
            if standardization is None:
                scorers += [index.scorer(view, vector, metric) for vector in vectors]
            else:
                moments = self._moments_for(at.space, view, standardization)
                scorers += [metrics.Standardized(vector, moments) for vector in vectors]
            found = index.top_k(view, scorers, mask := rows.mask(present, pool), k)
            best = [Candidates(rows.seq[top], rows.id[top], scores) for top, scores in found]
            return int(np.count_nonzero(mask)), best

        return self._query(at, search)

    def _query(
        self, at: SpaceAt, answer: Callable[[SpaceIndex, SpaceView, Array], T]
    ) -> tuple[int, T | None]:
        """Call `answer` with the mask of the rows that the snapshot has."""

        def read() -> tuple[int, T | None]:
            models, (name, layer, site) = self._storage.models, at.space
            if not (model := models.find(name)) or not (space := models.space(model, layer, site)):
                return 0, None
            index = self._indexes.get(model, space.key)
            view = index.view(space)
            present = view.rows.live & (view.rows.seq <= at.last_seq)
            present[view.rows.row_numbers(at.removed)] = False
            count = int(np.count_nonzero(present))
            return count, answer(index, view, present) if count else None

        return self._storage.read_tensors(read)

    def _moments_for(self, space: Space, view: SpaceView, whole: Standardization) -> Moments:
        """Reuse the last query's moments if they are the same, as they cache a pass over rows."""
        held = self._moments.get(space)
        if not (held and held.rows is view.rows and np.array_equal((held.mean, held.scale), whole)):
            held = self._moments[space] = Moments(view.rows, *whole)
        return held


def _download(
    backup: Remote, requests: Sequence[PackRequest], provenance: dict[int, Provenance]
) -> dict[int, StateDraft]:
    """Fetch States from their packs, by seq, and check each against its hash and its id."""
    assert backup.snapshot is not None
    repository = Repository(backup.url, None, [backup], first_seen=backup.snapshot.number)
    fetched = chain.from_iterable(TensorDownloader(repository, []).read(requests))
    drafts = {at.seq: at.draft(data, provenance[at.seq]) for at, data in fetched}
    for wanted in (location for request in requests for location in request.locations):
        if wanted.seq not in drafts or drafts[wanted.seq].id != wanted.id:
            raise lacks_tensor(backup, wanted.id)
    return drafts


def lacks_tensor(backup: Remote, state_id: str) -> DamagedBackup:
    """Build the error for a State whose tensor no pack gives."""
    return DamagedBackup(
        f"The backup at {backup.url} is damaged: the tensor of {state_id[:8]} is missing or does "
        "not match its hash. To mend it, run `manifold verify --backup --repair` on the store that "
        "it came from."
    )
