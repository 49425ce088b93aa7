"""Feature extraction from videos. Each video is decoded once for all the modalities that lack it."""

import contextlib
import dataclasses
import functools
import itertools
import math
import os
import sys
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from pipeline.config.settings import Job
from pipeline.data.catalog.sharded_artifact import (
    ShardedArtifact,
    ShardWriteResult,
    commit_shards,
    group_tasks_by_shard,
)
from pipeline.encoders.spec import EncoderSpec, compute_encoder_key
from pipeline.features.extraction import fragments, tables
from pipeline.features.extraction.actors import DecodeActor, EncodeActor
from pipeline.features.extraction.calibration import prepare_encoder
from pipeline.features.extraction.operators import Extractor
from pipeline.features.extraction.shards import list_chunk_videos, write_shard
from pipeline.runtime.capacity import Capacity
from pipeline.runtime.datasets import ActorPool
from pipeline.stages.features.attempts import AttemptCounter, count_pending_rows
from pipeline.stages.stage import Context
from pipeline.storage import files
from pipeline.storage.output import Writer

_CALIBRATION_CANDIDATE_COUNT = 24  # videos, of which the first few readable ones calibrate an encoder
_MIN_CALIBRATION_VIDEOS = 4  # a calibration from fewer is repeated once there are this many new videos
_ENCODER_MEMORY_BYTES = 3e9  # of a process that holds every network
_MIN_CHUNKS_PER_DECODER = 16  # so that the decoders finish together
# An autoscaling cluster gets a further CPU or GPU only for this many videos.
_MIN_VIDEOS_PER_CPU = 100
_MIN_VIDEOS_PER_GPU = 1000
# Up to this many videos, the parallelism of Ray's actors does not make up for their startup time.
MAX_IN_PROCESS_VIDEOS = 128 if (os.cpu_count() or 1) <= 4 else 48

type Modalities = dict[str, ShardedArtifact]


def compute_keys(context: Context) -> dict[str, str]:
    checksum = context.output.checksum
    return {name: compute_encoder_key(checksum, name, settings) for name, settings in context.job.features.items()}


def plan_encoder_spec(modality: ShardedArtifact, model_spec: dict[str, Any] | None) -> None:
    """If the manifest has no encoder spec, copy `model_spec` into it, or else mark the modality as stale."""
    if "sampling" in modality.artifact.metadata:
        return
    if model_spec:
        modality.artifact.update_metadata(**model_spec)
    elif not modality.stats.reason:
        modality.stats.reason = "its manifest has to be rebuilt"


def _needs_new_spec(context: Context, name: str, modality: ShardedArtifact) -> bool:
    metadata = modality.artifact.metadata
    if "sampling" not in metadata:
        return True
    has_better_sample = metadata["calibration"]["videos"] < _MIN_CALIBRATION_VIDEOS <= modality.stats.computed_count
    should_recalibrate = has_better_sample and context.job.features[name].precision == "auto"
    return bool(modality.tasks) and (should_recalibrate or context.policy.is_forced(modality.stage))


def _count_new_videos(features: Modalities) -> int:
    return max((modality.stats.computed_count for modality in features.values()), default=0)


def _store_encoder_specs(context: Context, features: Modalities, writer: Writer) -> None:
    """Load and calibrate each encoder that needs a new spec, and commit that spec to its manifest."""
    job = context.job
    items = []
    for name, modality in features.items():
        if _needs_new_spec(context, name, modality):
            settings = job.features[name]
            if "sampling" in modality.artifact.metadata:  # keep the recorded revision of the weights
                settings = EncoderSpec.from_metadata(settings, modality.artifact.metadata).settings
            paths = context.catalog.get_all_rows().filter("live", "present")["path"].head(_CALIBRATION_CANDIDATE_COUNT)
            items.append((name, settings, [files.join(context.catalog.root, path) for path in paths]))
    prepare = functools.partial(prepare_encoder, job.decoder, job.decode_timeout)
    specs = context.executor.map_on_device(prepare, items, _count_new_videos(features) <= MAX_IN_PROCESS_VIDEOS)
    with context.timings.track_task("loading encoders", len(items), "encoders") as advance:
        for name, metadata in specs:
            artifact = features[name].artifact
            if not context.policy.is_forced(features[name].stage):  # a recalibration keeps the stored sampling
                metadata["sampling"] = artifact.metadata.get("sampling", metadata["sampling"])
            artifact.update_metadata(**metadata)
            writer.commit_artifact(artifact)
            advance(1)


