"""The metadata in a job's sidecar files. Only new and modified files are read."""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import polars as pl

from pipeline.config.columns import select_column_map
from pipeline.config.settings import Job
from pipeline.data.catalog.inventory import Inventory
from pipeline.data.catalog.rows import TextsEntry
from pipeline.errors import InputError, format_count, format_truncated_list
from pipeline.readers.metadata import STORED_COLUMNS, TEXT_FIELDS
from pipeline.readers.sidecars.notes import format_file_notes, format_usage_notes
from pipeline.readers.sidecars.reader import YT_DLP_UPLOADER_KEYS, SidecarResult, read_sidecars
from pipeline.readers.source import ReadContext
from pipeline.readers.spool import Spool
from pipeline.readers.tables.cell_types import TEST_WORDS, TRAIN_WORDS
from pipeline.readers.tables.headers import ColumnMap
from pipeline.readers.videos.discovery import FileEntry, add_first_clip_sidecars
from pipeline.storage import files, tar_members
from pipeline.storage.artifact import MAX_CONCURRENT_REQUESTS, Artifact, read_frame
from pipeline.storage.hashing import combine_hashes, hash_strings

_BATCH_SIZE = 1000
_MAX_BATCH_BYTES = 1 << 27
_MAX_CONCURRENT_BYTES = 1 << 20  # videos with larger sidecars are parsed one at a time
_MIN_RAY_VIDEO_COUNT = 20_000
_READER_REVISION = 4  # part of every stamp, so incrementing it makes a run read all sidecars again
_CACHED_COLUMNS = ("source_video", "sidecar_usage")  # stored in texts/ only so that a file need not be read again
_SCHEMA = dict.fromkeys(("id", *STORED_COLUMNS, *_CACHED_COLUMNS), pl.String) | {"sidecar": pl.UInt64}
_CATEGORICAL: Any = {"sidecar_usage": pl.Categorical}  # most videos have one of a few values


class _ReadRequest(NamedTuple):
    video_id: str | None  # None if the file itself gives it
    paths: list[str]
    byte_count: int
    stamp: int


class _ReadBatch(NamedTuple):
    rows: pl.DataFrame
    errors: dict[str, str]  # from a path to the reason
    has_storage_error: bool
    request_count: int


def _read_batch(root: str, column_map: ColumnMap, requests: list[_ReadRequest]) -> _ReadBatch:
    large_file_lock = threading.Lock()
    storage_errors: list[OSError] = []

    def read_request(request: _ReadRequest) -> SidecarResult:
        paths = {files.join(root, path): path for path in request.paths}
        try:
            with large_file_lock if request.byte_count > _MAX_CONCURRENT_BYTES else contextlib.nullcontext():
                columns, errors = read_sidecars(list(paths), request.video_id, column_map)
        except OSError as error:
            storage_errors.append(error)
            return SidecarResult({}, dict.fromkeys(request.paths, error.strerror or "a storage error"))
        return SidecarResult(columns, {paths[location]: reason for location, reason in errors.items()})

    is_remote = files.is_uri(files.join(root, requests[0].paths[0]))
    with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS if is_remote else 1) as pool:
        results = list(pool.map(read_request, requests))
    # A row with another stamp is read again, so the note on an invalid file stays until the file is fixed.
    rows = [
        result.columns | {"sidecar": request.stamp ^ bool(result.errors)}
        for request, result in zip(requests, results, strict=True)
        if result.columns
    ]
    errors = {
        tar_members.format_display_path(path): reason for result in results for path, reason in result.errors.items()
    }
    return _ReadBatch(pl.DataFrame(rows, _SCHEMA), errors, bool(storage_errors), len(requests))


def _split_into_batches(requests: list[_ReadRequest]) -> list[list[_ReadRequest]]:
    batches: list[list[_ReadRequest]] = []
    byte_count = 0
    for request in requests:
        if not batches or len(batches[-1]) == _BATCH_SIZE or byte_count > _MAX_BATCH_BYTES:
            batches.append([])
            byte_count = 0
        batches[-1].append(request)
        byte_count += request.byte_count
    return batches


def _conform_rows(rows: pl.DataFrame) -> pl.DataFrame:
    """Return `rows` with the columns of _SCHEMA, where those that it lacks are null."""
    return pl.concat([pl.DataFrame(schema=_SCHEMA), rows], how="diagonal").select(*_SCHEMA)


def _check_splits(rows: pl.DataFrame) -> None:
    invalid = rows.filter(~pl.col("split").str.to_lowercase().is_in([*TEST_WORDS, *TRAIN_WORDS]))
    if len(invalid):
        splits = format_truncated_list(invalid["split"].unique(maintain_order=True), 3)
        raise InputError(
            f"The sidecar file of {format_truncated_list(invalid['id'], 3)}: split is train or test, not {splits}. "
            "`columns: {split: false}` ignores it."
        )


