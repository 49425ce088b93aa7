"""The source for video files and tar shards."""

import functools
import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, ClassVar

import polars as pl

from pipeline.errors import InputError, format_truncated_list
from pipeline.readers.ids import select_within_limit
from pipeline.readers.source import SOURCE_SCHEMA, STAT_COLUMNS, Listing, ReadContext, SourceContents
from pipeline.readers.urls.url_list import is_url_list
from pipeline.readers.videos import archives, discovery, fingerprints
from pipeline.readers.videos.discovery import FileEntry, VideoListing
from pipeline.storage import files
from pipeline.storage.artifact import IO_THREAD_COUNT, MAX_CONCURRENT_REQUESTS

_KEY_COLUMNS = ["id", *STAT_COLUMNS, "sound"]  # a video is read again only if one of these changes
_COLUMNS = [*_KEY_COLUMNS, "input", "probe"]
_FILE_BATCH_SIZE = 500
_MAX_IN_PROCESS_REMOTE_FILES = 20_000  # one process reads this many in about a minute
_ARCHIVE_BATCH_SIZE = 8
_MAX_IN_PROCESS_ARCHIVES = 32


def _identify_batch(root: str, thread_count: int, rows: pl.DataFrame) -> pl.DataFrame:
    """Return the _KEY_COLUMNS of `rows`, with `input` and `probe`."""

    def identify_row(row: dict[str, Any]) -> tuple[int | None, int | None]:
        locations = discovery.pair_with_audio(files.join(root, row["path"]), row["sound"])
        try:
            return fingerprints.identify_video(row["id"], *locations, row["checksum"], row["known_inputs"] or ())
        except OSError:
            if row["has_same_size"]:  # probably unchanged, so it keeps its features until a read succeeds
                return None, None
            # The decoder will report the cause.
            return fingerprints.hash_input(row["id"], f"unreadable {row['size']} {row['mtime']}"), None

    with ThreadPoolExecutor(thread_count) as pool:
        identities = list((pool.map if thread_count > 1 else map)(identify_row, rows.to_dicts()))
    schema = {"input": pl.UInt64, "probe": pl.UInt64}
    return rows.select(_KEY_COLUMNS).hstack(pl.DataFrame(identities, schema, orient="row"))


def _identify_pending(
    listing: VideoListing, pending: pl.DataFrame, known: pl.DataFrame, context: ReadContext
) -> Iterator[pl.DataFrame]:
    """Yield batches of identified rows. Only the files that must be opened are sent to the executor."""
    known_inputs = known.join(pending, on="id", how="semi").group_by("id").agg(known_inputs="input")
    sizes = known.filter("kept").select("id", "size", has_same_size=True).unique()
    pending = pending.join(known_inputs, on="id", how="left").join(sizes, on=["id", "size"], how="left")
    checksums = pl.Series([listing.checksums.get(path, "") for path in pending["path"]], dtype=pl.String)
    pending = pending.with_columns(checksum=checksums)
    uses_checksum = (pl.col("checksum") != "") & pl.col("known_inputs").is_null() & pl.col("sound").is_null()
    for rows in pending.filter(uses_checksum).iter_slices():
        yield _identify_batch(listing.root, 1, rows)
    pending = pending.filter(~uses_checksum)
    is_remote = files.is_uri(listing.root) or bool(pending["path"].str.contains("://", literal=True).any())
    identify_batch = functools.partial(
        _identify_batch, listing.root, MAX_CONCURRENT_REQUESTS if is_remote else IO_THREAD_COUNT
    )
    use_ray = is_remote and len(pending) > _MAX_IN_PROCESS_REMOTE_FILES
    batches = context.executor.map_items(identify_batch, list(pending.iter_slices(_FILE_BATCH_SIZE)), use_ray)
    yield from context.journal.record_batches("files", batches)


def _identify_files(
    listing: VideoListing, known: pl.DataFrame, limit: int | None, context: ReadContext
) -> tuple[pl.DataFrame, bool]:
    """Return the rows of the videos outside archives, and whether a read failed."""
    audio_files = pl.Series([listing.audio_files.get(video_id) for video_id in listing.ids], dtype=pl.String)
    listed = listing.to_frame().with_columns(id=pl.Series(listing.ids, dtype=pl.String), sound=audio_files)

    def join_identities(batches: list[pl.DataFrame]) -> pl.DataFrame:
        identities = pl.concat(batches).drop_nulls("input").unique(_KEY_COLUMNS, keep="first")
        return listed.join(identities, on=_KEY_COLUMNS, how="left", nulls_equal=True, maintain_order="left")

    cached_batches = [known.sort("present", descending=True).select(_COLUMNS), *context.journal.read_batches("files")]
    rows = join_identities(cached_batches)
    pending = rows.filter(pl.col("input").is_null() & pl.Series(select_within_limit(rows["id"], limit)))
    if pending.is_empty():
        return rows, False
    new_batches = []
    with context.timings.track_task("catalog", len(pending)) as advance:
        for batch in _identify_pending(listing, pending, known, context):
            new_batches.append(batch)
            advance(len(batch))
    return join_identities(cached_batches + new_batches), any(batch["input"].null_count() for batch in new_batches)


