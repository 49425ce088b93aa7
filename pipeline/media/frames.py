"""Decoding of the requested frames with PyAV, and resizing them to an encoder's input size."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from av.video.frame import PictureType
from av.video.reformatter import VideoReformatter

from pipeline.media.color import convert_to_rgb
from pipeline.media.container import get_packet_time, suppress_ffmpeg_errors
from pipeline.media.sampling import Pictures
from pipeline.media.tracks import Track
from pipeline.media.uniform_sampling import ClipRequest, find_keyframes, get_last_keyframe, read_packets

_MARGIN_SECONDS = 0.3  # around a requested frame, in which the decoder skips nothing
_MAX_ASPECT_RATIO = 8  # A more elongated frame is squeezed, which bounds its scaled size.


def read_orientation(frame: av.VideoFrame) -> tuple[bool, int]:
    """Return whether to reverse the rows of `frame` for display, and the counterclockwise quarter turns after that."""
    # `frame.side_data` would create a reference cycle, which keeps the frame allocated until garbage collection.
    side_data = SideDataContainer(frame).get("DISPLAYMATRIX")
    if side_data is None:
        return False, 0
    matrix = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)
    # `frame.rotation` is the angle of the x axis alone: 180 degrees for a horizontal mirror.
    return bool(np.linalg.det(matrix[:2, :2]) < 0), round(frame.rotation / 90) % 4


class FrameResizer:
    """Scales a frame with FFmpeg, applies its orientation, and crops its center."""

    def __init__(self, pictures: Pictures, stream: Any) -> None:
        self._pictures = pictures
        self._pixel_aspect = float(stream.sample_aspect_ratio or 1)
        self._scaler = VideoReformatter()

    def __call__(self, frame: av.VideoFrame) -> np.ndarray:
        pictures = self._pictures
        is_mirrored, quarter_turns = read_orientation(frame)
        if isinstance(pictures.resize, int):
            sides = (frame.height, frame.width * self._pixel_aspect)[:: -1 if quarter_turns % 2 else 1]
            height, width = (round(pictures.resize * min(side / min(sides), _MAX_ASPECT_RATIO)) for side in sides)
        else:
            height, width = pictures.resize
        height = max(height, pictures.height)
        width = max(width, pictures.width)
        size = (height, width) if quarter_turns % 2 else (width, height)
        pixels = convert_to_rgb(self._scaler, frame, size, "BICUBIC" if pictures.bicubic else "BILINEAR")
        pixels = np.rot90(pixels[::-1] if is_mirrored else pixels, quarter_turns)
        top = (height - pictures.height) // 2
        left = (width - pictures.width) // 2
        return pixels[top : top + pictures.height, left : left + pictures.width]


def _decode_packet(stream: Any, packet: Any) -> list[av.VideoFrame]:
    with suppress_ffmpeg_errors():
        return stream.cctx.decode(packet)
    return []  # The packet is damaged.


def _decode_run(track: Track, requests: list[ClipRequest], samplings: dict[str, Pictures]) -> Iterator[av.VideoFrame]:
    """Yield the frames from the shared keyframe of `requests` on, skipping some that none of them needs."""
    stream = track.stream
    keyframe = requests[0].keyframe
    stream.cctx.skip_frame = "DEFAULT"
    if all(request.time == keyframe.time and samplings[request.modality].length == 1 for request in requests):
        # Draining the decoder outputs the keyframe without the later packets that reordering would require.
        for packet in itertools.islice(read_packets(track, keyframe), 1):
            if frames := _decode_packet(stream, packet) + _decode_packet(stream, None):
                yield from frames
                return
    skips_b_frames = all(request.skips_b_frames for request in requests)
    windows = []
    for request in requests:
        max_clip_seconds = 2 * (samplings[request.modality].length - 1) * request.stride / track.rate
        windows.append((request.time - _MARGIN_SECONDS, request.time + _MARGIN_SECONDS + max_clip_seconds))
    for packet in read_packets(track, keyframe):
        time = get_packet_time(packet)
        is_skippable = time is not None and track.rate > 10 and not any(start <= time <= end for start, end in windows)
        stream.cctx.skip_frame = "BIDIR" if skips_b_frames else "NONREF" if is_skippable else "DEFAULT"
        yield from _decode_packet(stream, packet)
    yield from _decode_packet(stream, None)


def decode_frames_from(track: Track, time: float) -> Iterator[av.VideoFrame]:
    """Yield every frame from `time` on, preceded by some of the frames since the previous keyframe."""
    keyframes = find_keyframes(track, [time])
    for packet in read_packets(track, get_last_keyframe(keyframes, time)) if keyframes else ():
        is_skippable = (get_packet_time(packet) or time) < time - _MARGIN_SECONDS and track.rate > 10
        track.stream.cctx.skip_frame = "NONREF" if is_skippable else "DEFAULT"
        yield from _decode_packet(track.stream, packet)
    yield from _decode_packet(track.stream, None)


def decode_clips(
    track: Track, requests: list[ClipRequest], samplings: dict[str, Pictures]
) -> dict[ClipRequest, list[np.ndarray]]:
    """Return each request's resized frames. A clip is shorter than requested if the video ends first."""
    resizers = {modality: FrameResizer(pictures, track.stream) for modality, pictures in samplings.items()}
    half_frame = 0.5 / track.rate
    clips: dict[ClipRequest, list[np.ndarray]] = {request: [] for request in requests}
    by_keyframe = sorted(requests, key=lambda request: request.keyframe)
    for _, group in itertools.groupby(by_keyframe, lambda request: request.keyframe):
        pending = dict.fromkeys(group, 0)  # the number of frames since each incomplete clip's start
        frame = None
        for frame in _decode_run(track, list(pending), samplings):
            time = math.inf if frame.pts is None else frame.pts * track.stream.time_base
            for request in list(pending):
                clip = clips[request]
                if request.skips_b_frames:
                    next_time = request.time + (len(clip) - 0.5) * request.stride / track.rate
                    if frame.pict_type != PictureType.B and time >= max(next_time, request.time - half_frame):
                        clip.append(resizers[request.modality](frame))
                elif pending[request] or time >= request.time - half_frame:
                    if pending[request] % request.stride == 0:
                        clip.append(resizers[request.modality](frame))
                    pending[request] += 1
                if len(clip) == samplings[request.modality].length:
                    del pending[request]
            if not pending:
                break
        for request in pending:
            if frame is not None and not clips[request]:
                clips[request].append(resizers[request.modality](frame))
    return clips
