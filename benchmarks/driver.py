"""The driver's CPU time and memory during extraction on Ray, with an encoder that costs next to nothing.

The baseline is the CPU time that the workers spend on the same videos, so `ratio` is the number of cores that one
driver can keep busy even when videos are tiny. Start-up is excluded: both are read between 10% and 90% of the videos.
"""

import contextlib
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

import pipeline
from benchmarks import footage
from pipeline import progress
from pipeline.stages.features.extracted import MAX_IN_PROCESS_VIDEOS


def create_job(directory, video_count):
    (directory / "videos").mkdir(parents=True)
    footage.write_video(directory / "clip.mp4", 64, 48, 0.2)
    content = (directory / "clip.mp4").read_bytes()
    for index in range(video_count):
        (directory / "videos" / f"{index}.mp4").write_bytes(content + str(index).encode())
    encoder = f"{{encoder: '{Path(__file__).with_name('tiny.py')}:load', frames: 1}}"
    features = f"{{rgb: {encoder}, motion: false, audio: false, text: false}}"
    (directory / "job.yaml").write_text(f"videos: videos\nshard_size: 512\nfeatures: {features}\n")
    return directory / "job.yaml"


def read_usage():
    """Return the CPU seconds of this process and of its descendants, and its resident bytes less shared ones."""
    driver = psutil.Process()
    worker_seconds = 0
    for process in driver.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            worker_seconds += sum(process.cpu_times()[:2])
    memory = driver.memory_info()
    return np.array([sum(driver.cpu_times()[:2]), worker_seconds, memory.rss - memory.shared])


def run_benchmark(directory, size):
    video_count = max(int(12_000 * size), MAX_IN_PROCESS_VIDEOS + 2)
    job = create_job(directory, video_count)
    samples = []  # (videos done, usage) at each of the two marks
    done_count = 0

    def record_progress(count):
        nonlocal done_count
        done_count += count
        if len(samples) < 2 and done_count >= video_count * (0.9 if samples else 0.1):
            samples.append((done_count, read_usage()))

    def open_bar(task, *_, **__):
        return contextlib.nullcontext(record_progress if task == "features" else lambda count: None)

    with mock.patch.object(progress, "show_progress", open_bar):
        pipeline.run(job, until="features")
    (first_count, first_usage), (last_count, last_usage) = samples
    driver_seconds, worker_seconds, added_bytes = (last_usage - first_usage) / (last_count - first_count)
    return {
        "ratio": worker_seconds / driver_seconds,
        "driver_ms_per_video": 1000 * driver_seconds,
        "driver_bytes_per_video": added_bytes,
        "videos": video_count,
    }
