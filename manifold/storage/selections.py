"""From what a user typed for many States to those States."""

import re
from collections.abc import Sequence
from typing import cast, get_args

from manifold.schemas import checks, limits
from manifold.schemas.errors import InvalidInput, NotFound, TooLarge
from manifold.schemas.states import State
from manifold.schemas.words import Policy, SelectBy, Site
from manifold.storage import refs
from manifold.storage.catalog.states import Pattern
from manifold.storage.storage import Storage

# No name holds a slash, so a pattern cannot be taken for one.
_PATTERN = re.compile(rf"({'|'.join(get_args(SelectBy))})/(.+)", re.DOTALL)
_NARROWING = re.compile(
    rf"(?P<layer>-?[0-9]{{1,6}})|(?P<site>{'|'.join(get_args(Site))})"
    rf"|(?P<policy>{'|'.join(get_args(Policy))})|(?P<metadata>[^=]+=.*)",
    re.DOTALL,
)
_MOST_NOTES = 16


def select(storage: Storage, terms: Sequence[str], *, derived: bool = True) -> list[State]:
    """Each term is a ref, or a pattern such as `conversation/happy*@12`. A State comes once.

    Without `derived`, a State that has a recipe is found only by a ref or by its name.
    """
    found: dict[str, State] = {}
    with storage.read():
        for term in terms:
            found |= {state.id: state for state in _meant_by(storage, term, derived)}
            if len(found) > limits.SELECTED:
                raise TooLarge(f"That is over {limits.SELECTED:,} States. Select fewer at a time.")
    return list(found.values())


def to_one_space(kept: State, other: State) -> str:
    """Advice on a selection that holds both."""
    if kept.model != other.model:
        return "Select the States of one model."
    site = f",{kept.site}" if {kept.site, other.site} != {"residual"} else ""
    return f"Narrow the selection, as with @{kept.layer}{site} after a pattern."


def mixed_policies(states: Sequence[State]) -> list[str]:
    """A warning, if one is due."""
    if len(policies := sorted({state.policy for state in states})) == 1:
        return []
    return [
        f"The selection mixes the policies {' and '.join(policies)}. To keep one, end a pattern "
        f"as in @{states[0].layer},{policies[0]}."
    ]


def _meant_by(storage: Storage, term: str, derived: bool) -> list[State]:
    match = _PATTERN.fullmatch(term)
    if match is None or storage.states.by_request(term):
        return [refs.resolve(storage, term)]
    pattern = _parsed(cast(SelectBy, match[1]), match[2])
    if pattern.field == "model" and (model := storage.models.find(pattern.text)):
        pattern = pattern._replace(text=model.name)
    derived = derived or pattern.field == "name"
    if found := storage.states.matching(pattern, limits.SELECTED + 1, derived=derived):
        return found
    if not derived and storage.states.matching(pattern, 1):
        raise NotFound(
            f"Only derived States fit {checks.quoted(term)}, and such a pattern leaves them out of "
            "a derivation. Give their ids or names, or a name/ pattern."
        )
    raise NotFound(
        f"No State fits {checks.quoted(term)}. `manifold show` gives a State's {pattern.field}, "
        "and * stands for any text. After @ may come a layer, site, policy and key=value, as in "
        "@12,last."
    )


def _parsed(field: SelectBy, text: str) -> Pattern:
    """An @ that is followed by anything else is part of the text."""
    start, _, end = text.rpartition("@")
    parts = [_NARROWING.fullmatch(part.strip()) for part in end.split(",")]
    pattern = Pattern(field, text)
    if start and all(parts):
        layers, sites, policies, notes = (
            [part[kind] for part in parts if part and part[kind]] for kind in _NARROWING.groupindex
        )
        if max(len(layers), len(sites), len(policies)) > 1 or len(notes) > _MOST_NOTES:
            raise InvalidInput(
                f"A pattern takes one layer, site and policy, and {_MOST_NOTES} of key=value, not "
                f"{checks.quoted(end)}. Give a pattern for each."
            )
        site, policy = next(iter(sites), None), next(iter(policies), None)
        pattern = Pattern(field, start, int(layers[0]) if layers else None, site, policy, (*notes,))
    if field == "metadata" and "=" not in pattern.text:
        raise InvalidInput("A metadata pattern needs a key and a value, as in metadata/label=1.")
    return pattern
