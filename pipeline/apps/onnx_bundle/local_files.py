"""The functions of `storage.files` that prediction calls, for local files. In a bundle it replaces that module."""

import io
import json
import os
from pathlib import Path
from typing import Any

READ_ERRORS = (ValueError,)
join = os.path.join
is_directory = os.path.isdir


class _LocalFile(io.FileIO):
    """An open file, with the part of pyarrow's file interface that `MediaReader` uses."""

    def size(self) -> int:
        return os.fstat(self.fileno()).st_size

    def read_at(self, size: int, offset: int) -> bytes:
        return os.pread(self.fileno(), size, offset)


def open_file(location: str) -> _LocalFile:
    return _LocalFile(location)


def is_uri(location: str) -> bool:
    return False


def stat(location: str) -> os.stat_result | None:
    return os.stat(location) if os.path.isfile(location) else None


def replace_extension(location: str, extension: str) -> str:
    return f"{location.rpartition('.')[0]}.{extension}"


def read_json(location: str) -> Any:
    """Return the document, or None if the file is absent or corrupt."""
    try:
        return json.loads(Path(location).read_bytes())
    except FileNotFoundError, json.JSONDecodeError, UnicodeDecodeError:
        return None
