"""The index stage: adds search partitions for the unindexed shards of a large corpus that has a linear model."""

import functools
from dataclasses import dataclass

import numpy as np
import polars as pl

from pipeline.data.catalog.cache_policy import StageStats
from pipeline.data.catalog.rows import gather_rows
from pipeline.data.feature_store.store import FeatureShard, FeatureStore
from pipeline.features.search.current_index import CURRENT_INDEX_FILE
from pipeline.models.normalizer import Normalizer
from pipeline.stages.stage import Context, StagePlan
from pipeline.storage import files
from pipeline.storage.artifact import MANIFEST_NAME, Artifact, ManifestEntry, attach_file, read_bytes, write_bytes
from pipeline.storage.hashing import hash_to_key
from pipeline.storage.output import Writer
from pipeline.storage.schema import stored_field

VERSION = 1
MIN_SEGMENT_COUNT = 50_000  # a smaller corpus is scanned exactly in about a second
_PART_BYTES = 6e8  # of float32 features in one partition
# A query scans the codes of at most this many feature values. A larger index is divided into inverted lists, and only
# a fraction of them is scanned: on real features, the likeliest 15% hold 97% of a concept's best videos.
_MAX_SCANNED_VALUES = 1.6e9
_MIN_SCANNED_FRACTION = 0.15
_TRAINING_SHARD_COUNT = 32
_TRAINING_SEGMENT_COUNT = 4096
_TRAINING_SEGMENT_COUNT_WITH_LISTS = 65_536
_FILE_KINDS = ("codes", "vectors", "names")  # a partition's entries are named by the kind and its first shard
_NORMALIZER_ENTRY = "normaliser"
_EMPTY_INDEX_ENTRY = "empty"  # a trained quantizer without vectors, which every partition starts from

type IndexPlan = StagePlan[None, _IndexUpdate]


@dataclass(frozen=True)
class PartEntry(ManifestEntry):
    shards: dict[str, str] = stored_field("shards", {})  # the input key of each shard in the partition


@dataclass(frozen=True)
class _IndexUpdate:
    store: FeatureStore
    artifact: Artifact[PartEntry]
    normalizer: Normalizer | None  # that of the stored partitions, if it is compatible with the model
    input_keys: dict[str, str]  # by shard
    obsolete_entries: list[str]
    stale_shards: set[str]


def _train_quantizer(normalizer: Normalizer, use_lists: bool, shards: list[FeatureShard]) -> bytes:
    from pipeline.features.search.partitions import train_quantizer

    segments_per_shard = (_TRAINING_SEGMENT_COUNT_WITH_LISTS if use_lists else _TRAINING_SEGMENT_COUNT) // len(shards)
    random = np.random.default_rng(0)
    samples = []
    for shard in shards:
        _, timeline = shard.read_timeline()
        rows = random.permutation(len(timeline.times))[:segments_per_shard]
        samples.append(normalizer({name: vectors[rows] for name, vectors in timeline.features.items()}))
    return train_quantizer(np.concatenate(samples), use_lists)


def _write_partition(
    directory: str, normalizer: Normalizer, empty_index_location: str, task: tuple[list[FeatureShard], dict[str, str]]
) -> tuple[list[str], dict[str, ManifestEntry]]:
    """Index the task's shards, given with their text files. Return the shards' names and the written files."""
    from pipeline.features.search.partitions import PartitionWriter

    shards, text_locations = task
    writer = PartitionWriter(normalizer, read_bytes(empty_index_location))
    for shard in shards:
        rows, timeline = shard.read_timeline()
        videos = rows.select("id").hstack(gather_rows(text_locations, rows["place"], ["title"]))
        writer.add_videos(videos.to_arrow(compat_level=pl.CompatLevel.oldest()), timeline)
    contents = {kind + shards[0].name: content for kind, content in writer.serialize_files().items()}
    entries = {name: write_bytes(directory, name, "bin", content) for name, content in contents.items()}
    return [shard.name for shard in shards], entries


def _compute_scanned_fraction(store: FeatureStore) -> float:
    feature_dim = sum(modality.artifact.metadata.get("width", 0) for modality in store.features.values())
    return min(max(_MAX_SCANNED_VALUES / max(store.segment_count * feature_dim, 1), _MIN_SCANNED_FRACTION), 1)


def _load_compatible_normalizer(artifact: Artifact[PartEntry], model_normalizer: Normalizer) -> Normalizer | None:
    from pipeline.features.search.partitions import is_compatible

    if not {_NORMALIZER_ENTRY, _EMPTY_INDEX_ENTRY} <= artifact.entries.keys():
        return None
    normalizer = Normalizer.from_bytes(read_bytes(artifact.get_location(_NORMALIZER_ENTRY)))
    return normalizer if is_compatible(normalizer, model_normalizer) else None


def _list_partitions(artifact: Artifact[PartEntry]) -> list[str]:
    names = artifact.entries
    return sorted({name.removeprefix(kind) for name in names for kind in _FILE_KINDS if name.startswith(kind)})


