"""Progress on standard error: a live bar on a terminal, and otherwise a periodic log line."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

_LOG_INTERVAL_SECONDS = 20.0


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


@contextlib.contextmanager
def show_progress(task: str, total: int, unit: str, shown: bool = True) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the number of newly completed units."""
    start_time = last_log_time = time.monotonic()
    completed = 0
    first_count = 0  # the rate is measured from the first result, which includes the workers' startup

    def format_status() -> str:
        count = f"{completed:,}/{total:,} {unit[:-1] if total == 1 else unit}"
        seconds = time.monotonic() - start_time
        if not first_count < completed < total or seconds < 1:
            return count
        rate = (completed - first_count) / seconds
        return f"{count}, {rate:,.{0 if rate > 100 else 1}f}/s, {format_duration((total - completed) / rate)} left"

    bar = None
    if shown and sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

        columns = SpinnerColumn(), TextColumn(task, markup=False), BarColumn(), TextColumn("{task.description}")
        bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
        task_id = bar.add_task(format_status(), total=total)

    def advance_progress(count: int) -> None:
        nonlocal completed, first_count, start_time, last_log_time
        if not completed:
            first_count = count
            start_time = time.monotonic()
        completed += count
        if bar:
            bar.update(task_id, completed=completed, description=format_status())
        elif shown and time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            print(f"{task}: {format_status()}", file=sys.stderr, flush=True)

    with bar or contextlib.nullcontext():
        yield advance_progress
