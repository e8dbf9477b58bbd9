"""Naming States from the engine's alias file. Everything here runs inside a write."""

from manifold.codecs import aliases, sigcap
from manifold.errors import Conflict, InvalidInput, NotFound
from manifold.ingest.sources import Skip, SourceFile, add_notice
from manifold.lineage import edge_sync
from manifold.schemas import names
from manifold.schemas.ingest import IngestReport
from manifold.schemas.states import State
from manifold.storage import Storage, refs, scopes


def store(storage: Storage, source: SourceFile, report: IngestReport, *, restore: bool) -> None:
    """Apply each alias of a file. One whose deposit has not arrived is kept until it does."""
    for name, deposit in aliases.decode(source.data).items():
        try:
            if not _is_completion_id(name, deposit):
                _apply(storage, names.valid_name(name), deposit, restore=restore)
                report.named.append(name)
        except (Skip, Conflict, InvalidInput) as problem:
            add_notice(report, source.path, problem)
    edge_sync.resolve_branches(storage)


def apply_waiting(storage: Storage, report: IngestReport) -> None:
    """Name the States whose aliases came before them."""
    named = len(report.named)
    for name, deposit, scope in storage.aliases.waiting():
        if _states_of(storage, deposit):
            try:
                _apply(storage, name, deposit, restore=False)
                report.named.append(name)
            except (Skip, Conflict, InvalidInput) as problem:
                storage.aliases.put(name, deposit, waiting=False, scope=scope)
                reason = f"Its alias, {name!r}, was not applied. {problem}"
                add_notice(report, deposit, Skip("changed", reason))
    if len(report.named) > named:
        edge_sync.resolve_branches(storage)


def _is_completion_id(name: str, deposit: str) -> bool:
    """Whether the alias is only an id, which the engine's tools give to an unnamed capture."""
    request = sigcap.request_id_from_file_name(deposit) or ""
    return names.is_completion_id(name) or name in (request, names.completion_id(request))


def _states_of(storage: Storage, deposit: str) -> list[State]:
    request = sigcap.request_id_from_file_name(deposit)
    found = storage.states.by_request(request) if request else []
    return found or storage.states.by_unrelated_file_name(deposit)


def _apply(storage: Storage, name: str, deposit: str, *, restore: bool) -> None:
    """Name a deposit's State, or raise `Skip` with the reason why not.

    A name that the user changed or removed comes back only with `restore`.
    """
    states = _states_of(storage, deposit)
    scope = scopes.name_scope(storage, states[0]) if states else None
    if any(holder in states for holder in scopes.name_holders(storage, name, scope)):
        storage.aliases.put(name, deposit, waiting=False, scope=scope)
        raise Skip("present", f"The name {name!r} is already given.")
    if storage.aliases.is_applied(name, deposit) and not restore:
        raise Skip(
            "changed", f"The name {name!r} was changed or removed. --restore brings it back."
        )
    if not states:
        storage.aliases.put(name, deposit, waiting=True)
        raise Skip("waiting", f"The name {name!r} waits for its deposit, {deposit}.")
    try:
        state = refs.require_one(refs.default_for_request(storage, states), deposit)
    except NotFound:
        raise Skip("removed", f"The name {name!r} is for a State that was removed.") from None
    by_hand = storage.aliases.was_renamed(state.id)
    if (state.name or by_hand) and not (restore and by_hand):
        raise Skip(
            "changed", f"The name {name!r} is not given to {state}, whose name was set before."
        )
    refs.set_name(storage, state, name)
    storage.aliases.put(name, deposit, waiting=False, scope=scope)
