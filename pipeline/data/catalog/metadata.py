"""Joins each video's text, uploader and split to the catalog's rows."""

import dataclasses
import functools
import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from pipeline.config.settings import Job
from pipeline.data.catalog.catalog import get_alias_table, read_aliases
from pipeline.data.catalog.groups import assign_groups, find_dominant_value
from pipeline.data.catalog.inventory import Inventory
from pipeline.data.catalog.rows import TextsEntry
from pipeline.data.catalog.sidecar_spool import SidecarSpool
from pipeline.errors import InputError, format_count, format_truncated_list
from pipeline.readers import ids
from pipeline.readers.features.feature_table import FeatureTable
from pipeline.readers.metadata import TEXT_FIELDS, hash_texts, open_metadata, read_fcvid_split
from pipeline.readers.source import ReadContext
from pipeline.readers.spool import Spool, TableSpool, create_empty_rows
from pipeline.readers.tables.table_io import open_table
from pipeline.readers.tables.table_spec import TableSpec
from pipeline.readers.urls.url_source import UrlListing
from pipeline.readers.videos import hub_layout
from pipeline.readers.videos.clip_names import find_dominant_clips
from pipeline.readers.videos.discovery import FileEntry
from pipeline.readers.videos.file_titles import extract_title
from pipeline.storage import files
from pipeline.storage.artifact import Artifact
from pipeline.storage.hashing import hash_to_uniform

_MAX_TEXT_BATCH_BYTES = 1 << 27
_MAX_UNSPLIT_FRACTION = 0.9  # an uploader or a source video with more of the corpus leaves too few videos to test on
_GROUP_COLUMNS = ("uploader", "source_video", "url")


def _merge_duplicate_rows(spool: Spool, rows: pl.DataFrame, notes: list[str]) -> pl.DataFrame:
    """Return `rows` with one row for each `video_index`. A table's different texts of one video are combined."""
    is_duplicated = rows["video_index"].is_duplicated()
    if not is_duplicated.any():
        return rows
    unique_rows = rows.filter(~is_duplicated)
    duplicates = rows.filter(is_duplicated).unique(["video_index", "text", "test", "uploader"], keep="first")
    listed_ids = format_truncated_list(duplicates["id"].unique().sort())
    differing = duplicates.filter(pl.col("video_index").is_duplicated())
    if differing.is_empty() or "sidecar" in spool.columns:
        notes.append(f"Duplicate ids in {spool.name}, each used once: {listed_ids}.")
        return pl.concat([unique_rows, duplicates.sort("text", "number").unique("video_index", keep="first")])
    for name, values in (("splits", pl.col("test")), ("uploaders", pl.col("uploader").replace(0, None))):
        if len(conflicts := differing.filter(values.drop_nulls().n_unique().over("video_index") > 1)):
            conflicting_ids = format_truncated_list(conflicts["id"].unique().sort())
            raise InputError(f"Duplicate ids in {spool.name}, with different {name}: {conflicting_ids}.")
    combined = spool.combine_rows(differing)
    notes.append(f"Duplicate ids in {spool.name}, whose texts are combined: {listed_ids}.")
    return pl.concat([unique_rows, duplicates.join(combined, on="video_index", how="anti"), combined])


