"""Temporal smoothing of segment scores, and their pooling into video scores and moments."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from pipeline.models.timeline import Features, Segments, Timeline
from pipeline.storage.schema import stored_field

if TYPE_CHECKING:  # An ONNX bundle includes this module, and runs without Polars.
    import polars as pl

SHORT_VIDEO_SECONDS = 20.0  # up to this duration, a title is assumed to describe the entire video
LONG_VIDEO_SECONDS = 40.0  # from this duration on, it is assumed to describe a part
_PEAK_MARGIN = 1.0  # log-odds below its peak at which a low-scoring moment ends
ScoreFunction = Callable[[Features], np.ndarray]  # returns (rows, columns) log-odds


def smooth_logits(segments: Segments, logits: np.ndarray, window_seconds: float) -> np.ndarray:
    """Return the mean log-odds in a window centered on each segment. A segment longer than the window is unchanged."""
    videos = segments.video_indices
    durations = segments.segment_durations.astype(np.float32)
    starts, ends = segments.times.T
    margins = (window_seconds - durations) / 2
    weighted_sums = logits * durations[:, None]
    weight_sums = durations.copy()
    for offset in range(1, len(videos)):
        earlier = slice(None, -offset)
        later = slice(offset, None)
        gaps = np.where(videos[later] == videos[earlier], starts[later] - ends[earlier], np.inf)
        if not (gaps < margins.max()).any():
            break
        for center, neighbor in ((earlier, later), (later, earlier)):
            weights = np.minimum(margins[center] - gaps, durations[neighbor]).clip(0)
            weighted_sums[center] += logits[neighbor] * weights[:, None]
            weight_sums[center] += weights
    return weighted_sums / weight_sums[:, None]


def compute_peak_logits(segments: Segments, logits: np.ndarray) -> np.ndarray:
    """Return the (videos, columns) maximum over each video's segments."""
    return np.maximum.reduceat(logits, segments.first_rows)


def locate_moments(segments: Segments, logits: np.ndarray) -> dict[str, np.ndarray]:
    """Return video, column, start, end and logit of each run of segments that are positive or near the video's peak."""
    videos = segments.video_indices
    thresholds = np.minimum(compute_peak_logits(segments, logits) - _PEAK_MARGIN, 0)
    columns, rows = np.nonzero((logits >= thresholds[videos]).T)
    run_starts = np.flatnonzero(
        (np.diff(rows, prepend=-2) != 1)
        | (np.diff(videos[rows], prepend=-1) != 0)
        | (np.diff(columns, prepend=-1) != 0)
    )
    first_rows = rows[run_starts]
    last_rows = rows[np.append(run_starts[1:], len(rows)) - 1]
    moments = {"video": videos[first_rows], "column": columns[run_starts]}
    moments |= {"start": segments.times[first_rows, 0], "end": segments.times[last_rows, 1]}
    return moments | {"logit": np.maximum.reduceat(logits[rows, columns], run_starts)}


def find_moments(segments: Segments, logits: np.ndarray) -> pl.DataFrame:
    """Return the result of `locate_moments` as a table."""
    import polars as pl

    return pl.DataFrame(locate_moments(segments, logits))


def round_seconds(times: pl.Expr) -> pl.Expr:
    """Return `times` for output: rounded to milliseconds, and null for a video without timestamps."""
    return times.cast(float).round(3).fill_nan(None)


@dataclass(frozen=True)
class Pooling:
    window_seconds: np.ndarray = stored_field("window")  # scalar: the width of the smoothing window
    # Scalar: the weight of the pooled segments in a long video's score. Its mean features have the remaining weight.
    segment_weight: np.ndarray = stored_field("share")

    @classmethod
    def from_weight(cls, segment_weight: float = 0.0, window_seconds: float = 3.0) -> Pooling:
        return cls(np.array(window_seconds, np.float32), np.array(segment_weight, np.float32))

    def score_segments(self, timeline: Timeline, score: ScoreFunction) -> np.ndarray:
        logits = score(timeline.features)
        return smooth_logits(timeline, logits, float(self.window_seconds)) if timeline.is_segmented else logits

    def compute_segment_weights(self, segments: Segments) -> np.ndarray:
        """Return (videos, 1) weights that rise from 0 for a short video to `segment_weight` for a long one."""
        ramp = np.interp(segments.video_durations, [SHORT_VIDEO_SECONDS, LONG_VIDEO_SECONDS], [0, 1])
        return (self.segment_weight * ramp.astype(np.float32))[:, None]

    def pool_logits(self, segments: Segments, logits: np.ndarray) -> np.ndarray:
        """Return the (videos, columns) average of the maximum log-odds and the log of the mean odds.

        The maximum alone would give long videos more false positives, and the mean would dilute a short, clear event.
        """
        peaks = compute_peak_logits(segments, logits)
        return peaks + np.log(segments.average_by_video(np.exp(logits - peaks[segments.video_indices]))) / 2

    def score_videos(self, timeline: Timeline, score: ScoreFunction) -> np.ndarray:
        mean_logits = score(timeline.means)
        weights = self.compute_segment_weights(timeline)
        if not timeline.is_segmented or not weights.any():
            return mean_logits
        return mean_logits + weights * (self.pool_logits(timeline, self.score_segments(timeline, score)) - mean_logits)
