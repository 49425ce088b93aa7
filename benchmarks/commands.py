"""The wall time of the commands that read a finished job of a million videos, including the start of the process.

The baseline is `search --like --exact`, which reads and compares every video once. `ratio` compares its time with that
of the slowest command.
"""

import statistics

from benchmarks import synthetic
from benchmarks.timing import get_repeat_count, run_webly


def _time_median(argument_lists):
    return statistics.median(run_webly(*arguments).seconds for arguments in argument_lists)


def run_benchmark(directory, size):
    job = synthetic.write_job(directory, int(100_000 * size), int(900_000 * size))
    job.write_text(job.read_text() + "index: true\n")
    run_webly("run", job, "seed=1", "--until", "train")  # a second model, so that `promote` changes the current one
    run_webly("run", job)
    models = [row["model"] for row in run_webly("history", job, "--json").result]
    repeats = range(get_repeat_count(size, 5))
    baseline_seconds = run_webly("search", job, "--like", "0-0", "--exact").seconds
    thresholds = ("export", job, "thresholds", directory / "thresholds.csv", "--precision", 0.9)
    seconds = {
        "explain_s": _time_median(("explain", job, f"100000-{index}") for index in repeats),
        "history_s": _time_median(("history", job) for _ in repeats),
        "thresholds_s": _time_median(thresholds for _ in repeats),
        "promote_s": _time_median(("promote", job, models[index % len(models)]) for index in repeats),
    }
    return {"ratio": baseline_seconds / max(seconds.values()), "baseline_s": baseline_seconds} | seconds
