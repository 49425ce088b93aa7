"""Detects whether a corpus has only gained training videos since a fit, which permits an incremental update."""

from collections.abc import Sequence

from pipeline.data.catalog.catalog import Catalog
from pipeline.data.catalog.sharded_artifact import ShardedArtifact
from pipeline.storage.hashing import hash_to_key, sum_digests

MIN_VIDEO_COUNT = 50_000  # a smaller corpus is refitted in seconds, so no state is kept for it
MAX_GROWTH = 0.1  # of the training videos, since the last full fit


def should_keep_state(catalog: Catalog) -> bool:
    return catalog.count_videos() >= MIN_VIDEO_COUNT


def count_training_videos(catalog: Catalog) -> int:
    return catalog.count_videos() - catalog.totals.test_count


def has_outgrown(catalog: Catalog, fitted_video_count: int) -> bool:
    return count_training_videos(catalog) > (1 + MAX_GROWTH) * fitted_video_count


def compute_prefix_keys(catalog: Catalog, artifacts: Sequence[ShardedArtifact]) -> list[str]:
    """Return, for each active shard, a hash of the training videos and their rows in `artifacts` up to that shard."""
    sums = [0] * (1 + len(artifacts))
    keys = []
    for shard, entry in catalog.active_shards.items():
        digests = [entry.train_digest, *(artifact.get_entry(shard).train_digest for artifact in artifacts)]
        sums = list(map(sum_digests, zip(sums, digests, strict=True)))
        keys.append(hash_to_key(sums))
    return keys


def find_added_shards(
    catalog: Catalog, artifacts: Sequence[ShardedArtifact], earlier_key: str | None
) -> list[str] | None:
    """Return the shards that follow the prefix with `earlier_key`, or None if a video of that prefix has changed.

    New videos always get new shards, and digests add up, so compaction does not hide a prefix.
    """
    keys = compute_prefix_keys(catalog, artifacts)
    return list(catalog.active_shards)[keys.index(earlier_key) + 1 :] if earlier_key in keys else None
