"""The features stage: each content modality, extracted from the videos or imported from precomputed features."""

import dataclasses
from typing import Any

from pipeline.data.catalog.shard_planning import get_content_inputs
from pipeline.data.catalog.sharded_artifact import ShardedArtifact
from pipeline.data.feature_store.provenance import check_compatibility, describe_encoders
from pipeline.errors import InputError, format_count, format_suggestion
from pipeline.models.model import read_description
from pipeline.stages.features import extracted, imported
from pipeline.stages.features.attempts import AttemptCounter, check_any_video_succeeded
from pipeline.stages.stage import Context, FeaturePlan, StagePlan
from pipeline.storage.output import Writer
from pipeline.training.settings import CONCAT, TEXT


def _check_modality_names(context: Context, modalities: list[str]) -> None:
    """Raise InputError if `--until`, `--force` or `train.voters` names an unknown modality."""
    for stage in (context.until, *context.policy.forced_stages):
        if stage.startswith("features.") and stage.removeprefix("features.") not in modalities:
            raise InputError(f"There is no stage {stage}. The modalities are {', '.join(modalities)}.")
    voters = [CONCAT, *modalities]
    for voter in context.job.train.voters or []:
        if voter not in voters:
            hint = format_suggestion(voter, voters) or f" The voters are {', '.join(voters)}."
            raise InputError(f"train.voters: there is no modality '{voter}'.{hint}")


def _find_required_encoders(context: Context) -> tuple[dict[str, Any], str]:
    """Return the encoders of any existing model that the features must match, and that model's name for errors."""
    if context.job.model:
        return read_description(context.job.model)["encoders"], f"the model {context.job.model}"
    source = context.source_job
    if source and source.model and source.model.exists:
        modalities = source.model.description["modalities"]
        return describe_encoders(source.job, source.feature_store, modalities), "the source job"
    return {}, ""


def _build_plan(features: dict[str, ShardedArtifact]) -> FeaturePlan:
    modalities = features.values()
    notes = []
    if failed_count := max((modality.stats.failed_count for modality in modalities), default=0):
        notes.append(
            format_count(failed_count, "video[s] failed. `webly export JOB failures FILE` gives the reason[s].")
        )
    damaged_counts = (modality.totals.reason_count - modality.totals.failed_count for modality in modalities)
    if damaged_count := max(damaged_counts, default=0):
        notes.append(
            format_count(damaged_count, "video[s] [is|are] truncated or damaged, and only partly decoded. ")
            + "`webly export JOB failures FILE` lists those too."
        )
    for name, modality in features.items():
        if not modality.tasks and not modality.totals.ok_count:
            notes.append(f"No video has the modality {name}, so it is left out.")
    stats = {modality.stage: modality.stats for modality in modalities}
    return StagePlan(features, [modality.artifact for modality in modalities], stats, notes)


def plan_stage(context: Context) -> FeaturePlan:
    job = context.job
    keys = extracted.compute_keys(context) if job.has_videos else imported.compute_keys(context)
    _check_modality_names(context, [*keys, TEXT])
    encoders, model_name = _find_required_encoders(context)
    check_compatibility(keys, encoders, model_name)
    if context.until.startswith("features.") and not job.matcher.imagenet:
        keys = {name: key for name, key in keys.items() if context.until == f"features.{name}"}
    features = {}
    for name, key in keys.items():
        features[name] = context.plan_rows(f"features.{name}", key, get_content_inputs(context.catalog))
        if job.has_videos:
            extracted.plan_encoder_spec(features[name], encoders.get(name, {}).get("facts"))
        else:
            features[name].artifact.update_metadata(width=context.catalog.feature_dims[name])
    return _build_plan(features)


def execute_stage(context: Context, plan: FeaturePlan, writer: Writer) -> FeaturePlan:
    features = plan.result
    attempt_counter = AttemptCounter(features, context.job.max_failure_rate)
    (extracted if context.job.has_videos else imported).compute_features(context, features, writer)
    check_any_video_succeeded(features)
    return dataclasses.replace(_build_plan(features), attempts=attempt_counter.count_attempts())
