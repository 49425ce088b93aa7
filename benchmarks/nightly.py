"""A run after 1% of new rows, against the first run, on a feature table of 300,000 rows."""

import numpy as np
import polars as pl

import pipeline
from benchmarks.timing import SMOKE_SIZE, CommandResult, run_webly, time_call

_CONCEPT_COUNT = 100
_FEATURE_DIMS = {"rgb": 384, "audio": 128}
_FILE_COUNT = 10
_JOB = "table: table\nconcepts: concepts.txt\nlabels: labels.csv\ntruth: truth.csv\nholdout: 0.1\n"


def _add_file(directory, number, row_count):
    """Write one file of the table, and append its truth and its labels, of which 30% are drawn at random."""
    generator = np.random.default_rng([1, number])
    frequency = 1 / (np.arange(_CONCEPT_COUNT) + 5)
    true_concepts, random_concepts = generator.choice(_CONCEPT_COUNT, (2, row_count), p=frequency / frequency.sum())
    table = pl.DataFrame({"id": [f"{number}-{row}" for row in range(row_count)]})
    for name, feature_dim in _FEATURE_DIMS.items():
        centers = np.random.default_rng(feature_dim).standard_normal((_CONCEPT_COUNT, feature_dim), np.float32)
        noise = generator.standard_normal((row_count, feature_dim), np.float32)
        table = table.with_columns(pl.Series(name, noise + np.float32(0.15) * centers[true_concepts]))
    table.write_parquet(directory / "table" / f"{number}.parquet", compression="uncompressed", mkdir=True)
    noisy = np.where(generator.random(row_count) < 0.3, random_concepts, true_concepts)
    for name, concepts, fraction in (("truth", true_concepts, 1), ("labels", noisy, 0.7)):
        pairs = table.select("id", concept="c" + pl.Series(concepts).cast(pl.String))
        with open(directory / f"{name}.csv", "ab") as file:
            pairs.filter(generator.random(row_count) < fraction).write_csv(file, include_header=not number)


def _run_job(job, size, force=()):
    if size > SMOKE_SIZE:
        return run_webly("run", job, "--json", *(f"--force={stage}" for stage in force))
    result = {}
    return CommandResult(time_call(lambda: result.update(pipeline.run(job, force=force))), 0, result)


def run_benchmark(directory, size):
    row_count = int(300_000 * size)
    for number in range(_FILE_COUNT):
        _add_file(directory, number, row_count // _FILE_COUNT)
    (directory / "concepts.txt").write_text("".join(f"c{index}\n" for index in range(_CONCEPT_COUNT)))
    job = directory / "job.yaml"
    job.write_text(_JOB)
    first = _run_job(job, size)
    _add_file(directory, _FILE_COUNT, row_count // 100)
    rerun = _run_job(job, size)
    refit = _run_job(job, size, force=["train"])
    return {
        "ratio": first.seconds / rerun.seconds,
        "rerun_fraction": rerun.seconds / first.seconds,
        "first_run_s": first.seconds,
        "rerun_s": rerun.seconds,
        "was_updated": any("model was updated" in note for note in rerun.result["notes"]),
        "map": rerun.result["metrics"]["map"],
        "map_after_refit": refit.result["metrics"]["map"],
    }
