"""The `scores` stage of a job with `model:`. It copies that model into the output; readers score on demand."""

import polars as pl

from pipeline.data.catalog.cache_policy import StageStats
from pipeline.models.model import Model, read_description
from pipeline.models.stored import StoredModel, store_model
from pipeline.stages.stage import Context, StagePlan
from pipeline.stages.thresholds import copy_thresholds
from pipeline.storage.hashing import hash_to_key
from pipeline.storage.output import Writer


def plan_stage(context: Context) -> StagePlan[StoredModel]:
    """The statistics count a video as computed if its scores change, which new features or a new model cause."""
    assert context.job.model
    description = read_description(context.job.model)
    stored = StoredModel(context.output, hash_to_key(description["weights"], description["concepts"]))
    video_count = context.catalog.count_videos()
    stats = StageStats(video_count, reason="the model has not been copied to this output")
    if stored.exists:
        features = context.feature_store.features
        new_count = max(features[name].stats.computed_count for name in description["modalities"])
        stats = StageStats(new_count, video_count - new_count, reason="videos have new features" if new_count else "")
    return StagePlan(stored, [stored.artifact], {"scores": stats}, context.describe_tables())


def execute_stage(context: Context, plan: StagePlan[StoredModel], writer: Writer) -> StagePlan[StoredModel]:
    assert context.job.model
    stored = plan.result
    if not stored.exists:
        model = Model.load(context.job.model)
        empty = pl.DataFrame(schema={"id": pl.String, "concept": pl.Int32, "weight": pl.Float32, "kept": pl.Boolean})
        store_model(stored.directory, model, empty, {}, {"method": "given"}, writer.check_lease)
        stored.reopen_artifact()
    copy_thresholds(context.job.model, stored)
    return plan