def _align_rows(
    spool: Spool, video_indices: pl.Series, video_ids: pl.Series, notes: list[str], listed_ids: pl.Series | None
) -> pl.DataFrame:
    """Return the spool's row and its `number` for each of `video_ids`. `video_indices` maps its rows to those ids.

    `listed_ids` are those of a URL list. A row may name one of them that is not downloaded.
    """
    rows = spool.rows.with_row_index("number").with_columns(video_index=video_indices)
    unknown_ids = rows.filter(pl.col("video_index").is_null())["id"]
    if listed_ids is not None and len(unknown_ids):
        unknown_ids = unknown_ids.filter(ids.resolve_ids(unknown_ids, listed_ids).is_null())
    if len(unknown_ids) == len(rows):
        raise InputError(
            f"No id in {spool.name} matches a video: it has {format_truncated_list(unknown_ids, 3)}, "
            f"and the videos are {format_truncated_list(video_ids, 3)}."
        )
    if len(unknown_ids):
        subject = format_count(len(unknown_ids), "id[s]")
        notes.append(f"{subject} in {spool.name} matched no video: {format_truncated_list(unknown_ids)}.")
    rows = _merge_duplicate_rows(spool, rows.drop_nulls("video_index"), notes)
    if spool.has_inferred_uploader and not rows.filter(pl.col("uploader") != 0)["uploader"].is_duplicated().any():
        # Such uploaders group nothing, and hashing them would only move videos across an existing split.
        rows = rows.with_columns(pl.col("uploader") * 0)
    videos = pl.DataFrame({"video_index": pl.int_range(len(video_ids), dtype=pl.UInt32, eager=True)})
    return videos.join(rows, on="video_index", how="left", maintain_order="left")


