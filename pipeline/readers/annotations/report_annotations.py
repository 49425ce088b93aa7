"""The annotation files that a report saves, and their merge into a `reviewed` file."""

import functools
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime

from pipeline.errors import InputError, format_count, format_truncated_list
from pipeline.names import normalize_name
from pipeline.readers.annotations import annotation_file
from pipeline.readers.annotations.annotation_editing import (
    AnnotationEditor,
    FileRow,
    compute_verdict,
    list_effective_annotations,
)
from pipeline.readers.annotations.annotation_file import AnnotationRow, LogEntry
from pipeline.readers.annotations.verdicts import IRRELEVANT, RELEVANT, UNJUDGED
from pipeline.readers.concepts import Concept, index_concept_names
from pipeline.readers.tables import table_io
from pipeline.readers.tables.table_spec import TableSpec
from pipeline.readers.videos.discovery import VIDEO_EXTENSION_PATTERN
from pipeline.storage import files, updates

JOB_COLUMN = "webly_job"
REPORT_COLUMN = "webly_report"
_COLUMNS = ("id", "concept", "verdict", "annotated_at", JOB_COLUMN, REPORT_COLUMN)  # as static/offline.js writes them
_HEAD_BYTES = 2048  # a spreadsheet may add lines above the header
_VALUES = {"right": RELEVANT, "wrong": IRRELEVANT, "unjudged": UNJUDGED}

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReportAnnotation:
    row: AnnotationRow
    time: float  # Unix seconds, by the browser's clock
    job_name: str
    directory_key: str  # of the directory of the report's job; empty if unknown
    model_key: str  # of the report's model
    base_row_count: int  # of `reviewed` when the report was written
    base_value: int  # the pair's verdict then

    @property
    def pair(self) -> tuple[str, str]:
        return self.row.video_id, normalize_name(self.row.concept)


def is_report_file(path: str) -> bool:
    """Return whether a local file's header is that of a report's annotations."""
    try:
        with open(path, "rb") as file:
            head = file.read(_HEAD_BYTES).lower().replace(b" ", b"_")
    except OSError:
        return False
    return JOB_COLUMN.encode() in head and REPORT_COLUMN.encode() in head


def _parse_record(record: dict[str, str]) -> ReportAnnotation:
    directory_key, model_key, row_count, base_verdict = (record[REPORT_COLUMN] or "::0:unjudged").split(":")
    row = AnnotationRow(record["id"].strip(), record["concept"].strip(), _VALUES[record["verdict"].lower()])
    time = datetime.fromisoformat(record["annotated_at"]).timestamp()
    return ReportAnnotation(
        row, time, record[JOB_COLUMN], directory_key, model_key, int(row_count), _VALUES[base_verdict]
    )


def read_report_file(path: str) -> list[ReportAnnotation]:
    annotations = []
    for number, record in enumerate(table_io.read_table(path, _COLUMNS).iter_rows(named=True), 1):
        try:
            annotations.append(_parse_record(record))
        except AttributeError, KeyError, TypeError, ValueError:
            raise InputError(
                f"{path}: row {number} is not as the report wrote it. Save the file from the report again."
            ) from None
    return annotations


@functools.lru_cache(1 << 16)
def _list_id_spellings(video_id: str) -> tuple[str, set[str]]:
    """Return the id without its extension, and its short forms: the base name and the id in `Title [id]`."""
    stem = re.sub(VIDEO_EXTENSION_PATTERN, "", video_id.replace("\\", "/"))
    return stem, {stem, stem.rpartition("/")[2], *re.findall(r"\[([^\[\]]+)\]$", stem)}


def _is_same_video(first_id: str, second_id: str) -> bool:
    first_stem, first_spellings = _list_id_spellings(first_id)
    second_stem, second_spellings = _list_id_spellings(second_id)
    return first_stem in second_spellings or second_stem in first_spellings


