"""Timing functions, and the `webly` command as users call it."""

import contextlib
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass

CPU_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
SMOKE_SIZE = 0.01  # at or below this `size`, a benchmark also drops cases, and only shows that it runs
SMOKE_CONCEPT_COUNT = 120  # of the synthetic data in such a run


def get_repeat_count(size, full_count):
    return full_count if size > SMOKE_SIZE else 1


def time_call(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def time_on_all_cores(function, items, warm_up=()):
    """Return the seconds that one process per core needs for `items`, excluding process startup."""
    os.environ["POLARS_MAX_THREADS"] = "1"
    with multiprocessing.get_context("spawn").Pool(CPU_COUNT) as pool:
        del os.environ["POLARS_MAX_THREADS"]
        pool.map(function, list(warm_up) * CPU_COUNT, chunksize=1)
        return time_call(pool.map, function, items, 1)


@dataclass
class CommandResult:
    seconds: float
    peak_gb: float  # of all its processes, counting shared memory once
    result: object


def run_webly(*arguments, watch_memory=False):
    import psutil

    start = time.perf_counter()
    peak = 0
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen([sys.executable, "-m", "pipeline", *map(str, arguments)], stdout=output)
        while watch_memory and process.poll() is None:
            with contextlib.suppress(psutil.Error):
                driver = psutil.Process(process.pid)
                peak = max(peak, sum(member.memory_full_info().pss for member in [driver, *driver.children(True)]))
            time.sleep(2)
        if status := process.wait():
            raise SystemExit(f"webly {arguments[0]} ended with status {status}")
        elapsed = time.perf_counter() - start
        output.seek(0)
        return CommandResult(elapsed, peak / 1e9, json.load(output) if "--json" in arguments else None)
