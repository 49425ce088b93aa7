"""The catalog's read interface."""

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import polars as pl

from pipeline.config.settings import Job
from pipeline.data.catalog.rows import SCHEMA, CatalogEntry, TextsEntry, read_rows, summarize_rows
from pipeline.readers import ids
from pipeline.readers.tables.table_io import read_table
from pipeline.readers.tables.table_spec import TableSpec
from pipeline.readers.videos.discovery import pair_with_audio
from pipeline.storage import files, tar_members
from pipeline.storage.artifact import IO_THREAD_COUNT, Artifact, attach_file, read_bytes, sum_entries
from pipeline.storage.metadata import CatalogMetadata
from pipeline.storage.output import Output

MEMBERSHIP_SETTINGS = ("sources", "keep_missing")  # determine which videos the catalog has
_ROW_SETTINGS = ("metadata", "splits", "youtube_ids", "fcvid", "limit", "budget", "holdout", "columns")
CATALOG_SETTINGS = (*MEMBERSHIP_SETTINGS, *_ROW_SETTINGS)
_ID_SCHEMA = {name: SCHEMA[name] for name in ("id", "place", "live", "kept")}


def get_alias_table(job: Job) -> TableSpec | None:
    return job.get_table("youtube_ids") if job.youtube_ids else None


def read_aliases(table: TableSpec | str | None) -> pl.DataFrame | None:
    return read_table(table, ["id", "youtube_id"]).drop_nulls() if table else None


@dataclass(frozen=True)
class Catalog:
    """While an update is planned and not yet written, `shards` differs from the entries of `artifact`."""

    artifact: Artifact[CatalogEntry, CatalogMetadata]
    texts: Artifact[TextsEntry]
    shards: dict[str, CatalogEntry]
    feature_dims: dict[str, int]  # of the source's precomputed features
    location: str | list[str]  # of the source
    aliases: TableSpec | None  # the table of alternative video ids
    # Under a budget, the inverse sampling probabilities of labeled and of unlabeled training videos.
    sampling_weights: tuple[float, ...] = (1.0, 1.0)
    cached_rows: dict[str, pl.DataFrame] = field(default_factory=dict)  # by shard

    @classmethod
    def load(cls, output: Output, job: Job) -> Catalog:
        artifact = output.open_artifact("catalog", CatalogEntry)
        shards = dict(artifact.entries)
        for shard in artifact.recovered_names:
            shards[shard] = attach_file(summarize_rows(read_rows(artifact.get_location(shard))), shards[shard])
        location = job.source.location if job.source else job.metadata or ""
        texts = output.open_artifact("texts", TextsEntry)
        feature_dims = artifact.metadata.get("widths", {})
        sampling_weights = tuple(artifact.metadata.get("stands_for", cls.sampling_weights))
        return cls(artifact, texts, shards, feature_dims, location, get_alias_table(job), sampling_weights)

    @property
    def active_shards(self) -> dict[str, CatalogEntry]:
        return {shard: entry for shard, entry in sorted(self.shards.items()) if entry.active_count}

    @functools.cached_property
    def totals(self) -> CatalogEntry:
        """The counts and digests of all shards together."""
        return sum_entries(CatalogEntry, self.shards.values())

    def count_videos(self) -> int:
        """Return the number of active videos."""
        return self.totals.active_count

    @functools.cached_property
    def root(self) -> str:
        """The directory that the rows' paths are relative to. With several source locations, they are absolute."""
        return files.find_root(self.location) if isinstance(self.location, str) else ""

    def get_media_locations(self, path: str, sound: str | None) -> tuple[str, str | None]:
        """Return the locations of the video and of any separate audio file, given a row's `path` and `sound`."""
        return pair_with_audio(files.join(self.root, path), sound)

    def format_path(self, path: str) -> str:
        """Return a row's path as it is displayed to users."""
        return tar_members.format_display_path(files.join(self.root, path))

    def get_shard_rows(self, shard: str) -> pl.DataFrame:
        if shard not in self.cached_rows:
            self.cached_rows[shard] = read_rows(self.artifact.get_location(shard))
        return self.cached_rows[shard]

    def is_written(self, shard: str) -> bool:
        entry = self.artifact.entries.get(shard)
        return entry is not None and entry.content_key == self.shards[shard].content_key

    def has_texts(self, shard: str) -> bool:
        entry = self.texts.entries.get(shard)
        return entry is not None and entry.stored_text_digest == self.shards[shard].stored_text_digest

    def get_row_source(self, shard: str) -> str | pl.DataFrame:
        """Return the argument for `read_rows` in a worker: the shard's location, or its rows if it is not written."""
        return self.artifact.get_location(shard) if self.is_written(shard) else self.get_shard_rows(shard)

    @property
    def is_intact(self) -> bool:
        """Whether the stored catalog is exactly as it was committed."""
        artifact = self.artifact
        return "stamp" in artifact.metadata and not artifact.corrupt_names and not artifact.recovered_names

    def get_all_rows(self) -> pl.DataFrame:
        """Return every row, sorted by row id. That takes about 100 bytes per video."""
        with ThreadPoolExecutor(IO_THREAD_COUNT) as pool:
            shard_rows = pool.map(self.get_shard_rows, sorted(self.shards))
            return pl.concat([pl.DataFrame(schema=SCHEMA), *shard_rows], rechunk=False)

    @functools.cached_property
    def retained_ids(self) -> pl.DataFrame:
        """The columns id, place and live of the retained videos, in any order. No other column is decoded."""
        cached_rows = {shard: self.cached_rows[shard] for shard in self.shards if shard in self.cached_rows}
        frames = [pl.DataFrame(schema=_ID_SCHEMA), *(rows.select(*_ID_SCHEMA) for rows in cached_rows.values())]
        if locations := [self.artifact.get_location(shard) for shard in self.shards if shard not in cached_rows]:
            with ThreadPoolExecutor(IO_THREAD_COUNT) as pool:
                contents = list(pool.map(read_bytes, locations))
            # One scan of many small files takes a third of the time of a read for each.
            frames.append(pl.scan_parquet(contents, schema=_ID_SCHEMA, extra_columns="ignore").collect())
        return pl.concat(frames, rechunk=False).filter("kept").drop("kept")

    @functools.cached_property
    def alias_rows(self) -> pl.DataFrame | None:
        return read_aliases(self.aliases)

    @property
    def video_index(self) -> ids.VideoIndex:
        return ids.VideoIndex(lambda: self.retained_ids["id"], self.location)

    @functools.cached_property
    def _id_resolver(self) -> ids.CachingIdResolver:
        return ids.CachingIdResolver(self.retained_ids["id"], self.alias_rows, self.location)

    def resolve_ids(self, user_ids: pl.Series) -> pl.DataFrame:
        """Return the columns `place` and `live` for each id from a user's file. They are null for an unknown id."""
        return self.retained_ids.select(pl.col("place", "live").gather(self._id_resolver.resolve_ids(user_ids)))