def _is_newest(annotation: ReportAnnotation, pair_rows: list[FileRow], entry: LogEntry | None, mtime: float) -> bool:
    """Return whether the file's verdict on the pair predates `annotation`. Any log `entry` is known to predate it."""
    if not pair_rows or annotation.time > mtime:
        return True
    earlier_states = [(annotation.base_value, annotation.base_row_count)]
    if entry:
        earlier_states.append((entry.value, entry.row_count))
    verdict = compute_verdict(list_effective_annotations(pair_rows))
    last_index = pair_rows[-1].position
    return any(value == verdict and last_index < row_count for value, row_count in earlier_states)


def select_pending(annotations: Iterable[ReportAnnotation], location: str | None) -> list[ReportAnnotation]:
    """Return each pair's newest annotation, oldest first, unless the file at `location` has had it or a later one."""
    log = annotation_file.read_log(location) if location else {}
    newest = {annotation.pair: annotation for annotation in sorted(annotations, key=lambda annotation: annotation.time)}
    return [annotation for pair, annotation in newest.items() if pair not in log or log[pair].time < annotation.time]


def _merge_once(
    annotations: list[ReportAnnotation], table: TableSpec, concepts: Sequence[Concept]
) -> tuple[int, list[AnnotationRow]]:
    """Return the number of annotations that were added, and those that a direct edit of the file superseded."""
    location = table.location
    content = files.read(location)
    mtime = (files.stat(location) or files.Stat(0, 0)).mtime / 1e9
    log = annotation_file.read_log(location)
    editor = AnnotationEditor(table, content)
    current_names = {name: concepts[index].name for name, index in index_concept_names(concepts).items()}

    def get_current_name(name: str) -> str:
        return current_names.get(normalize_name(name), name)

    rows_by_name: dict[tuple[str, str], list[FileRow]] = defaultdict(list)
    for row in editor.rows:
        for spelling in _list_id_spellings(row.annotation.video_id)[1]:
            rows_by_name[spelling, normalize_name(get_current_name(row.annotation.concept))].append(row)

    added_count = 0
    superseded_rows = []
    timed_rows = []
    for annotation in select_pending(annotations, location):
        new_row = annotation.row._replace(concept=get_current_name(annotation.row.concept))
        video_id, concept = new_row.video_id, normalize_name(new_row.concept)
        candidates = {pair for name in _list_id_spellings(video_id)[1] for pair in rows_by_name[name, concept]}
        pair_rows = sorted(row for row in candidates if _is_same_video(row.annotation.video_id, video_id))
        verdict = compute_verdict(list_effective_annotations(pair_rows))
        if verdict == annotation.row.value:
            timed_rows.append((annotation.row, annotation.time))
        elif _is_newest(annotation, pair_rows, log.get(annotation.pair), mtime):
            editor.set_verdict(new_row, pair_rows)
            added_count += 1
            timed_rows.append((annotation.row, annotation.time))
        else:
            superseded_rows.append(annotation.row)
            timed_rows.append((annotation.row._replace(value=verdict), mtime))
    if added_count:
        updates.update_file(location, content, editor.to_bytes())
    annotation_file.append_log(table, timed_rows, editor.row_count)
    return added_count, superseded_rows


def merge_annotations(annotations: list[ReportAnnotation], table: TableSpec, concepts: Sequence[Concept] = ()) -> None:
    """Write to the `reviewed` table each annotation that is newer than the file's verdict on its pair.

    An annotation under a former name of one of `concepts` is written under its current name.
    """
    location = table.location
    annotation_file.create_file(location)
    with updates.lock_file(location):
        added_count, superseded_rows = updates.retry_on_conflict(lambda: _merge_once(annotations, table, concepts))
    if added_count:
        _log.warning("Added %s from a report to %s.", format_count(added_count, "annotation[s]"), location)
    if superseded_rows:
        pairs = format_truncated_list(f"{row.video_id}: {row.concept}" for row in superseded_rows)
        _log.warning(
            "%s was edited after a report's annotations of %s, so its verdicts take precedence.", location, pairs
        )
