"""Decide which States a query may reach: the caller's space, and the lineage of `within`."""

from dataclasses import dataclass

from manifold.errors import Incompatible, InvalidInput
from manifold.lineage import walks
from manifold.schemas.literals import CONTROL_SESSION
from manifold.schemas.recall import RecallQuery
from manifold.schemas.scopes import Viewer
from manifold.schemas.states import State
from manifold.storage import Storage, refs
from manifold.storage.catalog.models import ModelRow

Lineage = dict[str, int]
"""The ids of a State and its recorded ancestors, each with its distance in edges."""


def lineage_of(storage: Storage, within: str | None, viewer: Viewer | None) -> Lineage | None:
    """Return the lineage of the State that `within` means, or None if `within` is None.

    Raises `NoAncestry` if the ancestry is unknown or broken, so that a search never widens.
    """
    if within is None:
        return None
    return walks.ancestor_distances(storage, refs.resolve(storage, within, viewer))


def is_control(storage: Storage, state: State) -> bool:
    """Return whether an experiment made this State up as a control, or it ran under one.

    Its turn's text would not show that, so text must not lead to it.
    """
    mounted = storage.states.by_ids(
        [r.source for r in storage.receipts.for_request(state.request_id)]
    )
    return any(each.session == CONTROL_SESSION for each in (state, *mounted))


@dataclass(frozen=True)
class Caller:
    """The space of the engine that will mount the offers."""

    model: ModelRow
    layer: int | None
    """None means each turn's deepest State."""

    def can_mount(self, state: State) -> bool:
        fits = state.model == self.model.name and self.layer in (None, state.layer)
        return fits and state.site == "residual"


def resolve_caller(storage: Storage, query: RecallQuery) -> Caller | None:
    """Work out the caller's space, or return None if the store has no States to offer it.

    A model or layer that the query leaves out comes from `within` or `ref`, or is the only one in
    the store. A query that takes turns without States needs no model that the store knows.

    Raises:
        Incompatible: The model, layer or width does not fit the store's States.
        InvalidInput: Several models or layers could be meant.
    """
    named = [refs.resolve(storage, ref, query.viewer()) for ref in (query.within, query.ref) if ref]
    model_name = query.model or (named[0].model if named else _only_model(storage, query))
    layer = query.layer if query.layer is not None or not named else named[0].layer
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
        for width in (query.width, query.vector and len(query.vector)):
            if width is not None and width != model.width:
                raise Incompatible(
                    f"The caller is {width} wide, but {model.name} is {model.width} wide in the "
                    "store. Check which model the engine is running."
                )
    if model is None and query.wants_stateless():
        return None
    if (model is None and spaces) or (own and layer not in (None, *(s.layer for s in own))):
        raise Incompatible(
            f"The caller is on {where}, but the store's States are in "
            f"{'; '.join(map(str, (own or spaces)[:12]))}. States are offered only in their own "
            "space; if this is another name for one, see `manifold model alias`."
        )
    if query.vector and layer is None and len(own := storage.models.default_spaces(own)) > 1:
        layers = ", ".join(str(space.layer) for space in own)
        raise InvalidInput(f"{model_name} has States at layers {layers}. Give the vector's layer.")
    if model is None or not own:
        return None
    return Caller(model, own[0].layer if query.vector and layer is None else layer)


def _only_model(storage: Storage, query: RecallQuery) -> str | None:
    models = storage.models.default_models()
    if len(models) > 1 and query.wants_stateless() and query.vector is None:
        return None
    if len(models) > 1:
        raise InvalidInput(f"The store has States of {', '.join(models)}. Give the caller's model.")
    return models[0] if models else None
