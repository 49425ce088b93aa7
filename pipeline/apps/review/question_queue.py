"""The review's questions as a table, for another annotation tool."""

import logging

import polars as pl

from pipeline.apps.review.service import ReviewService
from pipeline.data.feature_store.candidates import attach_moments

_log = logging.getLogger(__name__)


def _record_checks(service: ReviewService, rows: pl.DataFrame) -> None:
    """Add the new random checks among `rows` to the check log, without which their answers would not count as such."""
    estimator = service.precision
    events = []
    for (column,), checks in rows.filter("is_check").group_by("column", maintain_order=True):
        draws = estimator.get_evidence(column).list_draws(estimator.threshold_logits[column])
        if drawn := [check for check in checks["id", "score_logit"].rows() if check[0] not in draws]:
            events.append(estimator.create_event(column, drawn))
    try:
        if events:
            estimator.log.append_events(events)
    except OSError as error:
        _log.warning("The queue's random checks will not estimate precision, since they cannot be recorded: %s", error)


def build_queue(service: ReviewService, count_per_concept: int) -> pl.DataFrame:
    """Return the questions, round-robin over the concepts in order of priority."""
    verdicts = service.store.read_verdicts()
    rows = pl.concat(
        service.select_questions(concept, verdicts[concept], count_per_concept)
        .with_columns(concept=pl.lit(service.concept_names[concept]), column=pl.lit(service.columns[concept], pl.Int32))
        .with_row_index("rank")
        for concept in service.prioritize_concepts(verdicts)
    ).sort("rank", maintain_order=True)
    rows = rows.with_columns(service.get_videos(rows["place"])["id"])
    pairs = rows.filter(pl.col("start").is_null()).select("place", concept="column")
    if len(pairs) and service.run.model_features.has_times:
        moments = pl.concat(attach_moments(service.run.scanner, pairs))
        rows = rows.update(moments.select("place", "start", "end", column="concept"), on=["place", "column"])
    _record_checks(service, rows)
    return rows.select("id", "concept", "start", "end", "why")
