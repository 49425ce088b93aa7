"""The videos that failed, or that could be decoded only in part."""

from collections.abc import Iterator

import polars as pl

from pipeline.config.settings import Job
from pipeline.data.catalog.sharded_artifact import FAILED, RETRY
from pipeline.data.feature_store.store import FeatureStore
from pipeline.readers.urls.store import FAILURE_SCHEMA, DownloadStore
from pipeline.storage.artifact import read_columns


def read_download_failures(job: Job) -> pl.DataFrame:
    """Return id, stage and reason for the job's `urls`, as of the last run."""
    return DownloadStore(job.output).read_failures() if "urls" in job.sources else pl.DataFrame(schema=FAILURE_SCHEMA)


def iterate_failures(job: Job, store: FeatureStore) -> Iterator[pl.DataFrame]:
    """Yield id, stage and reason. The stage is `features` if several modalities failed, and `decode` if none did."""
    yield read_download_failures(job)
    stage = pl.when(pl.len() > 1).then(pl.lit("features")).otherwise(pl.col("stage").first())
    stage = pl.when(pl.col("failed").any()).then(stage).otherwise(pl.lit("decode"))
    for shard in store.catalog.active_shards:
        frames = [
            read_columns(modality.artifact.get_location(shard), ["id", "status", "reason"])
            .filter(store.catalog.get_shard_rows(shard)["live"], pl.col("reason").is_not_null())
            .with_columns(stage=pl.lit(modality.stage), failed=pl.col("status").is_in([FAILED, RETRY]))
            for modality in store.content.features.values()
            if modality.get_entry(shard).reason_count
        ]
        if frames:
            failures = pl.concat(frames).group_by("id", "reason", maintain_order=True).agg(stage=stage)
            yield failures.select("id", "stage", "reason")
