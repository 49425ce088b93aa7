"""Reading a user's text file, which may be gzipped."""

import contextlib
import functools
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from typing import Any, TextIO

from pipeline.errors import InputError
from pipeline.readers.tables.limits import MAX_ROW_CHARACTERS, ROW_LIMIT_MESSAGE, check_expansion
from pipeline.storage import files

_FORMAT_BY_SUFFIX = {"parquet": "parquet", "pq": "parquet", "jsonl": "json", "ndjson": "json", "json": "json"}
_BUFFER_BYTES = 1 << 20
_PRECHECKED_BYTES = 1 << 23  # of a gzip file, which are decompressed once before any of it is parsed


def is_gzipped(location: str) -> bool:
    return files.get_name(location).lower().endswith(".gz")


def get_suffix(location: str) -> str:
    """Return the extension in lower case, which is `csv` for both `a.CSV` and `a.csv.gz`."""
    return files.get_name(location).lower().removesuffix(".gz").rpartition(".")[2]


def get_format(location: str) -> str:
    """Return `csv`, `json` or `parquet`."""
    return _FORMAT_BY_SUFFIX.get(get_suffix(location), "csv")


def remove_surrogates(text: str) -> str:
    """Return `text` without the lone surrogates that JSON allows and UTF-8 does not."""
    return text if text.isascii() else text.encode(errors="replace").decode()


class _BoundedGzipReader(io.RawIOBase):
    """Decompresses `file`, and raises InputError once it has expanded beyond the limits."""

    def __init__(self, location: str, file: Any) -> None:
        self._location = location
        self._file = file
        self._stream = gzip.GzipFile(fileobj=file, mode="rb")
        self._byte_count = 0
        self._line_count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = self._stream.read(len(buffer))
        buffer[: len(content)] = content
        self._byte_count += len(content)
        self._line_count += max(content.count(b"\n"), content.count(b"\r"))
        check_expansion(self._location, self._file.tell(), self._byte_count, self._line_count)
        return len(content)


@functools.lru_cache(16)
def _precheck_expansion(location: str, stat: files.Stat) -> None:
    """Check the limits before parsing, which is far slower than decompression. `stat` is part of the cache key."""
    with files.open_file(location) as file:
        reader = _BoundedGzipReader(location, file)
        while file.tell() < _PRECHECKED_BYTES and reader.read(_BUFFER_BYTES):
            pass


@contextlib.contextmanager
def open_text(location: str) -> Iterator[TextIO]:
    """Open a UTF-8 or UTF-16 file for reading, without translating its line endings."""
    if (stat := files.stat(location)) is None:
        raise InputError(f"There is no file {location}.")
    try:
        if is_gzipped(location):
            _precheck_expansion(location, stat)
        with files.open_file(location) as file:
            source: Any = _BoundedGzipReader(location, file) if is_gzipped(location) else file
            stream = io.BufferedReader(source, _BUFFER_BYTES)
            head = stream.peek(4)[:4]
            if head in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
                raise InputError(f"{location} is a spreadsheet or an archive. Save it as CSV UTF-8.")
            yield io.TextIOWrapper(stream, json.detect_encoding(head), newline="")
    except UnicodeError:
        raise InputError(f"{location} is not UTF-8 text. Save it as UTF-8 (in Excel, 'CSV UTF-8').") from None
    except gzip.BadGzipFile, EOFError, zlib.error:
        raise InputError(f"{location} is not a gzip file, or is truncated.") from None


def read_lines(location: str) -> Iterator[str]:
    with open_text(location) as stream:
        for line_number, line in enumerate(iter(functools.partial(stream.readline, MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise InputError(f"{location}: line {line_number} is too long: {ROW_LIMIT_MESSAGE}.")
            yield line
