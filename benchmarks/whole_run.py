"""A whole `webly run` on web videos, beside a process pool of decord that feeds SigLIP 2, with GPU utilization."""

import contextlib
import itertools
import json
import multiprocessing
import shutil
import statistics
import subprocess
import time

import numpy as np

from benchmarks import footage, zero_shot
from benchmarks.timing import CPU_COUNT, SMOKE_SIZE, run_webly

_GPU_VIDEOS_PER_CORE = {"short": 120, "long": 40}
_CPU_VIDEOS_PER_CORE = 4
_BASELINE_FRACTION = 0.1  # of the videos, since only its steady rate is timed
_BASELINE_BATCH_SIZE = 16  # videos
_SMOKE_OVERRIDES = ("features.rgb.encoder=benchmarks.tiny:load", "features.motion=false", "features.audio=false")
_UTILIZATION_COMMAND = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=500"]


@contextlib.contextmanager
def _record_gpu_utilization(result, key):
    """Set `result[key]` to the mean and the greatest of nvidia-smi's percentages, if that program exists."""
    if not shutil.which(_UTILIZATION_COMMAND[0]):
        yield
        return
    with subprocess.Popen(_UTILIZATION_COMMAND, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield
        finally:
            process.terminate()
        if percentages := [int(word) for word in process.stdout.read().split() if word.isdigit()]:
            result[key] = {"mean": statistics.fmean(percentages), "max": max(percentages)}


def _measure_webly(job_directory, path, video_count, overrides):
    job = footage.create_linked_job(job_directory, shutil.copy(path, job_directory.with_suffix(".mp4")), video_count)
    result = {}
    with _record_gpu_utilization(result, "gpu_utilization"):
        run_seconds = run_webly("run", job, f"output={job_directory / 'out'}", *overrides).seconds
    timing = json.loads((job_directory / "out/times.json").read_text())["features"]
    result["videos_per_s"] = video_count / max(timing["seconds"] - timing["startup"], 0.01)
    return result | {"whole_run_videos_per_s": video_count / run_seconds, "whole_run_seconds": run_seconds}


def _measure_baseline(pool, encode_frames, path, video_count):
    encode_frames(pool.map(zero_shot.decode_frames, [path] * CPU_COUNT, chunksize=1)[0])  # warm-up
    result = {}
    with _record_gpu_utilization(result, "baseline_gpu_utilization"):
        start = time.perf_counter()
        decoded_videos = pool.imap_unordered(zero_shot.decode_frames, [path] * video_count)
        for batch in itertools.batched(decoded_videos, _BASELINE_BATCH_SIZE):  # noqa: B911 (`strict` needs Python 3.13)
            encode_frames(np.concatenate(batch))
        result["baseline_videos_per_s"] = video_count / (time.perf_counter() - start)
    return result


def compare_runs(output_directory, size, device):
    """Return the figures of each set, on links to its first video. `ratio` compares steady rates of extraction."""
    is_smoke_run = size <= SMOKE_SIZE
    overrides = (*_SMOKE_OVERRIDES, "features.text=false") if is_smoke_run else ()
    encode_frames = len if is_smoke_run else zero_shot.load_frame_encoder(device)
    results = {}
    with multiprocessing.get_context("spawn").Pool(CPU_COUNT) as pool:
        for name, paths in footage.list_web_videos(output_directory, size).items():
            gpu_videos_per_core = _GPU_VIDEOS_PER_CORE["short" if name.startswith("short") else "long"]
            video_count = max(
                round(size * CPU_COUNT * (gpu_videos_per_core if device == "cuda" else _CPU_VIDEOS_PER_CORE)), 4
            )
            baseline_count = CPU_COUNT * max(round(_BASELINE_FRACTION * video_count / CPU_COUNT), 1)
            result = _measure_webly(output_directory / name, paths[0], video_count, overrides)
            result |= _measure_baseline(pool, encode_frames, paths[0], baseline_count)
            results[name] = {"ratio": result["videos_per_s"] / result["baseline_videos_per_s"]} | result
            print(name, results[name], flush=True)  # A time limit may end the benchmark before the last set.
    return results
