"""Turns every failure of a request into a sentence: JSON for the page's requests, and HTML for the address bar."""

import html
import json
import logging
from collections.abc import Mapping
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from pipeline.apps.review.annotation_store import VERDICT_NAMES, VerdictConflictError
from pipeline.errors import InputError, WeblyError, format_error
from pipeline.media.sampling import InvalidVideoError
from pipeline.storage import files

_ERROR_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,">
<title>webly</title>
<body style="max-width: 36em; margin: 15vh auto; padding: 0 16px; font: 16px / 1.5 system-ui, sans-serif">
<h1>This page cannot be opened</h1>
<p role="alert">{message}</p>
</body>
</html>
"""
_FIELD_LABELS = {"text": "The query", "id": "The video id", "concept": "The concept's name"}
_MAX_MESSAGE_CHARACTERS = 1000

_log = logging.getLogger(__name__)


def respond_with_error(request: Request, status_code: int, message: str, **details: Any) -> Response:
    message = files.redact_credentials(message)[:_MAX_MESSAGE_CHARACTERS]
    headers = {"Cache-Control": "no-store"}
    if "text/html" in request.headers.get("accept", ""):
        content = _ERROR_PAGE.format(message=html.escape(message)).encode(errors="replace")
        return Response(content, status_code, headers, "text/html")
    return Response(json.dumps({"error": message} | details), status_code, headers, "application/json")


def _describe_invalid_field(problem: Mapping[str, Any]) -> str:
    """Return a sentence for one of pydantic's errors."""
    name = next((part for part in reversed(problem["loc"][1:]) if isinstance(part, str)), None)
    subject = _FIELD_LABELS.get(name, f"The request's field '{name}'") if name else "The request's body"
    match problem["type"]:
        case "missing":
            return f"{subject} is missing."
        case "string_too_long":
            limit = problem["ctx"]["max_length"]
            return f"{subject} has {len(problem['input']):,} characters. Shorten it to at most {limit:,}."
        case "json_invalid" | "model_attributes_type":
            return f"{subject} must be a JSON object."
        case "extra_forbidden":
            return f"{subject} is unknown. Remove it, or correct its spelling."
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should").rstrip(".")
    return f"{subject} is invalid: {reason[0].lower()}{reason[1:]}."


def describe_failure(error: Exception) -> str:
    """Return the cause of `error` and what to do. The traceback of an unexpected one is logged."""
    if isinstance(error, InvalidVideoError):
        reason = str(error).removeprefix("cannot be decoded: ")
        return f"The video's file cannot be decoded ({reason}). Replace the file, and run the job."
    if isinstance(error, WeblyError | OSError):
        return format_error(error)
    _log.error("The review app failed unexpectedly.", exc_info=error)
    return (
        f"The app failed unexpectedly ({type(error).__name__}). Try again, or restart `webly review`. "
        "Its terminal shows the details."
    )


def respond_to_exception(request: Request, error: Exception) -> Response:
    match error:
        case RequestValidationError():
            sentences = dict.fromkeys(map(_describe_invalid_field, error.errors()))
            return respond_with_error(request, 400, " ".join(sentences))
        case HTTPException(status_code=404 | 405):
            subject = f"The app does not serve {request.method} {request.url.path}."
            return respond_with_error(
                request, error.status_code, f"{subject} Open the URL that `webly review` printed."
            )
        case HTTPException():
            return respond_with_error(request, error.status_code, f"{error.detail}. Send it as JSON in UTF-8.")
        case VerdictConflictError():
            return respond_with_error(request, 409, str(error), storedVerdict=VERDICT_NAMES[error.stored_verdict])
    return respond_with_error(request, 400 if isinstance(error, InputError) else 500, describe_failure(error))