def _scan_archives(root: str, entries: tuple[FileEntry, ...]) -> pl.DataFrame:
    with ThreadPoolExecutor(len(entries)) as pool:
        return pl.concat(pool.map(lambda entry: archives.scan_archive(root, *entry), entries))


def _identify_clips(listing: VideoListing, known: pl.DataFrame, context: ReadContext) -> tuple[pl.DataFrame, list[str]]:
    """Return the rows of the videos in archives, and the truncated archives. Unmodified archives are not read."""
    mtimes = pl.DataFrame(
        {"archive": list(listing.archives), "mtime": [stat.mtime for stat in listing.archives.values()]}
    )
    stored = known.filter("present").select(*_COLUMNS, archive=archives.get_archive_paths(pl.col("path")), cut=False)
    batches = [batch.select(stored.columns) for batch in (stored, *context.journal.read_batches("archives"))]
    batches = [batch.join(mtimes, on=["archive", "mtime"], how="semi") for batch in batches]
    cached_paths = set(pl.concat(batches)["archive"].unique())
    pending = [entry for entry in listing.archives.items() if entry[0] not in cached_paths]
    groups = list(itertools.batched(pending, _ARCHIVE_BATCH_SIZE, strict=False))
    use_ray = len(pending) > _MAX_IN_PROCESS_ARCHIVES
    with context.timings.track_task("archives", len(pending), "files") as advance:
        scans = context.executor.map_items(functools.partial(_scan_archives, listing.root), groups, use_ray)
        for scan in context.journal.record_batches("archives", scans):
            batches.append(scan.select(stored.columns))
            advance(scan["archive"].n_unique())
    rows = pl.concat(batches).unique("path").sort("archive", "id")
    return rows.select(_COLUMNS), rows.filter("cut")["archive"].unique().sort().to_list()


def _drop_repeated_ids(rows: pl.DataFrame) -> pl.DataFrame:
    first_entries: dict[str, FileEntry] = {}
    for video_id, path, *stat in rows.filter(pl.col("id").is_duplicated()).select("id", *STAT_COLUMNS).iter_rows():
        entry = path, files.Stat(*stat)
        discovery.check_same_video(video_id, first_entries.setdefault(video_id, entry), entry)
    return rows.unique("id", keep="first", maintain_order=True)


@dataclass(frozen=True)
class VideoSource:
    location: str | list[str]
    has_videos: ClassVar[bool] = True
    has_ground_truth: ClassVar[bool] = False
    file_description: ClassVar[str] = f"videos ({', '.join(discovery.VIDEO_EXTENSIONS[:6])}...) or tar shards"

    def list_files(self) -> Listing:
        listing = discovery.list_videos(self.location)
        if listing.is_empty and isinstance(self.location, str) and is_url_list(self.location):
            raise InputError(f"videos: {self.location} is a list of URLs. To download them, rename that key to `urls`.")
        return listing

    def identify_videos(
        self, listing: Listing, known: SourceContents, limit: int | None, context: ReadContext
    ) -> SourceContents:
        assert isinstance(listing, VideoListing)
        known_rows = known.rows.filter(pl.col("input") != 0)
        rows, has_storage_error = _identify_files(listing, known_rows, limit, context)
        if not listing.archives:
            return SourceContents(rows, has_storage_error=has_storage_error)
        clips, truncated = _identify_clips(listing, known_rows, context)
        note = f"Truncated archives, of which only the complete clips are used: {format_truncated_list(truncated)}."
        rows = pl.concat([rows.select(_COLUMNS), clips]).cast({name: SOURCE_SCHEMA[name] for name in _COLUMNS})
        rows = _drop_repeated_ids(rows)
        sidecars = archives.find_member_sidecars(clips.join(rows, on="path", how="semi"))
        return SourceContents(rows, {}, [note] if truncated else [], has_storage_error, sidecars)

    def read_metadata(self, listing: Listing) -> Iterator[pl.DataFrame]:
        return iter(())
