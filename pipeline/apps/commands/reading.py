"""Access to the results of earlier runs, for the commands that only read a job's output."""

import contextlib
import dataclasses
import functools
import logging
import threading
from collections.abc import Iterator

from pipeline.apps.review.run_results import RunResults
from pipeline.config.settings import Job
from pipeline.data.catalog.cache_policy import CachePolicy
from pipeline.data.catalog.catalog import CATALOG_SETTINGS, Catalog
from pipeline.data.feature_store.provenance import check_compatibility
from pipeline.data.feature_store.scoring import Scanner
from pipeline.errors import InputError
from pipeline.models.publication import Publication, PublishedModel, encode_job_file, find_publication
from pipeline.models.records import read_record
from pipeline.models.stored import StoredModel
from pipeline.stages import evaluate, runner
from pipeline.stages.publish import differs_only_by_concepts
from pipeline.stages.stage import MODEL_STAGES, Context, StagePlan
from pipeline.storage.artifact import Artifact, ManifestEntry
from pipeline.storage.metadata import EvaluationMetadata
from pipeline.storage.output import Output

READ_POLICY = CachePolicy(read_only=True)
NON_CONTENT_STAGES = ("labels", "source job", "features.text")  # a reader of content features can skip these
_OPTIONAL_STAGES = ("download", "catalog", "duplicates", "evaluate", "index")  # readers work even if these are stale
_MODEL_UPDATE_STAGES = {"labels", "features.text", *MODEL_STAGES}  # new annotations or concepts make only these stale
_SOURCE_CHECK_TIMEOUT_SECONDS = 3.0

_log = logging.getLogger(__name__)


def load_stored_catalog(context: Context) -> Catalog:
    catalog = Catalog.load(context.output, context.job)
    if not catalog.shards:
        raise InputError(f"There are no results in {context.job.output}. Run the job first.")
    return catalog


def _list_stale_stages(job_plan: runner.JobPlan) -> list[str]:
    return [name for name, stats in job_plan.stats.items() if stats.reason and name not in _OPTIONAL_STAGES]


def check_up_to_date(job: Job, stale_stages: list[str]) -> None:
    if stale_stages:
        raise InputError(
            f"The results in {job.output} are not up to date for this job ({', '.join(stale_stages)}). Run it first."
        )


def _has_source_changed(job: Job) -> bool:
    """Return whether a run would change the catalog's videos or texts. Touching or copying a file does not."""
    with contextlib.ExitStack() as lifetime:
        context = runner.create_context(job, READ_POLICY, "catalog", True, lifetime)
        stored = load_stored_catalog(context).totals
        job_plan = runner.process_stages(context)
    if "download" in job_plan.plans and job_plan.plans["download"].is_stale:
        return True
    planned = job_plan.context.catalog.totals
    return (stored.text_digest, stored.train_digest) != (planned.text_digest, planned.train_digest)


def check_source_changes(job: Job) -> list[str]:
    """Log and return a note if the source or its metadata has changed, or cannot be checked within the timeout."""
    problems = ["is too large to check for changes now"]

    def compare_catalogs() -> None:
        try:
            problems[:] = ["has changed since the last run"] if _has_source_changed(job) else []
        except InputError, OSError:
            problems[:] = ["has changed or cannot be read now"]

    thread = threading.Thread(target=compare_catalogs, daemon=True)
    thread.start()
    thread.join(_SOURCE_CHECK_TIMEOUT_SECONDS)
    advice = "These results are from the last run; `webly run` updates them."
    notes = [f"The job's source or metadata {problem}. {advice}" for problem in problems]
    for note in notes:
        _log.warning(note)
    return notes


def _plan_for_reading(context: Context, skip: tuple[str, ...], check_source: bool) -> runner.JobPlan:
    """Plan on the stored catalog if it was built with this job's settings, and else on the job's own."""
    catalog = load_stored_catalog(context)
    metadata = catalog.artifact.metadata
    if catalog.is_intact and "settings" not in metadata:
        # Format 1 does not record the catalog's settings. It is used unless the job's own catalog has all its results.
        with contextlib.suppress(InputError):
            job_plan = runner.process_stages(dataclasses.replace(context, output=Output(context.job.output)), skip=skip)
            if not _list_stale_stages(job_plan):
                return job_plan
    elif not catalog.is_intact or metadata["settings"] != context.job.compute_signature(CATALOG_SETTINGS):
        return runner.process_stages(context, skip=skip)
    notes = [*metadata["notes"], *(check_source_changes(context.job) if check_source else [])]
    catalog_plan: StagePlan[Catalog] = StagePlan(catalog, (catalog.artifact, catalog.texts), notes=notes)
    return runner.process_stages(context, skip=(*skip, "download"), completed={"catalog": catalog_plan})


