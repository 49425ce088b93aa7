"""Remove the artifacts that the job's plan does not need, and compact its shards."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass
from typing import Any

from pipeline.apps.commands.reading import READ_POLICY, check_up_to_date, load_stored_catalog
from pipeline.apps.review import candidates
from pipeline.config.document import JobLike
from pipeline.config.loading import load_job
from pipeline.config.settings import Job
from pipeline.data.catalog.catalog import MEMBERSHIP_SETTINGS
from pipeline.data.catalog.compaction import compact_shards
from pipeline.data.catalog.recovery import list_content_directories
from pipeline.data.catalog.row_assignment import choose_shard_size
from pipeline.data.catalog.sharded_artifact import ShardEntry
from pipeline.encoders.spec import compute_encoder_key
from pipeline.errors import InputError, WeblyError, format_count
from pipeline.models import portable
from pipeline.models.history import list_models, list_retained_models
from pipeline.models.publication import MIRRORED_FILES, TRIAL_SUFFIX, Publication, PublishedModel, list_publications
from pipeline.models.records import HISTORY_DIRECTORY, ModelRecord, list_records
from pipeline.models.stored import ZERO_SHOT_DIRECTORY, StoredModel
from pipeline.readers.urls.store import DIRECTORY as DOWNLOAD_DIRECTORY
from pipeline.readers.urls.url_source import UrlSource
from pipeline.stages import catalog as catalog_stage
from pipeline.stages import publish, runner
from pipeline.stages.gate import LABEL_SAMPLE_FILE
from pipeline.stages.stage import Context
from pipeline.storage import files, marker
from pipeline.storage.artifact import delete_artifact
from pipeline.storage.lease import Lease
from pipeline.storage.output import Output, Writer, open_writer

Consent = bool | Callable[[list[dict[str, Any]]], bool]

_KEY_PATTERN = "[0-9a-f]{16}"
# The parents of artifacts that `STAGES` does not name. Only earlier releases wrote `scores`.
_OTHER_PARENTS = ("fitted", candidates.CACHE_DIRECTORY, "scores")
_MODEL_PREFIXES = ("models/", "evaluations/", "checkpoints/", "index/", f"{candidates.CACHE_DIRECTORY}/")
# webly's files that `delete_artifact` skips: those without a checksum in their name, and those in subdirectories.
_AUXILIARY_FILE = re.compile(
    rf"(?P<artifact>(?:models|evaluations)/{_KEY_PATTERN})/(model\.json|events\.out\.tfevents\.0\.webly"
    rf"|{'|'.join(map(re.escape, (LABEL_SAMPLE_FILE, *MIRRORED_FILES)))}"
    rf"|{ZERO_SHOT_DIRECTORY}/(model\.json|weights-{_KEY_PATTERN}\.safetensors))"
    rf"|checkpoints/{_KEY_PATTERN}/(state\.safetensors|checkpoint_.*|\.validate_storage_marker)"
    rf"|checkpoints/{_KEY_PATTERN}/(progress\.json|ray-[0-9a-f]{{8}}/.*)"  # of release 0.2.0
    rf"|(.*/)?{re.escape(files.TEMP_FILE_PREFIX)}[0-9a-f]{{8}}-draft"
)
_MASKED_ROWS_PATH = "features"  # the path of the item that stands for the rows of removed or replaced videos


@dataclass
class _Item:
    """An unused artifact. The field names are the keys of `clean --json`."""

    path: str
    what: str
    bytes: int
    removed: bool  # content features and published models are removed only with consent


def _measure_artifacts(listing: dict[str, files.Stat]) -> Counter[str]:
    """Return the size in bytes of each artifact in `listing`, by its directory relative to the output."""
    parents = "|".join([*_OTHER_PARENTS, *(stage.directory for stage in runner.STAGES if stage.directory)])
    pattern = re.compile(rf"((?:{parents})/{_KEY_PATTERN})/(?:{ZERO_SHOT_DIRECTORY}/)?[^/]+")
    sizes = Counter[str]()
    for path, stat in listing.items():
        if match := pattern.fullmatch(path):
            sizes[match[1]] += stat.size
    return sizes


def _list_job_file_features(output: Output, base_job: Job, content_directories: list[str]) -> set[str]:
    """Return the feature directories that the job needs without its overrides. These are never removed."""
    if not base_job.has_videos:
        return {directory for directory in content_directories if directory.split("/")[1] not in base_job.dropped}
    directories = set()
    for name, settings in base_job.features.items():
        with contextlib.suppress(InputError):  # the weights may be set only by an override
            directories.add(f"features/{name}/{compute_encoder_key(output.checksum, name, settings)}")
    return directories


def _list_masked_rows(context: Context, directories: Collection[str]) -> list[_Item]:
    """Return an item for the features of the videos that were replaced or removed from the source, if there are any."""
    catalog = context.catalog
    fractions = {shard: 1 - entry.retained_count / entry.row_count for shard, entry in catalog.shards.items()}
    size = sum(
        entry.size * fractions.get(shard, 0)
        for directory in sorted(directories)
        for shard, entry in context.output.open_artifact(directory, ShardEntry).entries.items()
    )
    count = catalog.totals.row_count - catalog.totals.retained_count
    description = f"features of {format_count(count, 'video[s] that [is|are]')} gone or replaced"
    return [_Item(_MASKED_ROWS_PATH, description, round(size), False)] if count else []


def _list_retained_artifacts(publication: Publication, records: list[ModelRecord]) -> list[str]:
    """Return the directories of the models that stay available to `promote`, and of their evaluations."""
    retained = list_retained_models(publication, records)
    models = [f"models/{key}" for record in retained for key in (record["model"], record.get("base")) if key]
    return models + [record["evaluation"] for record in retained if "evaluation" in record]


def _list_published_artifacts(output: Output, records: list[ModelRecord]) -> dict[str, str]:
    """Return the publication's name by the directory of each artifact that it retains. Trials are left out."""
    return {
        directory: publication.name
        for publication in list_publications(output)
        if not publication.name.endswith(TRIAL_SUFFIX)
        for directory in _list_retained_artifacts(publication, records)
    }


