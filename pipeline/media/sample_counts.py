"""The number of samples per video, and the interval that each sample represents."""

import math

import numpy as np

from pipeline.media.sampling import Pictures, Sampling, Sound

MIN_FRAMES = 4  # that are encoded per video of 20 s or more, unless they are nearly identical
MAX_FRAMES = 128
MAX_PROBES = 384  # frames that are decoded to detect cuts
_SECONDS_PER_FRAME = 5.0
_MIN_CUT_DETECTION_SECONDS = 20.0  # In a shorter video, detecting cuts costs more than it gains.
_MAX_SINGLE_CLIP_SECONDS = 30.0  # One clip is not representative of a longer video.
_MIN_MOTION_FRAME_RATE = 6.0  # A video with a lower rate is a slide show.
_FRAMES_PER_PART = 256
_WINDOWS_PER_PART = 32


def _count_intervals(seconds: float, interval_seconds: float) -> int:
    """Return the number of intervals that cover `seconds`, ignoring a remainder of up to a tenth of one."""
    return max(math.ceil(seconds / interval_seconds - 0.1), 1)


def count_kept_frames(seconds: float, min_count: int = MIN_FRAMES) -> int:
    """Return one frame per 5 s. Below `MIN_FRAMES`, the count is rounded up and is at least `min_count`."""
    short_video_count = min(max(_count_intervals(seconds, _SECONDS_PER_FRAME), min_count), MIN_FRAMES)
    return min(max(round(seconds / _SECONDS_PER_FRAME), short_video_count), MAX_FRAMES)


def follows_cuts(pictures: Pictures) -> bool:
    return pictures.count is None and not pictures.every and pictures.length == 1


def count_samples(sampling: Sampling, seconds: float, frame_rate: float) -> int:
    """Return the number of samples to decode. If `follows_cuts`, only `count_kept_frames` of them are encoded."""
    if sampling.every:
        return _count_intervals(seconds, sampling.every)
    if isinstance(sampling, Sound):
        return min(sampling.count, max(math.floor(seconds / sampling.seconds + 0.5), 1))
    if sampling.count:
        return sampling.count
    if sampling.length > 1:
        return int(seconds <= _MAX_SINGLE_CLIP_SECONDS and frame_rate >= _MIN_MOTION_FRAME_RATE)
    if seconds <= _MIN_CUT_DETECTION_SECONDS:
        return count_kept_frames(seconds, sampling.min_kept_frames)
    return min(round(seconds), MAX_PROBES)


def split_into_parts(sampling: Sampling, count: int) -> list[range]:
    """Return the sample indices of each part. Parts are decoded one at a time, which bounds memory use."""
    size = _WINDOWS_PER_PART if isinstance(sampling, Sound) else max(_FRAMES_PER_PART // sampling.length, 1)
    if not sampling.every:
        size = max(count, 1)
    return [range(first, min(first + size, count)) for first in range(0, count, size)]


def compute_intervals(start: float, end: float, count: int, indices: list[int]) -> np.ndarray:
    """Divide `start` to `end` into `count` equal intervals, and return those at `indices` as (len(indices), 2)."""
    return start + (np.array(indices)[:, None] + [0, 1]) * (end - start) / count