@contextlib.contextmanager
def open_stored_results(
    job: Job, until: str | None, skip: tuple[str, ...] = (), allow_stale: bool = False, check_source: bool = True
) -> Iterator[runner.JobPlan]:
    """Yield the job's plan up to `until`. Without `allow_stale`, raise InputError if a required stage is stale.

    `check_source` adds a note if the source has changed, which takes up to _SOURCE_CHECK_TIMEOUT_SECONDS.
    """
    with contextlib.ExitStack() as lifetime:
        context = runner.create_context(job, READ_POLICY, until, False, lifetime)
        job_plan = _plan_for_reading(context, skip, check_source)
        if published := job_plan.context.get_input("publish", PublishedModel):
            published.check_readable()
        if not allow_stale:
            check_up_to_date(job, _list_stale_stages(job_plan))
        yield job_plan


def _find_job_publication(output: Output, job: Job) -> Publication | None:
    """Return the publication whose current or latest model this job made. It may have gained `reviewed` since."""
    job_without_annotations = job.model_copy(update={"reviewed": None})
    signatures = (job.compute_signature(), job_without_annotations.compute_signature())
    by_current = find_publication(output, "job", *signatures)
    publication = by_current or find_publication(output, "job", *signatures, entry_name="latest")
    if not publication and job.listed and job.job_file:  # the signature includes a list of concepts, which may be new
        publication = find_publication(output, "job_file", encode_job_file(output, job.job_file))
        if publication and not differs_only_by_concepts(job, read_record(output, publication.read_current()["model"])):
            return None
    return publication


def resolve_model(job_plan: runner.JobPlan) -> tuple[StoredModel, EvaluationMetadata]:
    """Return the stored model that a job refers to, and its evaluation, which may be empty.

    If the job is up to date, that is its model, or the current one after a hold or a promotion. Otherwise it is the
    job's current model, provided that the content features are complete. InputError is raised if there is neither.
    """
    context = job_plan.context
    stale_stages = _list_stale_stages(job_plan)
    model = context.model
    evaluation = context.get_input("evaluate", Artifact)
    if (stale_stages or not model) and (publication := _find_job_publication(context.output, context.job)):
        entry = publication.read_current()
        model = StoredModel(context.output, entry["model"])
        evaluation = context.output.open_artifact(entry["evaluation"], ManifestEntry) if "evaluation" in entry else None
    elif model and model != context.trained_model:
        directory = read_record(context.output, model.key).get("evaluation")
        evaluation = context.output.open_artifact(directory, ManifestEntry) if directory else None
    if not model or not model.exists or not _MODEL_UPDATE_STAGES.issuperset(stale_stages):
        check_up_to_date(context.job, stale_stages or ["train"])
    assert model
    keys = {name: modality.key for name, modality in context.feature_store.features.items()}
    check_compatibility(keys, read_record(context.output, model.key).get("encoders", {}), f"model {model.key}")
    return model, evaluation.metadata if evaluation else {}


def load_search_model(job: Job) -> tuple[Context, StoredModel]:
    """Return the job's results and its model. A published model is found even if the labels cannot be read."""
    with contextlib.ExitStack() as lifetime:
        try:
            job_plan = lifetime.enter_context(open_stored_results(job, "train", allow_stale=True))
        except InputError:
            if not _find_job_publication(Output(job.output), job):
                raise
            job_plan = lifetime.enter_context(open_stored_results(job, "duplicates", NON_CONTENT_STAGES))
        return job_plan.context, resolve_model(job_plan)[0]


@contextlib.contextmanager
def open_run_results(job: Job, until: str = "evaluate", check_source: bool = True) -> Iterator[RunResults]:
    """Yield the job's model and evaluation, for the review, the report and the data set export."""
    with open_stored_results(job, until, allow_stale=True, check_source=check_source) as job_plan:
        context = job_plan.context
        model, evaluation = resolve_model(job_plan)
        scanner = Scanner(context.feature_store.content, model.directory, context.executor, context.timings)
        is_current = not _list_stale_stages(job_plan)
        pair_files = context.open_pair_files()
        load_statistics = functools.partial(evaluate.load_statistics, context, model, evaluation)
        yield RunResults(
            job, pair_files, context.labels, scanner, model, evaluation, job_plan.notes, is_current, load_statistics
        )
