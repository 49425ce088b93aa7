"""The publish stage: records the job's model, and makes it OUTPUT/model or a sibling unless the gate holds it back."""

import contextlib
import math
import os
import shlex
from collections.abc import Iterator
from typing import Any

from pipeline.config.document import read_document
from pipeline.config.settings import Job
from pipeline.data.feature_store.provenance import describe_encoders
from pipeline.errors import format_count, format_truncated_list
from pipeline.models import portable
from pipeline.models.history import record_earlier_models
from pipeline.models.publication import (
    MAIN_PUBLICATION,
    TRIAL_SUFFIX,
    Publication,
    PublishedModel,
    encode_job_file,
    find_other_owner,
    get_sibling_publication,
    is_superseded,
)
from pipeline.models.records import HISTORY_DIRECTORY, ModelRecord, read_record, update_record
from pipeline.models.stored import StoredModel
from pipeline.stages import gate
from pipeline.stages.stage import MODEL_STAGES, Context, StagePlan
from pipeline.stages.thresholds import copy_renamed_targets, describe_thresholds, update_thresholds
from pipeline.storage.hashing import hash_to_key
from pipeline.storage.output import Writer

_SUBSET_RANKS = {"limit": 0, "train.share": 0, "budget": 1, None: 2}
# Setting one of these job keys does not exempt a model from the gate.
_NON_MODEL_SETTINGS = ("truth", "reviewed", "index", "shard_size", "decode_timeout")

type PublishPlan = StagePlan[PublishedModel]


def _describe_concepts_not_learned(stored: StoredModel) -> list[str]:
    """Return a note on the concepts for which training learned nothing, if there are any."""
    names = stored.list_concepts_not_learned()
    if not names:
        return []
    if stored.zero_shot_directory:
        consequence = "concept[s], which use[s|] the zero-shot classifier"
    else:
        consequence = "concept[s], which [is|are] no better than chance on held-out labels"
    return [
        f"Nothing was learned for {format_count(len(names), consequence)}: {format_truncated_list(names)}. "
        "`concepts_not_learned` in `webly run --json` has the full list."
    ]


def _get_subset_setting(context: Context) -> str | None:
    """Return the setting that restricts training to a subset of the corpus, if any does."""
    job = context.job
    video_count = context.catalog.count_videos()
    if job.budget and job.budget <= video_count and not job.limit and job.train.share == 1:
        return "budget"
    if min(job.limit or math.inf, job.budget or math.inf) <= video_count:
        return "limit"
    return "train.share" if job.train.share < 1 else None


def _is_trial(context: Context, publication: Publication) -> bool:
    """Return whether this model is of a subset, and the published one is of a larger and less restricted corpus."""
    current = publication.read_current()
    return (
        _SUBSET_RANKS[_get_subset_setting(context)] < _SUBSET_RANKS[current.get("subset")]
        and current.get("job") != context.job.compute_signature()
        and publication.has_model()
        and context.catalog.count_videos() * context.job.train.share < publication.read_video_count()
    )


def _select_publication(context: Context, notes: list[str]) -> Publication:
    job = context.job
    publication = Publication(context.output)
    reason = None
    if owner := find_other_owner(context.output, job.job_file, job.compute_signature()):
        publication = get_sibling_publication(context.output, job.job_file)
        reason = f"{MAIN_PUBLICATION}/ belongs to {owner}. For separate results, set `output`"
    if _is_trial(context, publication):
        reason = (
            f"`{_get_subset_setting(context)}` makes this run a trial, and {publication.name}/ is of a larger corpus. "
            "To replace that model, delete it first"
        )
        publication = Publication(context.output, publication.name + TRIAL_SUFFIX)
    if reason:
        notes.append(f"This job's model is {publication.directory}, because {reason}.")
    return publication


