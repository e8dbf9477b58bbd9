"""One State, and the list of them."""

from fastapi import APIRouter, Response

from manifold.api.bodies import NewName
from manifold.api.replies import reply
from manifold.codecs import sigcap
from manifold.schemas.documents import StatePage
from manifold.schemas.states import State
from manifold.store import Store


def router(store: Store) -> APIRouter:
    routes = APIRouter(tags=["states"])

    @routes.get("/states", response_model=StatePage)
    def list_states(
        model: str | None = None,
        named_only: bool = False,
        after: str | None = None,
        limit: int = 1000,
    ) -> Response:
        """A page of States, in order of arrival."""
        return reply(store.page(model, named_only, after=after, limit=limit))

    @routes.get("/states/{ref:path}/tensor", response_class=Response)
    def get_tensor(ref: str) -> Response:
        """The State as a sigcap file, bit for bit, which the engine accepts as a `source`."""
        state = store.get(ref)
        return Response(
            sigcap.encode(state, state._read()),
            media_type="application/octet-stream",
            headers={"Content-Disposition": f'attachment; filename="{state.id}.safetensors"'},
        )

    @routes.put("/states/{ref:path}/name", response_model=State)
    def name_state(ref: str, body: NewName) -> Response:
        """Name or rename a State; null takes its name away."""
        return reply(store.name(ref, body.name))

    @routes.get("/states/{ref:path}", response_model=State)
    def get_state(ref: str) -> Response:
        """The State with this name, id, id prefix or request id. `REF@31` picks a layer."""
        return reply(store.get(ref))

    @routes.delete("/states/{ref:path}", response_model=State)
    def remove_state(ref: str) -> Response:
        """Remove a State. Its children become `broken`."""
        return reply(store.remove(ref))

    return routes
