"""Checking the store, and erasing from it."""

from fastapi import APIRouter, Response

from manifold.api.middleware.responses import json_response
from manifold.schemas.health import Erasure, Verification
from manifold.store import Store


def router(store: Store) -> APIRouter:
    routes = APIRouter(tags=["integrity"])

    @routes.post("/verify", response_model=Verification)
    def verify(repair: bool = False) -> Response:
        """Read everything, and name each damaged State or file. Damage too answers 200."""
        return json_response(store.verify(repair=repair))

    @routes.post("/states/{ref:path}/erase", response_model=Erasure)
    def erase_state(ref: str) -> Response:
        """Remove a State, and take its tensor and text off the disk for good."""
        return json_response(store.erase(ref))

    return routes
