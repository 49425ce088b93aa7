"""What a job's pending work will cost in time, cores and storage, extrapolated from what its output has stored."""

from dataclasses import dataclass
from typing import Any

import polars as pl

from pipeline.data.catalog.cache_policy import StageStats
from pipeline.data.catalog.sharded_artifact import ShardedArtifact
from pipeline.stages import download
from pipeline.stages.runner import JobPlan
from pipeline.stages.stage import StagePlan
from pipeline.storage.artifact import Artifact
from pipeline.storage.timings import Timing

SECONDS_PER_HOUR = 3600
# The names under which a stage is timed, where they differ from the stage's name.
_TIMED_TASKS = {"features": ["features"], "features.text": ["features.text"], "evaluate": ["evaluate", "ranking"]}
_WHOLE_CORPUS_STAGES = ("duplicates", "train", "adapt", "fusion", "evaluate")
_UNTIMED_STAGES = ("catalog", "scores")  # planning does the catalog's work, and `scores` only copies a model
_DOMINANT_TASKS = frozenset({"download", "features"})  # an estimate with neither would mislead
_BYTES_PER_FEATURE_VALUE = 4


@dataclass(frozen=True)
class TimeEstimate:
    """The totals are None if they would omit most of the work."""

    seconds: float | None
    core_hours: float | None
    unmeasured_stages: list[str]  # stale, never timed, and omitted from the totals


def _count_pending_downloads(job_plan: JobPlan) -> int:
    return job_plan.stats.get(download.STAGE, StageStats()).computed_count


def _count_pending_work(job_plan: JobPlan) -> dict[str, int]:
    """Return the pending count of each stale stage, including the videos that have yet to be downloaded."""
    download_count = _count_pending_downloads(job_plan)
    counts = {stage: stats.computed_count + download_count for stage, stats in job_plan.stats.items()}
    if download_count:
        counts[download.STAGE] = download_count
        if "catalog" not in job_plan.plans and job_plan.context.until != download.STAGE:  # it cannot be planned yet
            counts["features"] = download_count
    return {stage: count for stage, count in counts.items() if count and stage not in _UNTIMED_STAGES}


def _extrapolate_seconds(timing: Timing, stage: str, pending_count: int, video_count: int) -> float:
    if stage in _WHOLE_CORPUS_STAGES:
        scale = video_count / max(timing.video_count, 1)
    else:
        scale = pending_count / max(timing.count, 1)
    return timing.startup_seconds + (timing.seconds - timing.startup_seconds) * scale


def estimate_time(job_plan: JobPlan) -> TimeEstimate:
    """Extrapolate the run's duration and its core-hours from the output's timings."""
    context = job_plan.context
    timings = context.timings.by_task
    video_count = context.catalog.count_videos() if "catalog" in job_plan.plans else 0
    video_count += _count_pending_downloads(job_plan)
    seconds: dict[str, float] = {}  # by task
    unmeasured_tasks: dict[str, str] = {}  # by stage
    for stage, pending_count in _count_pending_work(job_plan).items():
        for task in _TIMED_TASKS.get(stage) or _TIMED_TASKS.get(stage.partition(".")[0]) or [stage]:
            if task in timings:
                estimate = _extrapolate_seconds(timings[task], stage, pending_count, video_count)
                seconds[task] = max(seconds.get(task, 0), estimate)
            elif stage != "evaluate":  # without ground truth it is fast and never timed
                unmeasured_tasks[stage] = task
    has_dominant_task = _DOMINANT_TASKS.intersection(seconds)
    omits_dominant_task = _DOMINANT_TASKS.intersection(unmeasured_tasks.values())
    if unmeasured_tasks and (not seconds or (omits_dominant_task and not has_dominant_task)):
        return TimeEstimate(None, None, list(unmeasured_tasks))
    current_core_count = context.executor.count_cores()  # for the timings of earlier releases
    core_seconds = sum(seconds[task] * (timings[task].core_count or current_core_count) for task in seconds)
    core_hours = float(f"{core_seconds / SECONDS_PER_HOUR:.4g}")
    return TimeEstimate(round(sum(seconds.values()), 1), core_hours, list(unmeasured_tasks))


def _sum_file_sizes(artifact: Artifact[Any]) -> int:
    return sum(entry.size for entry in artifact.entries.values())


def _get_download_sizes(job_plan: JobPlan) -> pl.Series:
    """Return the size of each downloaded video of the job."""
    if not {download.STAGE, "catalog"} <= job_plan.plans.keys():
        return pl.Series(dtype=pl.Int64)
    return job_plan.context.catalog.get_all_rows().filter("present")["size"]


def measure_stored_bytes(job_plan: JobPlan) -> int:
    """Return the size of the job's stored results. It comes from the manifests, so no directory is listed."""
    artifacts = {artifact.directory: artifact for artifact in job_plan.artifacts}
    return sum(map(_sum_file_sizes, artifacts.values())) + int(_get_download_sizes(job_plan).sum())


def _estimate_row_bytes(sharded: ShardedArtifact) -> float | None:
    """Return the size of one video's row, or None if neither a row nor the feature dimension is stored."""
    shards = sharded.catalog.shards
    entries = {name: entry for name, entry in sharded.artifact.entries.items() if name in shards}
    # Under `limit` or `budget` a shard has placeholder rows, whose size differs from that of computed ones.
    full_shards = [name for name, entry in entries.items() if 0 < shards[name].row_count == entry.ok_count]
    vector_bytes = _BYTES_PER_FEATURE_VALUE * sharded.artifact.metadata.get("width", 0)
    measured_shards = full_shards or list(entries)
    if row_count := sum(shards[name].row_count for name in measured_shards):
        return max(sum(entries[name].size for name in measured_shards) / row_count, vector_bytes)
    return vector_bytes or None


def _list_sharded_results(plan: StagePlan[Any, Any]) -> list[ShardedArtifact]:
    results = plan.result.values() if isinstance(plan.result, dict) else [plan.result]
    return [result for result in results if isinstance(result, ShardedArtifact)]


def estimate_written_bytes(job_plan: JobPlan) -> int | None:
    """Return the size of the pending downloads, features and labels, or None if most of that is unknown."""
    download_count = _count_pending_downloads(job_plan)
    video_sizes = _get_download_sizes(job_plan)
    if download_count and video_sizes.is_empty():
        return None
    total_bytes = download_count * float(video_sizes.sum()) / max(len(video_sizes), 1)
    for stage, plan in job_plan.plans.items():
        for sharded in _list_sharded_results(plan):
            if pending_count := sharded.stats.computed_count + download_count:
                row_bytes = _estimate_row_bytes(sharded)
                if row_bytes is None and stage == "features" and not download_count:
                    return None
                total_bytes += (row_bytes or 0) * pending_count
    return round(total_bytes)
