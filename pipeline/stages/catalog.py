"""The catalog stage: lists the job's videos, and assigns a row id to each new one."""

import dataclasses
import functools

from pipeline.data.catalog import builder
from pipeline.data.catalog.budget import Budget
from pipeline.data.catalog.cache_policy import StageStats
from pipeline.data.catalog.catalog import CATALOG_SETTINGS, Catalog
from pipeline.data.catalog.inventory import scan_inventory
from pipeline.readers.source import ReadContext
from pipeline.stages.budget_labels import find_budget_labels
from pipeline.stages.download.selection import UrlSelection
from pipeline.stages.stage import Context, StagePlan
from pipeline.storage.hashing import hash_to_key
from pipeline.storage.output import Writer

_REVISION = 5  # of the readers of sources and metadata

type CatalogPlan = StagePlan[Catalog, builder.CatalogUpdate]


def _plan_update(context: Context, stored: Catalog) -> builder.CatalogUpdate:
    job = context.job
    metadata = stored.artifact.metadata
    inventory = scan_inventory(job, context.output.checksum, has_rows=bool(stored.shards))
    budget = Budget(job.budget, functools.partial(find_budget_labels, context)) if job.budget else None
    if budget and (urls := context.get_input("download", UrlSelection)) and urls.sampling_weights:
        budget = dataclasses.replace(budget, selection=(urls.ids, urls.sampling_weights))
    if budget:
        label_identity = context.output.checksum(job.labels), *job.get_column_identity("labels")
        stamp = hash_to_key(inventory.stamp, job.budget, repr(context.concepts), *label_identity)
        inventory = dataclasses.replace(inventory, stamp=stamp, format_1_stamp=stamp)
    is_trusted = stored.is_intact and not context.policy.is_outdated(metadata["revision"], _REVISION)
    is_forced = context.policy.is_forced("catalog")
    stamps = [inventory.stamp, inventory.format_1_stamp] if metadata.get("revision", 1) <= 2 else [inventory.stamp]
    if is_trusted and not is_forced and metadata["stamp"] in stamps and all(map(stored.has_texts, stored.shards)):
        return builder.CatalogUpdate(stored, dict(metadata))
    # The dimensions of imported features can be recovered only from the source's files.
    should_reread = is_forced or (not is_trusted and not job.has_videos)
    read_context = ReadContext(context.executor, context.timings, context.output.journal)
    return builder.plan_update(stored, job, inventory, should_reread, read_context, budget)


def plan_stage(context: Context) -> CatalogPlan:
    update = _plan_update(context, Catalog.load(context.output, context.job))
    catalog = update.catalog
    reason = "videos or their metadata are new" if update.changed_count else ""
    stats = StageStats(update.changed_count, catalog.count_videos() - update.changed_count, reason=reason)
    artifacts = (catalog.artifact, catalog.texts)
    return StagePlan(catalog, artifacts, {"catalog": stats}, update.metadata["notes"], work=update)


def execute_stage(context: Context, plan: CatalogPlan, writer: Writer) -> CatalogPlan:
    update = plan.work
    assert update
    # An output has a single catalog and no key for it, so its manifest records the settings that it was built with.
    metadata = update.metadata | {"settings": context.job.compute_signature(CATALOG_SETTINGS)}
    if not context.policy.read_only:
        metadata["revision"] = _REVISION
    builder.write_update(dataclasses.replace(update, metadata=metadata), writer)
    if update.rows is not None:
        context.output.journal.delete_files()
    return dataclasses.replace(plan, work=None)  # releases the update's rows
