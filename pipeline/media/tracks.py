"""Streams whose packets are stamped with playback time, and the implementation that relies on the file's timestamps."""

import itertools
import math
import statistics
from collections.abc import Iterator
from typing import Any, Protocol

from pipeline.media import clock
from pipeline.media.container import (
    MediaFile,
    get_frame_rate,
    get_packet_duration,
    get_packet_time,
    get_start_time,
    suppress_ffmpeg_errors,
)

_CLOCK_PROBE_COUNT = 12


class Track(Protocol):
    """`start` and `end` are the playback times that the packets cover, which may differ from the header's."""

    media: MediaFile
    stream: Any
    rate: float  # frames per second, of a video stream
    start: float
    end: float

    def read_packets_from(self, time: float) -> Iterator[Any]:
        """Yield the packets from about `time`; some formats start later. Each call invalidates earlier iterators."""


class SeekableTrack:
    """Seeks by timestamp, which reads little. Sets `has_unreliable_clock` if it encounters a discontinuity."""

    def __init__(self, media: MediaFile, stream: Any) -> None:
        self.media = media
        self.stream = stream
        self.rate = get_frame_rate(stream) if stream.type == "video" else math.inf
        self.has_unreliable_clock = False
        origin = clock.find_playback_origin(list(map(get_start_time, media.streams)))
        self._origin_ticks = round(origin / stream.time_base)
        self._origin = float(self._origin_ticks * stream.time_base)
        self._backward_tolerance = clock.get_backward_tolerance(1 / self.rate)
        self.start = get_start_time(stream) - self._origin
        end = self._find_end()
        self.is_empty = end is None
        self.end = self.start if end is None else end

    def _find_end(self) -> float | None:
        duration = self.media.declared_duration
        for tail_seconds in (1, 30, duration + 1):
            tail = self.read_packets_from(self.start + max(duration - tail_seconds, -1))
            ends = [
                time + get_packet_duration(packet) for packet in tail if (time := get_packet_time(packet)) is not None
            ]
            if ends:
                return max(*ends, self.start)
        return None

    def read_packets_from(self, time: float) -> Iterator[Any]:
        previous_time = None
        with suppress_ffmpeg_errors():
            self.media.seek_time(self.stream, time + self._origin)
            for packet in self.media.demux_packets(self.stream):
                if self._origin_ticks and packet.pts is not None:
                    packet.pts -= self._origin_ticks
                if self._origin_ticks and packet.dts is not None:
                    packet.dts -= self._origin_ticks
                if (packet_time := get_packet_time(packet)) is not None:
                    if previous_time is None:
                        self.has_unreliable_clock |= packet_time - time > clock.MAX_JUMP_SECONDS
                    elif not -self._backward_tolerance <= packet_time - previous_time <= clock.MAX_JUMP_SECONDS:
                        self.has_unreliable_clock = True
                    previous_time = packet_time
                yield packet

    def probe_clock(self) -> None:
        """Check a broadcast's timestamps at several byte offsets. A seek by time cannot reach data before a reset."""
        times: list[float] = []
        for index in range(_CLOCK_PROBE_COUNT):
            with suppress_ffmpeg_errors():
                self.media.seek_byte(self.media.reader.size * index // _CLOCK_PROBE_COUNT)
                timestamps = map(get_packet_time, self.media.demux_packets(self.stream))
                times += itertools.islice((time - self._origin for time in timestamps if time is not None), 1)
        if gaps := [later - earlier for earlier, later in itertools.pairwise([*times, self.end])]:
            max_gap = max(clock.MAX_JUMP_SECONDS, 4 * statistics.median(gaps))
            self.has_unreliable_clock |= min(gaps) < -self._backward_tolerance or max(gaps) > max_gap