@dataclass(frozen=True)
class VideoMetadata:
    """The metadata of all videos. The text stays in the spools, which are in order of precedence."""

    spools: list[Spool]
    # For each id: the catalog's test, group, text and stored; `spool` and `number`, which locate its text; byte_count;
    # and name_title, the title that a video without text takes from its file name.
    rows: pl.DataFrame

    @property
    def sidecar_spool(self) -> SidecarSpool:
        return next(spool for spool in self.spools if isinstance(spool, SidecarSpool))

    @functools.cached_property
    def max_batch_size(self) -> int:
        """The largest number of videos whose texts fit one batch in memory, whichever videos they are."""
        longest_first = self.rows["byte_count"].fill_null(0).sort(descending=True).cum_sum()
        fitting_count = int((longest_first <= _MAX_TEXT_BATCH_BYTES).sum())
        return sys.maxsize if fitting_count == len(self.rows) else max(fitting_count, 1)

    def read_texts(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return the rows of texts/ for a subset of `self.rows`."""
        texts = create_empty_rows(len(rows))
        for spool_index, spool in enumerate(self.spools):
            numbers = rows.select(pl.when(pl.col("spool") == spool_index).then("number")).to_series()
            if numbers.count():
                texts = texts.with_columns(texts[column.name].fill_null(column) for column in spool.take_rows(numbers))
        return texts.with_columns(id=rows["id"], title=texts["title"].fill_null(rows["name_title"]))


def _fill_missing_values(rows: pl.DataFrame, spool_rows: pl.DataFrame, spool_index: int | None) -> pl.DataFrame:
    """Return `rows` with their missing values taken from `spool_rows`, which have a lower precedence.

    Without a `spool_index`, no text is taken.
    """
    takes_text = pl.lit(rows["text"].fill_null(0) == 0) & pl.lit(spool_rows["number"].is_not_null())
    takes_text &= spool_index is not None
    row_hashes = spool_rows["text"] ^ spool_rows["uploader"] ^ spool_rows["url"] ^ spool_rows["sidecar"].fill_null(0)
    row_hashes ^= spool_rows["test"].fill_null(False).cast(pl.UInt64)
    values: dict[str, Any] = {name: spool_rows[name] for name in ("number", "text", "byte_count")}
    values |= {"spool": pl.lit(spool_index), "stored": row_hashes}
    return rows.with_columns(
        **{name: pl.when(takes_text).then(value).otherwise(name).cast(pl.UInt64) for name, value in values.items()},
        **{name: rows[name].fill_null(spool_rows[name].replace(0, None)) for name in _GROUP_COLUMNS},
        test=rows["test"].fill_null(spool_rows["test"]),
    )


def _add_file_name_titles(rows: pl.DataFrame) -> pl.DataFrame:
    """Return `rows` with a title from the file name for each video without text."""
    indices = (rows["text"] == 0).arg_true()
    titles = pl.Series("title", [extract_title(name) for name in rows["id"].gather(indices)], pl.String)
    hashes = pl.zeros(len(rows), pl.UInt64, eager=True).scatter(indices, hash_texts(titles.to_frame()))
    return rows.with_columns(pl.col("text", "stored") ^ hashes, name_title=rows["name_title"].scatter(indices, titles))


@dataclass
class MetadataReader:
    job: Job
    inventory: Inventory
    stored_texts: Artifact[TextsEntry]  # so that unmodified sidecars are not read again
    context: ReadContext
    notes: list[str] = field(default_factory=list)
    _video_index: ids.VideoIndex | None = None  # `read_metadata` sets it before the spools are read

    def _get_table(self, setting: str, infers_text: bool = True) -> TableSpec:
        return dataclasses.replace(self.job.get_table(setting), video_index=self._video_index, infers_text=infers_text)

    def _open_hub_spools(self, videos: pl.DataFrame, infers_text: bool) -> list[Spool]:
        """Return the tables of an `hf://` source, unless the job has `metadata`, and the splits of its directories."""
        location = self.job.sources["videos"]
        videos = hub_layout.locate_videos(videos, self.inventory.listing.root)
        if videos.is_empty():
            return []
        spec = self._get_table("metadata", infers_text)
        paths = {} if self.job.metadata else hub_layout.find_tables(location)
        spools: list[Spool] = [
            hub_layout.HubTableSpool([dataclasses.replace(spec, location=path) for path in paths], videos)
        ]
        if spec.infers_split and spec.column_map.get("split") != []:
            spools.append(Spool([hub_layout.read_directory_splits(videos, location)], "the data set's directories"))
        return spools

    def open_spools(
        self, archived_ids: pl.Series, archive_sidecars: dict[str, list[FileEntry]], videos: pl.DataFrame | None = None
    ) -> list[Spool]:
        """Return the sources of metadata in order of precedence. `archive_sidecars` are those inside tar files."""
        job = self.job
        spools: list[Spool] = []
        if job.splits:
            spools.append(TableSpool(lambda: open_table(self._get_table("splits"), ["id", "split"]), job.splits))
        if job.fcvid:
            spools.append(Spool([read_fcvid_split(job.fcvid.split)], job.fcvid.split))
        # An inferred column never replaces another source's text.
        infers_text = not (self.inventory.sidecars.sidecars or archive_sidecars or "table" in job.sources)
        if job.metadata and not files.is_directory(job.metadata):
            spools.append(TableSpool(lambda: open_metadata(self._get_table("metadata", infers_text)), job.metadata))
        overrides = None
        if source := job.source:
            name = str(job.sources.get("urls", source.location))
            spools.append(Spool(source.read_metadata(self.inventory.listing), name))
            overrides = spools[-1] if isinstance(self.inventory.listing, UrlListing) else None
        if videos is not None and "videos" in job.sources:
            spools += self._open_hub_spools(videos, infers_text)
        table = next((spool for spool in reversed(spools) if spool.name == job.metadata), None)
        sidecars = SidecarSpool(
            job, self.inventory, self.stored_texts, self.context, archived_ids, archive_sidecars, table, overrides
        )
        return [*spools, sidecars]

    def _add_column_notes(self, spools: list[Spool]) -> None:
        if isinstance(source := self.job.source, FeatureTable):
            self.notes += source.format_notes(self.inventory.listing)
        for spool in spools:
            self.notes += spool.format_notes()
        if alias_table := get_alias_table(self.job):
            self.notes += open_table(alias_table, ["id", "youtube_id"]).format_notes()

    def _select_holdout(self, rows: pl.DataFrame, groups: np.ndarray, spools: list[Spool]) -> np.ndarray:
        """Return a mask of the test videos. A value that most videos share forms no group, and is kept for training."""
        if not any("uploader" in spool.columns for spool in spools):
            self.notes.append(
                "holdout found no uploader, so it splits by video. To name one, set `columns: {uploader: HEADER}`."
            )
        *tables, sidecars = spools
        link_columns = sorted({name for table in tables for name in table.columns} & {"source_video", "url"})
        dominant_masks = {
            f"have the same {name}": find_dominant_value(rows[name].fill_null(0).to_numpy())
            for name in ("uploader", *link_columns)
        }
        if not any(spool.rows["test"].count() for spool in spools):
            is_clip = find_dominant_clips(rows["id"])
            links = rows.select("id").join(sidecars.rows.unique("id"), on="id", how="left", maintain_order="left")
            for name in ("source_video", "url"):
                is_clip |= find_dominant_value(links[name].fill_null(0).to_numpy())
            dominant_masks["are clips of one source video"] = is_clip

        is_test = hash_to_uniform(groups, "holdout") < self.job.holdout
        for predicate, is_dominant in dominant_masks.items():
            subject = f"{int(is_dominant.sum()):,} of the {len(rows):,} videos {predicate}"
            if is_dominant.mean() > _MAX_UNSPLIT_FRACTION:
                self.notes.append(f"{subject}, so holdout has to split them.")
            elif is_dominant.any():
                self.notes.append(f"{subject}, so holdout keeps them all for training.")
                is_test &= ~np.isin(groups, groups[is_dominant])
        return is_test

    def read_metadata(self, video_ids: pl.Series, spools: list[Spool]) -> VideoMetadata:
        source_location = self.job.source.location if self.job.source else ()
        self._video_index = ids.VideoIndex(lambda: video_ids, source_location)
        aliases = read_aliases(get_alias_table(self.job))
        self._add_column_notes(spools)
        integer_columns = ("spool", "number", "text", "stored", "byte_count", *_GROUP_COLUMNS)
        nulls = dict.fromkeys(integer_columns, pl.lit(None, pl.UInt64))
        rows = pl.DataFrame({"id": video_ids}).with_columns(**nulls, test=pl.lit(None, pl.Boolean))
        listing = self.inventory.listing
        listed_ids = listing.listed_ids if isinstance(listing, UrlListing) else None
        for spool_index, spool in enumerate(spools):
            if len(spool.rows):
                video_indices = ids.resolve_ids(spool.rows["id"], video_ids, aliases, source_location)
                spool_rows = _align_rows(spool, video_indices, video_ids, self.notes, listed_ids)
                is_merged = any(isinstance(other, SidecarSpool) and other.overrides is spool for other in spools)
                rows = _fill_missing_values(rows, spool_rows, None if is_merged else spool_index)
        unmatched_ids = rows.filter(pl.col("number").is_null())["id"]
        if len(unmatched_ids) and any(spool.columns & set(TEXT_FIELDS) for spool in spools):
            subject = format_count(len(unmatched_ids), "video[s] [has|have]")
            self.notes.append(f"{subject} no metadata: {format_truncated_list(unmatched_ids)}.")
        uploaders, *links = (rows[name].fill_null(0).to_numpy() for name in _GROUP_COLUMNS)
        groups = assign_groups(video_ids, uploaders, links)
        is_test = rows["test"].fill_null(False).to_numpy()
        if self.job.holdout and not rows["test"].count():
            is_test = self._select_holdout(rows, groups, spools)
        elif self.job.holdout and not is_test.any():
            self.notes.append(
                "holdout is ignored, since the metadata has a split, which has no test videos. "
                "`columns: {split: false}` ignores that split."
            )
        rows = rows.with_columns(pl.col("text", "stored").fill_null(0), test=is_test, group=groups)
        rows = rows.with_columns(name_title=pl.lit(None, pl.String)).drop(_GROUP_COLUMNS)
        return VideoMetadata(spools, _add_file_name_titles(rows) if self.job.has_videos else rows)
