"""Artifacts with one row for each row of the catalog.

Beside its values, each row has `id`; `input`, a hash of what it was computed from; `status`; `reason`, an error or a
warning; and `digest`, a hash that represents its values in downstream keys.
"""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from pipeline.data.catalog.cache_policy import StageStats
from pipeline.data.catalog.catalog import Catalog
from pipeline.data.catalog.rows import read_rows
from pipeline.storage.artifact import (
    Artifact,
    ManifestEntry,
    attach_file,
    read_columns,
    read_frame,
    sum_entries,
    write_frame,
)
from pipeline.storage.hashing import combine_hashes, compute_digest, hash_strings, sum_digests
from pipeline.storage.metadata import ShardedMetadata
from pipeline.storage.output import Writer
from pipeline.storage.schema import stored_field

OK, ABSENT, FAILED, RETRY, PENDING = "ok", "absent", "failed", "retry", "pending"  # RETRY is a transient failure
_STATUS_HASHES = {status: hash_strings([status])[0] for status in (OK, ABSENT, FAILED, RETRY, PENDING)}
SAMPLES_SUFFIX = ".samples"  # appended to a modality's name, it names the column of its samples
STATE_COLUMNS = ["input", "status", "reason", "digest"]


@dataclass(frozen=True)
class ShardEntry(ManifestEntry):
    """One shard of a sharded artifact. The counts and digests are of its active rows."""

    input_key: str = stored_field("made_from", "")  # of all its inputs; while that matches, no rows are compared
    revision: int = stored_field("revision", 1)  # of the stage that computed it
    ok_count: int = stored_field("ok", 0)
    ok_train_count: int = stored_field("ok_train", 0)
    failed_count: int = stored_field("failed", 0)
    retry_count: int = stored_field("retry", 0)  # transient failures of videos that the source still has
    reason_count: int = stored_field("noted", 0)  # rows with an error or a warning
    sample_count: int = stored_field("samples", 0)  # timed samples, of inactive rows too
    train_digest: int = stored_field("train", 0)
    test_digest: int = stored_field("test", 0)


def summarize_shard(entry: ShardEntry, rows: pl.DataFrame, catalog_rows: pl.DataFrame) -> ShardEntry:
    """Return `entry` with the counts and digests of `rows`, which need at least the STATE_COLUMNS."""
    is_active = catalog_rows["live"].to_numpy()
    is_test = catalog_rows["test"].to_numpy()
    digests = rows["digest"].to_numpy()
    is_ok, is_failed, is_retry = ((rows["status"] == status).to_numpy() & is_active for status in (OK, FAILED, RETRY))
    sample_columns = [name + SAMPLES_SUFFIX for name in rows.columns if name + SAMPLES_SUFFIX in rows]
    return dataclasses.replace(
        entry,
        sample_count=max((int(rows[name].list.len().sum()) for name in sample_columns), default=entry.sample_count),
        ok_count=int(is_ok.sum()),
        ok_train_count=int((is_ok & ~is_test).sum()),
        failed_count=int((is_failed | is_retry).sum()),
        retry_count=int((is_retry & catalog_rows["present"].to_numpy()).sum()),
        reason_count=int((rows["reason"].is_not_null().to_numpy() & is_active).sum()),
        train_digest=compute_digest(digests[is_active & ~is_test]),
        test_digest=compute_digest(digests[is_active & is_test]),
    )


def create_status_rows(status: Iterable[str], reason: Iterable[str | None] | None = None) -> pl.DataFrame:
    rows = pl.DataFrame({"status": pl.Series(list(status), dtype=pl.String)})
    return rows.with_columns(reason=pl.Series(list(reason), dtype=pl.String) if reason else pl.lit(None, pl.String))


def create_vector_rows(modality: str, vectors: np.ndarray) -> pl.DataFrame:
    """Return `vectors` with their status. A row of zeros means that the video lacks the modality."""
    statuses = create_status_rows([OK, ABSENT, FAILED], [None, None, "the features hold NaN, infinity or huge values"])
    with np.errstate(all="ignore"):
        squared_norms = np.einsum("ij,ij->i", vectors, vectors)
    status_indices = np.where(np.isfinite(squared_norms), squared_norms == 0, 2)
    if (squared_norms[status_indices > 0] != 0).any():
        vectors = np.where(status_indices[:, None] == 0, vectors, np.float32(0))
    return statuses[status_indices].with_columns(pl.Series(modality, vectors))


def create_pending_rows(template: pl.DataFrame, row_count: int) -> pl.DataFrame:
    """Return placeholder rows with the columns of `template`."""
    arrays = {name: dtype for name, dtype in template.schema.items() if isinstance(dtype, pl.Array)}
    zeros = {name: np.zeros((row_count, dtype.size), np.float32) for name, dtype in arrays.items()}
    zero_hash = pl.lit(0, pl.UInt64)
    return template.clear(row_count).with_columns(**zeros, input=zero_hash, digest=zero_hash, status=pl.lit(PENDING))


@dataclass(frozen=True)
class ShardWriteResult:
    """What a worker returns to the driver after writing a shard."""

    directory: str
    shard: str
    entry: ShardEntry
    row_count: int  # computed rows
    failed_count: int  # among the computed rows
    precisions: frozenset[str] = frozenset()  # that the encoder ran in


