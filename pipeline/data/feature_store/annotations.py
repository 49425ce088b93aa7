"""Annotations, and how they override the log-odds of videos and of segments."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from pipeline.models import pooling
from pipeline.models.timeline import Segments
from pipeline.names import normalize_name

_CERTAIN_LOGIT = 1000.0  # its sigmoid is exactly 1 in float64, and that of its negative exactly 0
_ACCEPTED_LOGIT = 1e-3  # a score of 0.5, with a margin for rounding
_MIN_OVERLAP = 0.5  # the fraction of a segment that an interval must overlap to cover it
_PAIR = ["id", "column"]
_VERDICT_COLUMNS = ["id", "place", "column", "is_right"]


def build_logit_expression(is_right: pl.Expr, model_logit: pl.Expr) -> pl.Expr:
    """Return the annotated log-odds: `model_logit` where `is_right` is null, and else a certain value."""
    return pl.when(is_right).then(_CERTAIN_LOGIT).when(~is_right).then(-_CERTAIN_LOGIT).otherwise(model_logit)


def _compute_segment_verdicts(times: np.ndarray, intervals: pl.DataFrame) -> np.ndarray:
    """Return 1 (right), -1 (wrong) or 0 for each of one video's segments. A later interval takes precedence.

    A right interval that is too short to cover a segment applies to the one that it overlaps most.
    """
    verdicts = np.zeros(len(times), np.int8)
    lengths = times[:, 1] - times[:, 0]
    for start, end, is_right in intervals.select("start", "end", "is_right").iter_rows():
        overlaps = np.minimum(end, times[:, 1]) - np.maximum(start, times[:, 0])  # NaN for a video without times
        is_covered = overlaps >= _MIN_OVERLAP * lengths
        if is_right and overlaps.max() >= 0:
            is_covered[overlaps.argmax()] = True
        verdicts[is_covered] = 1 if is_right else -1
    return verdicts


def _accept_best_moment(times: np.ndarray, logits: np.ndarray) -> None:
    """Set the best of one video's segments to certain, and accept the rest of its moment. Modifies `logits`."""
    best_index = logits.argmax()
    if len(logits) > 1 and logits[best_index] > -_CERTAIN_LOGIT:
        moments = pooling.find_moments(Segments(np.array([len(times)]), times), logits[:, None])
        start, end = moments.select("start", "end").row(int(moments["logit"].to_numpy().argmax()))
        is_inside = (times[:, 0] >= start) & (times[:, 1] <= end)
        logits[is_inside] = logits[is_inside].clip(_ACCEPTED_LOGIT)
    logits[best_index] = _CERTAIN_LOGIT


def _get_segment_slice(segments: Segments, video_index: int) -> slice:
    first = segments.first_rows[video_index]
    return slice(first, first + segments.counts[video_index])


def _select_videos(pairs: pl.DataFrame, video_ids: pl.Series) -> pl.DataFrame:
    """Return the pairs of the given videos in their original order, with `video_index` into `video_ids`."""
    videos = video_ids.to_frame("id").with_row_index("video_index")
    return pairs.join(videos, on="id", maintain_order="left")


@dataclass(frozen=True)
class Annotations:
    """A job's annotations, repeated for every duplicate of an annotated video. `column` indexes `concepts`."""

    concepts: Sequence[str | None]
    verdicts: pl.DataFrame  # id, place, column, is_right: one row per pair that is decided for the whole video
    intervals: pl.DataFrame  # the same with start and end, in the order of the file
    former_columns: Mapping[str, int] = field(default_factory=dict)  # by normalized name, for earlier models

    def select_concepts(self, concepts: Sequence[str | None]) -> Annotations:
        """Return the annotations with `column` as an index into `concepts`. A None entry has no annotations."""
        columns = {normalize_name(name): column for column, name in enumerate(self.concepts) if name is not None}
        columns = {**self.former_columns, **columns}
        mapping = pl.DataFrame(
            [(columns.get(normalize_name(name)), column) for column, name in enumerate(concepts) if name is not None],
            schema={"column": pl.Int32, "new_column": pl.Int32},
            orient="row",
        )
        verdicts, intervals = (
            pairs.join(mapping, on="column", maintain_order="left").with_columns(column="new_column").drop("new_column")
            for pairs in (self.verdicts, self.intervals)
        )
        return Annotations(concepts, verdicts, intervals)

    def list_videos(self) -> pl.DataFrame:
        """Return id and place of each video that has any annotation."""
        return pl.concat(pairs.select("id", "place") for pairs in (self.verdicts, self.intervals)).unique()

    def list_undecided_intervals(self) -> pl.DataFrame:
        """Return the intervals of the pairs that have no verdict. All of them are marked wrong."""
        return self.intervals.join(self.verdicts, on=_PAIR, how="anti", maintain_order="left")

    def reject_covered_pairs(self, video_ids: pl.Series, segments: Segments) -> Annotations:
        """Return the annotations with a wrong verdict for each given video whose segments are all marked wrong."""
        if self.intervals.is_empty():
            return self
        verdicts = [self.verdicts]
        undecided = _select_videos(self.list_undecided_intervals(), video_ids)
        for (video_index, _), intervals in undecided.group_by("video_index", "column"):
            times = segments.times[_get_segment_slice(segments, video_index)]
            if (_compute_segment_verdicts(times, intervals) < 0).all():
                verdicts.append(intervals.head(1).select(_VERDICT_COLUMNS))
        return dataclasses.replace(self, verdicts=pl.concat(verdicts))

    def apply_to_videos(self, video_ids: pl.Series, segments: Segments, logits: np.ndarray) -> np.ndarray:
        """Return `logits` of shape (videos, concepts), with each annotated pair set to certain."""
        verdicts = _select_videos(self.reject_covered_pairs(video_ids, segments).verdicts, video_ids)
        if verdicts.is_empty():
            return logits
        logits = logits.copy()
        pair_indices = verdicts["video_index"].to_numpy(), verdicts["column"].to_numpy()
        logits[pair_indices] = np.where(verdicts["is_right"].to_numpy(), _CERTAIN_LOGIT, -_CERTAIN_LOGIT)
        return logits

    def apply_to_segments(self, video_ids: pl.Series, segments: Segments, logits: np.ndarray) -> np.ndarray:
        """Return `logits` of shape (segments, concepts), overridden by the intervals and the videos' verdicts.

        A wrong video has no accepted segment. A right one has a certain segment: its best, if no interval gives one.
        """
        verdicts = _select_videos(self.verdicts, video_ids)
        all_intervals = _select_videos(self.intervals, video_ids)
        if verdicts.is_empty() and all_intervals.is_empty():
            return logits
        logits = logits.copy()
        for (video_index, column), intervals in all_intervals.group_by("video_index", "column"):
            rows = _get_segment_slice(segments, video_index)
            segment_verdicts = _compute_segment_verdicts(segments.times[rows], intervals)
            logits[rows, column] = np.where(segment_verdicts, segment_verdicts * _CERTAIN_LOGIT, logits[rows, column])
        for video_index, column, is_right in verdicts.select("video_index", "column", "is_right").iter_rows():
            rows = _get_segment_slice(segments, video_index)
            if not is_right:
                logits[rows, column] = -_CERTAIN_LOGIT
            elif logits[rows, column].max() < _CERTAIN_LOGIT:
                _accept_best_moment(segments.times[rows], logits[rows, column])
        return logits
