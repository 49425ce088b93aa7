"""Decoding of the requested frames with decord, for the files that it reads exactly."""

import bisect
import importlib
import itertools
import sys
from typing import Any

import av
import numpy as np

from pipeline.media.color import is_standard_color
from pipeline.media.container import get_frame_rate, get_packet_time
from pipeline.media.frames import FrameResizer, read_orientation
from pipeline.media.sampling import Pictures
from pipeline.media.tracks import Track
from pipeline.media.uniform_sampling import ClipRequest

_MAX_SECONDS = 1200.0  # decord indexes every packet before it returns a frame.


def get_exact_frame_times(track: Track) -> list[float] | None:
    """Return the time of each frame, or None for a file on which decord may silently return the wrong frames."""
    stream = track.stream
    if (
        not track.media.is_format("mp4", "matroska")
        or stream.cctx.name == "hevc"
        or stream.cctx.pix_fmt != "yuv420p"
        or len(track.media.container.streams.video) > 1
        or (stream.sample_aspect_ratio or 1) != 1
        or not 112 <= stream.cctx.width <= 1920
        or stream.cctx.width % 16
        or track.end - track.start > _MAX_SECONDS
    ):
        return None
    first = next((frame for packet in track.read_packets_from(track.start - 1) for frame in packet.decode()), None)
    if first is None or any(read_orientation(first)) or not is_standard_color(first):
        return None
    times = []
    keyframe_time = -np.inf
    for packet in track.read_packets_from(track.start - 1):
        time = get_packet_time(packet)
        if time is None or packet.is_discard or time < keyframe_time:  # The last condition detects an open GOP.
            return None
        keyframe_time = time if packet.is_keyframe else keyframe_time
        times.append(time)
    return sorted(times) if len(set(times)) == len(times) else None


def _import_decord() -> Any:
    """Import decord with PyTorch's CUDA libraries hidden. It would load all 600 MB, and one of them crashes faiss."""
    nvidia_module = sys.modules.get("nvidia")
    sys.modules["nvidia"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("decord")
    finally:
        del sys.modules["nvidia"]
        if nvidia_module:
            sys.modules["nvidia"] = nvidia_module


def decode_clips(
    path: str, stream: Any, frame_times: list[float], requests: list[ClipRequest], samplings: dict[str, Pictures]
) -> dict[ClipRequest, list[np.ndarray]]:
    indices = {}
    for request in requests:
        first = min(bisect.bisect_left(frame_times, request.time - 0.5 / get_frame_rate(stream)), len(frame_times) - 1)
        indices[request] = range(first, len(frame_times), request.stride)[: samplings[request.modality].length]
    resizers = {modality: FrameResizer(pictures, stream) for modality, pictures in samplings.items()}
    clips: dict[ClipRequest, list[np.ndarray]] = {request: [] for request in requests}
    reader = _import_decord().VideoReader(path, num_threads=1)
    for batch in itertools.batched(sorted(set().union(*indices.values())), 16, strict=False):
        for index, pixels in zip(batch, reader.get_batch(list(batch)).asnumpy(), strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            for request in requests:
                if index in indices[request]:
                    clips[request].append(resizers[request.modality](frame))
    return clips
