"""Checksums of a job's input files."""

import functools
import hashlib

from pipeline.errors import InputError
from pipeline.storage import files
from pipeline.storage.hashing import hash_to_key

_UPLOAD_PART_BYTES = 8 << 20  # the default of the AWS CLI and boto3
_MIN_CACHED_BYTES = 1 << 22  # smaller files are always hashed, so an edit that keeps the mtime is detected


def compute_etags(location: str) -> list[str]:
    """Return the checksums that a bucket lists for this content after a single-part and after a multipart upload."""
    file_hash = hashlib.md5(usedforsecurity=False)
    part_digests = []
    for part in files.read_chunks(location, _UPLOAD_PART_BYTES):
        file_hash.update(part)
        part_digests.append(hashlib.md5(part, usedforsecurity=False).digest())
    multipart_hash = hashlib.md5(b"".join(part_digests), usedforsecurity=False)
    return [file_hash.hexdigest(), f"{multipart_hash.hexdigest()}-{len(part_digests)}"]


class ChecksumCache:
    """Computes content checksums of files and directories. `output` caches a large file's by name, size and mtime."""

    def __init__(self, output: str | None = None) -> None:
        self._location = files.join(output, "checksums.json") if output else None
        self._is_dirty = False

    @functools.cached_property
    def _checksums(self) -> dict[str, str]:
        return (files.read_json(self._location) if self._location else None) or {}

    def __call__(self, location: str | None, setting: str = "") -> str | None:
        """Return the checksum of `location`. `setting` is its job key, for the error message."""
        if location is None:
            return None
        stat = files.stat(location)
        if stat is None:
            if not files.is_directory(location):
                raise InputError(f"{setting}: there is no file {location}.")
            names = sorted(name for name in files.list_files(location) if not name.startswith("."))
            return hash_to_key([(name, self(files.join(location, name))) for name in names])
        if stat.size < _MIN_CACHED_BYTES:
            return files.compute_checksum(location)
        key = hash_to_key(files.get_name(location), *stat)
        if key not in self._checksums:
            self._checksums[key] = files.compute_checksum(location)
            self._is_dirty = True
        return self._checksums[key]

    def identify_model(self, name_or_directory: str) -> str | None:
        """Return the checksum of a model directory, or the name of a hub model."""
        return self(name_or_directory) if files.is_directory(name_or_directory) else name_or_directory

    def save(self) -> None:
        if self._is_dirty and self._location:
            files.write_json(self._location, self._checksums)
            self._is_dirty = False
