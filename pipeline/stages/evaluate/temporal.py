"""Temporal localization metrics: mAP over seconds, and over moments. Scores are kept only as histograms."""

import dataclasses
import functools

import numpy as np
import polars as pl

from pipeline.data.feature_store.scoring import Scanner, ShardScorer
from pipeline.data.feature_store.store import FeatureShard
from pipeline.evaluation.average_precision import compute_ranked_ap
from pipeline.evaluation.measurement import Measurement
from pipeline.models import pooling
from pipeline.models.model import read_description
from pipeline.models.timeline import Timeline
from pipeline.readers.annotations.pairs import get_concept_indices

_BIN_COUNT = 2048
_MAX_ABS_LOGIT = 24.0  # the range of the histograms
_MIN_IOU = 0.5


def _build_histograms(concept_count: int, columns: np.ndarray, logits: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return weighted counts of `logits`, of shape (concepts, bins)."""
    bins = ((logits + _MAX_ABS_LOGIT) * (_BIN_COUNT / 2 / _MAX_ABS_LOGIT)).clip(0, _BIN_COUNT - 1).astype(int)
    cells = (columns * _BIN_COUNT + bins).ravel()
    counts = np.bincount(cells, np.broadcast_to(weights, logits.shape).ravel(), concept_count * _BIN_COUNT)
    return counts.reshape(-1, _BIN_COUNT)


def _remove_overlaps(intervals: pl.DataFrame) -> pl.DataFrame:
    pair = ("video", "column")
    previous_end = pl.col("end").cum_max().shift().over(pair)
    intervals = intervals.sort(*pair, "start").with_columns(start=pl.max_horizontal("start", previous_end))
    return intervals.filter(pl.col("end") > pl.col("start"))


def _count_seconds(timeline: Timeline, logits: np.ndarray, true_intervals: pl.DataFrame) -> list[np.ndarray]:
    """Return the histograms of the true seconds and of all seconds."""
    intervals = _remove_overlaps(true_intervals)
    videos = intervals["video"].to_numpy()
    rows = timeline.get_rows(videos)
    counts = timeline.counts[videos]
    columns, starts, ends = (np.repeat(intervals[name].to_numpy(), counts) for name in ("column", "start", "end"))
    overlaps = np.nan_to_num(np.minimum(ends, timeline.times[rows, 1]) - np.maximum(starts, timeline.times[rows, 0]))
    concept_count = logits.shape[1]
    return [
        _build_histograms(concept_count, columns, logits[rows, columns], overlaps.clip(0)),
        _build_histograms(concept_count, np.arange(concept_count), logits, timeline.segment_durations[:, None]),
    ]


def _count_moments(timeline: Timeline, logits: np.ndarray, true_intervals: pl.DataFrame) -> list[np.ndarray]:
    """Return the histograms of the matching moments and of all moments. An interval matches its best moment only."""
    moments = pooling.find_moments(timeline, logits)
    starts = ("start", "start_true")
    ends = ("end", "end_true")
    iou = (pl.min_horizontal(ends) - pl.max_horizontal(starts)) / (pl.max_horizontal(ends) - pl.min_horizontal(starts))
    hits = moments.join(true_intervals.with_row_index(), on=["video", "column"], suffix="_true")
    hits = hits.filter(iou.fill_nan(0) >= _MIN_IOU).sort("logit", descending=True)
    hits = hits.unique("index", keep="first").unique(["video", "column", "start"])
    return [
        _build_histograms(logits.shape[1], frame["column"].to_numpy(), frame["logit"].to_numpy(), np.ones(1))
        for frame in (hits, moments)
    ]


def _count_shards(true_intervals: pl.DataFrame, scorer: ShardScorer, shards: list[FeatureShard]) -> np.ndarray:
    """Return the histograms of `_count_seconds` and `_count_moments`, of shape (4, concepts, bins)."""
    histograms = np.zeros((4, len(scorer.model.concepts), _BIN_COUNT), np.float32)
    for rows, timeline in scorer.read_batches(shards):
        starts = timeline.times[timeline.first_rows, 0]
        ends = timeline.times[timeline.first_rows + timeline.counts - 1, 1]
        videos = rows.select("place", video=np.arange(len(rows)), first=starts, last=ends)
        intervals = true_intervals.join(videos, on="place").select(
            "video", "column", pl.col("start").fill_null(pl.col("first")), pl.col("end").fill_null(pl.col("last"))
        )
        logits = scorer.model.score_segments(timeline)
        histograms += [*_count_seconds(timeline, logits, intervals), *_count_moments(timeline, logits, intervals)]
    return histograms


def _compute_histogram_ap(hit_counts: np.ndarray, total_counts: np.ndarray, positive_counts: np.ndarray) -> np.ndarray:
    """Return the (concepts,) AP from histograms by ascending score. The items of one bin are tied."""
    hits = hit_counts[:, ::-1].astype(np.float64)
    return compute_ranked_ap(hits, total_counts[:, ::-1] - hits, positive_counts)


def _measure_model(scanner: Scanner, names: list[str], true_intervals: pl.DataFrame) -> Measurement:
    """A concept that the model has no classifier for has an AP of 0."""
    columns = get_concept_indices(pl.Series(names), read_description(scanner.model_directory)["concepts"])
    concept_count = true_intervals["concept"].n_unique()
    intervals = true_intervals.with_columns(column=columns.gather(true_intervals["concept"]).cast(pl.Int64))
    intervals = intervals.drop_nulls("column")
    histograms = scanner(scanner.feature_store.evaluated_split, "moments", functools.partial(_count_shards, intervals))
    true_seconds, seconds, hits, moments = functools.reduce(np.add, histograms)
    ap_seconds = _compute_histogram_ap(true_seconds, seconds, true_seconds.sum(axis=1).clip(1e-9))
    ap_moments = _compute_histogram_ap(hits, moments, np.bincount(intervals["column"], minlength=len(hits)).clip(1))
    prevalence = true_seconds.sum(axis=1) / seconds.sum(axis=1).clip(1e-9)
    return Measurement(
        {
            "map_seconds": float(ap_seconds.sum() / concept_count),
            "temporal_map": float(ap_moments.sum() / concept_count),
        },
        chance={"map_seconds": float(prevalence.sum() / concept_count)},
    )


def measure_localization(
    scanner: Scanner, zero_shot_directory: str | None, names: list[str], true_intervals: pl.DataFrame
) -> Measurement:
    """Return the temporal metrics. `true_intervals` has place, concept, start and end, of the evaluated videos."""
    measurement = _measure_model(scanner, names, true_intervals)
    if not zero_shot_directory:
        return measurement
    zero_shot = _measure_model(dataclasses.replace(scanner, model_directory=zero_shot_directory), names, true_intervals)
    return dataclasses.replace(measurement, zero_shot=zero_shot.values)
