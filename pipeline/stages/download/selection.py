"""Choosing the URLs to download under `limit` and `budget`, from the job's tables alone."""

from dataclasses import dataclass

import polars as pl

from pipeline.data.catalog.budget import select_within_budget
from pipeline.data.catalog.inventory import Inventory
from pipeline.data.catalog.metadata import MetadataReader
from pipeline.data.catalog.rows import TextsEntry
from pipeline.readers.ids import select_within_limit
from pipeline.readers.source import Listing, ReadContext
from pipeline.readers.urls.url_source import UrlSource
from pipeline.stages.budget_labels import find_budget_labels
from pipeline.stages.stage import Context
from pipeline.storage import files

_TEXT_BATCH_SIZE = 200_000


@dataclass(frozen=True)
class UrlSelection:
    ids: pl.Series
    sampling_weights: list[float] | None = None  # only if a budget chose the ids


def can_apply_budget(context: Context, source: UrlSource) -> bool:
    """Return whether the videos have text or labels before they are downloaded."""
    job = context.job
    return bool(source.url_list.has_text or job.labels or (job.metadata and not files.is_directory(job.metadata)))


def select_urls(context: Context, source: UrlSource) -> UrlSelection:
    """Return the ids to download. They do not depend on earlier downloads, so a failed video is not replaced."""
    job = context.job
    all_ids = source.url_list.rows["id"]
    is_within_limit = pl.Series(select_within_limit(all_ids, job.limit))
    if not job.budget or job.budget >= is_within_limit.sum() or not can_apply_budget(context, source):
        return UrlSelection(all_ids.filter(is_within_limit))
    listing = Listing("", {})
    read_context = ReadContext(context.executor, context.timings, context.output.journal)
    texts = context.output.open_artifact("texts", TextsEntry)
    reader = MetadataReader(job, Inventory(listing, listing, "", ""), texts, read_context)
    metadata = reader.read_metadata(all_ids, reader.open_spools(all_ids.clear(), {}))
    rows = metadata.rows.filter(is_within_limit)
    batches = rows.iter_slices(min(_TEXT_BATCH_SIZE, metadata.max_batch_size))
    pairs = find_budget_labels(context, map(metadata.read_texts, batches))
    return UrlSelection(*select_within_budget(rows.select("id", "group", "test"), pairs, job.budget))
