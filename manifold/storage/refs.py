"""Resolve what a user typed to States, and give States their names.

A ref means one State. It is a name, an id or its prefix, or a request id, with an optional
`@layer`. A selection means many. It is a list of refs and patterns, such as
`conversation/happy*@12`.

Given a `viewer`, a ref is resolved as if the store held only what that caller may use.
"""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import cast, get_args

from manifold import limits, validation
from manifold.errors import Conflict, InvalidInput, NotFound, TooLarge
from manifold.schemas import names
from manifold.schemas.literals import MEMORY_TIER, Policy, SelectBy, Site
from manifold.schemas.scopes import Viewer
from manifold.schemas.states import Ref, State, ref_text
from manifold.schemas.tensors import Array
from manifold.schemas.where import Where, parse
from manifold.storage import checkpoints, filtering, scopes
from manifold.storage.catalog.states import Pattern
from manifold.storage.storage import Storage, removed_error

_AT_LAYER = re.compile(r"(.+?)\s*@\s*(-?[0-9]{1,6})", re.DOTALL)
# No name holds a slash, so a pattern cannot be mistaken for one.
_PATTERN = re.compile(rf"({'|'.join(get_args(SelectBy))})/(.+)", re.DOTALL)
_QUALIFIER = re.compile(
    rf"(?P<layer>-?[0-9]{{1,6}})|(?P<site>{'|'.join(get_args(Site))})"
    rf"|(?P<policy>{'|'.join(get_args(Policy))})|(?P<metadata>[^=]+=.*)",
    re.DOTALL,
)
_MAX_METADATA_FILTERS = 16
_NAMES_SEARCHED_FOR_TYPOS = 20_000
_CANDIDATES_SHOWN = 8


def resolve(storage: Storage, ref: Ref, viewer: Viewer | None = None) -> State:
    """Return the one State that `ref` means. Raises NotFound or Conflict rather than guess."""
    text = ref_text(ref)
    with storage.read():
        if state := lookup(storage, text, viewer):
            return state
        raise not_found(storage, text, viewer)


def lookup(storage: Storage, text: str, viewer: Viewer | None = None) -> State | None:
    """Like `resolve`, but return None if nothing matches, which spares the search for typos."""
    found = _candidates(storage, text, viewer)
    if not found and (match := _AT_LAYER.fullmatch(text)):
        found = _at_layer(storage, match[1], int(match[2]), viewer)
    return require_one(found, text) if found else None


def select(
    storage: Storage,
    terms: Sequence[str] | None,
    *,
    where: Where = None,
    derived: bool = True,
    stored_names: Mapping[str, str] | None = None,
    viewer: Viewer | None = None,
) -> list[State]:
    """Return the States that these refs and patterns match and that `where` keeps, each once.

    With `terms` None, `where` alone chooses. `viewer` only limits what its errors tell.
    Without `derived`, a State that has a recipe is found only by a ref or by a `name/` pattern.
    `stored_names` gives the conversation that a name in a `conversation/` pattern stands for.
    """
    with storage.read():
        each = _iter_selected(storage, terms, where, derived, stored_names or {}, viewer)
        found = list(islice(each, limits.SELECTED + 1))
    if len(found) > limits.SELECTED:
        raise TooLarge(f"That is over {limits.SELECTED:,} States. Select fewer at a time.")
    return found


def select_ids(storage: Storage, terms: Sequence[str] | None, where: Where = None) -> list[str]:
    """Like `select`, but return only the ids, and so any number of them."""
    with storage.read():
        return [state.id for state in _iter_selected(storage, terms, where, True, {}, None)]


def _iter_selected(
    storage: Storage,
    terms: Sequence[str] | None,
    where: Where,
    derived: bool,
    stored_names: Mapping[str, str],
    viewer: Viewer | None,
) -> Iterator[State]:
    conditions = parse(where)
    if terms is None and not conditions:
        raise InvalidInput("Give a selection, a `where` filter, or both. model/* is every State.")
    wanted = [
        (term, _parse_term(storage, term, stored_names))
        for term in (["model/*"] if terms is None else terms)
    ]
    among = None
    if conditions and wanted:
        spaces = _spaces_of(storage, [each for _, each in wanted])
        among = filtering.seqs(storage, conditions, spaces, viewer)
    kept, found = set() if among is None else set(among.tolist()), set[str]()
    for term, each in wanted:
        if isinstance(each, Pattern):
            states: Iterable[State] = _matching(storage, term, each, among, derived)
        else:
            states = [each] if among is None or storage.vector_ref(each).seq in kept else []
        for state in states:
            if state.id not in found:
                found.add(state.id)
                yield state
    if wanted and not found:
        raise NotFound(
            f"No {'State' if terms is None else 'State of that selection'} fits the filter "
            f"{validation.quoted(where)}. `manifold show` gives a State's metadata."
        )


