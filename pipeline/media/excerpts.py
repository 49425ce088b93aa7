"""Rendering of an `Excerpt`, upright and uncropped, for any codec, timestamps and color space."""

import contextlib
import io
import itertools
import math
from collections.abc import Iterator
from fractions import Fraction

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter
from PIL import Image

from pipeline.media.audio import read_window
from pipeline.media.container import open_media
from pipeline.media.frames import FrameResizer, decode_frames_from
from pipeline.media.packet_scan import scan_packets
from pipeline.media.reader import IoTimer
from pipeline.media.sampling import Excerpt, InvalidVideoError, Pictures
from pipeline.media.tracks import SeekableTrack, Track

_MAX_PREVIEW_FRAME_RATE = 16
_SAMPLE_RATE = 44_100
_MILLISECOND = Fraction(1, 1000)
_BT709_MATRIX = 1  # in ITU-T H.273


@contextlib.contextmanager
def _open_tracks(location: str, io_timer: IoTimer) -> Iterator[dict[str, Track]]:
    with open_media(location, io_timer) as media:
        tracks = [SeekableTrack(media, stream) for stream in media.streams]
        if tracks and (media.is_broadcast or not media.declared_duration or any(track.is_empty for track in tracks)):
            yield scan_packets(media).tracks
        else:
            yield {track.stream.type: track for track in tracks}


def _create_resizer(track: Track, frame: av.VideoFrame, max_side: int) -> FrameResizer:
    pixel_aspect = float(track.stream.sample_aspect_ratio or 1)
    sides = (frame.height, frame.width * pixel_aspect)[:: -1 if round(frame.rotation / 90) % 2 else 1]
    height, width = (max(2 * round(side * min(max_side / max(sides), 1) / 2), 2) for side in sides)
    return FrameResizer(Pictures(1, height, width, (height, width)), track.stream)


def _decode_interval(
    track: Track, start: float, end: float, max_side: int, min_spacing: float
) -> Iterator[tuple[float, np.ndarray]]:
    """Yield (time, pixels), at least `min_spacing` seconds apart. An empty interval yields an adjacent frame."""
    resizer = None
    frame = None
    next_time = start - 0.5 / track.rate
    for index, frame in enumerate(decode_frames_from(track, start)):
        time = start + index / track.rate if frame.pts is None else float(frame.pts * track.stream.time_base)
        if time >= end and resizer:
            return
        if time >= next_time:
            resizer = resizer or _create_resizer(track, frame, max_side)
            next_time = time + max(min_spacing, 0.002)
            yield time, resizer(frame)
    if frame is None:
        raise InvalidVideoError("no frame could be decoded")
    if resizer is None:
        yield start, _create_resizer(track, frame, max_side)(frame)


def _render_strip(track: Track, start: float, end: float, excerpt: Excerpt) -> bytes:
    if end - start < 3:  # Decoding sequentially is then faster than seeking to each frame.
        run = _decode_interval(track, start, end, excerpt.max_side, 0.9 * (end - start) / excerpt.still_count)
        frames = [frame for _, frame in itertools.islice(run, excerpt.still_count)]
    else:
        times = start + (np.arange(excerpt.still_count) + 0.5) * (end - start) / excerpt.still_count
        frames = [next(_decode_interval(track, time, end, excerpt.max_side, 0))[1] for time in times]
    strip = np.hstack([frame for frame in frames if frame.shape == frames[0].shape])
    jpeg = io.BytesIO()
    Image.fromarray(strip).save(jpeg, "JPEG", quality=65)
    return jpeg.getvalue()


def _encode_video(
    output: av.container.OutputContainer, track: Track, start: float, end: float, excerpt: Excerpt
) -> None:
    options = {"preset": "ultrafast", "crf": "25"} if excerpt.is_preview else {"preset": "veryfast", "crf": "18"}
    stream = output.add_stream("libx264", math.ceil(track.rate), options=options)
    stream.cctx.time_base = _MILLISECOND
    # Tag the stream as limited-range BT.709. Players guess the matrix of an untagged stream from its size.
    stream.cctx.colorspace = _BT709_MATRIX
    stream.cctx.color_range = ColorRange.MPEG
    stream.cctx.color_primaries = ColorPrimaries.BT709
    stream.cctx.color_trc = ColorTrc.BT709
    reformatter = VideoReformatter()
    min_spacing = 1 / _MAX_PREVIEW_FRAME_RATE if excerpt.is_preview else 0
    for time, pixels in _decode_interval(track, start, end, excerpt.max_side, min_spacing):
        if not stream.cctx.is_open:
            stream.cctx.height, stream.cctx.width = pixels.shape[:2]
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
        frame = reformatter.reformat(
            frame, format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
        )
        frame.pts = round(1000 * (time - start + 0.5 / track.rate))
        frame.time_base = _MILLISECOND
        output.mux(stream.encode(frame))
    output.mux(stream.encode())


def _render_mp4(video: Track | None, audio: Track | None, start: float, end: float, excerpt: Excerpt) -> bytes:
    content = io.BytesIO()
    samples = read_window(audio, start, round((end - start) * _SAMPLE_RATE), _SAMPLE_RATE) if audio else np.empty(0)
    with av.open(content, "w", "mp4") as output:
        if len(samples):  # Every stream must exist before the first packet is muxed.
            stream = output.add_stream("aac", _SAMPLE_RATE, layout="mono", options={"aac_coder": "fast"})
        if video:
            _encode_video(output, video, start, end, excerpt)
        if len(samples):
            frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), "fltp", "mono")
            frame.sample_rate = _SAMPLE_RATE
            output.mux([*stream.encode(frame), *stream.encode()])
    return content.getvalue()


def _copy_streams(location: str, io_timer: IoTimer) -> bytes:
    """Return an MP4 with the packets of the main video and audio streams, without tags, data tracks or cover art."""
    content = io.BytesIO()
    with open_media(location, io_timer) as media:
        if not media.streams:
            raise InvalidVideoError("the file has no video or audio stream")
        with av.open(content, "w", "mp4") as output:
            targets = {source.index: output.add_stream_from_template(source, opaque=True) for source in media.streams}
            for target in targets.values():
                target.metadata.clear()
            for packet in media.demux_packets(*media.streams):
                packet.stream = targets[packet.stream.index]
                output.mux(packet)
    return content.getvalue()


def render_excerpt(excerpt: Excerpt, io_timer: IoTimer) -> bytes:
    if excerpt.stream_copy:
        return _copy_streams(excerpt.location, io_timer)
    with contextlib.ExitStack() as stack:
        tracks = stack.enter_context(_open_tracks(excerpt.location, io_timer))
        video = tracks.get("video")
        if not tracks or (excerpt.still_count and not video):
            raise InvalidVideoError("the file has no video stream")
        main_track = video or tracks["audio"]
        start = min(max(excerpt.start or 0, main_track.start), main_track.end)
        end = max(min(excerpt.end or main_track.end, main_track.end), start + 0.04)
        if video:
            video.stream.cctx.thread_type = "AUTO"
        if excerpt.still_count and video:
            return _render_strip(video, start, end, excerpt)
        if excerpt.audio_location:
            tracks = stack.enter_context(_open_tracks(excerpt.audio_location, io_timer))
        return _render_mp4(video, tracks.get("audio"), start, end, excerpt)
