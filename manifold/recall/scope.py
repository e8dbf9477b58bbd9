"""Which States a question may reach: the caller's space, and within it a line of descent."""

from dataclasses import dataclass

from manifold.errors import Incompatible, InvalidInput
from manifold.schemas.literals import CONTROL_SESSION
from manifold.schemas.recall import RecallQuery
from manifold.schemas.states import State
from manifold.storage import Storage, refs
from manifold.storage.catalog.models import ModelRow


def family(storage: Storage, within: str | None) -> list[str] | None:
    """The ids of a State and its recorded ancestors. Raises NoAncestry rather than widen."""
    return None if within is None else [state.id for state, _ in line(storage, within)]


def line(storage: Storage, within: str) -> list[tuple[State, int]]:
    """A State and its recorded ancestors, each with the fewest edges that lead up to it."""
    from manifold.lineage import walks

    walk = walks.ancestors(storage, refs.resolve(storage, within))
    distances = {walk.start.id: 0}
    for edge in walk.edges:  # They come nearest first.
        distances.setdefault(edge.parent, distances[edge.child] + 1)
    return [(state, distances[state.id]) for state in (walk.start, *walk.states)]


def is_control(storage: Storage, state: State) -> bool:
    """An experiment made it up, or it ran under one that was. Its text does not tell of that."""
    mounted = storage.states.by_ids(
        [r.source for r in storage.receipts.for_request(state.request_id)]
    )
    return any(each.session == CONTROL_SESSION for each in (state, *mounted))


@dataclass(frozen=True)
class Caller:
    model: ModelRow
    layer: int | None
    """None means each turn's deepest State."""

    def can_mount(self, state: State) -> bool:
        fits = state.model == self.model.name and self.layer in (None, state.layer)
        return fits and state.site == "residual"


def caller(storage: Storage, question: RecallQuery) -> Caller | None:
    """What is left out is taken from `within` or `ref`, or is the only value that there is."""
    named = [refs.resolve(storage, ref) for ref in (question.within, question.ref) if ref]
    model_name = question.model or (named[0].model if named else _only_model(storage))
    layer = question.layer if question.layer is not None or not named else named[0].layer
    model = None if model_name is None else storage.models.find(model_name)
    where = f"{model_name}{'' if layer is None else f' layer {layer}'}"
    for state in named:
        if model is None or not Caller(model, layer).can_mount(state):
            raise Incompatible(
                f"The caller is on {where}, but {state} is in {state.space}. Name a State of the "
                "caller's space; REF@LAYER picks another layer."
            )
    spaces = [space for space in storage.models.occupied_spaces() if space.site == "residual"]
    own = [space for space in spaces if model and space.model == model.name]
    if model is not None:
        for width in (question.width, question.vector and len(question.vector)):
            if width is not None and width != model.width:
                raise Incompatible(
                    f"The caller is {width} wide, but {model.name} is {model.width} wide in the "
                    "store. Check which model the engine is running."
                )
    if (model is None and spaces) or (own and layer not in (None, *(s.layer for s in own))):
        raise Incompatible(
            f"The caller is on {where}, but the store's States are in "
            f"{'; '.join(map(str, (own or spaces)[:12]))}. States are offered only in their own "
            "space; if this is another name for one, see `manifold model alias`."
        )
    if question.vector and layer is None and len(own) > 1:
        layers = ", ".join(str(space.layer) for space in own)
        raise InvalidInput(f"{model_name} has States at layers {layers}. Give the vector's layer.")
    if model is None or not own:
        return None
    return Caller(model, own[0].layer if question.vector and layer is None else layer)


def _only_model(storage: Storage) -> str | None:
    models = sorted({space.model for space in storage.models.occupied_spaces()})
    if len(models) > 1:
        raise InvalidInput(f"The store has States of {', '.join(models)}. Give the caller's model.")
    return models[0] if models else None
