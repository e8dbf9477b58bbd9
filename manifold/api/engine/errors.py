"""Errors in vLLM's shape, under the status codes that vLLM gives."""

from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from manifold.api.serving.replies import explained, reply
from manifold.schemas.errors import Incompatible, InvalidInput, ManifoldError


class Problem(BaseModel):
    message: str
    type: str
    param: str | None = None
    code: int


class Failure(BaseModel):
    error: Problem

    @classmethod
    def saying(cls, message: str, status: int) -> "Failure":
        return cls(error=Problem(message=message, type=HTTPStatus(status).phrase, code=status))

    @classmethod
    def of(cls, error: ManifoldError) -> "Failure":
        # vLLM has no 422, and its 409 means that the server was started without signals.
        is_bad_request = isinstance(error, InvalidInput | Incompatible)
        return cls.saying(str(error), 400 if is_bad_request else error.status)


def shape_errors(app: FastAPI) -> None:
    @app.exception_handler(ManifoldError)
    async def expected(request: Request, error: ManifoldError) -> Response:
        failure = Failure.of(error)
        return reply(failure, failure.error.code)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        return reply(Failure.of(explained(error)), 400)

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        message, status = f"{error.detail}. /docs lists the routes.", error.status_code
        if isinstance(error.__cause__, ManifoldError):  # A guard stopped the reading of the body.
            message, status = str(error.__cause__), error.__cause__.status
        return reply(Failure.saying(message, status), status, error.headers)
