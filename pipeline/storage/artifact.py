"""An artifact: a directory of checksummed files. A file is committed once the manifest, written last, lists it."""

import dataclasses
import json
import logging
import os
import re
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import polars as pl
import xxhash

from pipeline.errors import WeblyError
from pipeline.storage import files, migrations
from pipeline.storage.hashing import sum_digests
from pipeline.storage.schema import dump_record, load_record, stored_field

MANIFEST_NAME = "_manifest.json"  # Parquet readers skip a name that starts with an underscore
IO_THREAD_COUNT = 16
MAX_CONCURRENT_REQUESTS = 64  # small requests from one process to an object store
# An artifact's files have their checksum in their name.
_MANAGED_FILE = re.compile(
    rf"{re.escape(files.TEMP_FILE_PREFIX)}\w+-draft|\w+-[0-9a-f]{{16}}\.(parquet|safetensors|bin|npz|json)"
)
_SHARD_FILE = re.compile(r"(\d+)-[0-9a-f]{16}\.parquet")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ManifestEntry:
    """A manifest's record of one file. Subclasses add fields, each with a stored name and a default."""

    file_name: str = stored_field("file", "")
    size: int = stored_field("size", 0)
    mtime: int = stored_field("mtime", 0)  # while this and the size are unchanged, the checksum is not verified again


def attach_file[Entry: ManifestEntry](entry: Entry, file: ManifestEntry) -> Entry:
    return dataclasses.replace(entry, file_name=file.file_name, size=file.size, mtime=file.mtime)


def sum_entries[Entry: ManifestEntry](entry_type: type[Entry], entries: Collection[Entry]) -> Entry:
    """Return an entry whose integer fields, such as counts and digests, are the sums over `entries` modulo 2**64."""
    names = [field.name for field in dataclasses.fields(entry_type) if field.type is int]
    totals: dict[str, Any] = {name: sum_digests(getattr(entry, name) for entry in entries) for name in names}
    return entry_type(**totals)


class CorruptFileError(WeblyError):
    """A committed file is missing, or does not match its checksum."""

    FILE_NAME_PATTERN = re.compile(r"(\w+-[0-9a-f]{16}\.\w+)\S* is (?:missing|corrupt)\.")  # in the message


def _write_file(directory: str, stem: str, suffix: str, write_to: Callable[[Path], object]) -> ManifestEntry:
    with files.create_temp_file(directory) as temp_path:
        write_to(Path(temp_path))
        name = f"{stem}-{xxhash.xxh3_64_hexdigest(files.map_file(temp_path))}.{suffix}"
        size = os.path.getsize(temp_path)
        files.commit_file(temp_path, files.join(directory, name))
    stat = files.stat(files.join(directory, name))
    return ManifestEntry(name, size, stat.mtime if stat else 0)


def write_bytes(directory: str, stem: str, suffix: str, content: bytes) -> ManifestEntry:
    return _write_file(directory, stem, suffix, lambda path: path.write_bytes(content))


def write_frame(directory: str, stem: str, frame: pl.DataFrame) -> ManifestEntry:
    # Feature vectors do not compress, and are written twice as fast in row groups that fit the CPU cache.
    has_vectors = any(isinstance(dtype, pl.Array) for dtype in frame.dtypes)
    options: Any = {"compression": "uncompressed", "row_group_size": 1024} if has_vectors else {"compression": "lz4"}
    try:
        return _write_file(directory, stem, "parquet", partial(frame.write_parquet, statistics=False, **options))
    except pl.exceptions.ComputeError as error:  # such as a full disk
        raise OSError(f"{directory} cannot be written to: {error}") from error


def read_bytes(location: str) -> bytes:
    """Return the verified content of an artifact's file. It counts as corrupt only if two reads agree."""
    checksums = set()
    for _ in range(2):
        try:
            content = files.read(location)
        except FileNotFoundError:
            raise CorruptFileError(f"{location} is missing. Run the job again to rebuild it.") from None
        checksum = xxhash.xxh3_64_hexdigest(content)
        if checksum in files.get_name(location):
            return content
        checksums.add(checksum)
    if len(checksums) > 1:
        raise OSError(f"Two reads of {location} returned different content. Check the storage.")
    raise CorruptFileError(f"{location} is corrupt. Delete it, and run the job again to rebuild it.")


def read_frame(location: str, columns: list[str] | None = None) -> pl.DataFrame:
    """Return the given columns of a verified Parquet file, or all columns of the current format."""
    frame = pl.read_parquet(read_bytes(location), columns=columns)
    if columns is not None:
        return frame
    return migrations.migrate_frame(files.get_name(files.get_parent(location)), files.get_name(location), frame)


def read_columns(location: str, columns: list[str]) -> pl.DataFrame:
    """Return small columns of a large file, without fetching the others or verifying the checksum."""
    import pyarrow.parquet

    try:
        return pl.DataFrame(pyarrow.parquet.ParquetFile(files.open_file(location)).read(columns))
    except OSError, ValueError:
        return read_frame(location, columns)  # distinguishes corruption from a transient error


def read_row(location: str, row_index: int) -> pl.DataFrame:
    """Return one row of a large file, and fetch only its row group."""
    if not files.is_uri(location):  # polars decodes only the requested row, which is three times as fast
        return pl.scan_parquet(location, glob=False).slice(row_index, 1).collect()
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(files.open_file(location))
    for group in range(file.num_row_groups):
        if row_index < (row_count := file.metadata.row_group(group).num_rows):
            break
        row_index -= row_count
    return pl.DataFrame(file.read_row_group(group).slice(row_index, 1))


