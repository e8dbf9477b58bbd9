"""Receipts and exchanges from engines elsewhere."""

from fastapi import APIRouter, Response

from manifold.api.middleware.responses import json_response
from manifold.runs import recording
from manifold.schemas.exchanges import Recorded, Recording
from manifold.schemas.mounts import MountReport, Receipt
from manifold.schemas.responses import ReceiptList
from manifold.store import Store


def router(store: Store) -> APIRouter:
    routes = APIRouter(tags=["receipts"])

    @routes.get("/receipts", response_model=ReceiptList)
    def list_receipts(ref: str | None = None, limit: int = 1000) -> Response:
        """The newest receipts, in order: all, or those of a source, a child or a receipt's id."""
        return json_response(ReceiptList(receipts=store.receipts(ref, limit=limit)))

    @routes.post("/receipts", response_model=Receipt)
    def report_mount(report: MountReport) -> Response:
        """Record a mount, marked as reported. An unverified one is stored, and answers 409."""
        return json_response(store.report_mount(**dict(report)))

    @routes.post("/exchanges", response_model=Recorded)
    def record_exchanges(body: Recording) -> Response:
        """Record requests and replies as turns, with their mounts, which are marked as reported."""
        return json_response(recording.record(store.storage, body, reported=True))

    return routes
