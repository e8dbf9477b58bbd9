"""`store.merge`: open a source, and carry bundles from it to a destination.

Both ends are backends, so a folder and a server take the same path. Each bundle is one commit, and
nothing else is remembered, so a merge that was killed is simply run again.
"""

import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

from manifold import files, limits, operations, validation
from manifold.backend import Backend, LocalBackend
from manifold.errors import Conflict, Damaged, NotFound, TooLarge
from manifold.ingest.find import Progress
from manifold.merge.matching import spellings
from manifold.merge.records import Bundle, BundleQuery, MergePlan, Outcome
from manifold.schemas.backup import Transfer, is_bucket_url
from manifold.schemas.merge import MergeReport
from manifold.schemas.names import model_string
from manifold.schemas.where import Where
from manifold.storage import Storage, layout
from manifold.storage.migrations import runner
from manifold.storage.token_trees import TOKEN_BYTES

T = TypeVar("T")

_CONVERSATION_BYTES = 8 * 2**20
"""Less than for tensors, since storing turns holds the write lock for longer."""


class Source(NamedTuple):
    """An open source. A backup may have lost States, given by their ids, or whole objects."""

    backend: Backend
    lost: Sequence[str] = ()
    damaged: Sequence[str] = ()

    def plan(self, terms: list[str] | None, where: Where, *, ancestor_text: bool) -> MergePlan:
        """Have the source plan a merge. An error says that it is the source's."""
        try:
            return self.backend.call(operations.plan_merge, terms, where, ancestor_text)
        except (NotFound, Conflict, Damaged) as error:
            raise type(error)(f"In the source: {error}", error.candidates) from None


@contextmanager
def open_source(
    place: Backend | str, api_key: str | None, endpoint_url: str | None
) -> Iterator[Source]:
    """Open a folder, a server or a backup, without changing it."""
    if not isinstance(place, str):
        yield Source(place)
        return
    lacks_scheme = validation.is_host_and_port(place) and not Path(place).exists()
    if lacks_scheme or (files.is_url(place) and not is_bucket_url(place)):
        # The client is built on the store, so it cannot be imported from here.
        with importlib.import_module("manifold").connect(place, api_key) as remote:
            yield Source(remote.backend)
        return
    path = Path(place).expanduser().resolve()
    damage: list[list[str]] = []
    with ExitStack() as stack:
        if is_bucket_url(place) or layout.is_backup(path):
            url = place if is_bucket_url(place) else str(path)
            pulled = _pull(path := stack.enter_context(_scratch_folder(url)), url, endpoint_url)
            damage = [pulled.lost, pulled.damaged]
        elif not (path / layout.CATALOG).exists():
            raise NotFound(
                f"There is no store or backup at {path}. Give the folder of one, a server's URL, "
                "or s3://bucket/prefix."
            )
        elif runner.would_change(path):
            original, path = path, stack.enter_context(_scratch_folder(str(path)))
            runner.copy_to_migrate(original, path)
        with closing(LocalBackend(Storage(path, create=False))) as backend:
            yield Source(backend, *damage)


@contextmanager
def _scratch_folder(source: str) -> Iterator[Path]:
    """Reserve a folder for a copy of a source. One that a kill leaves is taken up the next time."""
    import platformdirs

    home = platformdirs.user_cache_path("manifold", appauthor=False) / "merging"
    with layout.replica_folder(home, source) as folder:
        try:
            yield folder
        finally:
            if folder.exists():
                layout.delete_replica(folder)


def _pull(folder: Path, url: str, endpoint_url: str | None) -> Transfer:
    from manifold.backup.pull import pull

    def attempt() -> Transfer:
        with closing(Storage(folder)) as storage:
            return pull(storage, url, None, endpoint_url, partial=True)

    try:
        return attempt()
    except Conflict:  # A killed merge has left a copy that the backup has since moved away from.
        layout.delete_replica(folder)
        return attempt()


