"""The review app's HTTP routes and access control."""

import functools
import json
import re
import secrets
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from pipeline.apps.review.annotation_requests import AnnotationHandlers
from pipeline.apps.review.concept_editor import ConceptEditor
from pipeline.apps.review.concept_thresholds import ThresholdHandlers
from pipeline.apps.review.error_responses import respond_to_exception, respond_with_error
from pipeline.apps.review.explanations import ExplanationHandlers
from pipeline.apps.review.model_history import HistoryHandlers
from pipeline.apps.review.page import render_page
from pipeline.apps.review.question_handlers import QuestionHandlers
from pipeline.apps.review.session import ReviewSession, Text
from pipeline.apps.review.timelines import TimelineHandlers
from pipeline.apps.review.video_search import SearchHandlers
from pipeline.errors import InputError

_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")  # on any port, as a tunnel may use another
_MAX_CLIP_SECONDS = 12.0
_MAX_BODY_BYTES = 10_000
_SECURITY_HEADERS = {"Referrer-Policy": "no-referrer", "X-Content-Type-Options": "nosniff", "X-Frame-Options": "DENY"}
_MEDIA_HEADERS = {"Cache-Control": "private, max-age=3600"}
_FOREIGN_ORIGIN_MESSAGE = (
    "The app accepts only same-origin requests to a loopback address. Open the URL that `webly review` printed, "
    "through an SSH tunnel if it runs on another machine."
)
_INVALID_TOKEN_MESSAGE = (
    "This URL's token is missing or out of date, since each start of the app creates a new one. "
    "Open the URL that `webly review` printed last."
)

Seconds = Annotated[float, Query(ge=0, le=1e6)]


def _respond_json(content: Any) -> Response:
    return Response(json.dumps(content), 200, {"Cache-Control": "no-store"}, "application/json")


def _check_request(request: Request, token: str) -> Response | None:
    """Return an error response if `request` is not allowed."""
    host = request.headers.get("host", "")
    if not _LOOPBACK_HOST.fullmatch(host) or request.headers.get("origin", f"http://{host}") != f"http://{host}":
        return respond_with_error(request, 403, _FOREIGN_ORIGIN_MESSAGE)
    if not secrets.compare_digest(request.query_params.get("token", "").encode(), token.encode()):
        return respond_with_error(request, 403, _INVALID_TOKEN_MESSAGE)
    if "transfer-encoding" in request.headers or int(request.headers.get("content-length", 0)) > _MAX_BODY_BYTES:
        return respond_with_error(request, 413, f"The request is over {_MAX_BODY_BYTES:,} bytes. Shorten its text.")
    return None


def create_app(session: ReviewSession, token: str) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_exception_handler(RequestValidationError, respond_to_exception)
    app.add_exception_handler(HTTPException, respond_to_exception)

    @app.middleware("http")
    async def guard_request(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
        try:
            response = _check_request(request, token) or await call_next(request)
        except Exception as error:
            response = respond_to_exception(request, error)
        response.headers.update(_SECURITY_HEADERS)
        return response

    def add_json_route(method: str, name: str, handler: Callable[..., Any]) -> None:
        @functools.wraps(handler)  # FastAPI parses the request by the handler's signature
        def handle_request(**arguments: Any) -> Response:
            return _respond_json(handler(**arguments))

        app.add_api_route(f"/api/{name}", handle_request, methods=[method], response_model=None)

    add_json_route("GET", "overview", session.get_overview)
    add_json_route("GET", "concept", session.get_concept_page)
    questions = QuestionHandlers(session)
    add_json_route("GET", "questions", questions.get_questions)
    add_json_route("POST", "checks", questions.record_check)
    add_json_route("GET", "timeline", TimelineHandlers(session).get_timeline)
    search_handlers = SearchHandlers(session)
    add_json_route("GET", "find", search_handlers.find_by_title)
    add_json_route("GET", "search", search_handlers.search_by_content)
    add_json_route("GET", "status", session.get_status)
    add_json_route("POST", "annotations", AnnotationHandlers(session).annotate_video)
    add_json_route("POST", "retrain", session.start_retraining)
    editor = ConceptEditor(session)
    add_json_route("GET", "concepts", editor.list_concepts)
    add_json_route("GET", "concepts/source", editor.get_source)
    add_json_route("GET", "concepts/prepare", editor.prepare_previews)
    add_json_route("POST", "concepts/preview", editor.preview_edit)
    add_json_route("POST", "concepts", editor.apply_edit)
    add_json_route("POST", "concepts/undo", editor.undo_edit)
    explanations = ExplanationHandlers(session)
    session.register_preloaders(explanations.preload_explainer, session.get_searcher)
    add_json_route("GET", "explanation", explanations.get_explanation)
    thresholds = ThresholdHandlers(session)
    add_json_route("GET", "threshold", thresholds.get_threshold)
    add_json_route("POST", "threshold", thresholds.save_threshold)
    add_json_route("POST", "threshold/remove", thresholds.remove_threshold)
    add_json_route("POST", "threshold/undo", thresholds.undo_change)
    history = HistoryHandlers(session)
    add_json_route("GET", "history", history.get_history)
    add_json_route("POST", "promote", history.promote_model)

    def get_playable_video(video_id: str) -> dict[str, Any]:
        video = session.service.get_video(video_id)
        if not session.service.run.job.has_videos or not video["present"]:
            raise InputError(f"The job has no video file for '{video_id}'.")
        return video

    @app.get("/")
    def get_page() -> Response:
        return Response(render_page(None), media_type="text/html")

    @app.get("/media/strip")
    def get_strip(id: Text, start: Seconds = 0, end: Seconds = 0) -> Response:
        content = session.previews.render_strip(get_playable_video(id), start, end or None)
        return Response(content, headers=_MEDIA_HEADERS, media_type="image/jpeg")

    @app.get("/media/clip")
    def get_clip(id: Text, start: Seconds, end: Seconds) -> Response:
        end = min(max(end, start + 0.1), start + _MAX_CLIP_SECONDS)
        content = session.previews.render_clip(get_playable_video(id), start, end)
        return Response(content, headers=_MEDIA_HEADERS, media_type="video/mp4")

    return app
