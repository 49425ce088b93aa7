"""Precision-recall curves from random checks. Each point has the precision that the review shows at its threshold."""

import numpy as np
import polars as pl

from pipeline.apps.review.precision import ConceptEvidence, PrecisionEstimator
from pipeline.evaluation import curves, histograms
from pipeline.models.thresholds import compute_logits

MIN_RANDOM_CHECKS = 5  # answers of a concept whose basis they are
_CHECK_SCHEMA = pl.Schema({"column": pl.Int32, "logit": pl.Float32, "is_right": pl.Boolean})


def list_curve_checks(estimator: PrecisionEstimator, columns: list[int]) -> pl.DataFrame:
    """Return the checks that were drawn at each concept's lowest threshold. `is_right` is null for a skipped one."""
    rows = []
    for column in columns:
        evidence = estimator.get_evidence(column)
        draw_thresholds = [entry.draw.threshold_logit for entry in evidence.sample.values() if entry.draw]
        if len(draw_thresholds) >= MIN_RANDOM_CHECKS:
            observations = evidence.list_observations(min(draw_thresholds))
            rows += [
                (column, evidence.sample[video_id].logit, observation.is_right)
                for video_id, observation in observations.items()
                if observation.is_random
            ]
    checks = pl.DataFrame(rows, _CHECK_SCHEMA, orient="row")
    return checks.filter(pl.col("is_right").count().over("column") >= MIN_RANDOM_CHECKS)


def _measure_points(
    estimator: PrecisionEstimator, column: int, evidence: ConceptEvidence, thresholds: pl.Series
) -> pl.DataFrame:
    """Return the precision at each of `thresholds`, and the fractions of the videos that are unknown or known right."""
    rows = []
    lowest_logit = min(entry.draw.threshold_logit for entry in evidence.sample.values() if entry.draw)
    for logit in compute_logits(thresholds.to_numpy()).clip(lowest_logit).tolist():
        interval = estimator.compute_interval(column, evidence, logit)
        verdicts = [observation.is_right for observation in evidence.list_observations(logit).values()]
        accepted_count = estimator.count_accepted_videos(column, logit)
        rows.append(
            {
                "precision": interval.estimate,
                "precision_low": round(interval.low, 6),
                "precision_high": round(interval.high, 6),
                "example_count": len(verdicts) - verdicts.count(None),
                "right_fraction": verdicts.count(True) / accepted_count,
                "unknown_fraction": 1 - len(verdicts) / accepted_count,
            }
        )
    return pl.DataFrame(rows)


def build_check_curves(estimator: PrecisionEstimator, checks: pl.DataFrame, counts: np.ndarray) -> pl.DataFrame:
    """Return the curves of `checks`. They cannot measure recall, which the score histograms `counts` estimate.

    The checks' own expected precision applies only to the unknown videos. A skipped check counts as wrong.
    """
    rank = pl.col("logit").rank("max", descending=True).over("column")
    hits = checks.with_columns(example_count=rank).filter("is_right").with_columns(hit_count=rank)
    check_counts = histograms.count_logits(checks["logit"].to_numpy(), checks["column"].to_numpy(), len(counts))
    parts = [curves.CURVE_SCHEMA.to_frame()]
    for (column,), points in curves.build_measured_curves(hits, check_counts).group_by("column"):
        evidence = estimator.get_evidence(column)
        if column not in estimator.curve_cache or estimator.curve_cache[column][0] != evidence:
            measured = _measure_points(estimator, column, evidence, points["threshold"])
            recall = curves.estimate_recall(counts[[column]], points["threshold"].to_numpy())[0]
            estimator.curve_cache[column] = evidence, measured.with_columns(recall=recall)
        parts.append(points.with_columns(estimator.curve_cache[column][1].get_columns()))
    if len(parts) == 1:
        return parts[0]
    smoothed = pl.col("right_fraction") + pl.col("unknown_fraction") * pl.col("expected_precision")
    expected_precision = pl.max_horizontal("precision_low", pl.min_horizontal("precision", smoothed))
    points = pl.concat(parts[1:]).with_columns(expected_precision=expected_precision)
    return points.select(curves.CURVE_SCHEMA.names()).cast(curves.CURVE_SCHEMA)
