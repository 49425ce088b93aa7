"""Precision-recall curves, and the selection of thresholds on them. docs/thresholds.md explains the rule.

A table of curves has CURVE_SCHEMA, and is sorted by column and then by descending threshold.
"""

import numpy as np
import polars as pl

from pipeline.evaluation import histograms
from pipeline.evaluation.recalibration import estimate_probabilities
from pipeline.models.model import compute_probabilities
from pipeline.models.thresholds import compute_logits

TRUTH = "truth"
ANNOTATIONS = "annotations"
CALIBRATION = "calibration"
CURVE_SCHEMA = pl.Schema(
    {
        "column": pl.Int32,  # the concept's index in the model
        "threshold": pl.Float64,
        "precision": pl.Float64,
        "recall": pl.Float64,
        "expected_precision": pl.Float64,  # on other videos; a precision target is compared with this
        "precision_low": pl.Float64,  # the 95% confidence interval of `precision`; null if that was not measured
        "precision_high": pl.Float64,
        "example_count": pl.Int64,  # the judged videos at or above the threshold
    }
)

_MAX_POINTS = 100  # per concept
_Z_95 = 1.959964
_MAX_THRESHOLD_LOGIT = 30.0  # its sigmoid is below 1 in float64
_ROUNDING_MARGIN = 1e-4  # log-odds, so that the video that defines a threshold reaches it in any batch
_CALIBRATION_THRESHOLDS = np.array([0.999, 0.995, *(np.arange(99, 0, -1) / 100)])


def compute_wilson_interval(
    success_count: int | np.ndarray, trial_count: int | np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the 95% confidence interval of a proportion."""
    center = success_count + _Z_95**2 / 2
    radius = _Z_95 * np.sqrt(success_count * (1 - success_count / trial_count) + _Z_95**2 / 4)
    low, high = ((center + sign * radius) / (trial_count + _Z_95**2) for sign in (-1, 1))
    return np.clip(low, 0, 1), np.clip(high, 0, 1)


def _smooth_precisions(points: pl.DataFrame, hit_counts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the mean recalibrated probability of each point's `example_count` best videos."""
    columns, starts = np.unique(points["column"].to_numpy(), return_index=True)
    expected_hits = counts[columns] * estimate_probabilities(hit_counts[columns], counts[columns])
    ranks, hits = (np.pad(values[:, ::-1].cumsum(1), ((0, 0), (1, 0))) for values in (counts[columns], expected_hits))
    example_counts = np.split(points["example_count"].to_numpy(), starts[1:])
    return np.concatenate([np.interp(n, *curve) / n for n, *curve in zip(example_counts, ranks, hits, strict=True)])


def build_measured_curves(hits: pl.DataFrame, counts: np.ndarray) -> pl.DataFrame:
    """Return curves whose thresholds are the scores of true pairs.

    `hits` has a row per true pair: column, logit (-inf if it has no score), and the `hit_count` and `example_count` of
    the true and of all judged videos at or above it. `counts` has the histograms of all judged pairs.
    """
    hits = hits.with_columns(recall=pl.col("hit_count") / pl.len().over("column")).filter(pl.col("logit").is_finite())
    if hits.is_empty():
        return CURVE_SCHEMA.to_frame()
    hit_counts = histograms.count_logits(hits["logit"].to_numpy(), hits["column"].to_numpy(), len(counts))
    recall_level = (pl.col("recall") * _MAX_POINTS - 1e-9).ceil()
    points = hits.sort("column", "hit_count").with_columns(recall_level=recall_level)
    points = points.unique(["column", "recall_level"], keep="last", maintain_order=True)
    precision = (points["hit_count"] / points["example_count"]).to_numpy()
    low, high = compute_wilson_interval(points["hit_count"].to_numpy(), points["example_count"].to_numpy())
    # The smoothed precision is lower where a few hits in a row were luck. With many examples the interval suffices.
    expected_precision = np.maximum(low, np.minimum(precision, _smooth_precisions(points, hit_counts, counts)))
    logits = points["logit"].to_numpy().astype(np.float64).clip(max=_MAX_THRESHOLD_LOGIT)
    points = points.with_columns(
        threshold=compute_probabilities(logits - _ROUNDING_MARGIN),
        precision=precision,
        expected_precision=expected_precision,
        precision_low=low.round(6),
        precision_high=high.round(6),
    )
    return points.select(CURVE_SCHEMA.names()).cast(CURVE_SCHEMA)


def estimate_recall(counts: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return the (concepts, thresholds) recall that the histograms `counts` imply if the scores are probabilities."""
    expected_hits = counts * histograms.BIN_SCORES
    hits_above = histograms.sum_above(expected_hits, compute_logits(thresholds))
    return hits_above / expected_hits.sum(axis=1, keepdims=True).clip(1e-9)


def build_calibration_curves(counts: np.ndarray) -> pl.DataFrame:
    """Return the curves that the histograms `counts` imply if each score is the probability that its pair is true.

    The expected precision is the threshold itself, which then holds for any distribution of videos.
    """
    logits = compute_logits(_CALIBRATION_THRESHOLDS)
    hits_above = histograms.sum_above(counts * histograms.BIN_SCORES, logits)
    precision = np.maximum(hits_above / histograms.sum_above(counts, logits).clip(1e-9), _CALIBRATION_THRESHOLDS)
    thresholds = np.tile(_CALIBRATION_THRESHOLDS, len(counts))
    points = pl.DataFrame(
        {
            "column": np.arange(len(counts)).repeat(len(logits)),
            "threshold": thresholds,
            "precision": precision.ravel(),
            "recall": estimate_recall(counts, _CALIBRATION_THRESHOLDS).ravel(),
            "expected_precision": thresholds,
        }
    )
    return points.with_columns(precision_low=None, precision_high=None, example_count=0).cast(CURVE_SCHEMA)


def select_points(curves: pl.DataFrame, targets: np.ndarray) -> pl.DataFrame:
    """Return one row per column: its lowest threshold whose expected precision reaches `targets[column]`, or nulls."""
    reaching = curves.filter(curves["expected_precision"].to_numpy() >= targets[curves["column"].to_numpy()])
    columns = pl.DataFrame({"column": np.arange(len(targets), dtype=np.int32)})
    return columns.join(reaching.unique("column", keep="last"), on="column", how="left", maintain_order="left")
