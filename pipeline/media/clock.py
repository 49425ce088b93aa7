"""Conversion of packet timestamps to playback time: seconds from the start, without jumps or resets."""

import numpy as np

MAX_JUMP_SECONDS = 10.0  # A shorter gap between packets is a pause.


def get_backward_tolerance(packet_interval: float) -> float:
    """Return the seconds by which timestamps may decrease because frames are stored out of order."""
    return max(0.5, 18 * packet_interval)


def estimate_packet_interval(times: np.ndarray) -> float:
    intervals = np.diff(np.unique(times))
    return float(np.median(intervals)) if len(intervals) else 0.0


def _interpolate_outliers(times: np.ndarray, tolerance: float) -> np.ndarray:
    """Replace each timestamp that is far from two consistent neighbors with their mean."""
    before = times[:-2]
    middle = times[1:-1]
    after = times[2:]
    distance = np.maximum(middle - np.maximum(before, after), np.minimum(before, after) - middle)
    is_outlier = (distance > tolerance) & (np.abs(after - before) <= tolerance)
    repaired = times.copy()
    repaired[1:-1][is_outlier] = (before[is_outlier] + after[is_outlier]) / 2
    return repaired


def _is_held_frame(times: np.ndarray, index: int, other_times: np.ndarray) -> bool:
    """Return whether the gap after `index` is shorter than the rest of the stream, or the other stream spans it."""
    start = times[index]
    end = times[index + 1]
    gap = end - start
    intervals = np.diff(times)
    other_seconds = intervals[(np.abs(intervals) < gap / 2)].sum()
    is_inside_gap = (other_times > start + gap / 3) & (other_times < end - gap / 3)
    return bool(gap < other_seconds or is_inside_gap.any())


def repair_timestamps(times: np.ndarray, other_times: np.ndarray, is_broadcast: bool) -> np.ndarray:
    """Return a stream's `times`, in stored order, with each continuous run shifted to follow the previous one.

    `other_times` belong to the file's other stream. In a broadcast format, every long gap is a discontinuity.
    """
    interval = estimate_packet_interval(times)
    tolerance = get_backward_tolerance(interval)
    times = _interpolate_outliers(times, tolerance)
    resets = np.flatnonzero(np.diff(times) < -tolerance).tolist()
    gaps = np.flatnonzero(np.diff(times) > max(MAX_JUMP_SECONDS, 20 * interval)).tolist()
    jumps = [index for index in gaps if is_broadcast or not _is_held_frame(times, index, other_times)]
    runs = np.split(times, [index + 1 for index in sorted(resets + jumps)])
    repaired = runs[:1]
    for run in runs[1:]:
        repaired.append(run - run.min() + repaired[-1].max() + interval)
    return np.concatenate(repaired)


def compute_playback_times(streams: list[np.ndarray], is_broadcast: bool) -> tuple[list[np.ndarray], bool]:
    """Return the playback time of each stream's packets, and whether any timestamp was repaired."""
    repaired = []
    for index, times in enumerate(streams):
        other_times = np.concatenate([np.empty(0), *streams[:index], *streams[index + 1 :]])
        repaired.append(repair_timestamps(times, other_times, is_broadcast))
    is_repaired = not all(map(np.array_equal, streams, repaired, strict=True))
    starts = [float(times.min()) for times in repaired]
    if is_repaired and max(starts) - min(starts) > MAX_JUMP_SECONDS:  # One stream's first timestamp is an outlier.
        return [times - times.min() for times in repaired], is_repaired
    return [times - find_playback_origin(starts) for times in repaired], is_repaired


def find_playback_origin(starts: list[float]) -> float:
    """Return the timestamp of playback time 0. Packets with negative timestamps only prime the decoder."""
    return max(min(starts, default=0.0), 0.0)
