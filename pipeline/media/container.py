"""Opening an untrusted media file, and demuxing its streams."""

import contextlib
from collections.abc import Iterator
from typing import Any

import av
from av.container import InputContainer
from av.stream import Disposition

from pipeline.media.reader import IoTimer, MediaReader
from pipeline.media.sampling import InvalidVideoError

_MAX_PIXELS = 8192 * 4352
_VIDEO_FORMATS = "mov,matroska,avi,flv,live_flv,mpegts,mpeg,mpegvideo,asf,ogg,rm,mxf,dv,gif"
_AUDIO_FORMATS = "mp3,wav,flac,aac,ac3"
# Playlists (HLS, DASH, concat) and all protocols are excluded, so a file cannot make FFmpeg open another resource.
_OPTIONS = {"format_whitelist": f"{_VIDEO_FORMATS},{_AUDIO_FORMATS}", "protocol_whitelist": "none"}
_SIGNATURES = {b"<": "a web page", b"#ext": "a playlist", b"ffconcat": "a playlist", b"\xff\xd8\xff": "a picture"}


@contextlib.contextmanager
def suppress_ffmpeg_errors() -> Iterator[None]:
    """Suppress the errors that damaged data causes. Running out of memory is not one of them."""
    try:
        yield
    except av.FFmpegError as error:
        if isinstance(error, MemoryError):
            raise


def _find_video_stream(container: InputContainer) -> Any:
    """Return the main video stream, ignoring cover art, or None."""
    streams = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
    streams = [stream for stream in streams if stream.cctx]
    if not streams:
        return None
    best = container.streams.best("video")
    stream = next((stream for stream in streams if best and stream.index == best.index), streams[0])
    if stream.cctx.width * stream.cctx.height > _MAX_PIXELS:
        raise InvalidVideoError(f"{stream.cctx.width} x {stream.cctx.height} is above the limit of 8192 x 4352 pixels")
    return stream


class MediaFile:
    """An open container. `streams` holds its main video stream and then its main audio stream, where they exist."""

    def __init__(self, container: InputContainer, reader: MediaReader) -> None:
        self.container = container
        self.reader = reader
        streams = (_find_video_stream(container), container.streams.best("audio"))
        self.streams: list[Any] = [stream for stream in streams if stream and stream.cctx]
        # MPEG-TS and MPEG-PS have no index and no duration, may be concatenated, and can be read from any byte.
        self.is_broadcast = self.is_format("mpegts", "mpeg")

    @property
    def declared_duration(self) -> float:
        return (self.container.duration or 0) / av.time_base

    def is_format(self, *names: str) -> bool:
        return not set(names).isdisjoint(self.container.format.name.split(","))

    def seek_time(self, stream: Any, time: float) -> None:
        """Seek to about the timestamp `time`, in seconds. Some formats seek to a later packet."""
        try:
            self.container.seek(int(time / stream.time_base), stream=stream)
        except av.FFmpegError:  # Some formats reject a time before their first keyframe.
            self.container.seek(int(time / stream.time_base), stream=stream, backward=False)

    def seek_byte(self, position: int) -> None:
        self.container.seek(position, unsupported_byte_offset=True)

    def demux_packets(self, *streams: Any) -> Iterator[Any]:
        """Yield the packets of `streams` from the current position, until the file ends or is damaged."""
        # PyAV raises IndexError if a stream appears midway, which damage can cause.
        with suppress_ffmpeg_errors(), contextlib.suppress(IndexError):
            yield from (packet for packet in self.container.demux(*streams) if packet.size)


def _describe_open_error(reader: MediaReader, error: av.FFmpegError) -> str:
    if not reader.size:
        return "the file is empty"
    header = reader.read_range(0, 64).lstrip().lower()
    for signature, file_type in _SIGNATURES.items():
        if header.startswith(signature):
            return f"{file_type}, not a video"
    return f"cannot be decoded: {error.strerror}"


@contextlib.contextmanager
def open_media(location: str, io_timer: IoTimer) -> Iterator[MediaFile]:
    """Yield the open file. Raises InvalidVideoError if its content is invalid, and OSError if the storage fails."""
    with contextlib.closing(MediaReader(location, io_timer)) as reader:
        buffer_size = 1 << 19 if reader.is_remote else 1 << 16
        try:
            with av.open(reader, "r", container_options=_OPTIONS, buffer_size=buffer_size) as container:
                yield MediaFile(container, reader)
        except MemoryError:
            raise
        except av.FFmpegError as error:
            raise InvalidVideoError(_describe_open_error(reader, error)) from None
        finally:
            if reader.error:
                raise reader.error


def get_start_time(stream: Any) -> float:
    return float((stream.start_time or 0) * stream.time_base)


def get_frame_rate(stream: Any) -> float:
    rate = float(stream.average_rate or stream.guessed_rate or 25)
    return rate if 0.01 <= rate <= 480 else 25.0


def get_packet_time(packet: Any) -> float | None:
    timestamp = packet.pts if packet.pts is not None else packet.dts
    time_base = packet.time_base
    # Integer arithmetic is faster than multiplying by the Fraction.
    return None if timestamp is None else timestamp * time_base.numerator / time_base.denominator


def get_packet_duration(packet: Any) -> float:
    return float((packet.duration or 0) * packet.time_base)
