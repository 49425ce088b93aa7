"""What an evaluation stores about a model's scores. Its size is linear in the number of concepts."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import polars as pl

from pipeline.evaluation import curves, histograms
from pipeline.storage.artifact import Artifact, ManifestEntry, read_frame, write_frame
from pipeline.storage.metadata import EvaluationMetadata

_RELIABILITY_BIN_COUNT = 10
_MAX_CONFUSIONS_PER_CONCEPT = 3
_MIN_CONFUSION_COUNT = 2
_TABLE_NAMES = ("histograms", "curves", "reliability", "confusions")
_TOP_ERROR_SCHEMA = {"column": pl.Int32, "confused_column": pl.Int32}


@dataclass(frozen=True)
class ScoreStatistics:
    """A `column` is a concept's index in the model."""

    histograms: pl.DataFrame  # by column: `counts`, the histogram of its log-odds, and its true `positive_count`
    curves: pl.DataFrame  # against the ground truth, with CURVE_SCHEMA; empty without one
    reliability: pl.DataFrame  # score, true_fraction and pair_count of each range of scores; empty without a truth
    confusions: pl.DataFrame  # column, confused_column, video_count, and the `labeled_count` of column's videos

    @property
    def has_truth(self) -> bool:
        return not self.reliability.is_empty()

    @property
    def counts(self) -> np.ndarray:
        return self.histograms["counts"].to_numpy()

    def build_curves(self) -> pl.DataFrame:
        """Return the curves against the truth, or else those of the calibration."""
        return self.curves if self.has_truth else curves.build_calibration_curves(self.counts)

    @property
    def basis(self) -> str:
        """The basis of `build_curves`."""
        return curves.TRUTH if self.has_truth else curves.CALIBRATION


def find_top_errors(logits: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> pl.DataFrame:
    """Return for each true pair (`rows`, `columns`) the best false concept of its video, or null if that is lower."""
    videos, indices = np.unique(rows, return_inverse=True)
    false_logits = logits[videos]
    false_logits[indices, columns] = -np.inf
    best_columns = false_logits.argmax(axis=1)[indices]
    is_confused = pl.Series(false_logits[indices, best_columns] > logits[rows, columns])
    errors = pl.DataFrame({"column": columns, "confused_column": best_columns}, _TOP_ERROR_SCHEMA)
    return errors.with_columns(pl.when(is_confused).then("confused_column"))


def _count_confusions(top_errors: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """Return each concept's most frequent confusions, by descending count."""
    errors = pl.concat([pl.DataFrame(schema=_TOP_ERROR_SCHEMA), *top_errors])
    counts = errors.group_by("column", "confused_column").len("video_count")
    counts = counts.with_columns(labeled_count=pl.col("video_count").sum().over("column")).drop_nulls()
    counts = counts.sort(-pl.col("video_count").cast(pl.Int64), "labeled_count", "column", "confused_column")
    is_frequent = pl.int_range(pl.len()).over("column") < _MAX_CONFUSIONS_PER_CONCEPT
    return counts.filter(is_frequent, pl.col("video_count") >= _MIN_CONFUSION_COUNT)


def _compute_reliability(hit_counts: np.ndarray, counts: np.ndarray) -> pl.DataFrame:
    """Return the mean score and the fraction of true pairs in equal ranges of scores, from (bins,) histograms."""
    ranges = (histograms.BIN_SCORES * _RELIABILITY_BIN_COUNT).astype(int)
    sums = {"score": counts * histograms.BIN_SCORES, "true_fraction": hit_counts, "pair_count": counts}
    table = pl.DataFrame({name: np.bincount(ranges, values) for name, values in sums.items()})
    table = table.filter(pl.col("pair_count") > 0).cast({"pair_count": pl.Int64})
    return table.with_columns(pl.col("score", "true_fraction") / pl.col("pair_count"))


def summarize_scores(
    counts: np.ndarray, top_errors: Iterable[pl.DataFrame], hits: pl.DataFrame | None = None
) -> ScoreStatistics:
    """Return the statistics of the histograms `counts`. `hits` has the true pairs, as in `build_measured_curves`."""
    table = pl.DataFrame({"counts": counts.astype(np.uint32)})
    confusions = _count_confusions(top_errors)
    if hits is None:
        table = table.with_columns(positive_count=pl.lit(None, pl.Int64))
        reliability = _compute_reliability(*np.zeros((2, histograms.BIN_COUNT)))
        return ScoreStatistics(table, curves.CURVE_SCHEMA.to_frame(), reliability, confusions)
    table = table.with_columns(positive_count=np.bincount(hits["column"].to_numpy(), minlength=len(counts)))
    hit_logits = hits["logit"].filter(hits["logit"].is_finite()).to_numpy()
    reliability = _compute_reliability(histograms.count_logits(hit_logits, np.array(0), 1)[0], counts.sum(axis=0))
    return ScoreStatistics(table, curves.build_measured_curves(hits, counts), reliability, confusions)


def write_statistics(
    artifact: Artifact[ManifestEntry, EvaluationMetadata], statistics: ScoreStatistics, weights_file: str
) -> None:
    for name in _TABLE_NAMES:
        artifact.put_entry(name, write_frame(artifact.directory, name, getattr(statistics, name)))
    artifact.update_metadata(weights=weights_file)


def has_statistics(artifact: Artifact[ManifestEntry, EvaluationMetadata], weights_file: str) -> bool:
    """Return whether the evaluation has intact statistics of these weights. An earlier release stored none."""
    return artifact.metadata.get("weights") == weights_file and artifact.entries.keys() >= set(_TABLE_NAMES)


def read_statistics(artifact: Artifact[ManifestEntry, EvaluationMetadata], weights_file: str) -> ScoreStatistics | None:
    if not has_statistics(artifact, weights_file):
        return None
    return ScoreStatistics(*(read_frame(artifact.get_location(name)) for name in _TABLE_NAMES))
