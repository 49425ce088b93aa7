"""The table of stages, and the one pass over it that `run`, `status`, `clean` and the readers share."""

import contextlib
import dataclasses
import functools
import logging
import operator
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.config.settings import RECORDS, Job
from pipeline.data.catalog.cache_policy import CachePolicy, StageStats
from pipeline.encoders.spec import compute_encoder_key
from pipeline.errors import InputError, format_suggestion
from pipeline.models.model import read_description
from pipeline.readers.annotations.pairs import read_judgments
from pipeline.readers.concepts import Concept, list_known_names
from pipeline.runtime import connection
from pipeline.runtime.executor import Executor
from pipeline.stages import (
    adapt,
    catalog,
    download,
    duplicates,
    evaluate,
    features,
    fusion,
    given_model,
    index,
    labels,
    publish,
    source_job,
    text,
    train,
)
from pipeline.stages.evaluate import labels as label_metrics
from pipeline.stages.failure_rate import Attempts
from pipeline.stages.stage import MODEL_STAGES, Context, Stage, StagePlan
from pipeline.storage import marker
from pipeline.storage.artifact import Artifact
from pipeline.storage.output import Output, Writer, open_writer
from pipeline.storage.timings import Timings

_DATA_STAGES = ("catalog", "labels", "features", "features.text", "duplicates")
_DATA_AND_MODEL_STAGES = (*_DATA_STAGES, *MODEL_STAGES)
# In execution order. A new stage is a module that implements `StageModule`, and one line here.
STAGES = [
    Stage("download", download, (), None, lambda job: "urls" in job.sources),
    Stage("catalog", catalog, ("download",)),
    Stage("labels", labels, ("catalog",), "labels", lambda job: job.has_concepts and not job.model),
    Stage("labels.metrics", label_metrics, ("catalog", "labels")),
    Stage("source job", source_job, (), None, lambda job: job.adapt),
    Stage("features", features, ("catalog", "source job"), "features/[^/]+"),
    Stage("features.text", text, ("catalog", "labels"), "features/text", text.applies_to_job),
    Stage("duplicates", duplicates, ("catalog", "features"), "duplicates"),
    Stage("scores", given_model, _DATA_STAGES, "models", lambda job: job.model),
    Stage("adapt", adapt, (*_DATA_STAGES, "source job"), "models", lambda job: job.adapt),
    Stage("train", train, _DATA_STAGES, "models", lambda job: not job.model and not job.adapt),
    Stage("fusion", fusion, (*_DATA_STAGES, "adapt", "train"), "models", lambda job: job.fusion),
    Stage("publish", publish, (*_DATA_AND_MODEL_STAGES, "source job")),
    Stage("evaluate", evaluate, (*_DATA_AND_MODEL_STAGES, "source job", "publish"), "evaluations"),
    Stage("index", index, (*_DATA_AND_MODEL_STAGES, "publish"), "index"),
]
_UNLISTED_STAGES = ("labels.metrics", "source job", "features.text", "scores", "publish")  # for --until and --force
_MAX_CORRUPTION_RETRIES = 3
_log = logging.getLogger(__name__)


def check_stage_name(name: str, option: str) -> None:
    """Raise InputError unless `name` is a valid value of the command-line `option`."""
    names = [stage.name for stage in STAGES if stage.name not in _UNLISTED_STAGES]
    if name not in names and not name.startswith("features."):
        hint = format_suggestion(name, names) or f" The stages are {', '.join(names)} and features.MODALITY."
        raise InputError(f"{option}: there is no stage '{name}'.{hint}")


def get_last_stage(job: Job) -> str | None:
    """Return the last stage that the job has the inputs for, or None if it can run every stage."""
    if job.source:
        return None if job.has_concepts else "features"
    return "labels" if job.has_concepts else "catalog"


def select_stages(job: Job, until: str | None, skip: Collection[str] = ()) -> list[Stage]:
    """Return the stages up to `until` that apply to the job, in dependency order."""
    if not job.has_concepts and not (until or "").startswith(("download", "catalog", "features", "duplicates")):
        raise InputError(
            "The job has no concepts, so it can run only `--until features`. "
            "Set `concepts`, or run `webly suggest JOB --write concepts.csv` to find candidates."
        )
    if until == "download" and "urls" not in job.sources:
        raise InputError("--until download needs a job with `urls`.")
    stages = {stage.name: stage for stage in STAGES}
    if job.matcher.imagenet:  # ImageNet labels are predicted from the rgb features
        stages["labels"] = dataclasses.replace(stages["labels"], needs=("catalog", "features"))
    names = list(stages)
    if until in MODEL_STAGES:
        until = "publish"
    elif until and until not in stages:  # `features.MODALITY`, for a content modality
        until = "features"
        skip = [*skip, "features.text"]
    if until:
        last_index = max(index for index, name in enumerate(names) if name == until or name.startswith(f"{until}."))
        names = names[: last_index + 1]
    selected: dict[str, Stage] = {}

    def add_stage(name: str) -> None:
        if name not in selected and name not in skip and stages[name].applies(job):
            for dependency in stages[name].needs:
                add_stage(dependency)
            selected[name] = stages[name]

    for name in names:
        add_stage(name)
    return list(selected.values())


