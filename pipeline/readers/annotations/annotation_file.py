"""Creating and reading a `reviewed` file, and the hidden log beside it that records when webly wrote each verdict."""

import contextlib
import json
import os
from collections.abc import Iterable
from typing import NamedTuple

from pipeline.names import normalize_name
from pipeline.readers.annotations.pairs import read_judgments
from pipeline.readers.tables import editing
from pipeline.readers.tables.table_spec import TableSpec, to_table_spec
from pipeline.storage import files, updates

REQUIRED_FIELDS = ["id", "concept", "verdict"]


class AnnotationRow(NamedTuple):
    video_id: str
    concept: str
    value: int  # RELEVANT, IRRELEVANT or UNJUDGED
    start: float | None = None  # None for the entire video
    end: float | None = None


class LogEntry(NamedTuple):
    """A line of the log, which is stored as a JSON array in this order."""

    video_id: str
    concept: str
    value: int  # the pair's verdict in the file at `time`
    time: float  # Unix seconds
    row_count: int  # of the file after the write; later rows were added by other writers


def create_file(location: str) -> None:
    """Write a table without rows, unless `location` has content."""

    def has_content() -> bool:
        return bool((stat := files.stat(location)) and stat.size)

    def write_header() -> None:
        if not has_content():
            table = editing.parse_table(location, b"", REQUIRED_FIELDS, {})
            updates.update_file(location, b"", editing.serialize_table(location, table))

    if has_content():
        return
    if not files.is_uri(location):
        os.makedirs(os.path.dirname(location), exist_ok=True)
    with updates.lock_file(location):
        updates.retry_on_conflict(write_header)


def count_rows(table: TableSpec | str) -> int:
    """Return the number of annotations in the file, including the replaced and the unjudged ones."""
    return sum(len(batch.drop_nulls(["id", "concept"])) for batch in read_judgments(table, required=True))


def _get_log_location(location: str) -> str:
    return files.join(files.get_parent(location), f".{files.get_name(location)}.log")


def read_log(location: str) -> dict[tuple[str, str], LogEntry]:
    """Return the last entry by video id and normalized concept, with the pair's maximum time since clocks may skew."""
    entries: dict[tuple[str, str], LogEntry] = {}
    for line in updates.read_or_empty(_get_log_location(location)).splitlines():
        with contextlib.suppress(ValueError, TypeError):
            entry = LogEntry(*json.loads(line))
            pair = entry.video_id, normalize_name(entry.concept)
            entries[pair] = entry._replace(time=max(entry.time, entries.get(pair, entry).time))
    return entries


def append_log(table: TableSpec | str, timed_rows: Iterable[tuple[AnnotationRow, float]], row_count: int) -> None:
    """Record the times of verdicts in a file of `row_count` rows. Errors are ignored: its mtime is the fallback."""
    log_location = _get_log_location(to_table_spec(table).location)

    def append_lines(lines: str) -> None:
        content = updates.read_or_empty(log_location)
        updates.update_file(log_location, content, content + lines.encode())

    with contextlib.suppress(OSError):
        entries = [LogEntry(row.video_id, row.concept, row.value, time, row_count) for row, time in timed_rows]
        updates.retry_on_conflict(lambda: append_lines("".join(json.dumps(entry) + "\n" for entry in entries)))
