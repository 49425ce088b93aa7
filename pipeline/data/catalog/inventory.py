"""The current files of a job's source and metadata, from one listing."""

from dataclasses import dataclass

from pipeline.config.columns import FIELDS_BY_TABLE, select_column_map
from pipeline.config.settings import RECORDS, Job
from pipeline.errors import InputError, format_suggestion, format_truncated_list
from pipeline.readers.registry import SOURCES
from pipeline.readers.source import Listing
from pipeline.readers.tables.headers import find_mapped_columns
from pipeline.readers.tables.table_io import open_reader
from pipeline.readers.tables.table_spec import TableSpec
from pipeline.readers.videos.discovery import FileEntry, VideoListing
from pipeline.readers.videos.hub_layout import find_tables
from pipeline.storage import files
from pipeline.storage.checksums import ChecksumCache
from pipeline.storage.hashing import hash_to_key


@dataclass(frozen=True)
class Inventory:
    listing: Listing
    sidecars: Listing  # keyed by id if they are next to the videos, and by path if `metadata` is their directory
    stamp: str  # changes whenever the catalog would
    format_1_stamp: str  # Format 1 read only the first sidecar of a video.

    def list_sidecar_files(self) -> dict[str, list[FileEntry]]:
        extra_sidecars = _get_extra_sidecars(self.sidecars)
        return {name: [first, *extra_sidecars.get(name, ())] for name, first in self.sidecars.sidecars.items()}


def _get_extra_sidecars(listing: Listing) -> dict[str, list[FileEntry]]:
    return listing.extra_sidecars if isinstance(listing, VideoListing) else {}


def _list_sidecar_directory(directory: str) -> Listing:
    stats = sorted(files.list_files(directory).items())
    sidecars = {path: (path, stat) for path, stat in stats if path.endswith(".json")}
    if not sidecars:
        raise InputError(f"metadata: there are no .info.json files in {directory}.")
    return Listing(directory, {}, sidecars=sidecars)


def _read_headers(job: Job, listing: Listing) -> dict[str, list[str]]:
    """Return the header of each of the job's tables, by job key."""
    headers = {}
    for setting, fields in FIELDS_BY_TABLE.items():
        table = None
        if setting not in SOURCES or (setting == "urls" and setting in job.sources):
            table = job.get_table(setting)
        elif setting in job.sources and listing.files:
            table = TableSpec(files.join(listing.root, next(iter(listing.files))))
        if table and table.location not in (None, RECORDS) and (stat := files.stat(table.location)) and stat.size:
            required = ("url",) if setting == "urls" else fields[:2] if "verdict" in fields else fields[:1]
            headers[setting] = open_reader(table, required, fields).header
    return headers


def check_mapped_headers(job: Job, listing: Listing) -> None:
    """Raise InputError for a header in `columns` that no table with that field has, unless a sidecar may have it."""
    headers = _read_headers(job, listing)
    has_sidecar_keys = headers.keys().isdisjoint({"metadata", "urls"}) and bool(job.has_videos or job.metadata)
    for key, value in job.columns.items():
        is_scoped = isinstance(value, dict)
        for field, names in (value if is_scoped else {key: value}).items():
            if has_sidecar_keys and not is_scoped and field in FIELDS_BY_TABLE["metadata"]:
                continue
            tables = [table for table in headers if field in FIELDS_BY_TABLE[table] and (table == key or not is_scoped)]
            for name in names:
                if tables and not any(find_mapped_columns(headers[table], field, {field: [name]}) for table in tables):
                    known = list(dict.fromkeys(cell[:80] for table in tables for cell in headers[table]))
                    hint = format_suggestion(name, known) or f" The columns are {format_truncated_list(known, 20)}."
                    raise InputError(f"columns: {field}: there is no column '{name}' in {' or '.join(tables)}.{hint}")


def scan_inventory(job: Job, checksum: ChecksumCache, has_rows: bool) -> Inventory:
    """List and validate the job's inputs. `has_rows` is whether the stored catalog has any."""
    source = job.source
    listing = source.list_files() if source else Listing("", {})
    may_be_empty = job.keep_missing and has_rows and files.is_directory(listing.root)
    if source and listing.is_empty and not may_be_empty:
        hint = " Nothing was changed: check that the storage is reachable." if has_rows else ""
        problem = f"there are no {source.file_description} at {source.location}"
        raise InputError(f"{next(iter(job.sources))}: {problem}.{hint}")
    if job.columns:
        check_mapped_headers(job, listing)
    if job.metadata and files.is_directory(job.metadata):
        sidecars = _list_sidecar_directory(job.metadata)
        digests = [sidecars.digest]
    else:
        sidecars = listing
        digests = [checksum(job.metadata, "metadata") or ""]
    tables = {
        "splits": job.splits,
        "youtube_ids": job.youtube_ids,
        "fcvid.split": job.fcvid.split if job.fcvid else None,
    }
    digests += [checksum(location, setting) or "" for setting, location in tables.items()]
    if "videos" in job.sources and not job.metadata and (hub_tables := find_tables(job.sources["videos"])):
        digests.append(hash_to_key(repr(list(hub_tables.values()))))
    column_maps = {table: job.get_column_identity(table) for table in ("metadata", "table", "splits", "youtube_ids")}
    if any(column_maps.values()):
        digests.append(hash_to_key(column_maps))
    if job.has_videos and (sidecar_map := select_column_map(job.columns, "metadata")):
        digests.append(hash_to_key(sidecar_map))
    stamp = hash_to_key(list(job.sources), listing.digest, digests, job.limit, job.holdout, job.keep_missing)
    extra_sidecars = _get_extra_sidecars(sidecars)
    return Inventory(listing, sidecars, hash_to_key(stamp, repr(extra_sidecars)) if extra_sidecars else stamp, stamp)
