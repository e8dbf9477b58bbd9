"""The four `/signals/*` routes."""

from fastapi import APIRouter
from pydantic import BaseModel, Field

from manifold.api.engine.injector import Injection, Injector, Mounted, Unmounted
from manifold.api.engine.recorder import CaptureStatus, Recorder
from manifold.schemas.errors import InvalidInput


class Control(BaseModel):
    tier: str | None = Field(default=None, description="off, logit or residual_raw.")
    tokens: str | None = Field(default=None, description="last, first, mean or all.")
    layers: str | None = Field(default=None, description="last, all, or a list such as 0,15,29.")


def router(recorder: Recorder, injector: Injector) -> APIRouter:
    routes = APIRouter(tags=["signals"])

    @routes.get("/status")
    async def capture_status() -> CaptureStatus:
        """What is being captured, and where it goes."""
        return recorder.status()

    @routes.post("/control")
    async def control(body: Control) -> CaptureStatus:
        """Change what is captured, from the next request on."""
        if not body.model_dump(exclude_none=True):
            raise InvalidInput("There is nothing to change. Send tier, tokens or layers.")
        recorder.change(tier=body.tier, tokens=body.tokens, layers=body.layers)
        return recorder.status()

    @routes.get("/injection")
    async def injection_status() -> Mounted | Unmounted:
        """The server's one mount, and how many writes it has made."""
        return injector.status()

    @routes.post("/inject")
    def inject(body: Injection | None = None) -> Mounted | Unmounted:
        """Mount a row of a file, for every client's requests. Without `source`, unmount."""
        if body is None or body.source is None:
            injector.unmount()
        else:
            injector.mount(body.source, body)
        return injector.status()

    return routes
