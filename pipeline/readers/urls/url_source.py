"""The source for a list of URLs. Its videos are the files that the download stage has committed."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar

import polars as pl

from pipeline.readers.source import SOURCE_SCHEMA, STAT_COLUMNS, Listing, ReadContext, SourceContents
from pipeline.readers.tables.headers import ColumnMap
from pipeline.readers.tables.table_spec import TableSpec
from pipeline.readers.urls.store import DownloadStore, compute_url_keys, get_video_stem
from pipeline.readers.urls.url_list import UrlList
from pipeline.readers.videos.discovery import FilesById, VideoListing
from pipeline.readers.videos.video_source import VideoSource
from pipeline.storage import files
from pipeline.storage.hashing import hash_to_key


@dataclass(frozen=True)
class UrlListing(VideoListing):
    """The downloads under the ids of the list. Ids whose URLs lead to one video share its files."""

    paths: list[str] = field(default_factory=list)  # of `ids`
    listed_ids: pl.Series | None = None  # of the whole list, downloaded or not
    list_digest: str = ""

    @property
    def videos(self) -> FilesById:
        return {video_id: (path, self.files[path]) for video_id, path in zip(self.ids, self.paths, strict=True)}

    @property
    def digest(self) -> str:
        return hash_to_key(super().digest, self.list_digest)

    def to_frame(self) -> pl.DataFrame:
        rows = [(path, *self.files[path]) for path in self.paths]
        return pl.DataFrame(rows, schema={name: SOURCE_SCHEMA[name] for name in STAT_COLUMNS}, orient="row")

    def restore_ids(self, known: pl.DataFrame) -> VideoListing:
        return self


@dataclass(frozen=True)
class UrlSource:
    list_location: str
    output: str = ""
    column_map: ColumnMap = field(default_factory=dict)
    infers_split: bool = True
    has_videos: ClassVar[bool] = True
    has_ground_truth: ClassVar[bool] = False
    file_description: ClassVar[str] = "downloaded videos"

    @property
    def store(self) -> DownloadStore:
        return DownloadStore(self.output)

    @property
    def location(self) -> str:
        return self.store.video_directory

    @functools.cached_property
    def url_list(self) -> UrlList:
        return UrlList(TableSpec(self.list_location, self.column_map, infers_split=self.infers_split))

    def read_rows(self) -> pl.DataFrame:
        """Return the list's rows with their records, which are null for a URL that was never tried."""
        rows = self.url_list.rows.with_columns(compute_url_keys(self.url_list.rows["url"]))
        return rows.join(self.store.read_records(), on="url_key", how="left", maintain_order="left")

    def list_files(self) -> Listing:
        listing, video_keys = self.store.list_videos()
        rows = self.read_rows().select("id", "video_key").sort("id").iter_rows()
        stems = {video_id: get_video_stem(video_key) for video_id, video_key in rows if video_key in video_keys}

        def select_by_id[Value](values_by_stem: dict[str, Value]) -> dict[str, Value]:
            return {video_id: values_by_stem[stem] for video_id, stem in stems.items() if stem in values_by_stem}

        videos = select_by_id(listing.videos)
        return UrlListing(
            listing.root,
            files=dict(videos.values()),
            ids=list(videos),
            sidecars=select_by_id(listing.sidecars),
            extra_sidecars=select_by_id(listing.extra_sidecars),
            audio_files=select_by_id(listing.audio_files),
            checksums=listing.checksums,
            paths=[path for path, _ in videos.values()],
            listed_ids=self.url_list.rows["id"],
            list_digest=hash_to_key(files.compute_checksum(self.list_location), self.column_map),
        )

    def list_unused_files(self) -> dict[str, int]:
        """Return the size of each file of the videos that the list does not name, by its location."""
        video_keys = set(self.read_rows()["video_key"].drop_nulls())
        sizes = {}
        for directory, key_index in ((self.store.video_directory, 1), (self.store.partial_directory, 0)):
            for path, stat in files.list_files(directory).items():
                key = re.fullmatch(r"([0-9a-f]{16})(\..*)?", [*path.split("/"), ""][key_index])
                if key and key[1] not in video_keys:
                    sizes[files.join(directory, path)] = stat.size
        return sizes

    def identify_videos(
        self, listing: Listing, known: SourceContents, limit: int | None, context: ReadContext
    ) -> SourceContents:
        return VideoSource(self.location).identify_videos(listing, known, limit, context)

    def read_metadata(self, listing: Listing) -> Iterator[pl.DataFrame]:
        """Yield the list's rows for the videos of a `UrlListing`. For any other listing, yield all of its rows."""
        ids = pl.Series(listing.ids, dtype=pl.String) if isinstance(listing, UrlListing) else None
        return self.url_list.read_metadata(ids)