def delete_artifact(directory: str) -> None:
    """Delete the manifest, and then the files in `directory` that webly wrote."""
    stats = files.list_files(directory, recursive=False)
    for name in [*stats.keys() & {MANIFEST_NAME}, *filter(_MANAGED_FILE.fullmatch, stats)]:
        files.delete_file(files.join(directory, name))
    files.delete_if_empty(directory)


def _hash_manifest(metadata: dict[str, Any], entries: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps({"facts": metadata, "entries": entries}).encode())


def _read_manifest(directory: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the metadata and the entries in the current format. They are empty if the file is absent or corrupt."""
    match files.read_json(files.join(directory, MANIFEST_NAME)):
        case {"facts": dict(metadata), "entries": dict(entries), **rest}:
            if "checksum" not in rest or rest["checksum"] == _hash_manifest(metadata, entries):  # optional in format 1
                return migrations.migrate_manifest(metadata, entries)
    return {}, {}


class Artifact[Entry: ManifestEntry, Metadata: Mapping[str, Any] = Any]:
    """A directory's manifest: its entries by name, and their common metadata. Nothing is written until `save`.

    An entry whose file is missing or corrupt is dropped, and listed in `corrupt_names`. An intact shard that the
    manifest lacks, because the manifest was lost or a run was killed, is listed in `recovered_names`, and its entry has
    only the fields of ManifestEntry. `Metadata` is one of the schemas in `storage.metadata`.
    """

    def __init__(self, directory: str, entry_type: type[Entry]) -> None:
        self.directory = directory
        self._metadata, stored_entries = _read_manifest(directory)
        self.entries = {name: load_record(entry_type, stored) for name, stored in stored_entries.items()}
        stats = files.list_files(directory, recursive=False)
        self._deletion_candidates = set(filter(_MANAGED_FILE.fullmatch, stats))
        self._is_dirty = False
        self._next_save_time = 0.0
        self.corrupt_names = self._verify_entries(stats)
        self.recovered_names = self._recover_shards(stats, entry_type)
        if self.corrupt_names or self.recovered_names:
            _log.info("%s: %d corrupt, %d recovered", directory, len(self.corrupt_names), len(self.recovered_names))

    @property
    def metadata(self) -> Metadata:
        return cast(Metadata, self._metadata)

    def _select_intact_files(self, file_names: list[str]) -> set[str]:
        with ThreadPoolExecutor(IO_THREAD_COUNT) as pool:
            checksums = pool.map(files.compute_checksum, [files.join(self.directory, name) for name in file_names])
            return {name for name, checksum in zip(file_names, checksums, strict=True) if checksum in name}

    def _verify_entries(self, stats: dict[str, files.Stat]) -> list[str]:
        """Verify the files whose size or mtime changed, and return the names of the entries that are dropped."""
        modified = {
            name: entry.file_name
            for name, entry in self.entries.items()
            if stats.get(entry.file_name) != (entry.size, files.truncate_mtime(self.directory, entry.mtime))
        }
        intact_files = self._select_intact_files([file_name for file_name in modified.values() if file_name in stats])
        for name, file_name in modified.items():
            if file_name in intact_files:
                self.put_entry(name, attach_file(self.entries[name], ManifestEntry(file_name, *stats[file_name])))
        corrupt_names = [name for name, file_name in modified.items() if file_name not in intact_files]
        self.drop_entries(corrupt_names)
        return corrupt_names

    def _recover_shards(self, stats: dict[str, files.Stat], entry_type: type[Entry]) -> list[str]:
        """Add the newest intact file of each shard that has no entry, and return the names of those shards."""
        shards = {name: match[1] for name in stats if (match := _SHARD_FILE.fullmatch(name))}
        intact_files = self._select_intact_files([name for name, shard in shards.items() if shard not in self.entries])
        newest_files = {shards[name]: name for name in sorted(intact_files, key=lambda name: stats[name].mtime)}
        for shard, file_name in newest_files.items():
            self.put_entry(shard, entry_type(file_name, *stats[file_name]))
        return list(newest_files)

    def get_location(self, name: str) -> str:
        return files.join(self.directory, self.entries[name].file_name)

    def get_locations(self) -> dict[str, str]:
        return {name: self.get_location(name) for name in self.entries}

    def put_entry(self, name: str, entry: Entry) -> None:
        self.drop_entries([name])
        self.entries[name] = entry
        self._is_dirty = True

    def drop_entries(self, names: Iterable[str]) -> None:
        for name in self.entries.keys() & names:
            self._deletion_candidates.add(self.entries.pop(name).file_name)
            self._is_dirty = True

    def update_metadata(self, **metadata: Any) -> None:
        self._is_dirty |= any(self._metadata.get(name) != value for name, value in metadata.items())
        self._metadata |= metadata

    @property
    def was_saved_recently(self) -> bool:
        """Whether saving now would make saves take more than a twentieth of the elapsed time."""
        return time.monotonic() < self._next_save_time

    def save(self) -> None:
        """Write the manifest, and then delete the files that were replaced or that a crashed run left."""
        start = time.monotonic()
        if self._is_dirty:
            entries = {name: dump_record(entry) for name, entry in self.entries.items()}
            checksum = _hash_manifest(self._metadata, entries)
            manifest = {"facts": self._metadata, "entries": entries, "checksum": checksum}
            files.write_json(files.join(self.directory, MANIFEST_NAME), manifest)
        self._is_dirty = False
        self._next_save_time = time.monotonic() + 20 * (time.monotonic() - start)
        for file_name in self._deletion_candidates - {entry.file_name for entry in self.entries.values()}:
            files.delete_file(files.join(self.directory, file_name))
        self._deletion_candidates = set()