@dataclass(frozen=True)
class ShardTask:
    """The rows of one shard that have to be computed."""

    directory: str
    shard: str
    catalog_source: str | pl.DataFrame  # the argument for `read_rows`
    previous_location: str | None  # the file that has the other rows
    row_indices: np.ndarray
    input_hashes: np.ndarray  # of those rows
    entry: ShardEntry  # with the new shard's input key and revision

    def write(self, new_rows: pl.DataFrame) -> ShardWriteResult:
        """Write the shard with `new_rows`, which have status, reason, the values, and optionally digest."""
        catalog_rows = read_rows(self.catalog_source)
        row_count = len(catalog_rows)
        failed_count = int(new_rows["status"].is_in([FAILED, RETRY]).sum())
        if "digest" not in new_rows.columns:
            status_hashes = new_rows["status"].replace_strict(_STATUS_HASHES).to_numpy()
            new_rows = new_rows.with_columns(digest=combine_hashes(self.input_hashes, status_hashes))
        rows = new_rows.with_columns(input=self.input_hashes).select(*STATE_COLUMNS, pl.exclude(STATE_COLUMNS))
        if len(rows) < row_count:
            location = self.previous_location
            previous_rows = read_frame(location).drop("id") if location else create_pending_rows(rows, row_count)
            indices = np.arange(row_count)
            indices[self.row_indices] = row_count + np.arange(len(rows))
            rows = pl.concat([previous_rows, rows], how="diagonal")[indices]
        file = write_frame(self.directory, self.shard, catalog_rows.select("id").hstack(rows))
        entry = summarize_shard(attach_file(self.entry, file), rows, catalog_rows)
        return ShardWriteResult(self.directory, self.shard, entry, len(self.row_indices), failed_count)


@dataclass(frozen=True)
class ShardedArtifact:
    """A stage's artifact under one key, with the `tasks` that bring it up to date."""

    catalog: Catalog
    stage: str
    key: str
    artifact: Artifact[ShardEntry, ShardedMetadata]
    stats: StageStats = field(default_factory=StageStats)
    tasks: dict[str, ShardTask] = field(default_factory=dict)

    def commit_shard(self, result: ShardWriteResult, writer: Writer) -> None:
        if not self.tasks.pop(result.shard, None):  # a retried worker may report a shard twice
            return
        self.artifact.put_entry(result.shard, result.entry)
        self.stats.computed_count -= result.failed_count
        self.stats.failed_count += result.failed_count
        if result.precisions:
            precisions = {*self.artifact.metadata.get("precisions", []), *result.precisions}
            self.artifact.update_metadata(precisions=sorted(precisions))
        writer.commit_artifact(self.artifact, is_throttled=bool(self.tasks))

    def get_entry(self, shard: str) -> ShardEntry:
        """Return the shard's entry, or an empty one if it is not stored."""
        return self.artifact.entries.get(shard, ShardEntry())

    @property
    def totals(self) -> ShardEntry:
        """The counts and digests of the active shards together."""
        return sum_entries(ShardEntry, list(map(self.get_entry, self.catalog.active_shards)))

    def compute_identity(self, part: str) -> tuple[str, int] | None:
        """Return what represents the train or test `part` in a downstream key; None while it has pending rows."""
        is_test = part == "test"
        digests = []
        for shard in self.catalog.active_shards:
            entry = self.get_entry(shard)
            if task := self.tasks.get(shard):
                catalog_rows = self.catalog.get_shard_rows(shard)
                if (catalog_rows["test"].gather(task.row_indices) == is_test).any():
                    return None
                if entry.file_name:  # its digests are for the catalog's previous flags
                    state = read_columns(self.artifact.get_location(shard), STATE_COLUMNS)
                    entry = summarize_shard(entry, state, catalog_rows)
            digests.append(entry.test_digest if is_test else entry.train_digest)
        return self.key, sum_digests(digests)

    def read_digests(self, shard: str) -> np.ndarray:
        """Return the digest of each row of `shard`, or 0 for a pending row."""
        digests = np.zeros(self.catalog.shards[shard].row_count, np.uint64)
        if shard in self.artifact.entries:
            digests[:] = read_columns(self.artifact.get_location(shard), ["digest"])["digest"].to_numpy()
        if shard in self.tasks:
            digests[self.tasks[shard].row_indices] = 0
        return digests

    def read_shard(self, shard: str, columns: list[str] | None = None) -> pl.DataFrame:
        return read_frame(self.artifact.get_location(shard), columns)


def group_tasks_by_shard(artifacts: dict[str, ShardedArtifact]) -> dict[str, dict[str, ShardTask]]:
    """Return the tasks by shard and artifact name, so that a video is read once for all artifacts that lack it."""
    return {
        shard: {name: sharded.tasks[shard] for name, sharded in artifacts.items() if shard in sharded.tasks}
        for shard in sorted({shard for sharded in artifacts.values() for shard in sharded.tasks})
    }


def commit_shards(
    artifacts: Iterable[ShardedArtifact],
    results: Iterable[ShardWriteResult],
    writer: Writer,
    advance: Callable[[int], None] | None = None,
) -> None:
    """Commit each of `results` as it arrives, even if a later one fails. `advance` follows the largest workload."""
    by_directory = {sharded.artifact.directory: sharded for sharded in artifacts}
    progress_directory = max(by_directory, key=lambda directory: by_directory[directory].stats.computed_count)
    try:
        for result in results:
            by_directory[result.directory].commit_shard(result, writer)
            if advance and result.directory == progress_directory:
                advance(result.row_count)
    finally:
        for sharded in by_directory.values():
            writer.commit_artifact(sharded.artifact)
