"""TFRecords to metrics at 2 million videos and 4,716 concepts, against the time per video at a tenth of that size."""

import json
import shutil

from benchmarks import synthetic
from benchmarks.timing import run_webly


def _measure_run(directory, video_count):
    job = synthetic.write_job(directory, video_count * 9 // 10, video_count // 10)
    command = run_webly("run", job, "--until", "evaluate", "--json", watch_memory=True)
    stages = {
        name: timing["seconds"] for name, timing in json.loads((directory / "out" / "times.json").read_text()).items()
    }
    shutil.rmtree(directory)
    result = {"videos": video_count, "seconds": command.seconds, "peak_gb": command.peak_gb, "stages": stages}
    return result | {"map": command.result["metrics"]["map"]}


def run_benchmark(directory, size):
    small, large = (
        _measure_run(directory / name, int(video_count * size))
        for name, video_count in (("small", 200_000), ("large", 2_000_000))
    )
    slowdown = large["seconds"] / small["seconds"] / 10
    return {
        "ratio": 1 / slowdown,
        "time_per_video_against_small": slowdown,
        "peak_gb": large["peak_gb"],
        "small": small,
        "large": large,
    }
