"""The object store operations that pyarrow's file systems lack.

pyarrow lists no checksums, commits an upload that was interrupted, has no conditional writes, and rejects keys that
contain `//`.
"""

import io
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple, Protocol

from pyarrow import fs

ABSENT = ""  # the expected version of an object that must not exist


class WriteConflictError(OSError):
    """A file changed between the read and the write of an update, which wrote nothing."""


class ObjectInfo(NamedTuple):
    key: str
    size: int
    mtime: int  # nanoseconds
    checksum: str  # empty if the store gives none
    version: str  # the ETag on S3, the generation on GCS


class BucketClient(Protocol):
    """Every method raises OSError for a failed request."""

    filesystem: fs.FileSystem

    def list_objects(self, prefix: str, recursive: bool) -> Iterator[ObjectInfo]: ...

    def get_info(self, key: str) -> ObjectInfo | None: ...

    def read_range(self, key: str, offset: int, size: int) -> bytes: ...

    def upload_file(self, path: str, key: str, expected_version: str | None = None) -> None:
        """Store the whole file or nothing. Raise WriteConflictError unless the object has `expected_version`."""


def to_nanoseconds(time: datetime) -> int:
    return round(time.timestamp() * 1e6) * 1000


def get_endpoint_url(options: dict[str, str]) -> str | None:
    """Return the URL that a URI's `endpoint_override` and `scheme` options give."""
    address = options.get("endpoint_override")
    return f"{options.get('scheme', 'https')}://{address}" if address and "://" not in address else address


class ObjectReader(io.RawIOBase):
    """A seekable object, read with one range request a call."""

    def __init__(self, client: BucketClient, info: ObjectInfo) -> None:
        self._client = client
        self._info = info
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._info.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        remaining = self._info.size - self._position
        size = remaining if size < 0 else min(size, remaining)
        content = self._client.read_range(self._info.key, self._position, size) if size > 0 else b""
        self._position += len(content)
        return content