class SidecarSpool(Spool):
    """The rows of the sidecar files, and the stored rows of the archived videos."""

    def __init__(
        self,
        job: Job,
        inventory: Inventory,
        stored_texts: Artifact[TextsEntry],
        context: ReadContext,
        archived_ids: pl.Series,
        archive_sidecars: dict[str, list[FileEntry]],
        table: Spool | None,
        overrides: Spool | None = None,
    ) -> None:
        """`archive_sidecars` are those inside tar files. Text in the job's metadata `table` replaces the sidecars'.

        `overrides` has one row for each video, whose values replace the sidecars' field by field.
        """
        super().__init__(self._read_batches(), "the sidecar files")
        self.has_storage_error = False
        self.overrides = overrides
        self._job = job
        self._root = inventory.sidecars.root
        self._stored_texts = stored_texts
        self._context = context
        self._archived_ids = archived_ids
        self._table = table
        self._column_map = select_column_map(job.columns, "metadata")
        if overrides:  # the headers are those of the overriding table, so only `false` applies
            self._column_map = {name: headers for name, headers in self._column_map.items() if not headers}
        self._is_beside_videos = inventory.sidecars is inventory.listing
        self._sidecars = inventory.list_sidecar_files()
        if self._is_beside_videos:
            self._sidecars = add_first_clip_sidecars(self._sidecars | archive_sidecars)
        self._errors: dict[str, str] = {}
        self._cached_parts = [pl.DataFrame(schema=_SCHEMA).select("sidecar", *_CACHED_COLUMNS).cast(_CATEGORICAL)]

    @property
    def _has_table_text(self) -> bool:
        return self._table is not None and bool(self._table.columns & set(TEXT_FIELDS))

    @property
    def _supplies_groups(self) -> bool:
        """Whether `holdout` needs the sidecars' uploaders, because the table has none."""
        return bool(self._job.holdout and self._table and not self._table.columns & {"uploader", "split"})

    def _build_requests(self) -> dict[int, _ReadRequest]:
        prefix = f"{_READER_REVISION} {sorted(self._column_map.items())}"
        stamps = hash_strings(
            "\n".join([prefix, name, *(f"{path} {stat.size} {stat.mtime}" for path, stat in sidecars)])
            for name, sidecars in self._sidecars.items()
        )
        if self.overrides:
            rows = pl.DataFrame({"id": list(self._sidecars)}, {"id": pl.String})
            rows = rows.join(self.overrides.rows, on="id", how="left", maintain_order="left")
            hashes = rows.select("text", "uploader", "url", pl.col("test").cast(pl.UInt64) + 1).fill_null(0)
            stamps = combine_hashes(stamps, *(column.to_numpy() for column in hashes))
        return {
            stamp: _ReadRequest(
                video_id=name if self._is_beside_videos else None,
                paths=[path for path, _ in sidecars],
                byte_count=sum(stat.size for _, stat in sidecars),
                stamp=stamp,
            )
            for stamp, (name, sidecars) in zip(stamps.tolist(), self._sidecars.items(), strict=True)
        }

    def _read_stored_rows(self, pending: dict[int, _ReadRequest], archived_ids: pl.Series) -> Iterator[pl.DataFrame]:
        """Yield the rows of the archived videos, and of the unmodified sidecars, which are removed from `pending`."""
        missing_ids = set(archived_ids)
        if not pending and not missing_ids:
            return
        for shard in sorted(self._stored_texts.entries, reverse=True):
            rows = _conform_rows(read_frame(self._stored_texts.get_location(shard)))
            mask = []
            summary = rows.select("id", "sidecar", pl.coalesce(TEXT_FIELDS).is_not_null())
            for name, stamp, has_text in summary.iter_rows():
                mask.append(pending.pop(stamp, None) is not None or (has_text and name in missing_ids))
                if mask[-1]:
                    missing_ids.discard(name)
            yield rows.filter(mask)

    def _apply_overrides(self, rows: pl.DataFrame) -> pl.DataFrame:
        if not self.overrides:
            return rows
        numbered_ids = self.overrides.rows.select("id").with_row_index("number")
        numbers = rows.select("id").join(numbered_ids, on="id", how="left", maintain_order="left")["number"]
        values = self.overrides.take_rows(numbers)
        rows = rows.with_columns(pl.when(values["transcript"].is_null()).then("cues"))
        return rows.with_columns(values[name].fill_null(rows[name]) for name in STORED_COLUMNS)

    def _read_files(self, requests: list[_ReadRequest]) -> Iterator[pl.DataFrame]:
        read_batch = functools.partial(_read_batch, self._root, self._column_map)
        is_remote = bool(requests) and files.is_uri(files.join(self._root, requests[0].paths[0]))
        use_ray = len(requests) > _MIN_RAY_VIDEO_COUNT and (is_remote or not self._stored_texts.entries)

        def generate_rows(advance: Callable[[int], None]) -> Iterator[pl.DataFrame]:
            for batch in self._context.executor.map_items(read_batch, _split_into_batches(requests), use_ray):
                yield self._apply_overrides(batch.rows)
                self._errors |= batch.errors
                self.has_storage_error |= batch.has_storage_error
                advance(batch.request_count)

        with self._context.timings.track_task("sidecars", len(requests), "files") as advance:
            yield from self._context.journal.record_batches("sidecars", generate_rows(advance))

    def _read_rows(self, archived_ids: pl.Series) -> Iterator[pl.DataFrame]:
        pending = self._build_requests()
        yield from self._read_stored_rows(pending, archived_ids)
        for rows in self._context.journal.read_batches("sidecars"):
            mask = pl.Series([pending.pop(stamp, None) is not None for stamp in rows["sidecar"]], dtype=pl.Boolean)
            yield _conform_rows(rows.filter(mask))
        yield from self._read_files(list(pending.values()))

    def _link_shared_sidecars(self) -> Callable[[pl.DataFrame], pl.DataFrame]:
        """Return a function that gives the videos which share a sidecar, as those of one post do, one source."""
        first_paths = {name: sidecars[0][0] for name, sidecars in self._sidecars.items()}
        counts = Counter(first_paths.values())
        shared_paths = {name: path for name, path in first_paths.items() if counts[path] > 1}
        source = pl.col("id").replace_strict(shared_paths, default=None, return_dtype=pl.String)
        return lambda rows: rows.with_columns(source_video=pl.coalesce(source, "source_video"))

    def _cache_columns(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Keep the _CACHED_COLUMNS of `rows`, and return the columns that a spool stores."""
        self._cached_parts.append(rows.select("sidecar", *_CACHED_COLUMNS).cast(_CATEGORICAL))
        return rows.drop("sidecar_usage")

    def _read_batches(self) -> Iterator[pl.DataFrame]:
        archived_ids = self._archived_ids
        if self._has_table_text:
            yield from map(self._cache_columns, self._read_stored_rows({}, archived_ids))
            if not self._supplies_groups:
                return
            archived_ids = archived_ids.clear()
        link_shared_sidecars = self._link_shared_sidecars()
        for rows in self._read_rows(archived_ids):
            rows = link_shared_sidecars(self._cache_columns(rows))
            if self._has_table_text:
                rows = rows.select("id", "uploader", "source_video", "url")
                yield rows.filter(pl.any_horizontal(pl.exclude("id").is_not_null()))
            else:
                _check_splits(rows)
                yield rows

    @functools.cached_property
    def _cached_rows(self) -> pl.DataFrame:
        self.rows  # noqa: B018 (reads the batches)
        return pl.concat(self._cached_parts).drop_nulls("sidecar").unique("sidecar")

    @functools.cached_property
    def _usages(self) -> list[str]:
        return self._cached_rows["sidecar_usage"].drop_nulls().unique().to_list()

    @property
    def has_inferred_uploader(self) -> bool:
        known_uses = [f'"{key}": "uploader"' for key in YT_DLP_UPLOADER_KEYS]
        return bool(self._usages) and not any(use in usage for usage in self._usages for use in known_uses)

    def add_cached_columns(self, texts: pl.DataFrame) -> pl.DataFrame:
        """Return rows for texts/ with the columns that the next run needs in order to reuse them."""
        if self._cached_rows.is_empty():
            return texts
        rows = texts.join(self._cached_rows, on="sidecar", how="left", maintain_order="left")
        return rows.cast({"sidecar_usage": pl.String})

    def format_notes(self) -> list[str]:
        usages = self._usages
        if not self._sidecars:
            return []
        if self._has_table_text:
            exception = ", except for uploaders and source videos" if self._supplies_groups else ""
            subject = format_count(len(self._sidecars), "video[s]")
            notes = [f"The sidecar files of {subject} are ignored{exception}, because {self._job.metadata} has text."]
        else:
            has_table = self._table is not None
            fields = () if has_table else ("title", "tags", "transcript", "uploader", "source_video", "split", "url")
            notes = format_usage_notes(usages, {name: self._column_map.get(name, ()) for name in fields})
        return notes + format_file_notes(self._errors)
