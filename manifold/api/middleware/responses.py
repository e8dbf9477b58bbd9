"""JSON responses, and the handlers that give every error the same shape."""

from collections.abc import Mapping

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from manifold import validation
from manifold.errors import InvalidInput, ManifoldError, NotFound
from manifold.schemas.responses import ErrorDetail, ErrorResponse

_PROBLEMS_SHOWN = 5


def json_response(
    document: BaseModel, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """Serialise a record directly, since FastAPI would validate it a second time."""
    return Response(document.model_dump_json(), status, headers, "application/json")


def error_response(error: ManifoldError) -> Response:
    """Return the response for an expected error, under that error's status."""
    headers = {"WWW-Authenticate": "Bearer"} if error.status == 401 else None
    return json_response(ErrorResponse.of(error), error.status, headers)


def internal_error_response(message: str) -> Response:
    """Return the 500 response for an unexpected exception."""
    detail = ErrorDetail(code="internal_error", message=message)
    return json_response(ErrorResponse(error=detail), 500)


def as_invalid_input(error: RequestValidationError) -> InvalidInput:
    """Turn FastAPI's validation error into one message that names the first few bad fields."""
    problems = [
        f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
        for problem in error.errors()[:_PROBLEMS_SHOWN]
    ]
    if isinstance(error.body, bytes):
        problems = ["Send the body as JSON, with `Content-Type: application/json`"]
    return InvalidInput(f"{'; '.join(problems)}. /docs describes each route.")


def add_error_handlers(app: FastAPI) -> None:
    """Answer Manifold's, FastAPI's and Starlette's errors with an `ErrorResponse`."""

    @app.exception_handler(ManifoldError)
    async def on_manifold_error(request: Request, error: ManifoldError) -> Response:
        # The traceback holds the request's body, and older FastAPIs leave it in a reference cycle.
        return error_response(error.with_traceback(None))

    @app.exception_handler(RequestValidationError)
    async def on_validation_error(request: Request, error: RequestValidationError) -> Response:
        return error_response(as_invalid_input(error))

    @app.exception_handler(HTTPException)
    async def on_http_exception(request: Request, error: HTTPException) -> Response:
        if isinstance(error.__cause__, ManifoldError):  # A guard stopped the reading of the body.
            return error_response(error.__cause__)
        code = {404: NotFound.code, 405: "method_not_allowed"}.get(error.status_code)
        cure = "/docs lists the routes."
        if error.status_code == 404 and (extra := request.scope["path"].find("/v1/", 1)) > 0:
            cure = (
                f"The server's URL has {validation.quoted(request.scope['path'][:extra])} after "
                "its host and port. Leave that out, since the client adds each route's whole path."
            )
        detail = ErrorDetail(code=code or InvalidInput.code, message=f"{error.detail}. {cure}")
        return json_response(ErrorResponse(error=detail), error.status_code, error.headers)
