"""Selection of evenly spaced clips. A clip moves to a nearby keyframe, which is the cheapest frame to decode."""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pipeline.media.container import get_packet_time
from pipeline.media.sample_counts import count_samples, split_into_parts
from pipeline.media.sampling import Pictures
from pipeline.media.tracks import Track

_SPARSE_KEYFRAME_SECONDS = 2.0
# Decoding a frame requires all the frames since its keyframe. These constants bound that cost for each modality.
_PIXEL_BUDGET = 20e9  # twelve minutes of 720p at 30 frames per second
_MIN_FRAME_PIXELS = 320 * 240  # A smaller frame costs about as much.
_MIN_RUN_SECONDS = 60.0  # that may be decoded after a keyframe, regardless of the budget


@dataclass(frozen=True, order=True)
class Keyframe:
    time: float
    seek_time: float  # A seek to this time arrives at or before the keyframe.
    size: int = 0  # of its packet, in bytes


@dataclass(frozen=True)
class ClipRequest:
    """Requests every `stride`-th frame, from the first frame at or after the playback time `time`."""

    modality: str
    index: int
    keyframe: Keyframe
    time: float
    stride: int
    skips_b_frames: bool = False  # Each frame is then the first I- or P-frame from half a stride before its time.


@dataclass(frozen=True)
class _Slot:
    """The interval of playback time in which one clip starts."""

    index: int
    start: float
    end: float
    stride: int

    @property
    def middle(self) -> float:
        return (self.start + self.end) / 2


def _list_slots(track: Track, pictures: Pictures, part: int) -> list[_Slot]:
    duration = track.end - track.start
    count = count_samples(pictures, duration, track.rate)
    max_stride = int((duration * track.rate - 1) / max(pictures.length - 1, 1))
    stride = max(1, min(round(pictures.step * track.rate), max_stride))
    slot_seconds = max(duration - ((pictures.length - 1) * stride + 1) / track.rate, 0) / max(count, 1)
    return [
        _Slot(index, track.start + index * slot_seconds, track.start + (index + 1) * slot_seconds, stride)
        for index in itertools.chain(*split_into_parts(pictures, count)[part : part + 1])
    ]


class _KeyframeSearch:
    """Finds the last keyframe before each of several increasing limits. It rereads few packets, and decodes none."""

    def __init__(self, track: Track) -> None:
        self.keyframes: dict[float, Keyframe] = {}
        self._track = track
        self._previous_limit = track.start - 1
        self._seek_time = self._previous_limit
        self._packets: Iterator[Any] = iter(())
        self._lookahead: list[Any] = []  # the packet at which reading stopped

    def _read_until(self, limit: float) -> tuple[bool, bool]:
        """Return whether a keyframe at or before `limit` was read, and whether reading started after `limit`."""
        first_time = None
        has_keyframe = False
        packets = itertools.chain(self._lookahead, self._packets)
        self._lookahead = []
        for packet in packets:
            time = get_packet_time(packet)
            if time is None:
                continue
            if first_time is None:
                first_time = time
            if time > limit + 0.5 and (self.keyframes or self._seek_time > self._previous_limit):
                self._lookahead = [packet]
                break
            if packet.is_keyframe:
                self.keyframes.setdefault(time, Keyframe(time, self._seek_time, packet.size))
                has_keyframe |= time <= limit
        return has_keyframe, first_time is not None and first_time > limit

    def _search_backward(self, limit: float) -> None:
        margin = 0.0
        while True:
            self._seek_time = max(limit - margin, self._previous_limit)
            self._packets = self._track.read_packets_from(self._seek_time)
            self._lookahead = []
            has_keyframe, has_overshot = self._read_until(limit)
            if has_keyframe or self._seek_time < self._track.start:
                return
            if self._seek_time <= self._previous_limit:
                if not (self.keyframes and has_overshot):
                    return
                self._previous_limit -= max(margin, 1)
            margin = max(2, 4 * margin)

    def advance_to(self, limit: float) -> None:
        seconds_since_keyframe = self._previous_limit - max(self.keyframes, default=self._previous_limit)
        if seconds_since_keyframe > max(limit - self._previous_limit, _SPARSE_KEYFRAME_SECONDS):
            self._read_until(limit)  # A seek would return to that keyframe, and read more packets.
        else:
            self._search_backward(limit)
        self._previous_limit = limit


def find_keyframes(track: Track, limits: list[float]) -> list[Keyframe]:
    search = _KeyframeSearch(track)
    for limit in sorted(limits):
        search.advance_to(limit)
    return sorted(search.keyframes.values())


def read_packets(track: Track, keyframe: Keyframe) -> Iterator[Any]:
    """Return the packets from `keyframe` on, in decoding order."""
    return itertools.dropwhile(
        lambda packet: not packet.is_keyframe or get_packet_time(packet) != keyframe.time,
        track.read_packets_from(keyframe.seek_time),
    )


def get_last_keyframe(keyframes: list[Keyframe], time: float) -> Keyframe:
    return keyframes[max(bisect.bisect_right(keyframes, time, key=lambda keyframe: keyframe.time) - 1, 0)]


def _create_requests(track: Track, modality: str, slots: list[_Slot], keyframes: list[Keyframe]) -> list[ClipRequest]:
    run_count = len({get_last_keyframe(keyframes, slot.middle) for slot in slots})
    pixel_rate = max(track.stream.cctx.width * track.stream.cctx.height, _MIN_FRAME_PIXELS) * track.rate
    max_run_seconds = max(_PIXEL_BUDGET / pixel_rate / run_count, _MIN_RUN_SECONDS)
    min_time = track.start + 1 / track.rate  # The first frame is often black or a title, so no clip moves to it.
    requests = []
    for slot in slots:
        keyframe = get_last_keyframe(keyframes, slot.middle)
        time = keyframe.time + max(slot.middle - keyframe.time, 0) % max_run_seconds
        neighbors = (keyframe, get_last_keyframe(keyframes, slot.end))
        if candidates := [neighbor for neighbor in neighbors if max(slot.start, min_time) < neighbor.time <= slot.end]:
            keyframe = min(candidates, key=lambda candidate: abs(candidate.time - slot.middle))
            time = keyframe.time
        requests.append(ClipRequest(modality, slot.index, keyframe, time, slot.stride))
    return requests


def plan_uniform_clips(track: Track, samplings: dict[str, Pictures], part: int) -> list[ClipRequest]:
    """Return every modality's requests. They depend only on its own sampling, so its features do too."""
    slots = {modality: _list_slots(track, pictures, part) for modality, pictures in samplings.items()}
    limits = [time for slot in itertools.chain(*slots.values()) for time in (slot.middle, slot.end)]
    keyframes = find_keyframes(track, limits)
    requests = []
    for modality, modality_slots in slots.items():
        if keyframes and modality_slots:
            requests += _create_requests(track, modality, modality_slots, keyframes)
    return requests
