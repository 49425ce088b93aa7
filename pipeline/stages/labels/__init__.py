"""The labels stage: pseudo labels matched in the videos' text, given in a file, or simulated from the ground truth."""

import dataclasses

import numpy as np
import polars as pl

from pipeline.data.catalog.pair_files import read_label_pairs
from pipeline.data.catalog.sharded_artifact import ShardedArtifact
from pipeline.errors import InputError, format_count, format_truncated_list
from pipeline.readers.annotations.pairs import RELEVANT
from pipeline.stages.labels import given, matched
from pipeline.stages.stage import Context, StagePlan
from pipeline.storage.output import Writer

type LabelPlan = StagePlan[ShardedArtifact | None, given.GivenLabels]


def _may_use_zero_shot(context: Context) -> bool:
    job = context.job
    return job.train.uses_names and any(settings.traits.may_read_text for settings in job.features.values())


def _count_matches(context: Context, labels: ShardedArtifact) -> list[int]:
    """Return each concept's number of labeled training videos. The counts are cached in the manifest."""
    identity = list(labels.compute_identity("train") or ())
    if labels.artifact.metadata.get("counted") != identity:
        counts = np.zeros(len(context.concepts), int)
        for shard in context.catalog.active_shards:
            pairs = read_label_pairs(labels, shard).filter(~pl.col("test"))
            counts += np.bincount(pairs["concept"], minlength=len(counts))
        labels.artifact.update_metadata(counted=identity, concepts=context.concept_names, matches=counts.tolist())
    return labels.artifact.metadata["matches"]


def _describe_unmatched(context: Context, labels: ShardedArtifact) -> list[str]:
    """Return a note on the concepts without a label or a positive annotation, once the labels are complete."""
    if labels.tasks:
        return []
    names = context.concept_names
    unmatched = [name for name, count in zip(names, _count_matches(context, labels), strict=True) if not count]
    if unmatched:
        positives = context.open_pair_files().read_annotations().filter(pl.col("value") == RELEVANT)
        annotated = {names[index] for index in positives["concept"].unique()}
        unmatched = [name for name in unmatched if name not in annotated]
    if not unmatched:
        return []
    if context.job.adapt:
        note = "concept[s] [has|have] no label and keep[s|] the source's classifier"
    elif _may_use_zero_shot(context):
        note = "concept[s] matched no training video, and use[s|] the zero-shot classifier"
    elif len(unmatched) == len(names) and not context.until.startswith(("labels", "features")):
        listed_names = format_truncated_list(unmatched)
        raise InputError(f"No concept matched any training video: {listed_names}. Add synonyms, or give `labels`.")
    else:
        note = "concept[s] matched no training video and get[s|] no classifier"
    return [f"{format_count(len(unmatched), note)}: {format_truncated_list(unmatched, 30)}."]


def plan_stage(context: Context) -> LabelPlan:
    job = context.job
    given_labels = None
    if job.labels or job.noise is not None:
        given_labels = given.GivenLabels(context)
        labels = given_labels.plan_labels()
        artifacts = [labels.artifact]
    elif context.catalog.totals.text_count or job.matcher.imagenet or _may_use_zero_shot(context):
        labels, artifacts = matched.plan_labels(context)
    elif context.until.startswith("features"):
        return StagePlan(None, artifacts=(), notes=context.describe_tables())
    else:
        catalog_notes = context.catalog.artifact.metadata.get("notes", [])
        column_notes = "".join(f" {note}" for note in catalog_notes if " columns " in note)
        raise InputError(
            "No video has a title, a description, tags or a descriptive file name to match. Give `metadata`, put "
            f"yt-dlp's .info.json files beside the videos, or give `labels`.{column_notes}"
        )
    unmatched_notes = _describe_unmatched(context, labels)
    notes = [*context.describe_tables(), *labels.artifact.metadata.get("notes", []), *unmatched_notes]
    return StagePlan(labels, artifacts, {"labels": labels.stats}, notes, work=given_labels)


def execute_stage(context: Context, plan: LabelPlan, writer: Writer) -> LabelPlan:
    labels = plan.result
    if not labels or not plan.is_stale:
        return plan
    if plan.work:
        plan.work.write_labels(labels, writer)
    else:
        labels = matched.write_labels(context, labels, writer)
    notes = [*plan.notes, *_describe_unmatched(context, labels)]
    return dataclasses.replace(plan, result=labels, stats={"labels": labels.stats}, notes=notes, work=None)