def pattern_of(storage: Storage, term: str) -> Pattern | None:
    """Parse a term of a selection. Returns None if it is a ref."""
    match = _PATTERN.fullmatch(term)
    if match is None or storage.states.by_request(term):
        return None
    return _parse_pattern(cast(SelectBy, match[1]), match[2])


def set_name(storage: Storage, state: State, name: str | None) -> None:
    """Set or clear a State's name, inside a write. Raises Conflict if its scope has that name."""
    if name is not None:
        name = names.valid_name(name)
        if storage.states.by_request(name) or storage.turns.replies_for_requests([name]):
            raise InvalidInput(f"{name!r} cannot be a name: it is a request id. Choose another.")
        scope = scopes.name_scope(storage, state)
        checkpoints.require_unused_name(storage, name, scope)
        for holder in scopes.name_holders(storage, name, scope):
            if holder.id != state.id:
                raise name_taken(name, holder)
        storage.experiments.release([state.id])
    storage.states.set_name(state.id, name)


def name_taken(name: str, holder: State) -> Conflict:
    """Build the error for a name that another State of the same scope has."""
    return Conflict(
        f"The name {name!r} belongs to {holder}. Choose another, or rename that State first.",
        [holder.id],
    )


def require_one(states: list[State], ref: str) -> State:
    """Return the only distinct State that `ref` matched. Raises Conflict if there are several."""
    distinct = list({state.id: state for state in states}.values())
    if len(distinct) == 1:
        return distinct[0]
    shown = [
        f"{state} ({state.request_id or 'no request'}, {state.policy}, {state.space})"
        for state in distinct[:_CANDIDATES_SHOWN]
    ]
    raise Conflict(
        f"{validation.quoted(ref)} fits {len(distinct)} States: {'; '.join(shown)}"
        f"{'; ...' if len(distinct) > len(shown) else '.'} Use one's id.",
        [state.id for state in distinct],
    )


def deepest(states: list[State]) -> list[State]:
    """Keep each request's States at its deepest layer, preferring the residual to other sites."""
    depth: dict[str | None, tuple[bool, int, bool]] = {}
    for state in sorted(states, key=_depth):
        depth[state.request_id] = _depth(state)
    return [state for state in states if _depth(state) == depth[state.request_id]]


def default_for_request(storage: Storage, states: list[State]) -> list[State]:
    """Return those of a request's States that its bare id means: the ones at its deepest layer.

    Raises NotFound if that layer's State was removed, so that the id never comes to mean another.
    """
    found = deepest(states)
    for state in found:
        if (removed := max(storage.states.removed_layers(state), default=-1)) > state.layer:
            raise NotFound(
                f"The deepest State of {state.request_id}, at layer {removed}, was removed. "
                f"For another layer, add it to the ref, as in @{state.layer}."
            )
    return found


def not_found(storage: Storage, text: str, viewer: Viewer | None = None) -> NotFound:
    """Build the error for a ref that matches no State, with suggestions of similar names."""
    match = _AT_LAYER.fullmatch(text)
    base = match[1] if match else text
    if removed := scopes.visible(storage, storage.states.tombstones_by_ref(base), viewer):
        return removed_error(str(removed[0]))
    key = names.name_key(base)
    if suggestions := similar_ids(storage, key, viewer) or _similar_names(storage, key, viewer):
        hint = f"Did you mean {' or '.join(map(repr, suggestions))}?"
    elif re.fullmatch("[0-9a-f]{1,7}", key):
        hint = "An id needs at least 8 digits."
    elif pattern_of_field := _PATTERN.fullmatch(text):
        hint = f"One State is needed here, and {pattern_of_field[1]}/ begins a pattern. Give an id."
    elif "=" in base:
        hint = f"To select by a label, write {validation.quoted(f'metadata/{text}')}."
    elif text.startswith(("@", "*")):
        hint = "To select a whole layer, write a pattern such as model/*@12."
    elif len(base.split()) > 3:
        hint = "For a sentence, use `manifold find`, or `manifold neighbors --text`."
    else:
        hint = "Give a name, an id or a request id; `manifold ls` lists them."
    if viewer:
        hint += " A State that has a scope is found only in that scope."
    return NotFound(f"No State is called {validation.quoted(text)}. {hint}", suggestions)


