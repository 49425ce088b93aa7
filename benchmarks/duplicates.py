"""Deduplication against training, both through `webly run`, on generated videos of which 13% have a duplicate."""

import numpy as np
import polars as pl

from benchmarks import synthetic
from benchmarks.timing import run_webly

DUPLICATE_FRACTION = 0.13
COSINE = 0.95


def write_job(directory, count):
    """Return the job and the duplicate count. A duplicate has its original's labels, and its id with a suffix."""
    (directory / "items").mkdir()
    generator = np.random.default_rng(0)
    labels = []
    duplicate_count = 0
    for number, size in synthetic.generate_chunks(count):
        videos = synthetic.generate_videos(size, number)
        chunk_duplicate_count = int(DUPLICATE_FRACTION * size)
        noise = generator.standard_normal((chunk_duplicate_count, videos.content.shape[1]), np.float32)
        noise *= videos.content.std(axis=0) * np.tan(np.arccos(COSINE))
        content = np.vstack([videos.content, videos.content[:chunk_duplicate_count] + noise])
        ids = pl.Series([f"{number}-{row}" for row in range(size)])
        columns = {"rgb": content[:, : synthetic.RGB_DIM], "audio": content[:, synthetic.RGB_DIM :]}
        table = pl.DataFrame({"id": pl.concat([ids, ids[:chunk_duplicate_count] + "-copy"]), **columns})
        table.write_parquet(directory / "items" / f"{number:05d}.parquet", compression="uncompressed")
        rows, concepts = videos.noisy.T
        pairs = pl.DataFrame({"id": ids.gather(rows), "concept": [f"c{index}" for index in concepts]})
        labels += [pairs, pairs.filter(rows < chunk_duplicate_count).with_columns(pl.col("id") + "-copy")]
        duplicate_count += chunk_duplicate_count
    pl.concat(labels).write_csv(directory / "labels.csv")
    (directory / "concepts.txt").write_text("".join(f"c{index}\n" for index in range(synthetic.CONCEPT_COUNT)))
    (directory / "job.yaml").write_text("table: items/*.parquet\nconcepts: concepts.txt\nlabels: labels.csv\n")
    return directory / "job.yaml", duplicate_count


def run_benchmark(directory, size):
    job, duplicate_count = write_job(directory, int(100_000 * size))
    run_webly("run", job, "--until", "features")
    grouping_seconds = run_webly("run", job, "--until", "duplicates").seconds
    training_seconds = run_webly("run", job, "--until", "train").seconds
    run_webly("export", job, "duplicates", directory / "groups.parquet")
    joined = pl.read_parquet(directory / "groups.parquet").filter(pl.col("id") != pl.col("group"))
    correct_count = len(joined.filter(pl.col("id") == pl.col("group") + "-copy"))
    result = {
        "ratio": training_seconds / grouping_seconds,
        "seconds": grouping_seconds,
        "train_seconds": training_seconds,
    }
    return result | {"recall": correct_count / duplicate_count, "wrongly_grouped": len(joined) - correct_count}