def _remove_unused_encoders(output: Output) -> None:
    """Delete the copies of custom encoders that no stored model uses."""
    records = [record for record in list_records(output) if StoredModel(output, record["model"]).exists]
    encoders = {encoder["key"]: encoder for record in records for encoder in record.get("encoders", {}).values()}
    portable.remove_unused_encoders(encoders, output.get_path(HISTORY_DIRECTORY))


def _list_unused_items(job_plan: runner.JobPlan, base_job: Job, sizes: Counter[str]) -> list[_Item]:
    context = job_plan.context
    output = context.output
    required = {artifact.directory for artifact in job_plan.artifacts}
    records = list_models(output)
    if job_model := context.get_input("publish", PublishedModel):
        required.update(map(output.get_path, _list_retained_artifacts(job_model.publication, records)))
    if context.model:
        required.add(candidates.open_cache(output, context.model.key, context.catalog.totals.state_digest).directory)
    content_directories = list_content_directories(output.location)
    unused = {directory for directory in sizes if output.get_path(directory) not in required}
    unused -= _list_job_file_features(output, base_job, content_directories)
    published = _list_published_artifacts(output, records)
    items = []
    for path in sorted(unused):
        if path in published:
            items.append(_Item(path, f"a result of the job that made {published[path]}", sizes[path], removed=False))
        elif path.startswith(("models/", "evaluations/")):
            items.append(_Item(path, "an earlier model or evaluation", sizes[path], removed=True))
        elif path in content_directories:
            items.append(_Item(path, "features of other settings", sizes[path], removed=False))
        else:
            items.append(_Item(path, "a result of other settings", sizes[path], removed=True))
    if base_job.compute_signature(MEMBERSHIP_SETTINGS) == context.job.compute_signature(MEMBERSHIP_SETTINGS):
        items += _list_masked_rows(context, set(content_directories) - unused)
    return items


def _list_unused_downloads(job: Job, base_job: Job) -> dict[str, int]:
    """Return the size by location of the downloads that the job names neither with its overrides nor without them."""
    source = job.source
    is_same_list = (job.sources, job.columns) == (base_job.sources, base_job.columns)
    return source.list_unused_files() if isinstance(source, UrlSource) and is_same_list else {}


def _delete_artifacts(output: Output, listing: dict[str, files.Stat], directories: set[str]) -> None:
    """Delete the artifacts in `directories`, and the checkpoints and temporary files in `listing`."""
    auxiliary_files = {path: match["artifact"] for path in listing if (match := _AUXILIARY_FILE.fullmatch(path))}
    for path, directory in auxiliary_files.items():
        if not directory or directory in directories:
            files.delete_file(output.get_path(path))
    for directory in directories:
        delete_artifact(output.get_path(directory))
        output.invalidate_artifact(directory)
    current_index = output.get_path("index", "current.json")
    if (files.read_json(current_index) or {}).get("folder") in directories:
        files.delete_file(current_index)
    for path in (*(f"{directory}/" for directory in directories), *auxiliary_files):
        while path := os.path.dirname(path):
            files.delete_if_empty(output.get_path(path))


