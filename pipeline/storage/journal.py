"""Partial results of the catalog stage, from which a killed run resumes."""

import time
from collections.abc import Iterable, Iterator

import polars as pl

from pipeline.storage import files
from pipeline.storage.artifact import delete_artifact, read_frame, write_frame

_FLUSH_INTERVAL_SECONDS = 3.0  # it grows by a twentieth of the elapsed time
_MAX_FLUSH_INTERVAL_SECONDS = 60


class Journal:
    """Each row has the size and mtime of the file that it was read from, and is valid while those are unchanged."""

    def __init__(self, output: str, has_lease: bool) -> None:
        self._directory = files.join(output, "journal")
        self._has_lease = has_lease

    def read_batches(self, kind: str) -> Iterator[pl.DataFrame]:
        for name in sorted(files.list_files(self._directory, recursive=False)):
            if name.startswith(f"{kind}-"):
                yield read_frame(files.join(self._directory, name))

    def record_batches(self, kind: str, batches: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """Yield `batches`, and write them periodically if the output's lease is held."""
        buffer = []
        start = time.monotonic()
        flush_time = start + _FLUSH_INTERVAL_SECONDS
        for batch in batches:
            if self._has_lease:
                buffer.append(batch)
            if buffer and (now := time.monotonic()) >= flush_time:
                write_frame(self._directory, kind, pl.concat(buffer))
                buffer.clear()
                flush_time = now + min(_FLUSH_INTERVAL_SECONDS + (now - start) / 20, _MAX_FLUSH_INTERVAL_SECONDS)
            yield batch
        if buffer and time.monotonic() - start > _FLUSH_INTERVAL_SECONDS:
            write_frame(self._directory, kind, pl.concat(buffer))

    def delete_files(self) -> None:
        """Delete the journal. Call this after the catalog is committed."""
        delete_artifact(self._directory)
