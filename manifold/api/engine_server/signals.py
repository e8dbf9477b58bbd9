"""The four `/signals/*` routes."""

from fastapi import APIRouter
from pydantic import BaseModel, Field

from manifold.api.engine_server.deposit_writer import CaptureStatus, DepositWriter
from manifold.api.engine_server.injector import (
    ActiveInjectionStatus,
    InjectionStatus,
    Injector,
    InjectRequest,
)
from manifold.errors import InvalidInput


class ControlRequest(BaseModel):
    tier: str | None = Field(default=None, description="off, logit or residual_raw.")
    tokens: str | None = Field(default=None, description="last, first, mean or all.")
    layers: str | None = Field(default=None, description="last, all, or a list such as 0,15,29.")


def router(recorder: DepositWriter, injector: Injector) -> APIRouter:
    routes = APIRouter(tags=["signals"])

    @routes.get("/status")
    async def capture_status() -> CaptureStatus:
        """What is being captured, and where it goes."""
        return recorder.status()

    @routes.post("/control")
    async def control(body: ControlRequest) -> CaptureStatus:
        """Change what is captured, from the next request on."""
        if not body.model_dump(exclude_none=True):
            raise InvalidInput("There is nothing to change. Send tier, tokens or layers.")
        recorder.change(tier=body.tier, tokens=body.tokens, layers=body.layers)
        return recorder.status()

    @routes.get("/injection")
    async def injection_status() -> ActiveInjectionStatus | InjectionStatus:
        """The server's one mount, and how many writes it has made."""
        return injector.status()

    @routes.post("/inject")
    def inject(body: InjectRequest | None = None) -> ActiveInjectionStatus | InjectionStatus:
        """Mount a row of a file, for every client's requests. Without `source`, unmount."""
        if body is None or body.source is None:
            injector.unmount()
        else:
            injector.mount(body.source, body)
        return injector.status()

    return routes
