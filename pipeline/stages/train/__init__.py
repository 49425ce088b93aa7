"""The train stage: collects the training examples, and runs the learner in this process or on Ray Train."""

import dataclasses
from typing import TYPE_CHECKING

from pipeline.data.feature_store import growth
from pipeline.models.stored import StoredModel
from pipeline.stages.stage import Context, ModelPlan
from pipeline.stages.train import prompts
from pipeline.storage import files
from pipeline.storage.artifact import ManifestEntry
from pipeline.storage.hashing import hash_to_key
from pipeline.storage.output import Writer
from pipeline.training.settings import CONCAT

if TYPE_CHECKING:
    from pipeline.runtime.session import TrainingRun

VERSION = 1
REVISION = 6
_MAX_IN_PROCESS_VALUES = 1e8  # training on this many feature values takes about as long as starting Ray Train


def _hash_inputs(context: Context, annotations: str | None, legacy: bool = False) -> str | None:
    """Return the model's key, or None while an input is not computed. With `legacy`, return release 0.2.0's key."""
    assert context.labels
    job = context.job
    inputs = context.feature_store.get_training_identity(context.labels)
    if not inputs:
        return None
    inputs += [annotations, job.seed]
    if context.catalog.sampling_weights != (1, 1):
        inputs.append(context.catalog.sampling_weights)
    described = [(concept.name, concept.synonyms, concept.description) for concept in context.concepts]
    if not legacy:
        inputs.append([described, [concept.group for concept in context.concepts]])
    elif any(concept.description or (concept.synonyms and job.labels) for concept in context.concepts):
        inputs.append(described)
    return hash_to_key(VERSION, inputs, job.train.dump_for_key(legacy))


def _compute_key(context: Context) -> str | None:
    """Until the job is run again, readers accept the model that release 0.2.0 trained for it."""
    model_key = _hash_inputs(context, context.annotation_key)
    if model_key and context.policy.read_only and not StoredModel(context.output, model_key).exists:
        legacy_key = _hash_inputs(context, context.annotation_key, legacy=True)
        if legacy_key and StoredModel(context.output, legacy_key).exists:
            return legacy_key
    return model_key


def _locate_update_state(context: Context) -> str | None:
    """Return the output-relative directory of the state for incremental updates, or None if the job has none."""
    job = context.job
    if job.train.method != "auto" or job.budget or not context.labels or not growth.should_keep_state(context.catalog):
        return None
    inputs = [artifact.key for artifact in (*context.feature_store.features.values(), context.labels)]
    return f"fitted/{hash_to_key(REVISION, inputs, repr(context.concepts), job.seed, job.train.dump_for_key())}"


def plan_stage(context: Context) -> ModelPlan:
    caches = [prompts.open_prompt_cache(context, modality) for modality in context.feature_store.features]
    if state_directory := _locate_update_state(context):
        caches.append(context.output.open_artifact(state_directory, ManifestEntry))
    return context.plan_model("train", _compute_key(context), REVISION, caches)


def _launch_training(context: Context, task_name: str, run: TrainingRun, is_small: bool) -> None:
    from pipeline.runtime.session import train_in_process

    job = context.job
    if context.policy.is_forced("train"):
        files.delete_tree(run.checkpoint_directory)
    with context.timings.track_task(task_name, run.video_count) as advance:
        shown_count = 0

        def show_progress(fraction: float) -> None:
            nonlocal shown_count
            new_count = max(int(fraction * run.video_count) - shown_count, 0)
            shown_count += new_count
            advance(new_count)

        if context.executor.should_run_in_process(is_small) and not job.train.workers:
            train_in_process(run, job.resources, show_progress)
        else:
            from pipeline.runtime.trainer import train_on_ray

            train_on_ray(run, context.executor, job.train.workers, show_progress)
    files.delete_tree(run.checkpoint_directory)
    files.delete_if_empty(files.get_parent(run.checkpoint_directory))


def _train_model(context: Context, stored: StoredModel, writer: Writer) -> list[str]:
    """Return the notes on the job's annotations, and on whether the last model was updated."""
    from pipeline.data.feature_store.training_reader import ShardReader
    from pipeline.runtime.session import TrainingRun
    from pipeline.stages.train import incremental
    from pipeline.stages.train.inputs import build_training_data
    from pipeline.stages.train.loop import TrainingTask

    job = context.job
    store = context.feature_store
    store = store.select_modalities(name for name, modality in store.features.items() if modality.totals.ok_train_count)
    pair_files = context.open_pair_files()
    data, concepts, video_ids = build_training_data(context, store, pair_files)
    voters = [voter for voter in job.train.voters or [] if voter == CONCAT or voter in store.features]
    notes = pair_files.notes
    state_files = None
    increment = None
    if state_directory := _locate_update_state(context):
        state = context.output.open_artifact(state_directory, ManifestEntry)
        planner = incremental.UpdatePlanner(context, store, data, concepts, state)
        increment = planner.plan_update(video_ids, notes)
        state_files = planner.describe_state(stored.key, is_update=bool(increment))
        context.output.invalidate_artifact(state_directory)  # the trainer rewrites it
    task = TrainingTask(
        settings=job.train.model_copy(update={"voters": voters or None}),
        data=data,
        concepts=concepts,
        video_ids=video_ids,
        model_directory=stored.directory,
        metadata={"revision": REVISION, "unmarked": _hash_inputs(context, None)},
        check_lease=writer.check_lease,
        state_files=state_files,
        increment=increment,
    )
    groups = incremental.select_shards(store, increment.row_ids) if increment else store.group_shards("train")
    video_count = len(increment.row_ids) if increment else data.video_count
    feature_dim = sum(data.feature_dims.values())
    reader = ShardReader(groups, job.train.share, data.seed, data.segment_count is not None)
    run = TrainingRun(
        run_worker=task.run_worker,
        plan_reads=reader.plan_reads,
        video_count=video_count,
        feature_bytes=4 * (data.segment_count or data.video_count) * video_count // data.video_count * feature_dim,
        checkpoint_directory=context.output.get_path("checkpoints", stored.key),
    )
    is_small = store.segment_count * video_count / context.catalog.count_videos() * feature_dim < _MAX_IN_PROCESS_VALUES
    _launch_training(context, "updating the model" if increment else "train", run, is_small)
    stored.reopen_artifact()
    return notes


def execute_stage(context: Context, plan: ModelPlan, writer: Writer) -> ModelPlan:
    if not plan.is_stale:
        return plan
    assert plan.result
    return dataclasses.replace(plan, notes=_train_model(context, plan.result, writer))