@dataclass(frozen=True)
class JobPlan:
    """The plans of a job's stages, before or after execution. `context` has all their results as its inputs."""

    context: Context
    plans: dict[str, StagePlan[Any, Any]]

    @property
    def artifacts(self) -> list[Artifact[Any]]:
        return [artifact for plan in self.plans.values() for artifact in plan.artifacts]

    @property
    def stats(self) -> dict[str, StageStats]:
        return {name: stats for plan in self.plans.values() for name, stats in plan.stats.items()}

    @property
    def attempts(self) -> Attempts:
        return functools.reduce(Attempts.chain_stage, (plan.attempts for plan in self.plans.values()))

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for plan in self.plans.values() for note in plan.notes))

    @property
    def metrics(self) -> dict[str, float]:
        return {name: value for plan in self.plans.values() for name, value in plan.measurement.values.items()}

    @property
    def baselines(self) -> dict[str, dict[str, float]]:
        """The chance level and the zero-shot value of each metric that has one."""
        return functools.reduce(operator.or_, (plan.measurement for plan in self.plans.values())).baselines


def _check_input_files(context: Context) -> None:
    """Validate the files that only later stages read, so that an error is reported before the long stages run."""
    job = context.job
    if not job.source and context.until not in ("catalog", "labels"):
        raise InputError("A job with metadata and no videos, youtube8m or table can only run `--until labels`.")
    for name, settings in job.features.items():
        compute_encoder_key(context.output.checksum, name, settings)
    for setting, location in (("truth", job.truth), ("reviewed", job.reviewed)):
        if location and location != RECORDS:
            context.output.checksum(location, setting)
            table = job.get_table(setting, list_known_names(context.concepts))
            next(read_judgments(table, required=setting == "reviewed"), None)


def create_context(
    job: Job,
    policy: CachePolicy,
    until: str | None,
    quiet: bool,
    lifetime: contextlib.ExitStack,
    has_lease: bool = False,
) -> Context:
    """Return a context without stage results. If it starts Ray, Ray is shut down when `lifetime` closes."""
    concepts = job.read_concepts()
    if job.model and not concepts:
        concepts = [Concept(name) for name in read_description(job.model)["concepts"]]

    def process_other_job(other_job: Job, should_execute: bool) -> Context:
        if should_execute:
            return run_job(other_job, CachePolicy(), "train", quiet, lifetime).context
        return process_stages(create_context(other_job, CachePolicy(read_only=True), "train", quiet, lifetime)).context

    output = Output(job.output, has_lease)
    executor = Executor(job.resources, lifetime)
    timings = Timings(job.output, quiet, executor.count_cores)
    return Context(job, concepts, output, policy, executor, timings, until or "", process_other_job)


def process_stages(
    context: Context,
    writer: Writer | None = None,
    skip: Collection[str] = (),
    completed: Mapping[str, StagePlan[Any, Any]] | None = None,
) -> JobPlan:
    """Plan each stage that is not `completed`. With a `writer`, also execute it before planning the next one."""
    plans = dict(completed or {})

    def bind_inputs(names: Collection[str]) -> Context:
        inputs = {name: plans[name].result for name in names if name in plans}
        stale_inputs = frozenset(name for name in inputs if plans[name].is_stale)
        return dataclasses.replace(context, inputs=inputs, stale_inputs=stale_inputs)

    if not context.policy.read_only:
        _check_input_files(context)
    for stage in select_stages(context.job, context.until, skip):
        if stage.name in plans:
            continue
        stage_context = bind_inputs(stage.needs)
        plans[stage.name] = stage.module.plan_stage(stage_context)
        _log.info("%s: %s", stage.name, plans[stage.name].stats or "no statistics")
        if writer:
            plans[stage.name] = stage.module.execute_stage(stage_context, plans[stage.name], writer)
            writer.commit_all(context.output)
            context.timings.save(video_count=plans["catalog"].result.count_videos() if "catalog" in plans else 0)
        if plans[stage.name].blocks_later_stages:
            break
    return JobPlan(bind_inputs(plans), plans)


def run_job(
    job: Job,
    policy: CachePolicy,
    until: str | None,
    quiet: bool,
    lifetime: contextlib.ExitStack | None = None,
    skip: Collection[str] = (),
) -> JobPlan:
    """Bring the job's output up to date. Without a `lifetime`, Ray is shut down before the lease is released."""
    if connection.is_in_job_cache(job.output):
        raise InputError(
            f"The output {job.output} is inside Ray's copy of the working directory, which Ray deletes. "
            "Set `output` to a URI, or to an absolute path on a disk that every node mounts."
        )
    with open_writer(job.output) as writer, contextlib.ExitStack() as default_lifetime:
        marker.write_marker(job.output, job.kept_defaults, job.dump_portable(include_defaults=True))
        retry_count = 0
        while True:
            context = create_context(job, policy, until, quiet, lifetime or default_lifetime, has_lease=True)
            try:
                with context.timings.enable_checkpoints():
                    return process_stages(context, writer, skip)
            except Exception as error:  # corruption that preserves a file's size and mtime shows only on reading it
                if retry_count == _MAX_CORRUPTION_RETRIES or not writer.delete_corrupt_files(error):
                    raise
                retry_count += 1