def similar_ids(storage: Storage, text: str, viewer: Viewer | None = None) -> list[str]:
    """Return the stored ids that differ from a full id by one digit, or by two that are swapped.

    Ids are hashes, so no two are that alike by chance.
    """
    if not names.FULL_ID.fullmatch(text):
        return []
    typos = {text[:i] + digit + text[i + 1 :] for i in range(32) for digit in "0123456789abcdef"}
    typos |= {text[:i] + text[i + 1] + text[i] + text[i + 2 :] for i in range(31)}
    found = storage.states.by_ids(sorted(typos - {text}))
    return [state.id for state in scopes.visible(storage, found, viewer)]


def one_space_hint(kept: State, other: State) -> str:
    """Say how to narrow a selection that holds both States down to the space of `kept`."""
    if kept.model != other.model:
        return "Select the States of one model."
    site = f",{kept.site}" if {kept.site, other.site} != {"residual"} else ""
    return f"Narrow the selection, as with @{kept.layer}{site} after a pattern such as model/*."


def mixed_policy_warnings(states: Sequence[State]) -> list[str]:
    """Return a warning if the States were captured under several policies, or else none."""
    if len(policies := sorted({state.policy for state in states})) == 1:
        return []
    return [
        f"The selection mixes the policies {' and '.join(policies)}. To keep one, end a pattern "
        f"as in @{states[0].layer},{policies[0]}."
    ]


def _similar_names(storage: Storage, key: str, viewer: Viewer | None) -> list[str]:
    known = storage.states.name_keys(_NAMES_SEARCHED_FOR_TYPOS, viewer)

    def first_three(keys: list[str]) -> list[str]:
        holders = filter(None, (_by_name(storage, each, viewer) for each in keys))
        return [str(states[0].name) for states in islice(holders, 3)]

    close = difflib.get_close_matches(key, known, n=len(known) + 1)
    return first_three(close) or first_three([each for each in known if key in each])


def _candidates(storage: Storage, text: str, viewer: Viewer | None) -> list[State]:
    is_id = names.FULL_ID.fullmatch(text)
    if is_id and (found := scopes.visible(storage, storage.states.by_ids([text]), viewer)):
        return found
    of_request = scopes.visible(storage, storage.states.by_request(text), viewer)
    return _by_id_or_name(storage, text, viewer) + default_for_request(storage, of_request)


def _by_id_or_name(storage: Storage, text: str, viewer: Viewer | None) -> list[State]:
    by_id = storage.states.by_prefix(text.lower()) if names.ID_PREFIX.fullmatch(text) else []
    return scopes.visible(storage, by_id, viewer) + _by_name(storage, text, viewer)


def _by_name(storage: Storage, name: str, viewer: Viewer | None) -> list[State]:
    """Return what a name may mean. The caller's own State comes before any other with that name."""
    found = scopes.visible(storage, storage.states.by_name(name, viewer), viewer)
    if len(found) < 2:
        return found
    return scopes.name_holders(storage, name, viewer.scope if viewer else None) or found


def _at_layer(storage: Storage, base: str, layer: int, viewer: Viewer | None) -> list[State]:
    """Return the candidates for `base@layer`: the States at that layer of the same request."""
    of_request = scopes.visible(storage, storage.states.by_request(base), viewer)
    found = _by_id_or_name(storage, base, viewer) + deepest(of_request)
    if not found:
        return []
    if len({state.request_id or state.id for state in found}) > 1:
        return found
    first = found[0]
    if first.request_id:
        request = storage.states.by_request(first.request_id)
    else:
        request = storage.states.in_same_sample(first) or found
    models = {state.model for state in found}
    siblings = [
        state for state in scopes.visible(storage, request, viewer) if state.model in models
    ]
    at_layer = deepest([state for state in siblings if state.layer == layer])
    if not at_layer:
        layers = ", ".join(map(str, sorted({state.layer for state in siblings})))
        why = ", as it was removed" if layer in storage.states.removed_layers(first) else ""
        raise NotFound(
            f"{validation.quoted(base)} has no State at layer {layer}{why}. It has: {layers}."
        )
    # A State that was picked out by its name or id keeps its policy across layers.
    same_policy = [state for state in at_layer if state.policy == first.policy]
    return same_policy if len(found) == 1 and same_policy else at_layer


