"""The conventions of a Hugging Face data set: metadata tables beside the videos, and directories named for splits."""

import dataclasses
from collections.abc import Iterator

import polars as pl

from pipeline.readers.ids import VideoIndex
from pipeline.readers.metadata import open_metadata, read_metadata
from pipeline.readers.spool import Spool
from pipeline.readers.tables.cell_types import TEST_WORDS, TRAIN_WORDS
from pipeline.readers.tables.table_io import OpenTable
from pipeline.readers.tables.table_spec import TableSpec
from pipeline.readers.videos.discovery import VIDEO_EXTENSION_PATTERN
from pipeline.storage import files, tar_members
from pipeline.storage.hub.client import get_dataset_root, is_hub_uri

TABLE_NAMES = ("metadata.parquet", "metadata.csv", "metadata.jsonl")  # in order of precedence
_FILE_COLUMNS = ["file_name", "video_file_name"]
# As in `datasets`, a split's name is delimited by these characters, in the name of a directory or of a shard.
_SPLIT_PATTERN = rf"(?:^|[-._ 0-9/])({'|'.join((*TEST_WORDS, *TRAIN_WORDS))})[-._ 0-9/]"


def _list_hub_roots(source_location: str | list[str]) -> list[str]:
    locations = [source_location] if isinstance(source_location, str) else source_location
    return [files.find_root(location) for location in locations if is_hub_uri(location)]


def find_tables(source_location: str | list[str]) -> dict[str, files.Stat]:
    """Return the metadata tables in, below and above the source's `hf://` directories, the deepest first."""
    tables = {}
    for root in _list_hub_roots(source_location):
        dataset_root = get_dataset_root(root)
        root_prefix = files.join(root, "")
        stats = files.list_files(dataset_root)
        for directory in {path.rpartition("/")[0] for path in stats if path.rpartition("/")[2] in TABLE_NAMES}:
            prefix = files.join(dataset_root, directory, "")
            if prefix.startswith(root_prefix) or root_prefix.startswith(prefix):
                path = next(path for name in TABLE_NAMES if (path := f"{directory}/{name}".lstrip("/")) in stats)
                tables[files.join(dataset_root, path)] = stats[path]
    return dict(sorted(tables.items(), key=lambda item: (-item[0].count("/"), item[0])))


def locate_videos(videos: pl.DataFrame, root: str) -> pl.DataFrame:
    """Return `id` and `location` of those `videos` (id, path below `root`) that are on the hub."""
    if root and not is_hub_uri(root):
        return pl.DataFrame(schema={"id": pl.String, "location": pl.String})
    locations = [tar_members.format_display_path(files.join(root, path)) for path in videos["path"]]
    rows = videos.select("id", location=pl.Series(locations, dtype=pl.String))
    return rows.filter(pl.col("location").str.starts_with("hf://"))


def map_file_column(spec: TableSpec) -> TableSpec:
    """Return `spec` with `file_name` as the id, which takes precedence over an `id` column but not over `columns`."""
    return dataclasses.replace(spec, column_map={"id": _FILE_COLUMNS, **spec.column_map})


class HubTableSpool(Spool):
    """The rows of a data set's metadata tables. A row's `file_name` is relative to its table's directory."""

    def __init__(self, tables: list[TableSpec], videos: pl.DataFrame) -> None:
        """`videos` is a result of `locate_videos`. Of several `tables` that list a video, the first is used."""
        self._open_tables: list[OpenTable] = []
        self._unmatched_tables: list[str] = []
        super().__init__(self._read_batches(tables, videos), "the data set's metadata tables")

    def _read_batches(self, tables: list[TableSpec], videos: pl.DataFrame) -> Iterator[pl.DataFrame]:
        used_ids: set[str] = set()
        for spec in tables:
            prefix = f"{files.get_parent(spec.location)}/"
            candidates = videos.filter(pl.col("location").str.starts_with(prefix))
            if candidates.is_empty():
                continue
            table_ids: set[str] = set()
            for batch in self._read_table(spec, candidates, prefix):
                table_ids.update(batch["id"])
                yield batch.filter(pl.Series([name not in used_ids for name in batch["id"]], dtype=pl.Boolean))
            if not table_ids:
                self._unmatched_tables.append(spec.location)
            used_ids |= table_ids

    def _read_table(self, spec: TableSpec, videos: pl.DataFrame, prefix: str) -> Iterator[pl.DataFrame]:
        """Yield the rows that refer to `videos`, with their ids. A path or a glob may select only part of a table."""
        paths = videos["location"].str.strip_prefix(prefix)
        paths = paths.str.replace_many({"%3F": "?", "%25": "%"})  # as `files.join` escapes them
        stems = paths.str.replace(VIDEO_EXTENSION_PATTERN, "")
        names = stems.zip_with(~stems.is_duplicated(), paths)
        video_index = VideoIndex(lambda: names)
        table = open_metadata(dataclasses.replace(map_file_column(spec), video_index=video_index))
        self._open_tables.append(table)
        for batch in read_metadata(table):
            batch = batch.drop_nulls("id")
            yield batch.with_columns(videos["id"].gather(video_index.resolve_ids(batch["id"]))).drop_nulls("id")

    def _list_tables(self) -> list[OpenTable]:
        self.rows  # noqa: B018 (reads the batches)
        return self._open_tables

    @property
    def combines_titles(self) -> bool:
        return any(table.has_captions for table in self._list_tables())

    @property
    def has_inferred_uploader(self) -> bool:
        return any("uploader" in table.layout.inferred_fields for table in self._list_tables())

    def format_notes(self) -> list[str]:
        notes = [note for table in self._list_tables() for note in table.format_notes()]
        notes += [f"{location} is ignored, since no row matches a video." for location in self._unmatched_tables]
        return list(dict.fromkeys(notes))


def read_directory_splits(videos: pl.DataFrame, source_location: str | list[str]) -> pl.DataFrame:
    """Return `id` and `split` for `videos` from `locate_videos`, by the names of their directories or shards.

    There are no rows unless every video has a split, and there are both training and test videos.
    """
    roots = dict.fromkeys(map(get_dataset_root, _list_hub_roots(source_location)))
    root_pattern = f"^(?:{'|'.join(map(pl.escape_regex, roots))})/"
    directories = pl.col("location").str.replace(root_pattern, "").str.replace(r"[^/]*$", "")
    rows = videos.select("id", split=directories.str.extract(_SPLIT_PATTERN))
    is_test = rows["split"].is_in(TEST_WORDS)
    return rows if not is_test.null_count() and is_test.any() and not is_test.all() else rows.clear()
