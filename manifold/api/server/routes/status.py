"""How far the backup has got. No route pushes or pulls, since none may take a bucket's URL."""

from fastapi import APIRouter, Response

from manifold.api.middleware.responses import json_response
from manifold.schemas.backup import Status
from manifold.store import Store


def router(store: Store) -> APIRouter:
    routes = APIRouter(tags=["server"])

    @routes.get("/status", response_model=Status)
    def get_status() -> Response:
        """What is not yet backed up. On a replica, which snapshot it serves."""
        return json_response(store.status())

    return routes
