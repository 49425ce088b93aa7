"""Moment search over a million generated segments of SigLIP 2's dimension: the index against the exact scan."""

import statistics

import numpy as np
import polars as pl

import pipeline
from benchmarks.timing import run_webly, time_call

_FEATURE_DIM = 768
_CONCEPT_COUNT = 50
_SEGMENTS_PER_VIDEO = 50
_VIDEOS_PER_FILE = 500


def _write_job(directory, video_count):
    """Write videos of 250 s in segments of 5 s. One segment has the title's concept, at a random signal strength."""
    generator = np.random.default_rng(0)
    prototypes = generator.standard_normal((_CONCEPT_COUNT, _FEATURE_DIM), np.float32)
    (directory / "segments").mkdir()
    for first in range(0, video_count, _VIDEOS_PER_FILE):
        indices = np.arange(first, min(first + _VIDEOS_PER_FILE, video_count))
        x = generator.standard_normal((len(indices), _SEGMENTS_PER_VIDEO, _FEATURE_DIM), np.float32)
        signal = generator.uniform(0.2, 0.8, (len(indices), 1))
        positive_segments = generator.integers(_SEGMENTS_PER_VIDEO, size=len(indices))
        x[indices - first, positive_segments] += signal * prototypes[indices % _CONCEPT_COUNT]
        rows = pl.DataFrame({"id": indices.astype(str), "title": [f"topic{n % _CONCEPT_COUNT}" for n in indices]})
        rows = rows.with_columns(split=np.where(indices < 2000, "train", "test"))
        rows = rows[np.repeat(indices - first, _SEGMENTS_PER_VIDEO)]
        start = np.tile(5.0 * np.arange(_SEGMENTS_PER_VIDEO), len(indices))
        rows = rows.with_columns(start=start, end=start + 5, rgb=x.reshape(-1, _FEATURE_DIM).astype(np.float16))
        rows.write_parquet(directory / f"segments/{first}.parquet", compression="uncompressed")
    (directory / "concepts.txt").write_text("".join(f"topic{n}\n" for n in range(_CONCEPT_COUNT)))
    (directory / "job.yaml").write_text(
        "table: segments\nconcepts: concepts.txt\nindex: true\nfeatures: {text: false}\n"
    )
    return directory / "job.yaml"


def run_benchmark(directory, size):
    video_count = int(1e6 * size) // _SEGMENTS_PER_VIDEO
    job = _write_job(directory, video_count)
    run_webly("run", job)
    indexed = pipeline.searcher(job)
    exact = pipeline.searcher(job, exact=True)
    queries = [f"topic{n}" for n in range(0, _CONCEPT_COUNT, 17)]
    scan_seconds = []
    recalls = []
    for query in queries:
        expected = []
        scan_seconds.append(
            time_call(lambda query=query, expected=expected: expected.extend(exact.search(query, 20, moments=True)))
        )
        hits = indexed.search(query, 20, moments=True)
        recalls.append(
            len({(hit["id"], hit["start"]) for hit in hits} & {(hit["id"], hit["start"]) for hit in expected})
        )
    query_seconds = statistics.median(time_call(indexed.search, query, 20, True) for query in queries * 7)
    hours = video_count * _SEGMENTS_PER_VIDEO * 5 / 3600
    stored = {
        name: sum(path.stat().st_size for path in (directory / "out" / name).rglob("*.*"))
        for name in ("features", "index")
    }
    result = {
        "ratio": statistics.median(scan_seconds) / query_seconds,
        "query_ms": 1000 * query_seconds,
        "recall": np.mean(recalls) / 20,
    }
    return result | {f"{name}_mb_an_hour": count / hours / 1e6 for name, count in stored.items()}
