"""The state that all download workers share: each host's request schedule, and which URL downloads which video."""

import email.utils
import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC

MAX_PAUSE_SECONDS = 60.0  # a URL with a longer Retry-After is left for the next run
_MAX_SLOWDOWN = 16.0
_SLOWDOWN_DECAY = 0.95  # per successful request
# A host gets no further request in a run after this many of either kind, with no other response in between.
_MAX_CONSECUTIVE_FAILURES = 20
_MAX_CONSECUTIVE_LONG_PAUSES = 3


def parse_retry_after(value: str | None, now: float) -> float | None:
    """Return the seconds from the Unix time `now` that a Retry-After header asks for, or None if it is invalid."""
    try:
        seconds = float(value or "")
    except ValueError:
        if (date := parse_http_date(value)) is None:
            return None
        seconds = date - now
    return None if math.isnan(seconds) else max(seconds, 0.0)


def parse_http_date(value: str | None) -> float | None:
    """Return the Unix time of an HTTP date, or None if it is invalid."""
    try:
        date = email.utils.parsedate_to_datetime(value or "")
    except ValueError, OverflowError:
        return None
    return date.replace(tzinfo=date.tzinfo or UTC).timestamp()


@dataclass
class _HostState:
    next_request_time: float = -math.inf
    pause_end_time: float = -math.inf
    slowdown: float = 1.0  # multiplies the interval between requests
    failure_count: int = 0
    long_pause_count: int = 0


class Coordinator:
    """No method blocks, and times are exchanged as durations, so workers on other nodes can call it in an actor."""

    def __init__(self, requests_per_second: float, stored_video_keys: Iterable[str] = ()) -> None:
        self._interval_seconds = 1 / requests_per_second
        self._hosts = defaultdict[str, _HostState](_HostState)
        self._owners = dict.fromkeys(stored_video_keys, "")  # from a video's key to the key of the URL that fetches it
        self._lock = threading.Lock()

    def reserve_request(self, host: str) -> float | None:
        """Return the seconds until the caller's turn to send a request, or None if the run has given up on `host`."""
        with self._lock:
            state = self._hosts[host]
            is_failing = state.failure_count >= _MAX_CONSECUTIVE_FAILURES
            if is_failing or state.long_pause_count >= _MAX_CONSECUTIVE_LONG_PAUSES:
                return None
            now = time.monotonic()
            request_time = max(now, state.next_request_time, state.pause_end_time)
            state.next_request_time = request_time + self._interval_seconds * state.slowdown
            return request_time - now

    def is_paused(self, host: str) -> bool:
        """Return whether a pause is in effect, which cancels the turns that were reserved before it."""
        with self._lock:
            return time.monotonic() < self._hosts[host].pause_end_time

    def pause_host(self, host: str, seconds: float) -> None:
        """Stop all requests to a host that throttles, for up to MAX_PAUSE_SECONDS, and halve its rate afterwards."""
        with self._lock:
            state = self._hosts[host]
            now = time.monotonic()
            if now >= state.pause_end_time:  # concurrent requests report the same event
                state.slowdown = min(2 * state.slowdown, _MAX_SLOWDOWN)
            state.long_pause_count += seconds > MAX_PAUSE_SECONDS
            state.pause_end_time = max(state.pause_end_time, now + min(seconds, MAX_PAUSE_SECONDS))

    def record_success(self, host: str) -> None:
        """Record a response that needs no retry."""
        with self._lock:
            state = self._hosts[host]
            state.slowdown = max(state.slowdown * _SLOWDOWN_DECAY, 1.0)
            state.failure_count = state.long_pause_count = 0

    def record_failure(self, host: str) -> None:
        """Record a request that failed in every attempt."""
        with self._lock:
            self._hosts[host].failure_count += 1

    def claim_video(self, video_key: str, url_key: str) -> bool:
        """Return whether the URL should download the video: it is not stored, and no other URL has claimed it."""
        with self._lock:
            return self._owners.setdefault(video_key, url_key) == url_key
