"""Replies, and the one shape that every error has."""

from collections.abc import Mapping

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from manifold.errors import InvalidInput, ManifoldError, NotFound
from manifold.schemas.responses import ErrorDetail, ErrorResponse

_PROBLEMS_SHOWN = 5


def json_response(
    document: BaseModel, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """Serialised directly: the records are valid already, and FastAPI would check them again."""
    return Response(document.model_dump_json(), status, headers, "application/json")


def error_response(error: ManifoldError) -> Response:
    headers = {"WWW-Authenticate": "Bearer"} if error.status == 401 else None
    return json_response(ErrorResponse.of(error), error.status, headers)


def internal_error_response(message: str) -> Response:
    return json_response(
        ErrorResponse(error=ErrorDetail(code="internal_error", message=message)), 500
    )


def as_invalid_input(error: RequestValidationError) -> InvalidInput:
    problems = [
        f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
        for problem in error.errors()[:_PROBLEMS_SHOWN]
    ]
    if isinstance(error.body, bytes):
        problems = ["Send the body as JSON, with `Content-Type: application/json`"]
    return InvalidInput(f"{'; '.join(problems)}. /docs describes each route.")


def add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(ManifoldError)
    async def expected(request: Request, error: ManifoldError) -> Response:
        return error_response(error)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        return error_response(as_invalid_input(error))

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        if isinstance(error.__cause__, ManifoldError):  # A guard stopped the reading of the body.
            return error_response(error.__cause__)
        code = {404: NotFound.code, 405: "method_not_allowed"}.get(error.status_code)
        problem = ErrorDetail(
            code=code or InvalidInput.code, message=f"{error.detail}. /docs lists the routes."
        )
        return json_response(ErrorResponse(error=problem), error.status_code, error.headers)
