"""Videos as sequences of segments in time."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

Features = Mapping[str, np.ndarray]  # by modality, (rows, feature_dim)


def concatenate_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the concatenation of `range(start, start + count)` for each start and count."""
    return np.arange(counts.sum()) + np.repeat(starts - np.cumsum(counts) + counts, counts)


@dataclass(frozen=True)
class Segments:
    """The time intervals of a batch of videos, with one row for each, ordered by video and then by time."""

    counts: np.ndarray  # (videos,)
    times: np.ndarray  # (segments, 2) start and end in seconds; NaN for a video without timestamps

    @functools.cached_property
    def first_rows(self) -> np.ndarray:
        return np.cumsum(self.counts) - self.counts

    @functools.cached_property
    def video_indices(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.counts)), self.counts)

    @property
    def segment_durations(self) -> np.ndarray:
        return np.nan_to_num(self.times[:, 1] - self.times[:, 0]).clip(1e-3)

    @property
    def video_durations(self) -> np.ndarray:
        return np.bincount(self.video_indices, self.segment_durations, len(self.counts))

    def get_rows(self, videos: np.ndarray) -> np.ndarray:
        return concatenate_ranges(self.first_rows[videos], self.counts[videos])

    def average_by_video(self, values: np.ndarray) -> np.ndarray:
        """Return the (videos, columns) mean of (segments, columns) `values`, weighted by duration; 0 if empty."""
        means = np.zeros((len(self.counts), values.shape[1]), np.float32)
        if len(values):
            weights = (self.segment_durations / self.video_durations[self.video_indices]).astype(np.float32)
            means[self.counts > 0] = np.add.reduceat(values * weights[:, None], self.first_rows[self.counts > 0])
        return means


@dataclass(frozen=True)
class Samples(Segments):
    """The feature vectors of one modality, each with the interval that it was computed from."""

    vectors: np.ndarray  # (samples, feature_dim)

    @classmethod
    def from_video(cls, times: np.ndarray, vectors: np.ndarray) -> Samples:
        """Return one video's samples. Several vectors per interval, such as VGGish's per window, are averaged."""
        if len(vectors) > len(times):
            vectors = vectors.reshape(len(times), -1, vectors.shape[1]).mean(axis=1)
        return cls(np.array([len(times)]), times.astype(np.float32), vectors)

    @classmethod
    def create_empty(cls, video_count: int, feature_dim: int) -> Samples:
        return cls(np.zeros(video_count, int), np.empty((0, 2), np.float32), np.empty((0, feature_dim), np.float32))

    @classmethod
    def concatenate_videos(cls, batches: Sequence[Samples]) -> Samples:
        fields = zip(*((batch.counts, batch.times, batch.vectors) for batch in batches), strict=True)
        return cls(*map(np.concatenate, fields))

    def __getitem__(self, videos: np.ndarray) -> Samples:
        rows = self.get_rows(videos)
        return Samples(self.counts[videos], self.times[rows], self.vectors[rows])

    def find_nearest_rows(self, videos: np.ndarray, seconds: np.ndarray) -> np.ndarray:
        """Return the row that contains, or else is nearest to, each (video, time). Every video must have samples."""
        stride = float(max(self.times.max(), seconds.max())) + 1
        sort_keys = self.video_indices * stride + self.times[:, 0]
        rows = np.searchsorted(sort_keys, videos * stride + seconds, side="right") - 1
        first_rows = self.first_rows[videos]
        last_rows = first_rows + self.counts[videos] - 1
        before = rows.clip(first_rows, last_rows)
        after = (rows + 1).clip(first_rows, last_rows)
        return np.where(seconds - self.times[before, 1] <= self.times[after, 0] - seconds, before, after)


def _partition_videos(video_count: int, modalities: Sequence[Samples]) -> Segments:
    """Return segments without gaps or overlaps. Each video is divided like its most densely sampled modality."""
    sample_counts = np.array([np.zeros(video_count, int), *(samples.counts for samples in modalities)])
    densest_modalities = sample_counts.argmax(axis=0) - 1
    counts = sample_counts.max(axis=0).clip(1)
    times = np.full((counts.sum(), 2), np.nan, np.float32)
    segments = Segments(counts, times)
    starts, ends = np.full((2, video_count), np.nan, np.float32)
    for index, samples in enumerate(modalities):
        videos = np.flatnonzero(densest_modalities == index)
        times[segments.get_rows(videos)] = samples.times[samples.get_rows(videos)]
        np.fmin.at(starts, samples.video_indices, samples.times[:, 0])
        np.fmax.at(ends, samples.video_indices, samples.times[:, 1])
    rows = np.flatnonzero(np.diff(segments.video_indices) == 0)  # those with a successor in the same video
    bounds = (np.minimum(times[rows, 1], times[rows + 1, 1]) + times[rows + 1, 0]) / 2
    # A sample may lie within an earlier, longer one, so the bounds of each video are made monotonic.
    video_offsets = segments.video_indices[rows] * 1e7
    running_maxima = np.maximum.accumulate(video_offsets + bounds) - video_offsets
    times[rows, 1] = times[rows + 1, 0] = np.where(running_maxima > bounds + 0.01, running_maxima, bounds)
    times[segments.first_rows, 0] = starts.clip(0)
    times[segments.first_rows + counts - 1, 1] = ends
    return segments


@dataclass(frozen=True)
class Timeline(Segments):
    """The features of all modalities, aligned to segments that partition each video."""

    means: Features  # one row per video
    features: Features  # one row per segment

    @classmethod
    def from_samples(cls, means: Features, samples: Mapping[str, Samples]) -> Timeline:
        """Give each segment the nearest sample of each modality, or the video's mean if there are no samples."""
        video_count = len(next(iter(means.values())))
        samples = {name: modality for name, modality in samples.items() if len(modality.times)}
        segments = _partition_videos(video_count, list(samples.values()))
        if len(segments.times) == video_count:
            return cls(segments.counts, segments.times, means, means)
        videos = segments.video_indices
        features = {name: values[videos] for name, values in means.items()}
        for name, modality in samples.items():
            if len(rows := np.flatnonzero(modality.counts[videos] > 1)):
                midpoints = segments.times[rows].mean(axis=1)
                features[name][rows] = modality.vectors[modality.find_nearest_rows(videos[rows], midpoints)]
        return cls(segments.counts, segments.times, means, features)

    @property
    def is_segmented(self) -> bool:
        """Whether any video has more than one segment."""
        return len(self.times) > len(self.counts)

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, videos: np.ndarray | slice) -> Timeline:
        means = {name: values[videos] for name, values in self.means.items()}
        if not self.is_segmented:
            return Timeline(self.counts[videos], self.times[videos], means, means)
        rows = self.get_rows(np.arange(len(self))[videos])
        features = {name: values[rows] for name, values in self.features.items()}
        return Timeline(self.counts[videos], self.times[rows], means, features)

    def split_batches(self, segment_count: int) -> list[slice]:
        """Return consecutive slices of the videos, each with about `segment_count` segments."""
        starts = np.flatnonzero(np.diff(self.first_rows // segment_count, prepend=-1)).tolist()
        return [slice(start, end) for start, end in itertools.pairwise([*starts, len(self)])]
