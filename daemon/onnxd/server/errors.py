"""A refused request, in the form that each protocol gives its errors."""

import json
import traceback
from collections.abc import Sequence
from typing import Any

from starlette.responses import Response

# What a version's code raises for an item that it cannot take. The names are those of classes of
# ONNX Runtime and jinja2.
_BAD_ITEM_ERRORS = (ValueError, TypeError, KeyError, OverflowError, OSError)
_BAD_ITEM_NAMES = {"InvalidArgument", "TemplateError"}
_MAX_MESSAGE_CHARACTERS = 600
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "5"},
}


class RequestError(Exception):
    """Its message may quote the request, so it goes to the client alone."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(status)
        self.status, self.param, self.code = status, param, code
        self.message = message[:_MAX_MESSAGE_CHARACTERS]

    def response(self, path: str) -> Response:
        body: dict[str, Any]
        if path.endswith(":predict"):  # KServe
            body = {"error": self.message}
        elif path.endswith("/rerank"):  # Cohere
            body = {"message": self.message}
        else:
            usual_type = "server_error" if self.status >= 500 else "invalid_request_error"
            details = {"type": _OPENAI_TYPES.get(self.status, usual_type), "param": self.param}
            body = {"error": {"message": self.message, **details, "code": self.code}}
        headers = _HEADERS.get(self.status)
        return Response(json.dumps(body), self.status, headers, "application/json")


def require_within(limit: float, key: str, amount: float, unit: str) -> None:
    if amount > limit:
        message = f"The request has {amount:,.0f} {unit}, over the limit of {limit:,.0f}"
        raise RequestError(413, f"{message} (serve.{key}).", code="request_too_large")


def from_model(error: BaseException) -> Exception:
    """What a version's method has raised, as a refusal if the request is to blame."""
    names = {kind.__name__ for kind in type(error).__mro__}
    if isinstance(error, KeyError):
        return RequestError(400, f"An item lacks the key {error}.")
    if isinstance(error, _BAD_ITEM_ERRORS) or names & _BAD_ITEM_NAMES:
        return RequestError(400, str(error))
    if isinstance(error, Exception):
        return error
    return RuntimeError(type(error).__name__)  # A panic in tokenizers is no Exception.


def from_validation(problems: Sequence[Any]) -> RequestError:
    """From pydantic's errors. Of a union's, the one that got deepest says the most."""
    first = problems[0]
    problem = max(
        (other for other in problems if other["loc"][:2] == first["loc"][:2]),
        key=lambda other: len(other["loc"]),
    )
    if problem["type"] == "json_invalid":
        return RequestError(400, "The body is not valid JSON.")
    # Without the names that pydantic gives to a union's members, such as "list[str]".
    steps = [str(step) for step in problem["loc"][1:] if "[" not in str(step) and step != "str"]
    param = ".".join(steps) or None
    if problem["type"] == "extra_forbidden":
        message = f"{param} is not supported with this value, and could change the answer."
        return RequestError(400, message, param, "unsupported_parameter")
    return RequestError(400, f"{param or 'The body'}: {problem['msg']}.", param)


def for_log(error: BaseException) -> dict[str, str]:
    """Where it was raised, and not its message, which may quote a request."""
    frames = traceback.extract_tb(error.__traceback__)
    places = (f"{frame.filename}:{frame.lineno}" for frame in frames[-8:])
    return {"error": type(error).__name__, "traceback": " ".join(places)}
