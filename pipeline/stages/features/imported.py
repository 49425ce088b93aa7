"""Precomputed features, copied from the source's files into aligned shards."""

import functools
import itertools

import numpy as np

from pipeline.data.catalog.rows import read_rows
from pipeline.data.catalog.samples import create_sample_rows
from pipeline.data.catalog.sharded_artifact import (
    ShardedArtifact,
    ShardTask,
    ShardWriteResult,
    commit_shards,
    create_vector_rows,
    group_tasks_by_shard,
)
from pipeline.errors import InputError, WeblyError, format_suggestion
from pipeline.models.timeline import Samples
from pipeline.readers.features.feature_source import (
    MAX_IN_PROCESS_BYTES,
    SHARDS_PER_TASK,
    FeatureSource,
    allocate_features,
    map_overlapped,
)
from pipeline.readers.source import STAT_COLUMNS, check_modality_name
from pipeline.stages.stage import Context
from pipeline.storage import files
from pipeline.storage.hashing import hash_to_key
from pipeline.storage.output import Writer
from pipeline.training.settings import TEXT

VERSION = 1


def compute_keys(context: Context) -> dict[str, str]:
    feature_dims = context.catalog.feature_dims
    for name in context.job.dropped:
        if name != TEXT and name not in feature_dims:
            raise InputError(f"features: the source has no modality '{name}'.{format_suggestion(name, feature_dims)}")
    modalities = [name for name in feature_dims if name not in context.job.dropped]
    if not modalities:
        raise InputError("features: every modality is off, which leaves nothing to classify.")
    for name in modalities:
        check_modality_name(name)
    return {name: hash_to_key(VERSION, "imported", feature_dims[name]) for name in modalities}


def _gather_samples(parts: list[tuple[np.ndarray, Samples]], rows: np.ndarray, feature_dim: int) -> Samples:
    """Return the samples of `rows`, from `parts` of (rows, samples). A row that is in no part gets no samples."""
    part_rows = np.concatenate([indices for indices, _ in parts])
    positions = np.full(max(part_rows.max(), rows.max()) + 1, len(part_rows))
    positions[part_rows] = np.arange(len(part_rows))
    all_samples = Samples.concatenate_videos([*(samples for _, samples in parts), Samples.create_empty(1, feature_dim)])
    return all_samples[positions[rows]]


def _import_shard(
    source: FeatureSource, root: str, feature_dims: dict[str, int], tasks: dict[str, ShardTask]
) -> list[ShardWriteResult]:
    """Write one shard of each modality in `tasks`."""
    catalog_rows = read_rows(next(iter(tasks.values())).catalog_source).with_row_index("row")
    requested = np.unique(np.concatenate([task.row_indices for task in tasks.values()]))
    vectors = allocate_features(len(requested), {name: feature_dims[name] for name in tasks})
    sample_parts: dict[str, list[tuple[np.ndarray, Samples]]] = {name: [] for name in tasks}
    for (path, *stat), rows in catalog_rows[requested].filter("present").group_by(STAT_COLUMNS):
        location = files.join(root, str(path))
        if files.stat(location) != tuple(stat):
            raise WeblyError(f"{location} changed during the run. Run the job again.")
        request = (location, rows["offset"].to_numpy(), vectors, requested.searchsorted(rows["row"].to_numpy()))
        source.read_features(*request)
        for name, samples in source.read_and_pool_samples(*request).items():
            sample_parts[name].append((rows["row"].to_numpy(), samples))
    results = []
    for name, task in tasks.items():
        indices = task.row_indices
        means = vectors[name] if len(indices) == len(requested) else vectors[name][requested.searchsorted(indices)]
        timed = _gather_samples(sample_parts[name], indices, feature_dims[name]) if sample_parts[name] else None
        results.append(task.write(create_sample_rows(name, timed, means) if timed else create_vector_rows(name, means)))
    return results


def compute_features(context: Context, features: dict[str, ShardedArtifact], writer: Writer) -> None:
    catalog = context.catalog
    source = context.job.source
    assert isinstance(source, FeatureSource)
    if shard_tasks := list(group_tasks_by_shard(features).values()):
        import_shard = functools.partial(_import_shard, source, catalog.root, catalog.feature_dims)
        video_counts = {name: modality.stats.computed_count for name, modality in features.items()}
        use_ray = (
            sum(4 * catalog.feature_dims[name] * count for name, count in video_counts.items()) > MAX_IN_PROCESS_BYTES
        )
        with context.timings.track_task("features", max(video_counts.values())) as advance:
            batches = list(itertools.batched(shard_tasks, SHARDS_PER_TASK if use_ray else 1, strict=False))
            batch_results = context.executor.map_items(
                functools.partial(map_overlapped, import_shard), batches, use_ray
            )
            results = (result for batch in batch_results for shard_results in batch for result in shard_results)
            commit_shards(features.values(), results, writer, advance)
    for modality in features.values():
        modality.stats.precision = "float32"
