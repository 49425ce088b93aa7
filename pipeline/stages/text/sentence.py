"""Text features from a frozen sentence model. They depend only on a video's text, and not on the concepts."""

import functools

import numpy as np
import polars as pl

from pipeline.data.catalog.rows import gather_rows, read_rows
from pipeline.data.catalog.shard_planning import ShardInputs
from pipeline.data.catalog.sharded_artifact import (
    ShardedArtifact,
    ShardTask,
    ShardWriteResult,
    commit_shards,
    create_vector_rows,
)
from pipeline.readers.metadata import BASIC_TEXT_FIELDS
from pipeline.stages.stage import Context, FeaturePlan, StagePlan
from pipeline.storage.artifact import read_row
from pipeline.storage.hashing import combine_hashes, hash_to_key
from pipeline.storage.output import Writer
from pipeline.training.settings import TEXT

VERSION = 1
STAGE = f"features.{TEXT}"
_MAX_IN_PROCESS_VIDEOS = 20_000


def _record_feature_dim(features: ShardedArtifact) -> None:
    """Store the feature dimension in the manifest. It is read from a shard, so that no model has to be loaded."""
    artifact = features.artifact
    if artifact.entries and "width" not in artifact.metadata:
        row = read_row(artifact.get_location(next(iter(artifact.entries))), 0)
        artifact.update_metadata(width=len(row[TEXT].item()))


def plan_stage(context: Context) -> FeaturePlan:
    assert context.job.text
    catalog = context.catalog

    def hash_rows(shard: str) -> np.ndarray:
        rows = catalog.get_shard_rows(shard)
        return combine_hashes(rows["id_hash"].to_numpy(), rows["text"].to_numpy())

    key = hash_to_key(VERSION, "sentence", context.output.checksum.identify_model(context.job.text.embeddings))
    features = context.plan_rows(STAGE, key, ShardInputs(lambda shard: catalog.shards[shard].text_digest, hash_rows))
    _record_feature_dim(features)
    return StagePlan({TEXT: features}, [features.artifact], {STAGE: features.stats})


def _encode_shard(model_name: str, text_locations: dict[str, str], task: ShardTask) -> ShardWriteResult:
    from pipeline.labeling.sentences import embed_titles

    row_ids = read_rows(task.catalog_source)[task.row_indices]["place"]
    titles = gather_rows(text_locations, row_ids, list(BASIC_TEXT_FIELDS)).select(pl.coalesce(BASIC_TEXT_FIELDS))
    return task.write(create_vector_rows(TEXT, embed_titles(model_name, titles.to_series())))


def execute_stage(context: Context, plan: FeaturePlan, writer: Writer) -> FeaturePlan:
    assert context.job.text
    features = plan.result[TEXT]
    if features.tasks:
        encode = functools.partial(_encode_shard, context.job.text.embeddings, context.catalog.texts.get_locations())
        in_process = features.stats.computed_count < _MAX_IN_PROCESS_VIDEOS
        with context.timings.track_task(STAGE, features.stats.computed_count) as advance:
            results = context.executor.map_on_device(encode, list(features.tasks.values()), in_process=in_process)
            commit_shards([features], results, writer, advance)
        _record_feature_dim(features)
    return plan
