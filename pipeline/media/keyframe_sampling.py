"""Sampling for videos that are expensive to decode: keyframes first, and other frames only where those are sparse."""

from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.media.container import get_packet_time
from pipeline.media.sample_counts import MAX_PROBES, MIN_FRAMES, count_kept_frames, follows_cuts
from pipeline.media.sampling import Pictures
from pipeline.media.tracks import Track
from pipeline.media.uniform_sampling import (
    ClipRequest,
    Keyframe,
    find_keyframes,
    get_last_keyframe,
    plan_uniform_clips,
    read_packets,
)

_CHEAP_PIXELS_PER_SAMPLE = 5e6  # decoding these costs under a tenth of encoding one frame
_PIXELS_PER_EXTRA_FRAME = 50e6  # that may be decoded after a keyframe, for each frame that its interval lacks
_MAX_UNSEEN_SECONDS = 8.5  # before the next keyframe; this takes precedence over the pixel budget
_MAX_DECODED_SECONDS = 60.0  # after one keyframe; this takes precedence over both
_MAX_SPACING_SECONDS = 6.0  # between frames, where there are as many keyframes as frames to keep
_SEEK_TOLERANCE_SECONDS = 0.5  # a seek goes by decoding time, which precedes the playback time
_BLANK_SIZE_FRACTION = 0.1  # of the largest keyframe's bytes
_FADE_SECONDS = 1.0
_SHOT_OFFSET_SECONDS = 0.4  # the first frame of a shot often precedes its action
_MIN_KEYFRAME_SPACING_SECONDS = 1.0  # at most, in x264: an earlier cut gets an I-frame that is no keyframe
_MIN_SKIPPING_STRIDE = 4  # encoders rarely put more than 3 B-frames in a row


def _get_pixel_rate(track: Track) -> float:
    return track.stream.cctx.width * track.stream.cctx.height * track.rate


def is_expensive(track: Track) -> bool:
    """Return whether decoding every frame would cost a noticeable fraction of encoding the chosen ones."""
    duration = track.end - track.start
    return _get_pixel_rate(track) * duration > _CHEAP_PIXELS_PER_SAMPLE * count_kept_frames(duration)


def uses_keyframes(track: Track, pictures: Pictures) -> bool:
    return pictures.keyframes_first and follows_cuts(pictures) and is_expensive(track)


def _get_shot_offset(track: Track) -> float:
    """Return the seconds from the start of a shot to its sampled frame: 0 where decoding them is expensive."""
    is_cheap = _get_pixel_rate(track) * _SHOT_OFFSET_SECONDS <= _CHEAP_PIXELS_PER_SAMPLE
    return _SHOT_OFFSET_SECONDS if is_cheap else 0.0


def _list_interval_times(track: Track, start: float, end: float, spacing: float) -> list[float]:
    """Return `start`, and the times of the extra frames that a keyframe's interval needs at this `spacing`."""
    length = end - start
    extra_count = max(round(length / spacing) - 1, 0)
    affordable = extra_count * _PIXELS_PER_EXTRA_FRAME / _get_pixel_rate(track)
    even = length * extra_count / (extra_count + 1)
    reach = min(even, max(affordable, length - _MAX_UNSEEN_SECONDS), _MAX_DECODED_SECONDS)
    return np.linspace(start, start + reach, extra_count + 1).tolist()


def _seek_keyframes(track: Track, limits: list[float]) -> list[Keyframe] | None:
    """Return the last keyframe before each limit, reading no other packet; None if a seek arrives elsewhere."""
    keyframes: list[Keyframe] = []
    for limit in reversed(limits):
        if keyframes and limit >= keyframes[-1].time:
            continue
        packet = next(track.read_packets_from(limit), None)
        time = get_packet_time(packet) if packet else None
        if packet is None or time is None or not packet.is_keyframe or time > limit + _SEEK_TOLERANCE_SECONDS:
            return None
        keyframes.append(Keyframe(time, limit, packet.size))
    return sorted({keyframe.time: keyframe for keyframe in keyframes}.values())


