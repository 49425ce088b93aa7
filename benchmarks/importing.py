"""TFRecords to Parquet shards, against the `tfrecord` package's loader and pyarrow on as many cores."""

import functools
import itertools
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet

import pipeline
from benchmarks import synthetic
from benchmarks.timing import get_repeat_count, run_webly, time_on_all_cores
from pipeline.data.catalog.sharded_artifact import create_vector_rows
from pipeline.readers.features import youtube8m
from pipeline.readers.features.feature_source import SHARDS_PER_TASK, allocate_features, map_overlapped
from pipeline.runtime import connection
from pipeline.runtime.settings import Resources
from pipeline.storage.artifact import write_frame

FEATURE_DIMS = {"rgb": synthetic.RGB_DIM, "audio": synthetic.AUDIO_DIM}


def _import_with_tfrecord(directory, path):
    from tfrecord.reader import tfrecord_loader

    records = list(
        tfrecord_loader(str(path), None, {"id": "byte", "labels": "int", "mean_rgb": "float", "mean_audio": "float"})
    )
    columns = {
        "id": [bytes(record["id"]).decode() for record in records],
        "labels": [record["labels"] for record in records],
    }
    for name, width in FEATURE_DIMS.items():
        columns[name] = pa.FixedSizeListArray.from_arrays(np.concatenate([r[f"mean_{name}"] for r in records]), width)
    pyarrow.parquet.write_table(
        pa.table(columns), directory / f"{path.stem}.parquet", use_dictionary=False, compression="none"
    )


def _import_file(directory, path):
    """Scan one file as the catalog does, which verifies every checksum, and then import its features."""
    ids = youtube8m.scan_file(str(path)).ids
    rows = np.arange(len(ids))
    features = allocate_features(len(ids), FEATURE_DIMS)
    youtube8m.read_features(str(path), rows, features, rows)
    for name, vectors in features.items():
        write_frame(str(directory), name, create_vector_rows(name, vectors).with_columns(id=ids))


def _import_files(directory, paths):
    """Run one task of the features stage. Unlike the baseline, it syncs each file to disk."""
    map_overlapped(functools.partial(_import_file, directory), paths)


def _time_stages(job):
    """Return the seconds that a run spends in the catalog and features stages."""
    pipeline.run(job, until="features", quiet=True)
    times = json.loads((job.parent / "out" / "times.json").read_text())
    shutil.rmtree(job.parent / "out")
    return times["catalog"]["seconds"] + times["features"]["seconds"]


def run_benchmark(directory, size):
    video_count = int(300_000 * size)
    job = synthetic.write_job(directory, video_count, 0)
    paths = sorted((directory / "records").iterdir())
    times = {}
    tasks = list(itertools.batched(paths, SHARDS_PER_TASK, strict=False))
    for name, function, items in (("baseline", _import_with_tfrecord, paths), ("ours", _import_files, tasks)):
        durations = []
        for _ in range(get_repeat_count(size, 3)):  # the first repeat also allocates the page cache
            (directory / name).mkdir()
            durations.append(time_on_all_cores(functools.partial(function, directory / name), items, warm_up=items[:1]))
            shutil.rmtree(directory / name)
        times[name] = min(durations)
    with connection.connect_to_ray(Resources()):
        stage_seconds = min(
            _time_stages(job) for _ in range(get_repeat_count(size, 4))
        )  # the first also starts the workers
    command_seconds = run_webly("run", job, "--until", "features").seconds
    result = {"ratio": times["baseline"] / times["ours"], "videos_per_s": video_count / times["ours"]}
    result["ratio_through_ray"] = times["baseline"] / stage_seconds
    # The command also starts Ray, and reads and aligns the labels.
    return result | {
        "baseline_videos_per_s": video_count / times["baseline"],
        "command_videos_per_s": video_count / command_seconds,
    }
