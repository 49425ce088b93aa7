"""Serves the review's questions, and records the random checks among them."""

from typing import Annotated

import numpy as np
import polars as pl
from fastapi import Body

from pipeline.apps.review.service import PageData, ReviewService
from pipeline.apps.review.session import ReviewSession, Text
from pipeline.data.feature_store.candidates import find_best_moments
from pipeline.errors import InputError
from pipeline.models.model import Model

_QUESTION_BATCH_SIZE = 4  # the page prefetches the clips of the later ones

Name = Annotated[str, Body()]


def _attach_moments(
    service: ReviewService, model: Model, column: int, cards: list[PageData], row_ids: pl.Series
) -> None:
    """Set the best moment of the cards that lack one: random checks that are not among the cached examples."""
    for card, row_id in zip(cards, row_ids, strict=True):
        if card["start"] is None and service.run.model_features.has_times:
            timeline = service.run.model_features.read_timeline(row_id)
            assert timeline is not None
            video_ids = pl.Series([card["id"]])
            moments, _ = find_best_moments(model, video_ids, timeline, np.array([0]), np.array([column]), None)
            card.update(moments.select("start", "end").row(0, named=True))


class QuestionHandlers:
    """A public method handles one route."""

    def __init__(self, session: ReviewSession) -> None:
        self._session = session

    def get_questions(self, concept: Text = "", only_checks: bool = False) -> PageData:
        """Return the next questions on a concept. If `concept` is empty, that with the highest priority is used."""
        session = self._session
        service = session.service
        verdicts = service.refresh_verdicts()
        indices = [service.get_concept_index(concept)] if concept else service.prioritize_concepts(verdicts)
        for index in indices:
            if (column := service.columns[index]) is None:
                continue
            skipped = [row_id for name, row_id in session.skipped if name == service.concept_names[index]]
            questions = service.select_questions(index, verdicts[index], _QUESTION_BATCH_SIZE, only_checks, skipped)
            if cards := service.build_cards(questions, {}):
                _attach_moments(service, session.model, column, cards, questions["place"])
                for card, is_check in zip(cards, questions["is_check"], strict=True):
                    card["drawKey"] = service.precision.get_draw_key(column) if is_check else None
                return {"concept": service.summarize_concept(index, verdicts[index]), "questions": cards}
        summary = service.summarize_concept(indices[0], verdicts[indices[0]]) if concept else None
        return {"concept": summary, "questions": []}

    def record_check(
        self, id: Name, concept: Name, draw_key: Name, is_skipped: Annotated[bool, Body()] = False
    ) -> PageData:
        """Record that a random check is displayed, or was skipped.

        A `draw_key` of another model or threshold records nothing, so the answer counts as any other annotation.
        """
        service = self._session.service
        index = service.get_concept_index(concept)
        verdicts = service.refresh_verdicts()[index]
        column = service.columns[index]
        estimator = service.precision
        if column is not None and draw_key == estimator.get_draw_key(column):
            accepted = estimator.list_accepted_videos(column, estimator.threshold_logits[column])
            logits = accepted.filter(place=service.get_video(id)["place"])["logit"]
            if logits.is_empty():
                raise InputError(f"'{id}' cannot be a random check of '{concept}': the model does not accept it.")
            entry = estimator.get_evidence(column).list_draws(estimator.threshold_logits[column]).get(id)
            if not entry or entry.is_skipped != is_skipped:
                estimator.log.append_events([estimator.create_event(column, [(id, logits.item())], is_skipped)])
        return {"concept": service.summarize_concept(index, verdicts)}
