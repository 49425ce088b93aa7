"""Reads and edits the job's `reviewed` file, which other tabs, processes and editors may change concurrently."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Generator

import polars as pl

from pipeline.data.catalog.pair_files import PairFiles
from pipeline.errors import InputError, WeblyError
from pipeline.readers.annotations import annotation_editing, annotation_file
from pipeline.readers.annotations.annotation_editing import AnnotationEditor, FileRow
from pipeline.readers.annotations.annotation_file import AnnotationRow
from pipeline.readers.annotations.pairs import find_job_concepts
from pipeline.readers.annotations.verdicts import IRRELEVANT, RELEVANT, UNJUDGED
from pipeline.storage import files, updates

Verdicts = dict[int, int]  # of one concept, by row id: 1 for right and -1 for wrong
Interval = tuple[float, float]  # start and end in seconds
VERDICT_NAMES = {1: "right", -1: "wrong", 0: None}
_FILE_VALUES = {1: RELEVANT, -1: IRRELEVANT, 0: UNJUDGED}
_VERDICTS_BY_VALUE = {value: verdict for verdict, value in _FILE_VALUES.items()}


class VerdictConflictError(InputError):
    """The file does not hold the verdict that a request expected."""

    def __init__(self, row: AnnotationRow, stored_verdict: int) -> None:
        state = f"annotated as {VERDICT_NAMES[stored_verdict]}" if stored_verdict else "not annotated"
        super().__init__(
            f"Another tab or program has changed '{row.video_id}', which is now {state} for {row.concept}. "
            "It was left so. Annotate it again to change it."
        )
        self.stored_verdict = stored_verdict


@contextlib.contextmanager
def _report_invalid_file() -> Generator[None]:
    """Raise WeblyError for an invalid file. The page discards an annotation on InputError, but resends it on this."""
    try:
        yield
    except VerdictConflictError:
        raise
    except InputError as error:
        raise WeblyError(str(error)) from error


def _get_interval(row: AnnotationRow) -> Interval | None:
    return None if row.start is None or row.end is None else (round(row.start, 3), round(row.end, 3))


def _find_stored_value(annotations: list[AnnotationRow], row: AnnotationRow) -> int:
    """Return the value that a pair's effective `annotations` give to the video or the interval of `row`."""
    if row.start is None:
        return annotation_editing.compute_verdict(annotations)
    values = [old.value for old in annotations if annotation_editing.has_same_interval(old, row)]
    return values[-1] if values else UNJUDGED


class AnnotationStore:
    """The verdicts in the `reviewed` file. A concept is an index among the job's concepts."""

    def __init__(self, pair_files: PairFiles) -> None:
        self._pair_files = pair_files
        self._location = pair_files.job.reviewed
        self._lock = threading.RLock()
        self._file_version: files.FileVersion | None = None
        self._verdicts: dict[int, Verdicts] = defaultdict(dict)

    def read_verdicts(self) -> defaultdict[int, Verdicts]:
        """Return a copy of the verdicts by concept. The file is read again only if another writer has changed it."""
        with self._lock:
            if self._location and (version := files.get_version(self._location)) != self._file_version:
                verdicts: dict[int, Verdicts] = defaultdict(dict)
                for row_id, concept, value in self._pair_files.read_annotations().iter_rows():
                    verdicts[concept][row_id] = 1 if value == RELEVANT else -1
                self._verdicts = verdicts
                self._file_version = version
            return defaultdict(dict, {concept: dict(by_row) for concept, by_row in self._verdicts.items()})

    def _find_rows(self, rows: list[FileRow], row_id: int, concept: int) -> tuple[list[FileRow], bool]:
        """Return the rows of a pair, however they spell it, and whether only unknown videos have other rows."""
        names = pl.Series([row.annotation.concept for row in rows], dtype=pl.String)
        ids = pl.Series([row.annotation.video_id for row in rows], dtype=pl.String)
        concepts = find_job_concepts(names, self._pair_files.concepts)
        row_ids = self._pair_files.catalog.resolve_ids(ids)["place"]
        is_pair = (concepts.eq_missing(concept) & row_ids.eq_missing(row_id)).to_numpy()
        other_row_ids = row_ids.filter(concepts.is_not_null() & pl.Series(~is_pair))
        return [rows[index] for index in is_pair.nonzero()[0]], len(other_row_ids) > 0 and not other_row_ids.count()

    def _write_row(
        self, location: str, row: AnnotationRow, row_id: int, concept: int, expected: int | None
    ) -> list[AnnotationRow]:
        """Make one attempt to write `row`, and return the annotations that it replaced."""
        table = self._pair_files.get_table("reviewed")
        old_content = files.read(location)
        editor = AnnotationEditor(table, old_content)
        # A file that names only unknown videos is rejected as another job's, so the pair's rows then have to stay.
        pair_rows, keeps_rows = self._find_rows(editor.rows, row_id, concept)
        annotations = annotation_editing.list_effective_annotations(pair_rows)
        stored_value = _find_stored_value(annotations, row)
        if expected is not None and stored_value not in (_FILE_VALUES[expected], row.value):
            raise VerdictConflictError(row, _VERDICTS_BY_VALUE[stored_value])
        if stored_value == row.value != UNJUDGED:
            replaced = [row]
        else:
            replaced = [old for old in annotations if annotation_editing.is_replaced_by(old, row)]
            editor.set_verdict(row, pair_rows, keeps_rows)
            annotations = [old for old in annotations if old not in replaced] + [row] * (row.value != UNJUDGED)
        value = annotation_editing.compute_verdict(annotations)
        if (content := editor.to_bytes()) != old_content:
            is_cache_current = files.get_version(location) == self._file_version
            updates.update_file(location, old_content, content)
            self._verdicts[concept].pop(row_id, None)
            if value != UNJUDGED:
                self._verdicts[concept][row_id] = _VERDICTS_BY_VALUE[value]
            version = files.get_version(location) if is_cache_current and not files.is_uri(location) else None
            # Another size means that a second writer has changed the file since, so the next read has to load it.
            self._file_version = version if version and version.size == len(content) else None
        if replaced or row.value != UNJUDGED:
            # The log outlasts a removed row, so that a report's older annotation does not bring it back.
            annotation_file.append_log(table, [(row._replace(value=value), time.time())], editor.row_count)
        return replaced

    def set_verdict(
        self,
        video_id: str,
        row_id: int,
        concept: int,
        verdict: int,
        interval: Interval | None = None,
        expected: int | None = None,
    ) -> list[tuple[int, Interval | None]]:
        """Write a verdict durably, or withdraw one with 0. Return the verdicts and intervals that it replaced.

        Raises VerdictConflictError if `expected` is given, and the file holds neither that nor `verdict`.
        """
        location = self._location
        assert location
        name = self._pair_files.concepts[concept].name
        row = AnnotationRow(video_id, name, _FILE_VALUES[verdict], *(interval or (None, None)))
        with self._lock:
            annotation_file.create_file(location)
            with updates.lock_file(location), _report_invalid_file():
                replaced = updates.retry_on_conflict(lambda: self._write_row(location, row, row_id, concept, expected))
        return [(_VERDICTS_BY_VALUE[old.value], _get_interval(old)) for old in replaced]
