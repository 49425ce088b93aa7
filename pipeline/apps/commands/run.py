"""Runs a job, or reports what a run would compute."""

import contextlib
import os
from collections.abc import Iterable
from typing import Any

from pipeline.apps import estimates
from pipeline.apps.run_log import record_run
from pipeline.config.document import JobLike
from pipeline.config.loading import load_job
from pipeline.config.settings import Job
from pipeline.data.catalog.cache_policy import CachePolicy, StageStats
from pipeline.errors import FailureRateError
from pipeline.models.publication import PublishedModel
from pipeline.stages import runner

_ASSUMED_VIDEOS_PER_CORE_SECOND = 0.5  # for an output without timings


def _summarize_stage(stats: StageStats) -> dict[str, Any]:
    counts = {"computed": stats.computed_count, "reused": stats.reused_count, "failed": stats.failed_count}
    return counts | ({"precision": stats.precision} if stats.precision else {})


def _summarize_run(job_plan: runner.JobPlan) -> dict[str, Any]:
    context = job_plan.context
    published = context.get_input("publish", PublishedModel)
    trained = context.trained_model
    summary: dict[str, Any] = {}
    if context.until == "labels" and context.labels and not context.labels.tasks:
        summary["matches"] = dict(zip(context.concept_names, context.labels.artifact.metadata["matches"], strict=True))
    return summary | {
        "stages": {stage: _summarize_stage(stats) for stage, stats in job_plan.stats.items()},
        "metrics": job_plan.metrics,
        "baselines": job_plan.baselines,
        "concepts_not_learned": trained.list_concepts_not_learned() if trained else [],
        "why": {stage: stats.reason for stage, stats in job_plan.stats.items() if stats.reason},
        "notes": job_plan.notes,
        "output": context.job.output,
        "model": published.publication.directory if published else None,
        "held_back": published.held_back if published else None,
    }


def _execute_job(job: Job, policy: CachePolicy, until: str | None, quiet: bool) -> dict[str, Any]:
    """Run the job and return its summary. Raise FailureRateError if it exceeds `max_failure_rate`."""
    try:
        job_plan = runner.run_job(job, policy, until, quiet)
    except FailureRateError as error:  # a stage has stopped the run
        empty_summary = {"stages": {}, "metrics": {}, "baselines": {"chance": {}, "zero_shot": {}}, "notes": []}
        error.result = empty_summary | {"output": job.output, "model": None} | error.result
        raise
    attempts = job_plan.attempts
    summary = _summarize_run(job_plan) | {"failures": attempts.summarize_counts()}
    if attempts.exceeds_limit(job.max_failure_rate):
        outcome = "The run completed without them, and its results are saved."
        raise FailureRateError(attempts.describe_exceeded_limit(job.max_failure_rate, outcome), summary)
    return summary


def run(
    job: JobLike,
    *overrides: str,
    until: str | None = None,
    force: str | Iterable[str] = (),
    retry_failed: bool = False,
    quiet: bool = False,
) -> dict[str, Any]:
    """Bring the job's output up to date, and return what `webly run --json` prints.

    If more videos fail than `max_failure_rate` allows, raise FailureRateError, which has that document as `result`.
    """
    forced = frozenset([force] if isinstance(force, str) else force)
    if until:
        runner.check_stage_name(until, "--until")
    for stage in forced:
        runner.check_stage_name(stage, "--force")
    if any(stage.startswith(("features", "labels")) for stage in forced):
        forced |= {"train", "adapt"}
    settings = load_job(job, overrides, for_run=True)
    options = {"until": until, "force": sorted(forced), "retry_failed": retry_failed}
    with record_run(settings.output, {"job": settings.job_file, "overrides": overrides} | options) as run_log:
        try:
            summary = _execute_job(settings, CachePolicy(forced, retry_failed), until, quiet)
        except FailureRateError as error:
            error.result["log"] = run_log.location
            run_log.record_result(error.result)
            raise
        summary["log"] = run_log.location
        run_log.record_result(summary)
    return summary


def _note_newer_defaults(job: Job, job_with_latest_defaults: Job) -> list[str]:
    """Return a note if the latest defaults give other features than the defaults stored in the job's output."""

    def dump_modalities(settings: Job) -> dict[str, Any]:
        document = settings.model_dump(include={"features", "text"})
        return document["features"] | {"text": document["text"]}

    stored = dump_modalities(job)
    latest = dump_modalities(job_with_latest_defaults)
    changed = [name for name in stored | latest if stored.get(name) != latest.get(name)]
    if not changed:
        return []
    return [
        f"This output keeps the defaults that it was created with, and there are newer ones for {', '.join(changed)}. "
        "To use them, run once with defaults=latest, which recomputes those features."
    ]


def _note_suggested_budget(job_plan: runner.JobPlan, seconds: float | None) -> list[str]:
    """Return a note that suggests a `budget` if extraction would take hours."""
    job = job_plan.context.job
    stages = [f"features.{modality}" for modality in job.features]
    video_count = max((stats.computed_count for stage, stats in job_plan.stats.items() if stage in stages), default=0)
    seconds = seconds or video_count / _ASSUMED_VIDEOS_PER_CORE_SECOND / (os.cpu_count() or 1)
    if job.budget or job.model or not video_count or seconds < 2 * estimates.SECONDS_PER_HOUR:
        return []
    videos_per_hour = video_count * estimates.SECONDS_PER_HOUR / seconds
    budget = int(float(f"{max(videos_per_hour, 1):.1g}"))  # one significant digit
    return [f"For a first model in about an hour, set budget={budget}. A later run reuses the extracted features."]


def status(job: JobLike, *overrides: str, until: str | None = None, quiet: bool = False) -> dict[str, Any]:
    """Return what a run would compute and why, with its estimated `seconds`, `core_hours` and written `bytes`.

    An estimate is None until the output has the measurements for it. No result is changed.
    """
    if until:
        runner.check_stage_name(until, "--until")
    settings = load_job(job, overrides, for_run=True)
    with contextlib.ExitStack() as lifetime:
        until = until or runner.get_last_stage(settings)
        job_plan = runner.process_stages(runner.create_context(settings, CachePolicy(), until, quiet, lifetime))
    summary = _summarize_run(job_plan)
    time_estimate = estimates.estimate_time(job_plan)
    summary["notes"] += _note_newer_defaults(settings, load_job(job, overrides, with_output=False))
    summary["notes"] += _note_suggested_budget(job_plan, time_estimate.seconds)
    return summary | {
        "seconds": time_estimate.seconds,
        "core_hours": time_estimate.core_hours,
        "unmeasured_stages": time_estimate.unmeasured_stages,
        "bytes": estimates.estimate_written_bytes(job_plan),
        "stored_bytes": estimates.measure_stored_bytes(job_plan),
    }
