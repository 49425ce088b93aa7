"""An unchanged job's rerun against a first run, and the memory that decoding the largest files takes."""

import multiprocessing
import resource
import statistics
from pathlib import Path
from unittest import mock

import numpy as np

import pipeline
from benchmarks import footage
from benchmarks.timing import SMOKE_SIZE, get_repeat_count, run_webly, time_call
from pipeline.data.catalog.sharded_artifact import create_vector_rows, group_tasks_by_shard
from pipeline.media.decode import decode_video
from pipeline.media.sampling import Pictures, Sound
from pipeline.stages.features import extracted

_SAMPLINGS = {
    "rgb": Pictures(16, 224, 224, 256),
    "motion": Pictures(2, 224, 224, 224, 8, 0.2),
    "audio": Sound(3, 10, ""),
}


def _write_job(directory, clip, count):
    """Write distinct files in directories of 1,000, each with a sidecar as yt-dlp writes it."""
    for number in range(count):
        path = directory / "videos" / str(number // 1000) / f"video {number} [{number:011d}].mp4"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(clip + str(number).encode())
        path.with_suffix(".info.json").write_text(f'{{"title": "{("cat", "dog")[number % 2]} number {number}"}}')
    (directory / "concepts.txt").write_text("cat\ndog\n")
    encoder = f"{{encoder: '{Path(__file__).with_name('tiny.py')}:load', frames: 1}}"
    settings = f"videos: videos\nconcepts: concepts.txt\nfeatures: {{rgb: {encoder}, motion: false, audio: false}}\n"
    (directory / "job.yaml").write_text(settings)
    return directory / "job.yaml"


def _write_random_features(context, features, advance):
    """Replace extraction, which a rerun skips and which would take most of an hour for 100,000 files."""
    for tasks in group_tasks_by_shard(features).values():
        for name, task in tasks.items():
            yield task.write(
                create_vector_rows(name, np.random.default_rng(0).random((len(task.row_indices), 48), np.float32))
            )


def _time_rerun(job, size):
    commands = [run_webly("run", job, "--json") for _ in range(get_repeat_count(size, 3))]
    assert not any(stage["computed"] for command in commands for stage in command.result["stages"].values())
    return statistics.median(command.seconds for command in commands)


def _measure_decoding_gb(path):
    assert decode_video(str(path), _SAMPLINGS).samples.keys() == _SAMPLINGS.keys()
    status = Path("/proc/self/status")  # ru_maxrss would include the parent's peak
    return (
        int(status.read_text().partition("VmHWM:")[2].split()[0]) / 1e6
        if status.exists()
        else resource.getrusage(0).ru_maxrss / 1e9
    )


def run_benchmark(directory, size):
    footage.write_video(directory / "clip.mp4", 64, 48, 0.2)
    clip = (directory / "clip.mp4").read_bytes()
    large = _write_job(directory / "large", clip, int(100_000 * size))
    with mock.patch.object(extracted, "_extract_shards", _write_random_features):
        large_first = time_call(pipeline.run, large)
    large_rerun = _time_rerun(large, size)
    if size <= SMOKE_SIZE:
        return {"ratio": large_first / large_rerun}
    small = _write_job(directory / "small", clip, 100)
    first_seconds = run_webly("run", small).seconds
    result = {"rerun_100_s": _time_rerun(small, size), "rerun_100000_s": large_rerun}
    footage.write_video(directory / "long.mp4", 320, 240, round(3 * 360 * size) * 10)
    footage.write_video(directory / "4k.mp4", 3840, 2160, 2)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        long_gb, uhd_gb = pool.map(_measure_decoding_gb, [directory / "long.mp4", directory / "4k.mp4"], chunksize=1)
    return (
        {"ratio": first_seconds / result["rerun_100_s"]}
        | result
        | {"decode_3_hours_gb": long_gb, "decode_4k_gb": uhd_gb}
    )
