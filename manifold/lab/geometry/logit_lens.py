"""The logit lens: each layer's residual, read through the model's own final norm and head."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from manifold import limits, validation
from manifold.engines.torch import TorchEngine
from manifold.errors import Incompatible, InvalidInput, NotFound, TooLarge
from manifold.lab import statistics
from manifold.lab.geometry import selection
from manifold.lab.geometry.records import Lens, LensCell, LensColumn, LensToken
from manifold.lab.geometry.selection import keeping, label, of_one_kind, selected
from manifold.lab.local import storage_of
from manifold.schemas.literals import Policy
from manifold.schemas.states import Refs, State, row_numbers
from manifold.storage import Storage
from manifold.store import Store

_ROWS_AT_A_TIME = 64  # Each gives a whole vocabulary of logits.
_MOST_TOKENS = 100


def lens(
    store: Store,
    engine: TorchEngine,
    selection: Refs | None = None,
    *,
    policy: Policy | None = None,
    row: int = -1,
    k: int = 10,
) -> Lens:
    """The k likeliest tokens at each layer, with a column for each request or sample.

    Without a `selection`, it takes all the States of the engine's model. `row` picks from traces.
    Without a `policy`, it prefers States of one position to means.
    """
    storage, warnings = storage_of(store), list[str]()
    k = validation.whole_number(k, "k", 1, _MOST_TOKENS)
    policy = None if policy is None else validation.one_of(policy, Policy, "policy")
    if not isinstance(engine, TorchEngine):
        raise InvalidInput("The lens needs the model's weights. Give a manifold.TorchEngine.")
    with storage.read():
        model = storage.models.get(engine.describe().model).name
        columns = _columns(storage, _states(storage, model, selection, policy, warnings))
        labels = [label(storage, column[-1]) for column in columns]
    variants = [
        LensColumn(label=label, layers=list(_cells(engine, column, row, k)))
        for label, column in zip(labels, columns, strict=True)
    ]
    if columns[0][0].policy in ("mean", "derived"):
        warnings.append("These States are not of one position, so no token ever followed them.")
    return Lens(model=model, variants=variants, warnings=warnings)


def _states(
    storage: Storage, model: str, selection: Refs | None, policy: Policy | None, warnings: list[str]
) -> list[State]:
    states = selected(storage, f"model/{model}" if selection is None else selection)
    for state in states:
        if state.model != model:
            raise Incompatible(
                f"{state} is from {state.model}, and the engine runs {model}. Run that State's "
                "own model, with its adapter if it had one."
            )
    if not (states := [state for state in states if policy in (None, state.policy)]):
        raise NotFound(f"None of those States has the policy {policy}. Leave the policy out.")
    why = "taken after the final norm, which the lens would apply again"
    if not (states := keeping(states, lambda s: s.site == "residual", why, warnings)):
        raise Incompatible(f"Those States were {why}. Give some from a block's output.")
    return of_one_kind(states, warnings, ("last", "all"), "the policy")


def _columns(storage: Storage, states: Sequence[State]) -> list[list[State]]:
    keys = selection.samples(storage, states)
    columns: defaultdict[Hashable, list[State]] = defaultdict(list)
    for state in states:
        columns[keys[state.id]].append(state)
    if len(columns) > limits.CURVES:
        raise TooLarge(f"That is {len(columns):,} prompts. Select {limits.CURVES} or fewer.")
    return [sorted(column, key=lambda state: state.layer) for column in columns.values()]


def _cells(engine: TorchEngine, column: Sequence[State], row: int, k: int) -> Iterator[LensCell]:
    for start in range(0, len(column), _ROWS_AT_A_TIME):
        states = column[start : start + _ROWS_AT_A_TIME]
        rows = np.vstack([s.tensor[row_numbers(s, row)].astype(np.float64) for s in states])
        for state, logits in zip(states, engine.unembed(rows), strict=True):
            if not np.isfinite(logits.max()):
                raise InvalidInput(f"{state} overflows the model's dtype. Run it in a wider one.")
            chances = np.exp(statistics.log_softmax(logits))
            tokens = [
                LensToken(id=token, text=engine.token_text(token), probability=chances[token])
                for token in np.argsort(-logits, kind="stable")[:k].tolist()
            ]
            yield LensCell(layer=state.layer, state=state.id, tokens=tokens)
