"""One State, and the list of them."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from manifold import limits
from manifold.api.bodies import NewName
from manifold.api.middleware.responses import json_response
from manifold.codecs import safetensors
from manifold.errors import TooLarge
from manifold.export import batches, writer
from manifold.schemas.literals import Dtype, ExportFormat, Site
from manifold.schemas.responses import StatePage
from manifold.schemas.states import State
from manifold.store import Store

_BINARY = "application/octet-stream"


def router(store: Store) -> APIRouter:
    routes = APIRouter(tags=["states"])

    @routes.get("/states", response_model=StatePage)
    def list_states(
        model: str | None = None,
        layer: int | None = None,
        site: Site | None = None,
        named_only: bool = False,
        after: str | None = None,
        limit: int = 1000,
    ) -> Response:
        """A page of States, in order of arrival."""
        return json_response(
            store.page(model, named_only, layer=layer, site=site, after=after, limit=limit)
        )

    @routes.get("/states/{ref:path}/tensor", response_class=Response)
    def get_tensor(
        ref: str, format: ExportFormat = "sigcap", dtype: Dtype | None = None
    ) -> Response:
        """The State as a file. sigcap is bit for bit, and the engine accepts it as a `source`."""
        state = store.get(ref)
        name = f"{state.id}{writer.suffix_of(format)}"
        return Response(
            writer.encode_state(store, state, format, dtype),
            media_type=_BINARY,
            headers={"Content-Disposition": f'attachment; filename="{name}"'},
        )

    @routes.get("/tensors", response_class=Response)
    def get_tensors(id: Annotated[list[str], Query(max_length=limits.FETCHED)]) -> Response:
        """A safetensors file with the tensor of each of these States, under its id."""
        states = list({state.id: state for state in map(store.get, id)}.values())
        if next(batches.read_chunks(states)) != states:
            raise TooLarge(f"Those hold over {limits.FETCHED_BYTES:,} bytes. Ask for fewer.")
        found = zip((state.id for state in states), store._tensors(states), strict=True)
        return Response(safetensors.encode(dict(found)), media_type=_BINARY)

    @routes.put("/states/{ref:path}/name", response_model=State)
    def name_state(ref: str, body: NewName) -> Response:
        """Name or rename a State; null takes its name away."""
        return json_response(store.name(ref, body.name))

    @routes.get("/states/{ref:path}", response_model=State)
    def get_state(ref: str) -> Response:
        """The State with this name, id, id prefix or request id. `REF@31` picks a layer."""
        return json_response(store.get(ref))

    @routes.delete("/states/{ref:path}", response_model=State)
    def remove_state(ref: str) -> Response:
        """Remove a State. Its children become `broken`."""
        return json_response(store.remove(ref))

    return routes
