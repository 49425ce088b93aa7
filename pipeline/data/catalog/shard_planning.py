"""Determines which rows of a sharded artifact have to be computed."""

import dataclasses
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import polars as pl

from pipeline.data.catalog.cache_policy import CachePolicy
from pipeline.data.catalog.catalog import Catalog
from pipeline.data.catalog.sharded_artifact import (
    FAILED,
    RETRY,
    STATE_COLUMNS,
    ShardedArtifact,
    ShardEntry,
    ShardTask,
    summarize_shard,
)
from pipeline.storage.artifact import IO_THREAD_COUNT, read_columns
from pipeline.storage.hashing import hash_to_key
from pipeline.storage.output import Output

_SHARD_BATCH_SIZE = 64


@dataclass(frozen=True)
class ShardInputs:
    """What a sharded artifact's rows are computed from."""

    identify_shard: Callable[[str], object]  # represents all inputs of a shard, and reads no file
    hash_rows: Callable[[str], np.ndarray]  # one hash per row; called only for a stale shard
    revision: int = 1  # of the stage; incrementing it recomputes every row


def get_content_inputs(catalog: Catalog) -> ShardInputs:
    """Return the inputs of an artifact that depends only on the videos' content."""
    return ShardInputs(
        lambda shard: catalog.shards[shard].state_digest,
        lambda shard: catalog.get_shard_rows(shard)["input"].to_numpy(),
    )


class _ShardPlanner:
    def __init__(self, sharded: ShardedArtifact, inputs: ShardInputs, policy: CachePolicy) -> None:
        self._sharded = sharded
        self._artifact = sharded.artifact
        self._inputs = inputs
        self._policy = policy
        self._is_forced = policy.is_forced(sharded.stage)
        self._retried_statuses = ([] if policy.read_only else [RETRY]) + ([FAILED] if policy.retry_failed else [])

    def is_outdated(self, shard: str) -> bool:
        entry = self._artifact.entries.get(shard)
        return entry is not None and self._policy.is_outdated(entry.revision, self._inputs.revision)

    def is_stale(self, shard: str) -> bool:
        entry = self._sharded.get_entry(shard)
        if self._is_forced or self.is_outdated(shard):
            return True
        if (entry.retry_count and not self._policy.read_only) or (entry.failed_count and self._policy.retry_failed):
            return True
        return entry.input_key != hash_to_key(self._inputs.identify_shard(shard))

    def read_state(self, shard: str) -> pl.DataFrame | None:
        """Return the stored STATE_COLUMNS of `shard`, or None if none of its rows can be reused."""
        catalog_rows = self._sharded.catalog.get_shard_rows(shard)  # cached here, since this runs in a thread pool
        if shard not in self._artifact.entries or self.is_outdated(shard):
            return None
        state = read_columns(self._artifact.get_location(shard), STATE_COLUMNS)
        return state if len(state) == len(catalog_rows) else None

    def plan_shard(self, shard: str, state: pl.DataFrame | None) -> None:
        """Add a task for the stale rows of `shard`. If it has none, update its entry in memory."""
        sharded = self._sharded
        catalog_rows = sharded.catalog.get_shard_rows(shard)
        input_hashes = self._inputs.hash_rows(shard)
        input_key = hash_to_key(self._inputs.identify_shard(shard))
        is_stale = catalog_rows["live"].to_numpy().copy()
        if state is not None:
            is_retried = (state["status"].is_in(self._retried_statuses) | self._is_forced) & catalog_rows["present"]
            is_stale &= (state["input"].to_numpy() != input_hashes) | is_retried.to_numpy()
            is_failed = state["status"].is_in([FAILED, RETRY]) & catalog_rows["live"]
            sharded.stats.failed_count += int(is_failed.filter(~is_stale).sum())
            if not is_stale.any():
                entry = sharded.get_entry(shard)
                if not entry.input_key and not entry.ok_count:
                    state = sharded.read_shard(shard)  # the manifest was lost, so the samples are counted again
                entry = dataclasses.replace(entry, input_key=input_key)
                self._artifact.put_entry(shard, summarize_shard(entry, state, catalog_rows))
                return
        sharded.tasks[shard] = ShardTask(
            self._artifact.directory,
            shard,
            catalog_source=sharded.catalog.get_row_source(shard),
            previous_location=None if state is None else self._artifact.get_location(shard),
            row_indices=np.flatnonzero(is_stale),
            input_hashes=input_hashes[is_stale],
            entry=ShardEntry(input_key=input_key, revision=self._inputs.revision),
        )

    def get_stale_reason(self) -> str:
        if self._is_forced:
            return "forced"
        if self._artifact.corrupt_names:
            return "a stored shard is missing or corrupt"
        if not self._artifact.entries:
            return "nothing is stored for these settings"
        if any(map(self.is_outdated, self._sharded.tasks)):
            return "it was computed by an earlier release"
        return "videos are new, changed or to be retried"


def plan_rows(
    output: Output, catalog: Catalog, stage: str, key: str, inputs: ShardInputs, policy: CachePolicy
) -> ShardedArtifact:
    """Return the artifact of `stage` under `key`, with its tasks and their stats. Nothing is written."""
    sharded = ShardedArtifact(catalog, stage, key, output.open_artifact(f"{stage.replace('.', '/')}/{key}", ShardEntry))
    planner = _ShardPlanner(sharded, inputs, policy)
    stale_shards = list(filter(planner.is_stale, catalog.active_shards))
    with ThreadPoolExecutor(IO_THREAD_COUNT) as pool:
        for shards in itertools.batched(stale_shards, _SHARD_BATCH_SIZE, strict=False):
            for shard, state in zip(shards, pool.map(planner.read_state, shards), strict=True):
                planner.plan_shard(shard, state)
    stats = sharded.stats
    stats.computed_count = sum(len(task.row_indices) for task in sharded.tasks.values())
    current_shards = catalog.active_shards.keys() - stale_shards
    stats.failed_count += sum(sharded.get_entry(shard).failed_count for shard in current_shards)
    stats.reused_count = catalog.count_videos() - stats.computed_count - stats.failed_count
    stats.reason = planner.get_stale_reason() if sharded.tasks else ""
    return sharded
