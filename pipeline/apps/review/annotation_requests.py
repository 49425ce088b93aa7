"""Handles the requests that annotate a video or one of its intervals."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, model_validator

from pipeline.apps.review.annotation_store import VERDICT_NAMES
from pipeline.apps.review.service import PageData
from pipeline.apps.review.session import ReviewSession
from pipeline.errors import InputError

_VERDICTS_BY_NAME = {name: verdict for verdict, name in VERDICT_NAMES.items()}

Seconds = Annotated[float, Field(ge=0, le=1e6)]


class AnnotationRequest(BaseModel, extra="forbid"):
    id: str
    concept: str
    verdict: Literal["right", "wrong", "skip"] | None  # required; None withdraws the annotation
    start: Seconds | None = None
    end: Seconds | None = None
    expected: Literal["right", "wrong"] | None = None  # if given, even as None, the verdict that must be stored

    @property
    def interval(self) -> tuple[float, float] | None:
        return None if self.start is None or self.end is None else (round(self.start, 3), round(self.end, 3))

    @model_validator(mode="after")
    def check_interval(self) -> Self:
        if (self.start is None) != (self.end is None) or (self.interval and self.interval[0] >= self.interval[1]):
            raise ValueError("an annotation needs both a start and a later end, or neither")
        return self


class AnnotationHandlers:
    def __init__(self, session: ReviewSession) -> None:
        self._session = session

    def annotate_video(self, request: AnnotationRequest) -> PageData:
        """Record a verdict, and return an `AnnotationResponse`."""
        service = self._session.service
        video = service.get_video(request.id)
        index = service.get_concept_index(request.concept)
        pair = (service.concept_names[index], video["place"])
        replaced = []
        self._session.skipped.discard(pair)
        if request.verdict == "skip":
            self._session.skipped.add(pair)
        elif video["test"]:
            raise InputError(f"'{request.id}' is a test video. The app annotates only training videos.")
        else:
            verdict = _VERDICTS_BY_NAME[request.verdict]
            expected = _VERDICTS_BY_NAME[request.expected] if "expected" in request.model_fields_set else None
            replaced = service.store.set_verdict(request.id, video["place"], index, verdict, request.interval, expected)
        verdicts = service.refresh_verdicts()
        return {
            "concept": service.summarize_concept(index, verdicts[index]),
            "newAnnotationCount": service.count_new_annotations(verdicts),
            "verdict": VERDICT_NAMES[verdicts[index].get(video["place"], 0)],
            "replaced": [
                {"verdict": VERDICT_NAMES[verdict], "interval": interval and {"start": interval[0], "end": interval[1]}}
                for verdict, interval in replaced
            ],
        }
