"""Pseudo labels from the job's `labels` file, or simulated from its ground truth."""

import functools

import numpy as np
import polars as pl

from pipeline.data.catalog.rows import ROW_BITS
from pipeline.data.catalog.shard_planning import ShardInputs
from pipeline.data.catalog.sharded_artifact import ShardedArtifact, ShardTask, ShardWriteResult, commit_shards
from pipeline.labeling.noise import add_false_positives
from pipeline.readers.annotations.pairs import RELEVANT
from pipeline.readers.concepts import get_former_name_identity
from pipeline.stages.labels.rows import REVISION, VERSION, compute_row_digests, create_label_rows
from pipeline.stages.stage import Context
from pipeline.storage import files
from pipeline.storage.hashing import hash_to_key
from pipeline.storage.output import Writer


class GivenLabels:
    """The labels are read once, and only if some shard has to be compared with them."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._catalog = context.catalog
        self._pair_files = context.open_pair_files()
        self._is_loaded = False

    @functools.cached_property
    def _pairs(self) -> pl.DataFrame:
        job = self._context.job
        self._is_loaded = True
        if job.noise is None:
            return self._pair_files.read_labels().rename({"value": "confidence"})
        training_row_ids = self._catalog.get_all_rows().filter("live", ~pl.col("test")).sort("id_hash")["place"]
        true_pairs = self._pair_files.read_ground_truth().filter(pl.col("value") == RELEVANT)
        return add_false_positives(true_pairs, training_row_ids, job.noise, job.seed)

    def _select_pairs(self, shard: str) -> pl.DataFrame:
        first_row_id = int(shard) << ROW_BITS
        start, end = self._pairs["place"].search_sorted(pl.Series([first_row_id, first_row_id + (1 << ROW_BITS)]))
        return self._pairs[start:end].select("concept", "confidence", row=pl.col("place") - first_row_id)

    def _hash_rows(self, shard: str) -> np.ndarray:
        return compute_row_digests(self._catalog.get_shard_rows(shard)["id_hash"].to_numpy(), self._select_pairs(shard))

    def _write_shard(self, task: ShardTask) -> ShardWriteResult:
        pairs = self._select_pairs(task.shard).filter(pl.col("row").is_in(task.row_indices.tolist()))
        pairs = pairs.with_columns(row=np.searchsorted(task.row_indices, pairs["row"].to_numpy()))
        id_hashes = self._catalog.get_shard_rows(task.shard)["id_hash"].to_numpy()[task.row_indices]
        return task.write(create_label_rows(id_hashes, pairs))

    def plan_labels(self) -> ShardedArtifact:
        job = self._context.job
        checksum = self._context.output.checksum
        content_identity: tuple[object, ...]
        if job.noise is None:
            name = files.get_name(job.labels or "")
            column_maps = [*job.get_column_identity("labels"), *job.get_column_identity("youtube_ids")]
            former_names = get_former_name_identity(self._context.concepts)
            content_identity = checksum(job.labels, "labels"), checksum(job.youtube_ids), *column_maps, *former_names
        else:
            name = f"noise {job.noise} {job.seed}"
            truth_identity = self._pair_files.compute_ground_truth_identity(checksum)
            content_identity = truth_identity, self._catalog.totals.state_digest
        shards = self._catalog.shards
        inputs = ShardInputs(lambda shard: (shards[shard].state_digest, content_identity), self._hash_rows, REVISION)
        labels = self._context.plan_rows("labels", hash_to_key(VERSION, self._context.concept_names, name), inputs)
        if self._is_loaded:
            labels.artifact.update_metadata(notes=self._pair_files.notes)
        return labels

    def write_labels(self, labels: ShardedArtifact, writer: Writer) -> None:
        with self._context.timings.track_task("labels", labels.stats.computed_count) as advance:
            commit_shards([labels], map(self._write_shard, list(labels.tasks.values())), writer, advance)