def _activate_job(context: Context, writer: Writer) -> runner.JobPlan:
    """Plan the job, and make its catalog and its model the output's current ones."""
    load_stored_catalog(context)  # raises if the job has never run
    job_plan = runner.process_stages(context)
    context = job_plan.context
    stale_stages = [name for name, stats in job_plan.stats.items() if stats.reason]
    check_up_to_date(context.job, [name for name in stale_stages if name.startswith(("labels", "features"))])
    marker.upgrade_marker(context.job.output)
    catalog_stage.execute_stage(context, job_plan.plans["catalog"], writer)
    if not (context.trained_model and context.trained_model.exists):
        return job_plan
    plans = job_plan.plans | {"publish": publish.execute_stage(context, job_plan.plans["publish"], writer)}
    return runner.process_stages(context, completed={name: plan for name, plan in plans.items() if name != "index"})


def _clean_output(job_plan: runner.JobPlan, base_job: Job, consent: Consent, writer: Writer) -> dict[str, Any]:
    context = job_plan.context
    output = context.output
    catalog = context.catalog
    listing = files.list_files(output.location)
    if not (context.trained_model and context.trained_model.exists):  # then earlier models and checkpoints are kept
        listing = {path: stat for path, stat in listing.items() if not path.startswith(_MODEL_PREFIXES)}
    sizes = _measure_artifacts(listing)
    items = _list_unused_items(job_plan, base_job, sizes)
    if unused_downloads := _list_unused_downloads(context.job, base_job):
        description = "downloads that `urls` no longer lists"
        items.append(_Item(DOWNLOAD_DIRECTORY, description, sum(unused_downloads.values()), removed=False))
    protected_items = [item for item in items if not item.removed]
    if protected_items and (consent([asdict(item) for item in protected_items]) if callable(consent) else consent):
        for item in protected_items:
            item.removed = True

    removed = {item.path: item.bytes for item in items if item.removed}
    _delete_artifacts(output, listing, removed.keys() - {_MASKED_ROWS_PATH, DOWNLOAD_DIRECTORY})
    for location in unused_downloads if DOWNLOAD_DIRECTORY in removed else ():
        files.delete_file(location)
        files.delete_if_empty(files.get_parent(location))
    _remove_unused_encoders(output)
    remaining = sorted(sizes.keys() - removed.keys())
    sharded = [
        output.open_artifact(path, ShardEntry) for path in remaining if path.startswith(("labels/", "features/"))
    ]
    writer.commit_all(output)  # also deletes the files that crashed runs left uncommitted
    shard_size = choose_shard_size(
        context.job, catalog.totals.retained_count, catalog.feature_dims, catalog.get_all_rows()
    )
    drop_masked = _MASKED_ROWS_PATH in removed
    shard_count = compact_shards(catalog, sharded, shard_size, drop_masked, context.executor, context.timings, writer)
    return {
        "removed": len(removed),
        "bytes": sum(removed.values()),
        "shards_before": len(catalog.shards),
        "shards": shard_count,
        "items": [asdict(item) for item in items],
    }


def clean(job: JobLike, *overrides: str, yes: Consent = False) -> dict[str, Any]:
    """Remove the results that the job no longer uses, and compact its shards.

    The current model and the three before it are kept, so that `promote` can restore them.
    Content features and other jobs' models are removed only with `yes`, which may be a function of those items.
    The result has `items` (path, what, bytes, removed), the number `removed`, their `bytes`, and the shard counts.
    """
    settings = load_job(job, overrides)
    try:
        base_job = load_job(job, [f"output={settings.output}"])
    except InputError:  # the job file is valid only with its overrides
        base_job = settings
    with open_writer(settings.output) as writer, contextlib.ExitStack() as lifetime:
        if reader := Lease(settings.output, is_shared=True).find_other_holder():
            raise WeblyError(
                f"`webly review` (process {reader['pid']}) is reading {settings.output}. Stop it, then clean again."
            )
        context = runner.create_context(settings, READ_POLICY, runner.get_last_stage(settings), False, lifetime)
        return _clean_output(_activate_job(context, writer), base_job, yes, writer)
