"""The fusion stage: extends the job's model so that a concept's score also depends on those of related concepts."""

import dataclasses
import functools
from typing import Any

import numpy as np
import polars as pl

from pipeline.data.feature_store.sampling import VideoSubset, sample_videos
from pipeline.errors import format_count
from pipeline.models.model import Model
from pipeline.models.stored import ZERO_SHOT_DIRECTORY, store_model
from pipeline.stages.stage import Context, ModelPlan
from pipeline.storage import files
from pipeline.storage.hashing import hash_to_key
from pipeline.storage.output import Writer

VERSION = 1
_SAMPLE_SIZE = 20_000


def _fit_fused_model(model_directory: str, training_video_count: int, subset: VideoSubset) -> Model:
    from pipeline.training.adaptation.boosted_crf import compute_held_out_logits, fit_fusion

    model = Model.load(model_directory)
    features = subset.read_features()
    groups = subset.videos["group"].to_numpy()
    logits = model.compute_logits(features)
    signed_weights = subset.build_weight_matrix(np.arange(len(model.concepts)), fill_value=-1)
    weights = signed_weights.clip(0)
    if training_video_count < 10 * len(logits):  # in a larger corpus, no single video affects the model noticeably
        logits = compute_held_out_logits(model.branches[-1].normalizer(features), weights, groups % 5, logits)
    return dataclasses.replace(model, fusion=fit_fusion(logits, weights, signed_weights >= 0, groups // 5))


def _add_note(plan: ModelPlan) -> ModelPlan:
    assert plan.result
    count = format_count(len(plan.result.artifact.metadata["fused"]), "concept[s]")
    return dataclasses.replace(plan, notes=[f"Fusion applies where it is predicted to help: {count}."])


def plan_stage(context: Context) -> ModelPlan:
    base = context.model
    key = hash_to_key(VERSION, base.key, context.job.fusion) if base else None
    plan = context.plan_model("fusion", key, base.artifact.metadata.get("revision", 1) if base else 1)
    return plan if plan.is_stale else _add_note(plan)


def execute_stage(context: Context, plan: ModelPlan, writer: Writer) -> ModelPlan:
    if not plan.is_stale:
        return plan
    base = context.model
    stored = plan.result
    assert base and stored
    store = context.feature_store.select_modalities(base.description["modalities"])
    selection = base.read_selection()
    videos = store.list_usable_videos("train")
    examples = selection.hstack(context.catalog.resolve_ids(selection["id"])).cast({"weight": pl.Float32})
    subset = VideoSubset.from_store(store, sample_videos(videos, _SAMPLE_SIZE), examples)
    with context.timings.track_task("fusion", len(subset.videos)):
        fit_model = functools.partial(_fit_fused_model, base.directory, len(videos))
        [model] = context.executor.map_items(fit_model, [subset], use_ray=len(videos) > _SAMPLE_SIZE)
    metadata: dict[str, Any] = dict(base.artifact.metadata)
    concept_stats = {name: np.array(values, float) for name, values in metadata.pop("concepts").items()}
    metadata["fused"] = [model.concepts[index] for index in model.fusion.concepts] if model.fusion else []
    if zero_shot_directory := base.zero_shot_directory:
        Model.load(zero_shot_directory).save(files.join(stored.directory, ZERO_SHOT_DIRECTORY))
    store_model(stored.directory, model, selection, concept_stats, metadata, writer.check_lease)
    stored.reopen_artifact()
    return _add_note(plan)
