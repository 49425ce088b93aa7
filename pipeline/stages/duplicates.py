"""The duplicates stage: groups exact and near duplicates by their content features.

It stores two artifacts. The groups among the training videos have a separate key, so that a model's key is known, and
does not change, when only test videos change.
"""

import functools
from dataclasses import dataclass

import numpy as np
import polars as pl

from pipeline.data.catalog.cache_policy import StageStats
from pipeline.data.catalog.duplicates import NO_GROUPS, Duplicates
from pipeline.data.catalog.rows import get_shard_name, split_by_shard
from pipeline.data.dedup.grouping import find_group_leaders
from pipeline.data.dedup.signature_cache import SignatureCache, SignaturesEntry
from pipeline.data.dedup.signatures import Signatures, SimHasher, fit_hashers
from pipeline.data.feature_store import growth
from pipeline.data.feature_store.store import FeatureShard, FeatureStore, Split, read_shard_group
from pipeline.errors import format_count, format_truncated_list
from pipeline.stages.stage import Context, StagePlan
from pipeline.storage.artifact import Artifact, ManifestEntry, read_frame, write_frame
from pipeline.storage.hashing import hash_to_key, hash_to_uniform
from pipeline.storage.metadata import DuplicatesMetadata
from pipeline.storage.output import Writer

VERSION = 1
_GROUPS_ENTRY = "groups"
_SAMPLE_SIZE = 2000  # videos that the hashers are fitted on
_SAMPLED_GROUP_COUNT = 8  # shard groups that those videos are drawn from
_MAX_IN_PROCESS_VALUES = 3e8  # hashing this many feature values takes about as long as starting Ray

type GroupsArtifact = Artifact[ManifestEntry, DuplicatesMetadata]
type DuplicatesPlan = StagePlan[Duplicates, _Artifacts]


@dataclass(frozen=True)
class _Artifacts:
    """An artifact of groups is None while its key is unknown."""

    training_groups: GroupsArtifact | None
    all_groups: GroupsArtifact | None
    cache: SignatureCache | None  # None for a small corpus


def _open_artifacts(context: Context) -> _Artifacts:
    content = context.feature_store.content

    def open_groups(split: Split, *settings: object) -> GroupsArtifact | None:
        if not (identity := content.get_identity(split)):
            return None
        return context.output.open_artifact(f"duplicates/{hash_to_key(VERSION, identity, *settings)}", ManifestEntry)

    cache = None
    if growth.should_keep_state(context.catalog):
        key = hash_to_key(VERSION, "signatures", {name: modality.key for name, modality in content.features.items()})
        cache = SignatureCache(context.output.open_artifact(f"duplicates/{key}", SignaturesEntry))
    return _Artifacts(open_groups("train"), open_groups("all", context.job.holdout), cache)


def _read_groups(context: Context, artifact: GroupsArtifact | None) -> pl.DataFrame | None:
    if artifact and _GROUPS_ENTRY in artifact.entries:
        return read_frame(artifact.get_location(_GROUPS_ENTRY))
    return NO_GROUPS if context.policy.read_only else None  # an earlier release trained without deduplication


def _describe_duplicates(duplicates: Duplicates) -> list[str]:
    notes = []
    cross_split = duplicates.cross_split
    if dropped_count := len(duplicates.dropped):
        notes.append(
            f"{format_count(dropped_count, 'training video[s] [is a duplicate|are duplicates] of [another|others]')}, "
            "and each group counts once. `webly export JOB duplicates FILE` lists them."
        )
    if moved_count := len(duplicates.moved):
        notes.append(
            format_count(moved_count, "held-out video[s] repeat[s|] a training video, and [is|are] not evaluated.")
        )
    elif len(cross_split):
        notes.append(
            f"{format_count(cross_split['group'].n_unique(), 'group[s] of duplicates cross[es|]')} the split: "
            f"{format_count(len(cross_split), 'test video[s] [is a duplicate|are duplicates]')} of training "
            f"videos ({format_truncated_list(cross_split['id'])}), and left out of the metrics. "
            "`webly export JOB duplicates FILE` lists them."
        )
    return notes


def _build_plan(context: Context, artifacts: _Artifacts, reason: str) -> DuplicatesPlan:
    is_holdout = context.job.holdout > 0
    if artifacts.all_groups:
        is_holdout = artifacts.all_groups.metadata.get("holdout", is_holdout)
    training_groups = _read_groups(context, artifacts.training_groups)
    all_groups = _read_groups(context, artifacts.all_groups)
    duplicates = Duplicates(context.catalog, training_groups, all_groups, is_holdout, bool(context.annotation_key))
    required = (artifacts.training_groups, artifacts.all_groups, artifacts.cache.artifact if artifacts.cache else None)
    stats = {"duplicates": StageStats.for_single_result(reason)}
    notes = _describe_duplicates(duplicates)
    return StagePlan(duplicates, [artifact for artifact in required if artifact], stats, notes, work=artifacts)


def _is_forced(context: Context) -> bool:
    return any(stage == "duplicates" or stage.startswith("features") for stage in context.policy.forced_stages)


def plan_stage(context: Context) -> DuplicatesPlan:
    artifacts = _open_artifacts(context)
    training_groups = artifacts.training_groups
    has_older_hashers = training_groups and training_groups.metadata.get("has_older_rulers")
    reason = ""
    if _is_forced(context) or (has_older_hashers and context.policy.is_forced("train")):
        reason = "forced"
    elif not all(groups and _GROUPS_ENTRY in groups.entries for groups in (training_groups, artifacts.all_groups)):
        reason = "these videos have not been searched for duplicates"
    return _build_plan(context, artifacts, reason)


