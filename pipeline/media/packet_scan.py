"""Tracks for a file with unreliable timestamps or headers, built by reading every packet once."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pipeline.media import clock
from pipeline.media.container import (
    MediaFile,
    get_packet_duration,
    get_packet_time,
    get_start_time,
    suppress_ffmpeg_errors,
)
from pipeline.media.damage import is_uncompressed
from pipeline.media.tracks import Track


class _PacketRecord(NamedTuple):
    position: int | None
    size: int
    time: float  # the stored timestamp, in seconds
    duration: float
    is_keyframe: bool
    is_usable: bool  # False if the packet is zeroed, or depends on one that is.


def _seek_start(media: MediaFile, stream: Any) -> None:
    with suppress_ffmpeg_errors():
        if media.is_broadcast:
            media.seek_byte(0)
        else:
            media.seek_time(stream, min(get_start_time(stream), 0) - 1)


def _demux_past_damage(media: MediaFile, *streams: Any) -> Iterator[Any]:
    """Yield packets until the file ends. A demuxer stops inside a long zeroed range, but resumes when called again."""
    while True:
        position = media.reader.tell()
        yield from media.demux_packets(*streams)
        if not position < media.reader.tell() < media.reader.size:
            return


class ScannedTrack:
    """Holds each packet's playback time, and identifies packets by their byte position and size."""

    def __init__(self, media: MediaFile, stream: Any, records: list[_PacketRecord], times: np.ndarray) -> None:
        self.media = media
        self.stream = stream
        self._records = records
        self._times = times
        self._indices = {(record.position, record.size): i for i, record in enumerate(records) if record.position}
        self._keyframes = np.flatnonzero([record.is_keyframe and record.is_usable for record in records])
        usable = np.flatnonzero([record.is_usable for record in records])
        last = usable[times[usable].argmax()]
        interval = clock.estimate_packet_interval(times)
        self.rate = 1 / interval if interval else 25.0  # The header's average rate includes the discontinuities.
        self.start = max(float(times[usable].min()), 0.0)
        self.end = float(times[last]) + min(records[last].duration, clock.get_backward_tolerance(interval))

    def _seek_packet(self, index: int) -> None:
        if self.media.is_broadcast:
            positions = (self._records[earlier].position for earlier in range(index, -1, -1))
            self.media.seek_byte(next(filter(None, positions), 0))
        else:
            self.media.seek_time(self.stream, self._records[index].time)

    def _enumerate_packets(self, index: int | None) -> Iterator[tuple[int, Any]]:
        """Yield (index, packet), counting from `index`, or from the first identifiable packet if that is None."""
        for packet in _demux_past_damage(self.media, self.stream):
            index = self._indices.get((packet.pos, packet.size), index)
            if index is not None and index < len(self._records):
                yield index, packet
                index += 1

    def _enumerate_from(self, first_index: int) -> Iterator[tuple[int, Any]]:
        """Yield (index, packet), starting at or before `first_index`."""
        for margin in (0, 64, 1024):
            if first_index - margin <= 0:
                break
            with suppress_ffmpeg_errors():
                self._seek_packet(first_index - margin)
                packets = self._enumerate_packets(None)
                first = next(packets, None)
                if first and first[0] <= first_index:
                    yield first
                    yield from packets
                    return
        _seek_start(self.media, self.stream)
        yield from self._enumerate_packets(0)

    def read_packets_from(self, time: float) -> Iterator[Any]:
        earlier_keyframes = self._keyframes[self._times[self._keyframes] <= time]
        first_index = int(earlier_keyframes[-1]) if len(earlier_keyframes) else 0
        for index, packet in self._enumerate_from(first_index):
            if index >= first_index and self._records[index].is_usable:
                packet.pts = round(self._times[index] / self.stream.time_base)
                packet.dts = None
                yield packet


@dataclass(frozen=True)
class PacketScan:
    tracks: dict[str, Track]  # by stream type, without the streams that have no usable packet
    is_repaired: bool  # whether any timestamp was
    end: float  # the stored timestamp at which the last usable packet ends


def _create_record(packet: Any, previous: _PacketRecord | None) -> _PacketRecord:
    time = get_packet_time(packet)
    if time is None:
        time = previous.time + previous.duration if previous else get_start_time(packet.stream)
    is_usable = is_uncompressed(packet.stream) or bool(np.frombuffer(packet, np.uint8)[:64].any())
    if previous and not previous.is_usable and not packet.is_keyframe:
        is_usable = False
    return _PacketRecord(packet.pos, packet.size, time, get_packet_duration(packet), packet.is_keyframe, is_usable)


def scan_packets(media: MediaFile) -> PacketScan:
    """Read the entire file once, without decoding, and return its tracks."""
    records: dict[str, list[_PacketRecord]] = {stream.type: [] for stream in media.streams}
    _seek_start(media, media.streams[0])
    for packet in _demux_past_damage(media, *media.streams):
        stream_records = records[packet.stream.type]
        stream_records.append(_create_record(packet, stream_records[-1] if stream_records else None))
    streams = [stream for stream in media.streams if any(record.is_usable for record in records[stream.type])]
    if not streams:
        return PacketScan({}, False, 0.0)
    timestamps = [np.array([record.time for record in records[stream.type]]) for stream in streams]
    playback_times, is_repaired = clock.compute_playback_times(timestamps, media.is_broadcast)
    tracks: dict[str, Track] = {}
    end = max(map(get_start_time, streams))  # A seek to the start misses a first packet with an outlying timestamp.
    for stream, times in zip(streams, playback_times, strict=True):
        tracks[stream.type] = ScannedTrack(media, stream, records[stream.type], times)
        end = max(end, *(record.time + record.duration for record in records[stream.type] if record.is_usable))
    return PacketScan(tracks, is_repaired, end)
