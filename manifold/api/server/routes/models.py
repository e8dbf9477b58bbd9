"""Models. Their names hold slashes, so they travel in the body or the query, never the path."""

from fastapi import APIRouter, Response

from manifold.api.bodies import Declaration, ModelAlias, ModelRename
from manifold.api.middleware.responses import json_response
from manifold.schemas.responses import ModelList
from manifold.schemas.states import Model
from manifold.store import Store


def router(store: Store) -> APIRouter:
    routes = APIRouter(tags=["models"])

    @routes.get("/models", response_model=ModelList)
    def list_models() -> Response:
        """Every model, with its width, aliases and States per layer."""
        return json_response(ModelList(models=store.models()))

    @routes.post("/models", response_model=Model)
    def declare_model(body: Declaration) -> Response:
        """Fix a model's width ahead, or record its blocks and architecture."""
        return json_response(store.declare_model(**dict(body)))

    @routes.post("/models/alias", response_model=Model)
    def alias_model(body: ModelAlias) -> Response:
        """Say that another string means this model."""
        return json_response(store.alias_model(body.alias, body.model))

    @routes.post("/models/rename", response_model=Model)
    def rename_model(body: ModelRename) -> Response:
        """Give a model a new name."""
        return json_response(store.rename_model(body.model, body.name))

    @routes.delete("/models", response_model=Model)
    def remove_model(model: str) -> Response:
        """Remove a model and every State of it."""
        return json_response(store.remove_model(model))

    return routes