def _depth(state: State) -> tuple[bool, int, bool]:
    """Rank a request's States. Its memory trace comes last, whatever its layer."""
    return state.tier != MEMORY_TIER, state.layer, state.site == "residual"


def _parse_term(storage: Storage, term: str, stored_names: Mapping[str, str]) -> State | Pattern:
    """Return the State that a ref means, or a pattern with the store's own names in it."""
    if (pattern := pattern_of(storage, term)) is None:
        return resolve(storage, term)
    if pattern.field == "conversation":
        pattern = pattern._replace(text=stored_names.get(pattern.text, pattern.text))
    if pattern.field == "model" and (model := storage.models.find(pattern.text)):
        pattern = pattern._replace(text=model.name)
    return pattern


def _spaces_of(storage: Storage, wanted: Sequence[State | Pattern]) -> list[int]:
    """Return the keys of the spaces that a selection's States may be in."""
    places = {
        each.space if isinstance(each, State) else (None, each.layer, each.site) for each in wanted
    }
    return [
        key
        for model, layer, site in places
        for key in storage.models.space_keys_at(
            None if model is None else storage.models.get(model).key, layer, site
        )
    ]


def _matching(
    storage: Storage, term: str, pattern: Pattern, among: Array | None, derived: bool
) -> Iterator[State]:
    """Yield a pattern's States. It may give none only if the filter alone is to blame."""
    derived = derived or pattern.field == "name"
    size, after = limits.SELECTED + 1, 0
    while page := storage.states.matching(pattern, size, among, derived=derived, after=after):
        yield from page
        if len(page) < size:
            return
        after = storage.vector_ref(page[-1]).seq
    if after or (among is not None and storage.states.matching(pattern, 1, derived=derived)):
        return
    if not derived and storage.states.matching(pattern, 1):
        raise NotFound(
            f"Only derived States fit {validation.quoted(term)}, and such a pattern leaves them "
            "out of a derivation. Give their ids or names, or a name/ pattern."
        )
    hint = f"`manifold show` gives a State's {pattern.field}"
    if pattern.field == "experiment":
        hint = "`manifold experiment ls` gives the titles"
    elif not pattern.asks_for_experiments and storage.experiments.all():
        hint = f"What experiments made needs the pattern experiment/TITLE. {hint}"
    raise NotFound(
        f"No State fits {validation.quoted(term)}. {hint}, and * stands for any text. After @ may "
        "come a layer, site, policy and key=value, as in @12,last."
    )


def _parse_pattern(field: SelectBy, text: str) -> Pattern:
    """Split a pattern from its `@` qualifiers. An `@` before anything else is part of the text."""
    start, _, end = text.rpartition("@")
    parts = [_QUALIFIER.fullmatch(part.strip()) for part in end.split(",")]
    pattern = Pattern(field, text)
    if start and all(parts):
        layers, sites, policies, metadata = (
            [part[kind] for part in parts if part and part[kind]] for kind in _QUALIFIER.groupindex
        )
        if max(len(layers), len(sites), len(policies)) > 1 or len(metadata) > _MAX_METADATA_FILTERS:
            raise InvalidInput(
                f"A pattern takes one layer, site and policy, and {_MAX_METADATA_FILTERS} of "
                f"key=value, not {validation.quoted(end)}. Give a pattern for each."
            )
        site, policy = next(iter(sites), None), next(iter(policies), None)
        pattern = Pattern(
            field, start, int(layers[0]) if layers else None, site, policy, (*metadata,)
        )
    if field == "metadata" and "=" not in pattern.text:
        raise InvalidInput("A metadata pattern needs a key and a value, as in metadata/label=1.")
    return pattern