def _flatten_settings(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten_settings(value, f"{prefix}{name}.")
        elif value is not None:
            yield f"{prefix}{name}", value


def _dump_settings(job: Job) -> dict[str, Any]:
    """Return the job's settings, nested as in a job file, without a list of concepts."""
    settings = job.dump_portable(include_defaults=True)
    del settings["listed"]
    settings = settings.pop("sources") | settings
    settings["features"]["text"] = settings.pop("text")
    return settings


def differs_only_by_concepts(job: Job, record: ModelRecord) -> bool:
    """Return whether the model of `record` has the settings of `job`, apart from its concepts and `reviewed`."""
    stored = record.get("settings", {})
    settings = _flatten_settings(_dump_settings(job))
    return all(stored.get(name) == value for name, value in settings if name not in ("concepts", "reviewed"))


def _describe_settings(context: Context) -> dict[str, Any]:
    """Return the job's settings by dotted key. The concepts and each encoder's files are represented by a hash."""
    settings = _dump_settings(context.job)
    settings["concepts"] = f"{len(context.concepts)} ({hash_to_key(repr(context.concepts))[:8]})"
    for name, modality in context.feature_store.content.features.items():
        settings["features"].setdefault(name, {})["key"] = modality.key
    return dict(_flatten_settings(settings))


def _compute_settings_key(context: Context) -> str:
    """Return a hash that omits the settings at their defaults, so that a release's new job key does not change it."""
    settings = {name: value for name, value in context.job.dump_portable().items() if name not in _NON_MODEL_SETTINGS}
    feature_keys = [modality.key for modality in context.feature_store.content.features.values()]
    return hash_to_key(settings, repr(context.concepts), feature_keys)


def _compute_data_key(context: Context) -> str:
    """Return a hash of the training data apart from the annotations."""
    source = context.source_job.model if context.source_job else None
    identity = context.labels and context.feature_store.get_training_identity(context.labels)
    return hash_to_key(identity, source and source.key)


def record_model(context: Context, stored: StoredModel, fields: ModelRecord) -> ModelRecord:
    """Record `fields` and the origin of the model that the job has trained, with a copy of its encoders' files."""
    job = context.job
    base = context.get_input("adapt", StoredModel) or context.get_input("train", StoredModel)
    encoders = describe_encoders(job, context.feature_store, stored.description["modalities"])
    if context.labels:
        gate.store_label_sample(context, stored)
    origin: ModelRecord = {
        "base": base.key if base and job.fusion else None,
        "job": job.compute_signature(),
        "settings": _describe_settings(context),
        "settings_key": _compute_settings_key(context),
        "data_key": _compute_data_key(context),
        "video_count": context.catalog.count_videos(),
        "subset": _get_subset_setting(context),
        "encoders": portable.pack_encoders(encoders, context.output.get_path(HISTORY_DIRECTORY)),
    }
    return update_record(stored, origin | fields)


def _has_other_features(context: Context, stored: StoredModel) -> bool:
    keys = {name: modality.key for name, modality in context.feature_store.features.items()}
    encoders = read_record(context.output, stored.key).get("encoders", {})
    return any(keys.get(name) != encoder["key"] for name, encoder in encoders.items())


def _is_latest(history: dict[str, Any], trained: StoredModel) -> bool:
    """Return whether the last run decided on this very model."""
    latest = history.get("latest", {})
    weights = trained.description["weights"]
    return latest.get("model") == trained.key and latest.get("weights", weights) == weights


def _is_gated(context: Context, history: dict[str, Any], current: StoredModel) -> bool:
    """Return whether the settings are those of the current model or of the last run, and the training data is new.

    Annotations alone are never gated: they are a person's correction, which may contradict all other evidence.
    """
    record = read_record(context.output, current.key)
    return (
        not context.job.model
        and _compute_settings_key(context) in (record.get("settings_key"), history.get("latest", {}).get("settings"))
        and _compute_data_key(context) != record.get("data_key")
        and not _has_other_features(context, current)
    )


def _find_current_model(context: Context, history: dict[str, Any]) -> StoredModel | None:
    """Return the current model if it is stored, and differs from the stored model that the job has trained."""
    trained = context.trained_model
    key = history.get("current", {}).get("model")
    if not key or not trained or key == trained.key or not trained.exists:
        return None
    current = StoredModel(context.output, key)
    return current if current.exists and "encoders" in read_record(context.output, key) else None


def _format_promote_command(context: Context, key: str) -> str:
    job = context.job
    if not job.job_file:
        return f"webly.promote(job, '{key}')"
    is_below = job.job_file.startswith(os.path.join(os.getcwd(), ""))
    overrides = [] if read_document(job.job_file)["output"] == job.output else [f"output={job.output}"]
    return shlex.join(
        ["webly", "promote", os.path.relpath(job.job_file) if is_below else job.job_file, key, *overrides]
    )


def _describe_retained_model(
    context: Context, publication: Publication, current: StoredModel, notes: list[str]
) -> PublishedModel:
    """Return the result for a job whose newest model was held back, or replaced by a promotion."""
    trained = context.trained_model
    assert trained
    command = _format_promote_command(context, trained.key)
    if publication.read_history()["latest"].get("held_back") and (
        regression := read_record(context.output, trained.key).get("held_back")
    ):
        notes.append(
            f"The new model {trained.key} was held back: {regression['reason']}. "
            f"{publication.name}/ is still model {current.key}. To use the new one: {command}"
        )
        return PublishedModel(publication, current, {"model": trained.key} | regression | {"command": command})
    notes.append(
        f"{publication.name}/ is model {current.key}, which was promoted. "
        f"To use the job's newest model instead: {command}"
    )
    if not _has_other_features(context, current):
        return PublishedModel(publication, current)
    conflict = (
        f"The current model {current.key} was trained on other features than this job's. "
        f"Restore the settings that `webly history` shows for it, or use the job's newest model: {command}"
    )
    return PublishedModel(publication, trained, conflict=conflict)


def plan_stage(context: Context) -> PublishPlan:
    trained = context.trained_model
    notes = _describe_concepts_not_learned(trained) if trained else []
    publication = _select_publication(context, notes)
    history = publication.read_history()
    result = PublishedModel(publication, trained)
    if trained and (current := _find_current_model(context, history)):
        if _is_latest(history, trained):
            result = _describe_retained_model(context, publication, current, notes)
        elif _is_gated(context, history, current):  # the gate has yet to run
            result = PublishedModel(publication, current)
        elif context.policy.read_only and is_superseded(context.output, trained.key):
            # Another job's `adapt` reads this job without fusion, and so needs the base of the current model.
            base_key = read_record(context.output, current.key).get("base")
            result = PublishedModel(publication, StoredModel(context.output, base_key or current.key))
    if context.until in MODEL_STAGES:  # otherwise the evaluation completes the thresholds, and describes them
        notes += describe_thresholds(result.model)
    return StagePlan(result, artifacts=(), notes=notes)


def _apply_gate(context: Context, trained: StoredModel, history: dict[str, Any]) -> tuple[StoredModel, dict[str, Any]]:
    """Return the model that is to be current, and what the entry `latest` has to say about a hold."""
    current = _find_current_model(context, history)
    truth_key = hash_to_key(context.open_pair_files().compute_ground_truth_identity(context.output.checksum))
    hold = {"held_back": True, "truth": truth_key}
    if current and _is_latest(history, trained):
        if not history["latest"].get("held_back"):  # a promotion stands until the job has another model
            return current, {}
        if history["latest"]["truth"] == truth_key:  # and so does a hold, unless the truth changes
            return current, hold
    regression = None
    if current and _is_gated(context, history, current):
        regression = gate.find_regression(context, current, trained)
    if regression or trained.key != history.get("current", {}).get("model"):
        update_record(trained, {"held_back": regression})
    return (current, hold) if current and regression else (trained, {})


def execute_stage(context: Context, plan: PublishPlan, writer: Writer) -> PublishPlan:
    trained = context.trained_model
    assert trained
    job = context.job
    publication = plan.result.publication
    writer.check_lease()
    record_earlier_models(publication)
    record = record_model(context, trained, {"publication": publication.name})
    current, hold = _apply_gate(context, trained, publication.read_history())
    latest = {
        "model": trained.key,
        "base": record["base"],
        "weights": record["weights"],
        "job": record["job"],
        "settings": record["settings_key"],
    }
    writer.check_lease()
    copy_renamed_targets(publication, context.concepts)
    update_thresholds(publication, current)
    publication.publish_model(current, job.job_file and encode_job_file(context.output, job.job_file), latest | hold)
    if not _has_other_features(context, current):  # then its code is this job's
        with contextlib.suppress(OSError):  # the home directory may be read-only
            portable.mark_trusted(publication.directory)
    return plan_stage(context)