def _sample_features(store: FeatureStore, split: Split) -> dict[str, np.ndarray]:
    """Return the features of a deterministic random sample of `split`, from evenly spaced shard groups."""
    groups = store.group_shards(split)
    priorities = []
    samples = []
    for index in np.unique(np.linspace(0, len(groups) - 1, _SAMPLED_GROUP_COUNT).astype(int)):
        rows, features = read_shard_group(groups[index])
        priority = hash_to_uniform(rows["id_hash"].to_numpy(), "duplicates")
        selected = np.argsort(priority)[:_SAMPLE_SIZE]
        priorities.append(priority[selected])
        samples.append({name: vectors[selected] for name, vectors in features.items()})
    selected = np.argsort(np.concatenate(priorities))[:_SAMPLE_SIZE]
    return {name: np.concatenate([sample[name] for sample in samples])[selected] for name in store.features}


def _select_hashers(context: Context, cache: SignatureCache | None) -> tuple[dict[str, SimHasher], bool]:
    """Return the hashers, and whether they were fitted on fewer training videos than there are now."""
    catalog = context.catalog
    store = context.feature_store.content
    features = list(store.features.values())
    must_refit = _is_forced(context) or context.policy.is_forced("train")
    if cache and not must_refit and (hashers := cache.load_hashers()):
        metadata = cache.artifact.metadata
        is_intact = growth.find_added_shards(catalog, features, metadata["inputs"]) is not None
        if is_intact and not growth.has_outgrown(catalog, metadata["video_count"]):
            return hashers, growth.count_training_videos(catalog) > metadata["video_count"]
    hashers = fit_hashers(_sample_features(store, "train" if store.list_shards("train") else "all"))
    if cache:
        inputs = growth.compute_prefix_keys(catalog, features)[-1]
        cache.replace_hashers(hashers, inputs=inputs, video_count=growth.count_training_videos(catalog))
    return hashers, False


def _compute_signatures(hashers: dict[str, SimHasher], shards: list[FeatureShard]) -> pl.DataFrame:
    rows, features = read_shard_group(shards)
    return Signatures.from_features(features, hashers).to_frame().with_columns(rows["place"])


def _collect_signatures(
    context: Context, hashers: dict[str, SimHasher], cache: SignatureCache | None
) -> tuple[pl.DataFrame, Signatures]:
    """Return id, test and `row` in the signatures for the videos that have features, training videos first, by id."""
    store = context.feature_store.content
    shards = context.catalog.active_shards
    input_keys = {
        shard: hash_to_key(entry.state_digest, store.get_file_names(shard)) for shard, entry in shards.items()
    }
    cached = cache.load_shards(input_keys) if cache else {}
    stale_shards = shards.keys() - cached.keys()
    video_count = sum(shards[shard].active_count for shard in stale_shards)
    use_ray = video_count * sum(store.feature_dims.values()) > _MAX_IN_PROCESS_VALUES
    frames = list(cached.values())
    with context.timings.track_task("signatures" if cached else "duplicates", video_count) as advance:
        groups = store.group_shards("all", shard_names=stale_shards)
        for frame in context.executor.map_items(functools.partial(_compute_signatures, hashers), groups, use_ray):
            frames.append(frame)
            if cache:
                for rows in split_by_shard(frame):
                    cache.save_shard(get_shard_name(rows), input_keys[get_shard_name(rows)], rows)
            advance(len(frame))
    signatures = pl.concat(frames)
    videos = signatures.select("place").with_row_index("row")
    videos = videos.join(context.catalog.get_all_rows().select("place", "id", "test"), on="place")
    return videos.sort("test", "id"), Signatures.from_frame(signatures, list(hashers))


def _find_groups(videos: pl.DataFrame, signatures: Signatures, hashers: dict[str, SimHasher]) -> pl.DataFrame:
    """Return id, group and test of each video that has a duplicate in `videos`."""
    leaders = find_group_leaders(signatures, hashers, videos["row"].to_numpy())
    groups = videos.select("id", group=videos["id"].gather(leaders), test="test")
    return groups.filter(np.bincount(leaders)[leaders] > 1).sort("group", "id")


def _is_holdout_split(context: Context) -> bool:
    """Return whether `holdout` made the split. A split in the user's files takes precedence over it."""
    rows = context.catalog.get_all_rows().filter("live")
    is_held_out = hash_to_uniform(rows["group"].to_numpy(), "holdout") < context.job.holdout
    return context.job.holdout > 0 and np.array_equal(is_held_out, rows["test"].to_numpy())


def _store_groups(artifact: GroupsArtifact, groups: pl.DataFrame, metadata: DuplicatesMetadata) -> None:
    artifact.put_entry(_GROUPS_ENTRY, write_frame(artifact.directory, _GROUPS_ENTRY, groups))
    artifact.update_metadata(**metadata)


def execute_stage(context: Context, plan: DuplicatesPlan, writer: Writer) -> DuplicatesPlan:
    if not plan.is_stale:
        return plan
    artifacts = plan.work
    assert artifacts and artifacts.training_groups and artifacts.all_groups
    hashers, has_older_hashers = _select_hashers(context, artifacts.cache)
    videos, signatures = _collect_signatures(context, hashers, artifacts.cache)
    training_groups = _find_groups(videos.filter(~pl.col("test")), signatures, hashers)
    all_groups = _find_groups(videos, signatures, hashers) if videos["test"].any() else training_groups
    # Stored training groups are kept, because a sample of compacted shards could decide a borderline pair differently.
    if _GROUPS_ENTRY not in artifacts.training_groups.entries or context.policy.forced_stages:
        _store_groups(artifacts.training_groups, training_groups, {"has_older_rulers": has_older_hashers})
    _store_groups(artifacts.all_groups, all_groups, {"holdout": _is_holdout_split(context)})
    return _build_plan(context, artifacts, plan.stats["duplicates"].reason)
