"""The duration of each task when it last ran, for `status` and the report."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from pipeline import progress
from pipeline.storage import files
from pipeline.storage.schema import dump_record, load_record, stored_field

_CHECKPOINT_INTERVAL_SECONDS = 10.0
_LOG_INTERVAL_SECONDS = 60.0

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Timing:
    seconds: float = stored_field("seconds", 0.0)
    startup_seconds: float = stored_field("startup", 0.0)  # the part of `seconds` that does not grow with `count`
    count: int = stored_field("count", 0)
    unit: str = stored_field("unit", "videos")
    video_count: int = stored_field("corpus", 0)  # of the job at the time, times the completed fraction of the task
    core_count: float = stored_field("cores", 0.0)  # the mean over `seconds`; 0 in outputs of earlier releases


class _TaskTimer:
    """Measures one task while it runs."""

    def __init__(self, total: int, unit: str, count_cores: Callable[[], int]) -> None:
        self.total = total
        self.completed_count = 0
        self._unit = unit
        self._count_cores = count_cores
        self._start_time = time.monotonic()
        self._first_result: tuple[float, int] | None = None  # its latency and its count
        self._last_result_seconds = 0.0
        self._core_seconds = 0.0
        self._sampled_seconds = 0.0  # the part of the task that `_core_seconds` covers

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

    @property
    def steady_seconds(self) -> float:
        """The time from the first result to the last, which has no startup in it."""
        return self._last_result_seconds - self._first_result[0] if self._first_result else 0.0

    def add_results(self, count: int) -> None:
        self.completed_count += count
        self._last_result_seconds = self.elapsed_seconds
        self._first_result = self._first_result or (self._last_result_seconds, count)

    def sample_cores(self) -> None:
        """Attribute the time since the last sample to the current number of cores, which autoscaling changes."""
        seconds = self.elapsed_seconds
        self._core_seconds += self._count_cores() * (seconds - self._sampled_seconds)
        self._sampled_seconds = seconds

    def _create_timing(self, seconds: float, count: int) -> Timing:
        # Startup is the latency of the first result, minus the time for as many units at the later rate.
        latency, first_count = self._first_result or (0.0, count)
        later_count = count - first_count
        startup_seconds = max(latency - (seconds - latency) * first_count / later_count, 0) if later_count > 0 else 0
        core_count = round(self._core_seconds / self._sampled_seconds, 2) if self._sampled_seconds else 0.0
        return Timing(round(seconds, 2), round(startup_seconds, 2), count, self._unit, core_count=core_count)

    def measure_whole_task(self) -> Timing:
        return self._create_timing(self.elapsed_seconds, self.total)

    def measure_completed_part(self, video_count: int) -> Timing:
        """Return the timing up to the last result, in a job of `video_count` videos."""
        timing = self._create_timing(self._last_result_seconds, self.completed_count)
        return replace(timing, video_count=round(video_count * self.completed_count / self.total))


class Timings:
    def __init__(self, output: str, quiet: bool, count_cores: Callable[[], int] = lambda: 1) -> None:
        """`count_cores` returns the number of cores that the job currently has."""
        self._location = files.join(output, "times.json")
        self._count_cores = count_cores
        self._unsaved: dict[str, Timing] = {}
        self._video_count = 0
        self._has_checkpoints = False
        self._next_checkpoint_time = 0.0
        self.quiet = quiet

    @functools.cached_property
    def by_task(self) -> dict[str, Timing]:
        return {task: load_record(Timing, stored) for task, stored in (files.read_json(self._location) or {}).items()}

    @contextlib.contextmanager
    def enable_checkpoints(self) -> Iterator[None]:
        """Also save the rates of unfinished tasks, so that they survive a kill. The caller holds the output's lease."""
        self._has_checkpoints = True
        try:
            yield
        finally:
            self._has_checkpoints = False

    def _save_checkpoint(self, task: str, timer: _TaskTimer) -> None:
        """Save the rate of an unfinished task, unless it has barely begun and a larger sample is stored."""
        if not self._has_checkpoints or not 0 < timer.completed_count <= timer.total:
            return
        timing = timer.measure_completed_part(self._video_count)
        is_brief = timer.steady_seconds < _CHECKPOINT_INTERVAL_SECONDS
        if is_brief and timing.count < self.by_task.get(task, Timing()).count:
            return
        start_time = time.monotonic()
        self.by_task[task] = timing
        self._write_file()
        self._next_checkpoint_time = time.monotonic() + 20 * (time.monotonic() - start_time)

    @contextlib.contextmanager
    def track_task(self, task: str, total: int, unit: str = "videos") -> Iterator[Callable[[int], None]]:
        """Time a task and show its progress. Yield a function that takes the number of newly completed units."""
        timer = _TaskTimer(total, unit, self._count_cores)
        checkpoint_count = 0
        checkpoint_seconds = log_seconds = 0.0

        def log_progress() -> None:
            duration = progress.format_duration(timer.elapsed_seconds)
            _log.info("%s: %d of %d %s after %s", task, timer.completed_count, total, unit, duration)

        def advance_task(count: int) -> None:
            nonlocal checkpoint_count, checkpoint_seconds, log_seconds
            advance_progress(count)
            if not count:
                return
            timer.add_results(count)
            seconds = timer.elapsed_seconds
            needs_checkpoint = (
                timer.completed_count >= 2 * checkpoint_count
                or seconds - checkpoint_seconds >= _CHECKPOINT_INTERVAL_SECONDS
            )
            if needs_checkpoint and timer.completed_count < total and time.monotonic() >= self._next_checkpoint_time:
                checkpoint_count = timer.completed_count
                checkpoint_seconds = seconds
                timer.sample_cores()
                self._save_checkpoint(task, timer)
            if seconds - log_seconds >= _LOG_INTERVAL_SECONDS:
                log_seconds = seconds
                log_progress()

        try:
            with progress.show_progress(task, total, unit, not self.quiet) as advance_progress:
                yield advance_task
        except Exception, KeyboardInterrupt:
            log_progress()
            with contextlib.suppress(OSError):  # the task's own error is the one to report
                self._save_checkpoint(task, timer)
            raise
        if total:
            timer.sample_cores()
            self._unsaved[task] = timer.measure_whole_task()
            _log.info("%s: %d %s in %s", task, total, unit, progress.format_duration(timer.elapsed_seconds))

    def _write_file(self) -> None:
        files.write_json(self._location, {task: dump_record(timing) for task, timing in self.by_task.items()})

    def save(self, video_count: int) -> None:
        self._video_count = video_count
        if self._unsaved:
            self.by_task.update({task: replace(new, video_count=video_count) for task, new in self._unsaved.items()})
            self._write_file()
            self._unsaved = {}
