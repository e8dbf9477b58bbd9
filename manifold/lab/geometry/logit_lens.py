"""The logit lens: each layer's residual, read through the model's own final norm and head."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from manifold import limits, validation
from manifold.backend import LocalBackend
from manifold.engines.protocol import Engine, ModelInternals, Tokenizer, capabilities_of
from manifold.errors import Incompatible, InvalidInput, NotFound, TooLarge
from manifold.lab import statistics
from manifold.lab.geometry.records import Lens, LensCell, LensColumn, LensStates, LensToken
from manifold.lab.geometry.selection import (
    display_label,
    keep_if,
    keep_one_site_and_policy,
    resolve_selection,
    sample_keys,
    selection_terms,
)
from manifold.operations import Selection, operation
from manifold.schemas.literals import Policy
from manifold.schemas.states import Refs, State, row_numbers
from manifold.schemas.where import Where
from manifold.storage import Storage
from manifold.store import BaseStore

_ROWS_AT_A_TIME = 64  # Each gives a whole vocabulary of logits.
_MAX_TOKENS = 100


def lens(
    store: BaseStore,
    engine: Engine,
    selection: Refs | None = None,
    *,
    policy: Policy | None = None,
    where: Where = None,
    row: int = -1,
    k: int = 10,
) -> Lens:
    """Show the tokens that the model would say next if it stopped at each layer.

    Each State is read through the model's own final norm and head.

    Args:
        store: A local or a remote store.
        engine: An engine that has the weights of the States' model, such as a `TorchEngine`.
        selection: Refs and patterns. The default is all the States of the engine's model.
        policy: Use only States of this policy. The default prefers single positions to means.
        where: Use only States whose metadata fits, as for `store.search`.
        row: Which row of a trace to read.
        k: How many tokens to keep at each layer, from 1 to 100.

    Returns:
        A column for each request or sample, with the likeliest tokens at each of its layers.

    Raises:
        Incompatible: A State is from another model, or all were taken after the final norm.
        InvalidInput: The engine does not have the weights, or a State overflows the model's dtype.
        NotFound: No State fits.
        TooLarge: There are over 100 prompts.
    """
    k = validation.whole_number(k, "k", 1, _MAX_TOKENS)
    policy = None if policy is None else validation.one_of(policy, Policy, "policy")
    capabilities = capabilities_of(engine)
    internals, tokenizer = capabilities.internals, capabilities.tokenizer
    if internals is None or tokenizer is None:
        raise InvalidInput("The lens needs the model's weights. Give a manifold.TorchEngine.")
    terms = None if selection is None else selection_terms(selection)
    chosen = store.backend.call(lens_states, engine.describe().model, terms, policy, where)
    variants = [
        LensColumn(
            label=label, layers=list(_read_column(internals, tokenizer, store.select(ids), row, k))
        )
        for label, ids in zip(chosen.labels, chosen.columns, strict=True)
    ]
    return Lens(model=chosen.model, variants=variants, warnings=chosen.warnings)


@operation("POST", "/v1/geometry/lens/states", "geometry", json=True, read_only=True)
def lens_states(
    local: LocalBackend,
    model: str,
    selection: Selection | None = None,
    policy: Policy | None = None,
    where: Where = None,
) -> LensStates:
    """Group a model's States by prompt, for a client that reads them through the model's head."""
    storage, warnings = local.storage, list[str]()
    with storage.read():
        model = storage.models.get(model).name
        columns = _group_by_prompt(
            storage, _select_states(storage, model, selection, policy, where, warnings)
        )
        labels = [display_label(storage, column[-1]) for column in columns]
    if columns[0][0].policy in ("mean", "derived"):
        warnings.append("These States are not of one position, so no token ever followed them.")
    ids = [[state.id for state in column] for column in columns]
    return LensStates(model=model, labels=labels, columns=ids, warnings=warnings)


def _select_states(
    storage: Storage,
    model: str,
    selection: Refs | None,
    policy: Policy | None,
    where: Where,
    warnings: list[str],
) -> list[State]:
    states = resolve_selection(storage, f"model/{model}" if selection is None else selection, where)
    for state in states:
        if state.model != model:
            raise Incompatible(
                f"{state} is from {state.model}, and the engine runs {model}. Run that State's "
                "own model, with its adapter if it had one."
            )
    if not (states := [state for state in states if policy in (None, state.policy)]):
        raise NotFound(f"None of those States has the policy {policy}. Leave the policy out.")
    reason = "taken after the final norm, which the lens would apply again"
    if not (states := keep_if(states, lambda s: s.site == "residual", reason, warnings)):
        raise Incompatible(f"Those States were {reason}. Give some from a block's output.")
    return keep_one_site_and_policy(states, warnings, ("last", "all"), "the policy")


def _group_by_prompt(storage: Storage, states: Sequence[State]) -> list[list[State]]:
    """Group the States by request or sample, and sort each group by layer."""
    keys = sample_keys(storage, states)
    columns: defaultdict[Hashable, list[State]] = defaultdict(list)
    for state in states:
        columns[keys[state.id]].append(state)
    if len(columns) > limits.CURVES:
        raise TooLarge(f"That is {len(columns):,} prompts. Select {limits.CURVES} or fewer.")
    return [sorted(column, key=lambda state: state.layer) for column in columns.values()]


def _read_column(
    internals: ModelInternals, tokenizer: Tokenizer, column: Sequence[State], row: int, k: int
) -> Iterator[LensCell]:
    for start in range(0, len(column), _ROWS_AT_A_TIME):
        states = column[start : start + _ROWS_AT_A_TIME]
        rows = np.vstack([s.tensor[row_numbers(s, row)].astype(np.float64) for s in states])
        for state, logits in zip(states, internals.unembed(rows), strict=True):
            if not np.isfinite(logits.max()):
                raise InvalidInput(f"{state} overflows the model's dtype. Run it in a wider one.")
            probabilities = np.exp(statistics.log_softmax(logits))
            tokens = [
                LensToken(
                    id=token, text=tokenizer.token_text(token), probability=probabilities[token]
                )
                for token in np.argsort(-logits, kind="stable")[:k].tolist()
            ]
            yield LensCell(layer=state.layer, state=state.id, tokens=tokens)