def plan_stage(context: Context) -> IndexPlan:
    job = context.job
    catalog = context.catalog
    is_enabled = context.feature_store.segment_count >= MIN_SEGMENT_COUNT if job.index is None else job.index
    is_enabled = is_enabled and not job.adapt and not job.fusion
    stored = context.model if is_enabled and context.model and context.model.exists else None
    model = stored.load() if stored else None
    if not is_enabled or (model and not model.linear_classifier):
        return StagePlan(None, (), {"index": StageStats()})

    store = context.feature_store
    store = store.select_modalities(stored.description["modalities"]) if stored else store.content
    feature_keys = [modality.key for modality in store.features.values()]
    key = hash_to_key(VERSION, feature_keys if _compute_scanned_fraction(store) == 1 else [*feature_keys, "lists"])
    artifact = context.output.open_artifact(f"index/{key}", PartEntry)
    input_keys = {
        shard: hash_to_key(entry.text_digest, store.get_file_names(shard))
        for shard, entry in catalog.active_shards.items()
    }
    normalizer = None
    must_rebuild = context.policy.is_forced("index")
    if model and not must_rebuild:
        normalizer = _load_compatible_normalizer(artifact, model.branches[0].normalizer)
        must_rebuild = normalizer is None
    obsolete_entries = list(artifact.entries) if must_rebuild else []
    stale_shards = set(input_keys)
    for partition in [] if must_rebuild else _list_partitions(artifact):
        names = [kind + partition for kind in _FILE_KINDS]
        if all(entry and entry.shards.items() <= input_keys.items() for entry in map(artifact.entries.get, names)):
            stale_shards -= artifact.entries[names[0]].shards.keys()
        else:
            obsolete_entries += names
    video_count = sum(catalog.shards[shard].active_count for shard in stale_shards)
    reason = "videos are not in the index" if stale_shards else ""
    stats = StageStats(video_count, catalog.count_videos() - video_count, reason=reason)
    update = _IndexUpdate(store, artifact, normalizer, input_keys, obsolete_entries, stale_shards)
    return StagePlan(None, [artifact], {"index": stats}, work=update)


def _initialize_index(context: Context, update: _IndexUpdate, normalizer: Normalizer, use_ray: bool) -> None:
    """Store the normalizer, and an empty index whose quantizer is trained on evenly spaced shards."""
    artifact = update.artifact
    shards = update.store.list_shards("all")
    train = functools.partial(_train_quantizer, normalizer, _compute_scanned_fraction(update.store) < 1)
    [empty_index] = context.executor.map_items(train, [shards[:: 1 + len(shards) // _TRAINING_SHARD_COUNT]], use_ray)
    contents = [(_NORMALIZER_ENTRY, "json", normalizer.to_bytes()), (_EMPTY_INDEX_ENTRY, "bin", empty_index)]
    for name, suffix, content in contents:
        artifact.put_entry(name, attach_file(PartEntry(), write_bytes(artifact.directory, name, suffix, content)))


def _add_partitions(context: Context, update: _IndexUpdate, normalizer: Normalizer, writer: Writer) -> None:
    catalog = context.catalog
    artifact = update.artifact
    groups = update.store.group_shards("all", _PART_BYTES, update.stale_shards)
    use_ray = sum(shard.segment_count for group in groups for shard in group) >= MIN_SEGMENT_COUNT
    if _EMPTY_INDEX_ENTRY not in artifact.entries:
        _initialize_index(context, update, normalizer, use_ray)
    tasks = [(group, {shard.name: catalog.texts.get_location(shard.name) for shard in group}) for group in groups]
    write = functools.partial(
        _write_partition, artifact.directory, normalizer, artifact.get_location(_EMPTY_INDEX_ENTRY)
    )
    video_count = sum(catalog.shards[shard].active_count for shard in update.stale_shards)
    with context.timings.track_task("index", video_count) as advance:
        for shards, written_files in context.executor.map_items(write, tasks, use_ray):
            entry = PartEntry(shards={shard: update.input_keys[shard] for shard in shards})
            for name, written in written_files.items():
                artifact.put_entry(name, attach_file(entry, written))
            writer.commit_artifact(artifact, is_throttled=True)
            advance(sum(catalog.shards[shard].active_count for shard in shards))


def execute_stage(context: Context, plan: IndexPlan, writer: Writer) -> IndexPlan:
    update = plan.work
    if update is None or context.model is None:
        return plan
    artifact = update.artifact
    artifact.drop_entries(update.obsolete_entries)
    if update.stale_shards:
        _add_partitions(context, update, update.normalizer or context.model.load().branches[0].normalizer, writer)
    writer.commit_artifact(artifact)
    current = {
        "folder": f"index/{files.get_name(artifact.directory)}",
        "normaliser": artifact.entries[_NORMALIZER_ENTRY].file_name,
        "segments": [
            {kind: artifact.entries[kind + partition].file_name for kind in _FILE_KINDS}
            for partition in _list_partitions(artifact)
        ],
        "scanned_share": _compute_scanned_fraction(update.store),
        "features": [modality.key for modality in update.store.features.values()],
        "weights": context.model.description["weights"],
        "catalog": files.compute_checksum(context.output.get_path("catalog", MANIFEST_NAME)),
    }
    if files.read_json(context.output.get_path(CURRENT_INDEX_FILE)) != current:
        files.write_json(context.output.get_path(CURRENT_INDEX_FILE), current)
    return plan
