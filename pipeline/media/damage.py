"""Detection of interrupted downloads: files that are truncated, or that contain ranges of zeros."""

import bisect
import struct
from typing import Any

from pipeline.media.container import MediaFile
from pipeline.media.reader import ZEROS

_LOCAL_PROBE_COUNT = 128
_REMOTE_PROBE_COUNT = 8  # Each probe is a request.
_MAX_FULL_READ_BYTES = 1 << 19  # A smaller file is read completely instead of probed.
_MAX_PADDING_BYTES = 1 << 20  # per frame or packet
# These codecs never pad a frame with zeros. Those of constant size or rate, such as MPEG-2 and DNxHD, do.
_UNPADDED = {"h264", "hevc", "vp8", "vp9", "av1", "mpeg4", "msmpeg4v3", "h263", "flv1", "theora", "mjpeg", "gif"}
_UNCOMPRESSED = ("pcm_", "adpcm_", "rawvideo", "v210", "v308", "v410", "r210", "r10k")


def is_uncompressed(stream: Any) -> bool:
    """Return whether a packet of zeros is valid in `stream`, as silence or a black frame."""
    return stream.cctx.codec.canonical_name.startswith(_UNCOMPRESSED)


def _is_unpadded(stream: Any) -> bool:
    if stream.type == "audio":
        return not is_uncompressed(stream)
    return stream.cctx.codec.canonical_name in _UNPADDED and "Intra" not in (stream.profile or "")


def _overlaps_packet(stream: Any, offset: int) -> bool:
    """Return whether zeros at `offset` corrupt a packet in the index of `stream`."""
    entries = stream.index_entries
    index = bisect.bisect_left(range(len(entries)), offset + len(ZEROS) - 16, key=lambda index: entries[index].pos) - 1
    if index < 0 or is_uncompressed(stream):
        return False
    entry = entries[index]
    if _is_unpadded(stream):
        return entry.pos + entry.size > offset + 16
    return entry.pos >= offset  # Padding never covers the start of a packet.


class ZeroRunDetector:
    """Distinguishes zeroed data from padding and silence. Create it before reading any packet."""

    def __init__(self, media: MediaFile) -> None:
        self._media = media
        reader = media.reader
        first_packet = next(media.demux_packets(*media.streams), None)
        self._header_size = (first_packet.pos or 0) if first_packet else reader.size  # A header may reserve space.
        if reader.size <= _MAX_FULL_READ_BYTES:
            reader.read_range(0, reader.size)
            return
        probe_count = _REMOTE_PROBE_COUNT if reader.is_remote else _LOCAL_PROBE_COUNT
        for index in range(1, probe_count + 1):
            reader.read_range((reader.size - len(ZEROS)) * index // probe_count, len(ZEROS))

    def _is_damage(self, offset: int) -> bool:
        media = self._media
        if offset < self._header_size:
            return False
        if media.is_format("mov"):
            return any(_overlaps_packet(stream, offset) for stream in media.streams)
        if media.is_broadcast or media.is_format("ogg"):  # These repeat their headers, for every codec.
            return True
        streams = [stream for stream in (*media.container.streams.video, *media.container.streams.audio) if stream.cctx]
        if media.is_format("matroska", "avi", "flv", "live_flv", "gif") and all(map(_is_unpadded, streams)):
            return True
        if is_uncompressed(media.streams[0]):
            return False
        return media.reader.read_range(offset, _MAX_PADDING_BYTES) == bytes(_MAX_PADDING_BYTES)

    def describe_damage(self) -> str:
        """Return a note on the first damage in the bytes that have been probed or decoded, or "" if there is none."""
        reader = self._media.reader
        offset = next(filter(self._is_damage, sorted(reader.zero_offsets)), None)
        if offset is None:
            return ""
        remaining_size = reader.size - len(ZEROS) - offset
        if all(reader.read_range(offset + remaining_size * index // 8, len(ZEROS)) == ZEROS for index in range(1, 9)):
            return f"truncated: only zeros follow the first {offset / reader.size:.0%} of the file"
        return f"damaged: zeros replace part of the file, near byte {offset:,}"


def describe_truncation(media: MediaFile, end_time: float) -> str:
    """Return a note if the last packet, at `end_time`, falls short of the declared duration, or else ""."""
    duration = media.declared_duration
    if media.is_broadcast or end_time >= 0.97 * duration - 0.5:  # A broadcast's duration is only FFmpeg's estimate.
        return ""
    # The size in an FLV header is more reliable than the duration, which one outlying timestamp inflates.
    size_field = b"filesize\0" + struct.pack(">d", media.reader.size)
    if media.is_format("flv", "live_flv") and size_field in media.reader.read_range(0, 4096):
        return ""
    return f"truncated: the file holds {end_time:.1f} s of {duration:.1f} s"
