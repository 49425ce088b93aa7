"""Serves a video's scores over time to the player: `VideoTimeline` in static/search.d.ts."""

import numpy as np
import polars as pl

from pipeline.apps.review.annotation_store import VERDICT_NAMES
from pipeline.apps.review.live_annotations import AnnotationSnapshot
from pipeline.apps.review.service import PageData, ReviewService
from pipeline.apps.review.session import ReviewSession, Text
from pipeline.models.model import compute_probabilities
from pipeline.models.pooling import round_seconds
from pipeline.models.thresholds import DEFAULT_THRESHOLD
from pipeline.readers.annotations.verdicts import RELEVANT

_TOP_CONCEPT_COUNT = 5
_MIN_TOP_SCORE = 0.05


class TimelineHandlers:
    def __init__(self, session: ReviewSession) -> None:
        self._session = session
        self._intervals: tuple[AnnotationSnapshot, pl.DataFrame] | None = None  # with the snapshot of the same file

    def _read_intervals(self, service: ReviewService) -> pl.DataFrame:
        """Return the file's intervals. Those of a snapshot include duplicates' and lack untrained concepts'."""
        snapshot = service.annotations.refresh_snapshot()
        if not (cached := self._intervals) or cached[0] is not snapshot:
            cached = self._intervals = snapshot, service.run.pair_files.read_verdicts().drop_nulls("start")
        return cached[1]

    def _describe_annotations(self, service: ReviewService, row_id: int, concept_name: str) -> PageData:
        """Return the verdict on the whole video, and its annotated intervals. An empty `concept_name` has none."""
        if not concept_name:
            return {"verdict": None, "intervals": []}
        concept = service.get_concept_index(concept_name)
        rows = self._read_intervals(service).filter(place=row_id, concept=concept)
        verdicts = pl.when(value=RELEVANT).then(pl.lit("right")).otherwise(pl.lit("wrong"))
        return {
            "verdict": VERDICT_NAMES[service.refresh_verdicts()[concept].get(row_id, 0)],
            "intervals": rows.select(round_seconds(pl.col("start", "end")), verdict=verdicts).to_dicts(),
        }

    def get_timeline(self, id: Text, concept: Text = "", query: Text = "") -> PageData:
        """Return a video's top concepts, and the start, end and score of its segments.

        The score is that of `query` if the job can search for it, or else of `concept`, or else of the top concept.
        """
        service = self._session.service
        model = self._session.model
        row_id = service.get_video(id)["place"]
        timeline = service.run.model_features.read_timeline(row_id)
        result: PageData = {"segments": [], "concepts": [], "scoredConcept": concept, "threshold": DEFAULT_THRESHOLD}
        result |= self._describe_annotations(service, row_id, concept)
        if timeline is None:
            return result
        annotations = service.annotations.refresh_snapshot().annotations
        video_ids = pl.Series([id])
        [video_logits] = annotations.apply_to_videos(video_ids, timeline, model.score_videos(timeline))
        video_scores = compute_probabilities(video_logits)
        top_columns = np.argsort(-video_scores)[:_TOP_CONCEPT_COUNT].tolist()
        top_scores = [(model.concepts[column], round(video_scores[column], 2)) for column in top_columns]
        result["concepts"] = [(name, score) for name, score in top_scores if score >= _MIN_TOP_SCORE]

        column = service.columns[service.get_concept_index(concept)] if concept else top_columns[0]
        if query and (searcher := self._session.get_searcher()).can_score(query):
            scores = searcher.score_segments(query, id, timeline, annotations)
            result["scoredConcept"] = None
        elif column is None:  # the concept was added after the last run
            scores = np.zeros(len(timeline.times))
        else:
            logits = annotations.apply_to_segments(video_ids, timeline, model.score_segments(timeline))
            scores = compute_probabilities(logits[:, column])
            result["scoredConcept"] = concept or model.concepts[column]
            result["threshold"] = service.thresholds.get(model.concepts[column], DEFAULT_THRESHOLD)
        segments = np.column_stack([timeline.times, scores]).round(3)
        return result | {"segments": segments[~np.isnan(segments).any(axis=1)].tolist()}
