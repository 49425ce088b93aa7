"""Members of tar archives, which are read without extraction.

A member's path extends its archive's, and has the offset and size of every member with the same stem:
`shard.tar/#mp4:1536+36523,json:512+687/0001.mp4`. So any of them can be read without an index.
"""

import io
import re
from typing import Any

_SPANS = re.compile(r"(?<=\.tar)/#((?:[^/:,]+:\d+\+\d+,?)+)(?=/)", re.IGNORECASE)

Span = tuple[int, int]  # offset and size


def format_member_path(spans: dict[str, Span], name: str) -> str:
    """Return a member's path relative to its archive. `spans` is keyed by extension."""
    return f"#{','.join(f'{extension}:{offset}+{size}' for extension, (offset, size) in spans.items())}/{name}"


def parse_spans(path: str) -> dict[str, Span]:
    """Return the spans in `path` by extension. A regular file has none."""
    match = _SPANS.search(path)
    fields = re.findall(r"([^:,]+):(\d+)\+(\d+)", match[1]) if match else []
    return {extension: (int(offset), int(size)) for extension, offset, size in fields}


def split_member_path(path: str) -> tuple[str, Span | None]:
    """Return the archive's path and the member's span; for a regular file, `path` and None."""
    match = _SPANS.search(path)
    if not match:
        return path, None
    spans = parse_spans(path)
    return path[: match.start()], spans[max((suffix for suffix in spans if path.endswith(f".{suffix}")), key=len)]


def format_display_path(path: str) -> str:
    """Return `path` without its spans, as in `shard.tar/0001.mp4`."""
    return _SPANS.sub("", path)


class MemberReader(io.RawIOBase):
    """A span of an open file, with the part of pyarrow's file interface that callers use."""

    def __init__(self, file: Any, span: Span) -> None:
        self._file = file
        self._start, self._size = span
        self._position = 0

    def size(self) -> int:
        return self._size

    def read_at(self, size: int, offset: int) -> bytes:
        return self._file.read_at(max(min(size, self._size - offset), 0), self._start + offset)

    def read(self, size: int = -1) -> bytes:
        content = self.read_at(self._size if size < 0 else size, self._position)
        self._position += len(content)
        return content
