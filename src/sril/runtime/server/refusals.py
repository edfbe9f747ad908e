"""Every error is answered in one shape: `{"error": "what is wrong, and what to do"}`."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response

from sril.errors import SrilError, TooLargeError, first_line, printable

_MEANINGS = {
    400: "The photo cannot be read, or the task is unknown.",
    401: "The token is missing or wrong.",
    403: "The request names another host, or comes from a web page elsewhere.",
    408: "The body took too long to arrive.",
    413: "The body has too many bytes, or the photo too many pixels.",
    422: "A parameter is out of range.",
    503: "The queue is full, or there is no model yet. Try again.",
}


class Error(BaseModel):
    error: str


class Refusal(Exception):
    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers

    def response(self) -> Response:
        lines = map(printable, str(self).split("\n"))
        return JSONResponse({"error": "\n".join(lines)}, self.status, self.headers)


def try_again(reason: str) -> Refusal:
    return Refusal(503, f"{reason}; try again", {"Retry-After": "1"})


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """A route's `responses` for the schema: these, and those that the guard gives to any route."""
    return {s: {"model": Error, "description": _MEANINGS[s]} for s in sorted((401, 403, *statuses))}


def answer_errors(app: FastAPI) -> None:
    async def answer(_: Request, error: Exception) -> Response:
        return _as_refusal(error).response()

    expected = (Refusal, SrilError, HTTPException, RequestValidationError, ClientDisconnect)
    for kind in (*expected, Exception):  # For the last, uvicorn also logs the traceback.
        app.add_exception_handler(kind, answer)


def _as_refusal(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case SrilError():
            return Refusal(413 if isinstance(error, TooLargeError) else 400, str(error))
        case HTTPException():
            return Refusal(error.status_code, error.detail, error.headers)
        case RequestValidationError():
            problems = (
                f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()
            )
            return Refusal(422, "; ".join(problems))
        case ClientDisconnect():
            return Refusal(400, "the client left before the body was whole")
    return Refusal(500, f"the server failed: {first_line(error)}")
