"""An ONNX bundle's scores against its run's, and its CPU time against `webly predict`, on the sets in ../shared/data.

Set WEBLY_BENCHMARK_OUTPUTS to a directory to keep the extracted features between runs. Set WEBLY_BENCHMARK_PYTHON to
run the bundle with another interpreter, such as that of an environment with only its three packages.
"""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np

import pipeline
from benchmarks import real
from benchmarks.real import DATA
from benchmarks.timing import SMOKE_SIZE

_VIDEO_COUNTS = {"jhmdb": 20, "msrvtt": 20, "esc50": 20, "long": 2}
_TIMED_SET = "jhmdb"
_SMOKE_OVERRIDES = (
    *("limit=40", "features.rgb.encoder=benchmarks.tiny:load", "features.rgb.frames=1"),
    *("features.motion=false", "features.audio=false", "features.text=false"),
)


def _get_child_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _run_prediction(command, videos):
    """Return the scores by (id, concept), and the CPU seconds of `command` and its child processes."""
    start = _get_child_cpu_seconds()
    results = json.loads(subprocess.check_output([*command, *videos, "--json", "--top=1000"]))
    scores = {(Path(item["video"]).stem, row["concept"]): row["score"] for item in results for row in item["concepts"]}
    return scores, _get_child_cpu_seconds() - start


def _compute_differences(actual, expected):
    """Return each video's largest absolute difference."""
    differences = {}
    for (video_id, concept), score in actual.items():
        differences[video_id] = max(differences.get(video_id, 0), abs(score - expected[video_id, concept]))
    return np.array(list(differences.values()))


def measure_job(job, output, overrides, bundle_directory, video_count, is_timed):
    """Return the agreement of a finished job's bundle with its run. If `is_timed`, compare it with `webly predict`."""
    rows = pipeline.export(job, "scores", None, f"output={output}", *overrides).to_pylist()
    expected = {(row["id"], row["concept"]): row["score"] for row in rows}
    video_ids = {row["id"] for row in rows}
    videos = sorted(path for path in (job.parent / "videos").iterdir() if path.stem in video_ids)
    videos = [videos[index * len(videos) // video_count] for index in range(video_count)]
    size = pipeline.bundle(output, bundle_directory, onnx=True)["bytes"]
    commands = {"onnx": [os.environ.get("WEBLY_BENCHMARK_PYTHON", sys.executable), bundle_directory / "predict.py"]}
    if is_timed:
        commands["webly"] = [sys.executable, "-m", "pipeline", "predict", output, "--cpu"]
    result = {"videos": video_count, "bundle_mb": size / 1e6}
    for name, command in commands.items():
        scores, result[f"{name}_cpu_s"] = _run_prediction(command, videos)
        differences = _compute_differences(scores, expected)
        result[f"{name}_max_difference"] = differences.max()
        result[f"{name}_videos_above_0.02"] = int((differences > 0.02).sum())
        if is_timed:
            result[f"{name}_one_video_cpu_s"] = _run_prediction(command, videos[:1])[1]
    return result


def run_benchmark(directory, size):
    is_smoke_test = size <= SMOKE_SIZE
    outputs = directory if is_smoke_test else Path(os.environ.get("WEBLY_BENCHMARK_OUTPUTS", directory))
    overrides = _SMOKE_OVERRIDES if is_smoke_test else ()
    results = {}
    for name in [_TIMED_SET] if is_smoke_test else _VIDEO_COUNTS:
        job = real.create_long_video_job(outputs / name) if name == "long" else DATA / name / "job.yaml"
        output = job.parent / "out" if name == "long" else outputs / name
        pipeline.run(job, f"output={output}", *overrides, quiet=True)
        video_count = max(1, round(size * _VIDEO_COUNTS[name]))
        bundle_directory = directory / f"{name}-bundle"
        results[name] = measure_job(job, output, overrides, bundle_directory, video_count, name == _TIMED_SET)
    timed = results[_TIMED_SET]
    columns = ("videos", "bundle_mb", "onnx_max_difference", "onnx_videos_above_0.02")
    return {
        "ratio": timed["webly_cpu_s"] / timed["onnx_cpu_s"],
        **{key: value for key, value in timed.items() if key not in columns},
        "sets": {name: {column: result[column] for column in columns} for name, result in results.items()},
    }
