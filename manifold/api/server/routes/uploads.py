"""Routes that take files and tensors."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from manifold import limits
from manifold.api.bodies import NewRows, NewState
from manifold.api.middleware.responses import json_response
from manifold.api.server.files import BINARY, Upload, only_tensor
from manifold.errors import error_class
from manifold.ingest import pipeline, uploads
from manifold.ingest.sources import SourceFile
from manifold.schemas.ingest import IngestOptions, IngestReport
from manifold.schemas.responses import IdList
from manifold.schemas.states import State
from manifold.store import Store

PATHS = {"/v1/states", "/v1/ingest", "/v1/tensors", "/v1/tensors/rows", "/v1/search/rows"}

Options = Annotated[IngestOptions, Query()]


def router(store: Store) -> APIRouter:
    routes = APIRouter(tags=["ingest"])

    @routes.post("/states", response_model=IngestReport, openapi_extra=BINARY)
    def upload_deposit(body: Upload, options: Options) -> Response:
        """Ingest one sigcap file. A refusal is an error reply."""
        source = SourceFile("upload", "deposit", body)
        report = pipeline.ingest(store.storage, [source], options, IngestReport())
        for failure in report.failed:
            if failure.path == source.path:
                raise error_class(failure.code)(failure.reason)
        return json_response(report)

    @routes.post("/ingest", response_model=IngestReport, openapi_extra=BINARY)
    def upload_files(body: Upload, options: Options) -> Response:
        """Ingest an uncompressed tar archive, or one file of any known kind.

        The reply is 200 even if files were refused; see its `failed`.
        """
        report = IngestReport()
        return json_response(
            pipeline.ingest(store.storage, uploads.unpack(body, report), options, report)
        )

    @routes.post("/tensors", response_model=State, openapi_extra=BINARY)
    def add_tensor(body: Upload, new: Annotated[NewState, Query()]) -> Response:
        """Store the one tensor in a safetensors file as a State."""
        return json_response(store.add(only_tensor(body), **dict(new)))

    @routes.post("/tensors/rows", response_model=IdList, openapi_extra=BINARY)
    def add_rows(body: Upload, new: Annotated[NewRows, Query()]) -> Response:
        """Store a State for each row of the one tensor in a safetensors file."""
        rows = only_tensor(body, limits.UPLOADED_STATES)
        return json_response(IdList(ids=store.add_many(rows, **dict(new))))

    return routes