class Merge:
    """Carries out a plan, once. Turns go first, so each State finds its scope and any erasure."""

    _destination: Backend

    def __init__(self, source: Source, plan: MergePlan, as_model: Mapping[str, str]) -> None:
        self._source = source.backend
        self._plan = plan
        self._as_model = _checked_models(source.backend, as_model)
        self._without_text = {each.id for each in plan.ancestors if not each.has_text}
        self._token_bytes: dict[int, int] = {}
        self._held: set[str] = set()
        self._outcome = Outcome()
        for state_id in source.lost:
            self._outcome.damage(state_id[:8], "The backup has lost its tensor.")
        for url in source.damaged:
            self._outcome.damage(url, "This part of the backup is lost or damaged. Push it again.")

    def run(self, destination: Backend, progress: Progress | None, *, dry_run: bool) -> MergeReport:
        """Merge into a destination, or for a dry run into a copy of its catalog."""
        self._destination, outcome = destination, self._outcome
        if not dry_run:
            self._carry_all(progress)
        elif isinstance(destination, LocalBackend):
            with destination.storage.dry_run() as copy:
                self._destination = LocalBackend(copy)
                self._carry_all(progress)
        else:
            self._count_states()
        return MergeReport(
            dry_run=dry_run,
            **outcome.counts,
            ancestors=self._plan.ancestors,
            clashes=list(dict.fromkeys(outcome.clashes)),
            damaged=outcome.damaged,
            notes=outcome.notes,
            left_behind=self._plan.left_behind,
        )

    def _carry_all(self, progress: Progress | None) -> None:
        plan, done = self._plan, 0
        ends = {each.name: each.turns for each in plan.conversations}
        for cuts in _batches(dict.fromkeys(plan.cuts, 0)):  # Before turns would make those edges.
            self._apply(Bundle(cuts=cuts))
        for names in _batches({c.name: c.size for c in plan.conversations}, _CONVERSATION_BYTES):
            self._carry(names, lambda part: BundleQuery(conversations={n: ends[n] for n in part}))
        for keys in _batches(self._token_bytes):
            self._carry(keys, lambda part: BundleQuery(turns=part), "Tokens of turn {}")
        for ids in _batches(dict.fromkeys(plan.receipts, 0)):
            self._carry(ids, lambda part: BundleQuery(receipts=part), "Receipt {}")
        for ids in _batches(plan.states):
            self._carry(ids, self._states_query, "{:.8}")
            if progress:
                progress(done := done + len(ids), len(plan.states))

    def _count_states(self) -> None:
        """Count the new States, which is all that a server can say without storing any."""
        new = sum(len(self._lacking(ids)) for ids in _batches(self._plan.states))
        self._outcome.counts.update(states=new, present=len(self._plan.states) - new)
        reason = "A dry run into a server counts only States. The merge itself finds any clashes."
        self._outcome.note("The destination", "unchecked", reason)

    def _states_query(self, ids: list[str]) -> BundleQuery:
        without_text = [state_id for state_id in ids if state_id in self._without_text]
        return BundleQuery(states=ids, with_tensor=self._lacking(ids), without_text=without_text)

    def _lacking(self, ids: list[str]) -> list[str]:
        return self._destination.call(operations.lacking_states, ids).ids

    def _carry(
        self, items: list[T], query: Callable[[list[T]], BundleQuery], subject: str = "{}"
    ) -> None:
        """Read some items and apply them. If that fails for some, halve them until it is one."""
        asked = query(items)
        try:
            bundle = self._source.call(operations.read_bundle, asked)
        except Damaged as error:
            problem = f"It is damaged in the source, and did not come. There: {error}"
        else:
            try:
                self._apply(bundle)
                return
            except TooLarge as error:
                problem = f"It is too large to come. {error}"
        if half := len(items) // 2:
            self._carry(items[:half], query, subject)
            self._carry(items[half:], query, subject)
        else:
            self._outcome.damage(subject.format(items[0]), problem)

    def _apply(self, bundle: Bundle) -> None:
        outcome = self._outcome
        referred = [key for each in bundle.conversations for key in each.references()]
        referred += [key for t in bundle.turns for key in (t.key, *(r.source for r in t.recalls))]
        update = {
            "keys": {key: outcome.keys[key] for key in referred if key in outcome.keys},
            "as_model": self._as_model,
            "receipts": [each for each in bundle.receipts if self._is_free(each.request_ids)],
            "states": [each for each in bundle.states if self._is_free([each.request_id or ""])],
        }
        data = bundle.model_copy(update=update).model_dump_json().encode()
        applied = self._destination.call(operations.apply_bundle, data)
        for state_id in bundle.damaged:
            reason = "Its tensor is damaged in the source. Run `manifold verify --repair` there."
            outcome.damage(state_id[:8], reason)
        outcome.counts.update(applied.counts)
        outcome.clashes += applied.clashes
        outcome.damaged += applied.damaged
        outcome.notes += applied.notes
        outcome.keys |= applied.keys
        self._held.update(applied.held)
        counts = {t.key: t.token_count or 0 for each in bundle.conversations for t in each.turns}
        self._token_bytes |= {key: TOKEN_BYTES * counts[key] for key in applied.wanted}

    def _is_free(self, requests: list[str]) -> bool:
        """Return whether none of these requests is one whose turn a clash kept out."""
        return not self._held or self._held.isdisjoint(spellings(requests))


def _checked_models(source: Backend, as_model: Mapping[str, str]) -> dict[str, str]:
    """Check `as_model`, and key it by the names that the source's models have there."""
    pairs = validation.pairs(as_model, "as_model", "{theirs: ours}")
    models = source.call(operations.list_models).models if pairs else []
    known = {each: model.name for model in models for each in (model.name, *model.aliases)}
    for theirs, _ in pairs:
        if theirs not in known:
            listed = ", ".join(model.name for model in models) or "none"
            raise NotFound(
                f"The source has no model {validation.quoted(theirs)}. It has: {listed}."
            )
    return {known[theirs]: model_string(ours) for theirs, ours in pairs}


def _batches(sizes: Mapping[T, int], limit: int = limits.FETCHED_BYTES) -> Iterator[list[T]]:
    batch: list[T] = []
    total = 0
    for item, size in sizes.items():
        if batch and (total + size > limit or len(batch) == limits.MERGED):
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size
    if batch:
        yield batch
