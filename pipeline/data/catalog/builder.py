"""Plans and writes an update of the catalog."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from pipeline.config.settings import Job
from pipeline.data.catalog import recovery, row_assignment
from pipeline.data.catalog.budget import Budget, select_within_budget
from pipeline.data.catalog.catalog import Catalog
from pipeline.data.catalog.inventory import Inventory
from pipeline.data.catalog.metadata import MetadataReader, VideoMetadata
from pipeline.data.catalog.rows import IS_LATEST, SCHEMA, TextsEntry, get_shard_name, split_by_shard, summarize_rows
from pipeline.errors import InputError
from pipeline.readers.ids import select_within_limit
from pipeline.readers.source import SOURCE_SCHEMA, ReadContext, SourceContents
from pipeline.readers.videos.discovery import VideoListing
from pipeline.storage.artifact import attach_file, read_frame, write_frame
from pipeline.storage.hashing import hash_strings
from pipeline.storage.output import Writer

_TEXT_BATCH_SIZE = 50_000


@dataclass(frozen=True)
class CatalogUpdate:
    """A catalog that is planned and not yet written."""

    catalog: Catalog
    metadata: dict[str, Any]  # for its manifest
    changed_count: int = 0  # active videos that are new or changed
    rows: pl.DataFrame | None = None  # with the position of each video's text in `video_metadata`
    video_metadata: VideoMetadata | None = None


def replace_shards(catalog: Catalog, rows: pl.DataFrame) -> Catalog:
    """Return `catalog` with the shards of `rows`, which replace any of the same name."""
    shard_rows = {get_shard_name(part): part.select(*SCHEMA).cast(SCHEMA) for part in split_by_shard(rows)}
    shards = catalog.shards | {shard: summarize_rows(part) for shard, part in shard_rows.items()}
    return dataclasses.replace(catalog, shards=shards, cached_rows=catalog.cached_rows | shard_rows)


def _restore_ids(inventory: Inventory, old_rows: pl.DataFrame) -> Inventory:
    """Return `inventory` with the ids that `old_rows` give to files which differ only in their extension."""
    if not isinstance(inventory.listing, VideoListing):
        return inventory
    listing = inventory.listing.restore_ids(old_rows.filter(IS_LATEST))
    sidecars = listing if inventory.sidecars is inventory.listing else inventory.sidecars
    return dataclasses.replace(inventory, listing=listing, sidecars=sidecars)


def _join_metadata(rows: pl.DataFrame, metadata_rows: pl.DataFrame) -> pl.DataFrame:
    """Return `rows` with the columns of `metadata_rows`, which are cleared for videos that are not retained."""
    rows = rows.drop("test", "group", "text", "stored").join(metadata_rows, on="id", how="left", maintain_order="left")
    return rows.with_columns(
        live=pl.col("kept") & pl.col("is_within_limit").fill_null(False),
        test=pl.col("kept") & pl.col("test").fill_null(False),
        **{name: pl.when("kept").then(name).otherwise(0) for name in ("group", "text", "stored")},
        number=pl.when("kept").then("number"),
        name_title=pl.when("kept").then("name_title"),
    )


def _apply_budget(
    rows: pl.DataFrame, metadata: VideoMetadata, budget: Budget | None
) -> tuple[pl.DataFrame, list[float]]:
    """Return `rows` with the videos beyond `budget` inactive, and the sampling weights."""
    if budget and budget.selection:
        selected_ids, weights = budget.selection
        return rows.with_columns(live=pl.col("live") & pl.col("id").is_in(selected_ids.implode())), weights
    if not budget or budget.video_count >= rows["live"].sum():
        return rows, [1.0, 1.0]
    active_rows = rows.filter("live")
    batches = active_rows.iter_slices(min(4 * _TEXT_BATCH_SIZE, metadata.max_batch_size))
    pairs = budget.match_labels(map(metadata.read_texts, batches))
    selected_ids, weights = select_within_budget(active_rows.select("id", "group", "test"), pairs, budget.video_count)
    return rows.with_columns(live=pl.col("live") & pl.col("id").is_in(selected_ids.implode())), weights


def plan_update(
    stored: Catalog, job: Job, inventory: Inventory, reread: bool, context: ReadContext, budget: Budget | None
) -> CatalogUpdate:
    """Return the catalog for `inventory`. With `reread`, files with an unchanged size and mtime are identified too."""
    old_rows, next_shard = recovery.recover_rows(stored, job.output)
    inventory = _restore_ids(inventory, old_rows)
    reader = MetadataReader(job, inventory, stored.texts, context)
    spools = None
    if job.source:
        known_rows = old_rows.with_columns(mtime=pl.lit(None, pl.Int64)) if reread else old_rows
        known = SourceContents(known_rows, stored.feature_dims, stored.artifact.metadata.get("file_notes", []))
        contents = job.source.identify_videos(inventory.listing, known, job.limit, context)
    else:
        spools = reader.open_spools(old_rows["id"].clear(), {})
        table_ids = spools[0].rows["id"].unique(maintain_order=True)
        contents = SourceContents(pl.DataFrame({"id": table_ids, "input": hash_strings(table_ids.to_list())}))
    videos = pl.concat([pl.DataFrame(schema=SOURCE_SCHEMA), contents.rows], how="diagonal")
    if job.has_videos:
        rewritten_row_ids = recovery.find_rewritten_rows(job.output, old_rows, videos)
        old_rows = row_assignment.invalidate_rows(old_rows, pl.col("place").is_in(rewritten_row_ids.implode()))

    missing_ids = old_rows.filter(IS_LATEST).join(videos, on="id", how="anti")["id"].unique(maintain_order=True)
    archived_ids = missing_ids if job.keep_missing else missing_ids.clear()
    ids = pl.concat([videos["id"], archived_ids])
    if not len(ids):
        raise InputError(f"There are no rows in {stored.location}. Nothing was changed.")
    metadata = reader.read_metadata(ids, spools or reader.open_spools(archived_ids, contents.sidecars, videos))

    feature_dims = contents.feature_dims or stored.feature_dims
    new_rows = row_assignment.select_new_videos(old_rows, videos, shuffle=job.has_videos)
    shard_size = row_assignment.choose_shard_size(job, len(new_rows), feature_dims, videos)
    shard_size = min(shard_size, metadata.max_batch_size)
    row_ids, next_shard = row_assignment.allocate_row_ids(next_shard, len(new_rows), shard_size)
    updated_rows = row_assignment.update_rows(old_rows, videos, archived_ids)
    rows = pl.concat([updated_rows, new_rows.with_columns(row_ids)], how="diagonal")
    rows = _join_metadata(rows, metadata.rows.with_columns(is_within_limit=select_within_limit(ids, job.limit)))
    rows, weights = _apply_budget(rows, metadata, budget)

    changed_rows = rows.filter("live").join(old_rows, on=["place", "live", "test", "group", "text"], how="anti")
    manifest_metadata = {
        "stamp": "" if contents.has_storage_error or metadata.sidecar_spool.has_storage_error else inventory.stamp,
        "next_shard": next_shard,
        "widths": feature_dims,
        "stands_for": weights,
        "file_notes": contents.notes,
        "notes": [*inventory.listing.notes, *contents.notes, *reader.notes],
    }
    catalog = dataclasses.replace(stored, feature_dims=feature_dims, sampling_weights=tuple(weights))
    return CatalogUpdate(replace_shards(catalog, rows), manifest_metadata, len(changed_rows), rows, metadata)


def write_shards(catalog: Catalog) -> None:
    """Write the shards that differ from the stored ones, without committing the manifest."""
    for shard, entry in catalog.shards.items():
        if not catalog.is_written(shard):
            file = write_frame(catalog.artifact.directory, shard, catalog.get_shard_rows(shard))
            catalog.artifact.put_entry(shard, attach_file(entry, file))


def _restore_missing_texts(catalog: Catalog, rows: pl.DataFrame, texts: pl.DataFrame) -> pl.DataFrame:
    """Return `texts` with the stored text of the videos that the source lost, for a later run with keep_missing."""
    shard = get_shard_name(rows)
    if rows["kept"].all() or shard not in catalog.texts.entries:
        return texts
    stored_texts = read_frame(catalog.texts.get_location(shard))
    is_missing = rows.select(~pl.col("kept") & IS_LATEST).to_series().to_numpy()
    return pl.concat([texts, stored_texts], how="diagonal")[np.arange(len(rows)) + len(rows) * is_missing]


def _write_texts(catalog: Catalog, rows: pl.DataFrame, metadata: VideoMetadata) -> None:
    pending = [part for part in split_by_shard(rows) if not catalog.has_texts(get_shard_name(part))]
    batch_size = min(_TEXT_BATCH_SIZE, metadata.max_batch_size)
    while pending:
        # A shard's rows are scattered over the spools, so small shards are read together in one pass.
        shard_count = 1 + int(np.searchsorted(np.cumsum([len(part) for part in pending[:2000]]), batch_size))
        texts = metadata.sidecar_spool.add_cached_columns(metadata.read_texts(pl.concat(pending[:shard_count])))
        for part in pending[:shard_count]:
            shard = get_shard_name(part)
            shard_texts = _restore_missing_texts(catalog, part, texts.head(len(part)))
            entry = TextsEntry(stored_text_digest=catalog.shards[shard].stored_text_digest)
            catalog.texts.put_entry(shard, attach_file(entry, write_frame(catalog.texts.directory, shard, shard_texts)))
            texts = texts.slice(len(part))
        del pending[:shard_count]


def write_update(update: CatalogUpdate, writer: Writer) -> None:
    catalog = update.catalog
    write_shards(catalog)
    if update.rows is not None and update.video_metadata:
        _write_texts(catalog, update.rows, update.video_metadata)
    catalog.artifact.update_metadata(**update.metadata)
    writer.commit_artifact(catalog.texts)
    writer.commit_artifact(catalog.artifact)