def _list_keyframes(track: Track) -> list[Keyframe]:
    """Return the last keyframe before each probe time, so that an intra-only video is not decoded entirely.

    Of several keyframes between two probes, only the last starts a shot that continues until the later probe.
    """
    probe_count = min(max(round(track.end - track.start), 2 * MIN_FRAMES), MAX_PROBES)
    limits = np.linspace(track.start, track.end - 1 / track.rate, probe_count + 1).tolist()
    is_indexed = track.media.is_format("mov", "matroska")
    if is_indexed and (indexed_keyframes := _seek_keyframes(track, limits)):
        return indexed_keyframes
    keyframes = find_keyframes(track, limits)
    return sorted({get_last_keyframe(keyframes, limit) for limit in limits}) if keyframes else []


def _is_h264_intra_slice(packet: Any) -> bool:
    """Return whether a packet of length-prefixed NAL units starts an I-frame that is not an IDR frame."""
    content = memoryview(packet)
    offset = 0
    while offset + 5 < len(content):
        if content[offset + 4] & 0x1F == 1:  # nal_unit_type
            # In Exp-Golomb code: first_mb_in_slice is 0, and slice_type is 7 or 2.
            return content[offset + 5] == 0b1_0001000 or content[offset + 5] >> 4 == 0b1_011
        offset += 4 + int.from_bytes(content[offset : offset + 4])
    return False


def _find_shot_start(track: Track, keyframe: Keyframe, end: float) -> float:
    """Return the time of the last cut that follows `keyframe` too closely to be a keyframe, or else its own time."""
    start = keyframe.time
    limit = min(end, start + _MIN_KEYFRAME_SPACING_SECONDS)
    for packet in read_packets(track, keyframe) if track.stream.cctx.name == "h264" else ():
        time = get_packet_time(packet)
        if time is None or time >= limit:
            break
        if _is_h264_intra_slice(packet):
            start = max(start, time)
    return start


def _plan_frames(track: Track, modality: str, pictures: Pictures) -> list[ClipRequest]:
    """Return single-frame requests in time order: the candidates among which `select_shots` chooses."""
    keyframes = _list_keyframes(track)
    duration = track.end - track.start
    kept_count = count_kept_frames(duration, pictures.min_kept_frames)
    spacing = duration / kept_count if len(keyframes) < kept_count else max(duration / kept_count, _MAX_SPACING_SECONDS)
    largest_size = max((keyframe.size for keyframe in keyframes), default=0)
    requests: list[ClipRequest] = []
    ends = [keyframe.time for keyframe in keyframes[1:]] + [track.end]
    for keyframe, end in zip(keyframes, ends, strict=False):
        is_blank = keyframe.size < _BLANK_SIZE_FRACTION * largest_size  # as at the start of a fade from black
        fade_end = min(keyframe.time + is_blank * _FADE_SECONDS, (keyframe.time + end) / 2)
        shot_start = _find_shot_start(track, keyframe, end)
        start = max(fade_end, min(shot_start + _get_shot_offset(track), (shot_start + end) / 2))
        for time in _list_interval_times(track, start, end, spacing):
            requests.append(ClipRequest(modality, len(requests), keyframe, time, 1, skips_b_frames=True))
    return requests


def compute_clip_intervals(track: Track, requests: list[ClipRequest]) -> np.ndarray:
    """Return the (requests, 2) interval that each represents: until the next, since a keyframe often starts a shot."""
    offset = _get_shot_offset(track)
    bounds = np.array([track.start, *(request.time - offset for request in requests[1:]), track.end])
    return np.column_stack([bounds[:-1], bounds[1:]]).clip(track.start, track.end)


def plan_clips(track: Track, samplings: dict[str, Pictures], part: int) -> list[ClipRequest]:
    """Return the requests of every modality, with cheaper frames for those that set `keyframes_first`."""
    uniform = {modality: pictures for modality, pictures in samplings.items() if not uses_keyframes(track, pictures)}
    requests = []
    for request in plan_uniform_clips(track, uniform, part):
        may_skip = samplings[request.modality].keyframes_first and request.stride >= _MIN_SKIPPING_STRIDE
        requests.append(replace(request, skips_b_frames=may_skip and is_expensive(track)))
    for modality in samplings:
        if modality not in uniform and not part:
            requests += _plan_frames(track, modality, samplings[modality])
    return requests