def size_pools(cluster: Capacity, video_count: int) -> tuple[ActorPool, ActorPool, int]:
    """Return the decoder and encoder pools, both still without arguments, and each encoder's thread count.

    They start at the cluster's current size, and grow only if there are minutes of work. On CPUs each core gets a
    decoder and an encoder, each reserving part of it, so the cores stay busy whichever step is slower.
    """
    max_cpus = cluster.limit_cpus(video_count / _MIN_VIDEOS_PER_CPU)

    def limit_sizes(initial_size: int, max_size: int, min_videos_per_actor: int = 4) -> tuple[int, int]:
        limit = math.ceil(video_count / min_videos_per_actor)
        return max(min(initial_size, limit), 1), max(min(max_size, limit), 1)

    decoders = ActorPool(DecodeActor, (), *limit_sizes(cluster.cpus, max_cpus), 1 if cluster.gpus else 0.4)
    if cluster.gpus:
        # Two per GPU: one computes while the other writes. They reserve no CPU, so decoders cannot starve them.
        sizes = limit_sizes(2 * cluster.gpus, 2 * cluster.limit_gpus(video_count / _MIN_VIDEOS_PER_GPU), 32)
        return decoders, ActorPool(EncodeActor, (), *sizes, cpus_per_actor=0, gpus_per_actor=0.5, batch_size=16), 1
    thread_count = min(math.ceil(_ENCODER_MEMORY_BYTES / max(cluster.memory_per_cpu, 1e8)), cluster.node_cpus)
    sizes = limit_sizes(cluster.cpus // thread_count, max_cpus // thread_count)
    thread_count = max(thread_count, min(max_cpus // sizes[1], cluster.node_cpus))
    return decoders, ActorPool(EncodeActor, (), *sizes, cpus_per_actor=0.5 * thread_count), thread_count


def _load_encoder_specs(job: Job, features: Modalities) -> dict[str, EncoderSpec]:
    """Return the spec of each modality that has tasks."""
    specs = {}
    for name, modality in features.items():
        if modality.tasks:
            specs[name] = EncoderSpec.from_metadata(job.features[name], modality.artifact.metadata)
            # A single added video is encoded in float32 in less time than quantization takes.
            if modality.stats.computed_count == 1 and modality.stats.reused_count and not specs[name].sampling.every:
                specs[name] = dataclasses.replace(specs[name], calibration=None)
    return specs


def _create_chunks(context: Context, features: Modalities, max_chunk_size: int) -> list[pa.Table]:
    return [
        chunk
        for shard, tasks in group_tasks_by_shard(features).items()
        for chunk in tables.create_chunks(tasks, context.catalog.artifact.get_location(shard), max_chunk_size)
    ]


def _extract_in_process(
    context: Context, features: Modalities, advance: Callable[[int], None]
) -> Iterator[ShardWriteResult]:
    from pipeline.runtime.device import limit_torch_resources

    job = context.job
    specs = _load_encoder_specs(job, features)
    feature_dims = {name: spec.feature_dim for name, spec in specs.items()}
    chunks = [table.to_pylist()[0] for table in _create_chunks(context, features, max_chunk_size=sys.maxsize)]
    with (
        limit_torch_resources(job.resources),
        contextlib.closing(Extractor(specs, job.decoder, job.decode_timeout)) as extract,
    ):
        encoded_videos = extract(video for chunk in chunks for video in list_chunk_videos(chunk, context.catalog.root))
        for chunk in chunks:
            shard_videos = []
            for video in itertools.islice(encoded_videos, chunk["shard"]["video_count"]):
                shard_videos.append(video)
                advance(1)
            yield from write_shard(chunk["shard"], shard_videos, feature_dims)


def _extract_on_ray(
    context: Context, features: Modalities, advance: Callable[[int], None]
) -> Iterator[ShardWriteResult]:
    job = context.job
    specs = _load_encoder_specs(job, features)
    fragment_directory = context.output.get_path(fragments.DIRECTORY)

    def count_pending_videos() -> int:
        return max(map(count_pending_rows, features.values()))

    def extract_pending() -> Iterator[ShardWriteResult]:
        video_count = count_pending_videos()
        decoders, encoders, thread_count = size_pools(context.executor.acquire_capacity(use_gpu=True), video_count)
        pools = [
            dataclasses.replace(decoders, arguments=(specs, job.decoder, job.decode_timeout, context.catalog.root)),
            dataclasses.replace(encoders, arguments=(specs, thread_count, fragment_directory, uuid.uuid4().hex)),
        ]
        chunks = _create_chunks(context, features, max(video_count // (_MIN_CHUNKS_PER_DECODER * decoders.max_size), 2))
        for batch in context.executor.map_with_actors(chunks, pools):
            encoded_count, results = tables.convert_table_to_progress(batch)
            advance(encoded_count)
            yield from results

    yield from context.executor.retry_on_worker_loss(extract_pending, count_pending_videos)


def _extract_shards(
    context: Context, features: Modalities, advance: Callable[[int], None]
) -> Iterator[ShardWriteResult]:
    in_process = context.executor.should_run_in_process(_count_new_videos(features) <= MAX_IN_PROCESS_VIDEOS)
    attempt_counter = AttemptCounter(features, context.job.max_failure_rate)
    for result in (_extract_in_process if in_process else _extract_on_ray)(context, features, advance):
        yield result
        attempt_counter.check_early_stop()
    fragments.delete_fragments(context.output.get_path(fragments.DIRECTORY))  # left by killed runs and lost workers


def compute_features(context: Context, features: Modalities, writer: Writer) -> None:
    _store_encoder_specs(context, features, writer)
    if group_tasks_by_shard(features):
        with context.timings.track_task("features", _count_new_videos(features)) as advance:
            commit_shards(features.values(), _extract_shards(context, features, advance), writer)
    for modality in features.values():
        if modality.totals.ok_count:
            modality.stats.precision = "+".join(modality.artifact.metadata.get("precisions", ["unknown"]))
