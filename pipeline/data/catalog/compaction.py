"""Compaction, which moves the rows of small or partly masked shards into new, full shards."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from pipeline.data.catalog import builder
from pipeline.data.catalog.catalog import Catalog
from pipeline.data.catalog.row_assignment import allocate_row_ids
from pipeline.data.catalog.rows import (
    ROW_BITS,
    TextsEntry,
    format_shard_name,
    gather_rows,
    get_shard_name,
    split_by_shard,
    summarize_rows,
)
from pipeline.data.catalog.sharded_artifact import ShardEntry, create_pending_rows, summarize_shard
from pipeline.runtime.executor import Executor
from pipeline.storage.artifact import Artifact, ManifestEntry, attach_file, write_frame
from pipeline.storage.output import Writer
from pipeline.storage.timings import Timings

_MAX_IN_PROCESS_BYTES = 1e9


@dataclass(frozen=True)
class _MergeTask:
    """One new shard of one artifact."""

    directory: str
    source_locations: dict[str, str]  # of the old shards that have its rows
    catalog_rows: pl.DataFrame  # with the column `old_row_id`
    entry: ManifestEntry  # with the fields that are known before the rows are read

    def write(self) -> tuple[str, str, ManifestEntry]:
        shard = get_shard_name(self.catalog_rows)
        row_ids = self.catalog_rows["old_row_id"]
        is_stored = pl.Series([format_shard_name(row_id >> ROW_BITS) in self.source_locations for row_id in row_ids])
        rows = gather_rows(self.source_locations, row_ids.filter(is_stored), None)
        if not is_stored.all():  # a video beyond `limit` has a row id, but may have no stored row
            indices = np.where(is_stored, is_stored.cum_sum() - 1, len(rows))
            rows = pl.concat([rows, create_pending_rows(rows, 1)])[indices]
        rows = rows.with_columns(id=self.catalog_rows["id"])
        entry = attach_file(self.entry, write_frame(self.directory, shard, rows))
        if isinstance(entry, ShardEntry):
            entry = summarize_shard(entry, rows, self.catalog_rows)
        return self.directory, shard, entry


def _create_tasks(catalog: Catalog, artifacts: list[Artifact[ShardEntry]], rows: pl.DataFrame) -> list[_MergeTask]:
    old_shards = {format_shard_name(number) for number in np.unique(rows["old_row_id"].to_numpy() >> ROW_BITS)}
    text_locations = {shard: catalog.texts.get_location(shard) for shard in old_shards}
    texts_entry = TextsEntry(stored_text_digest=summarize_rows(rows).stored_text_digest)
    tasks = [_MergeTask(catalog.texts.directory, text_locations, rows, texts_entry)]
    for artifact in artifacts:
        if locations := {shard: artifact.get_location(shard) for shard in old_shards & artifact.entries.keys()}:
            # The entry has no `input_key`, so the next run compares the rows' input hashes, which still match.
            revision = min(artifact.entries[shard].revision for shard in locations)
            tasks.append(_MergeTask(artifact.directory, locations, rows, ShardEntry(revision=revision)))
    return tasks


def compact_shards(
    catalog: Catalog,
    artifacts: list[Artifact[ShardEntry]],
    shard_size: int,
    drop_masked: bool,
    executor: Executor,
    timings: Timings,
    writer: Writer,
) -> int:
    """Compact the catalog and `artifacts`, and return the number of shards. A crash leaves the old or the new intact.

    Rows of videos that the job no longer has are kept, unless `drop_masked` is set.
    """
    entries = catalog.shards.items()
    masked_shards = {shard for shard, entry in entries if drop_masked and entry.retained_count < entry.row_count}
    shards = masked_shards | {shard for shard, entry in entries if entry.row_count < shard_size}
    rows = pl.concat([catalog.get_all_rows().clear(), *map(catalog.get_shard_rows, sorted(shards))])
    if drop_masked:
        rows = rows.filter("kept")
    if not masked_shards and -(-len(rows) // shard_size) >= len(shards):
        return len(catalog.shards)
    row_ids, next_shard = allocate_row_ids(catalog.artifact.metadata["next_shard"], len(rows), shard_size)
    catalog.artifact.update_metadata(next_shard=next_shard)
    writer.commit_artifact(catalog.artifact)  # reserves the shard numbers, in case of a crash

    rows = rows.with_columns(row_ids, old_row_id=pl.col("place"))
    tasks = [task for part in split_by_shard(rows) for task in _create_tasks(catalog, artifacts, part)]
    targets: dict[str, Artifact[Any]] = {artifact.directory: artifact for artifact in artifacts}
    targets[catalog.texts.directory] = catalog.texts
    size = sum(target.entries[shard].size for target in targets.values() for shard in shards & target.entries.keys())
    with timings.track_task("compacting", len(tasks), "files") as advance:
        for directory, shard, entry in executor.map_items(_MergeTask.write, tasks, size > _MAX_IN_PROCESS_BYTES):
            targets[directory].put_entry(shard, entry)
            advance(1)
    for target in targets.values():
        writer.commit_artifact(target)
    builder.write_shards(builder.replace_shards(catalog, rows))
    for target in (catalog.artifact, *targets.values()):  # the catalog's commit switches to the new shards
        target.drop_entries(shards)
        writer.commit_artifact(target)
    return len(catalog.artifact.entries)
