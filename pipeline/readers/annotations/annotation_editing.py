"""Changing verdicts in a `reviewed` file, so that no row keeps a verdict that was replaced or withdrawn.

`pair_rows` are the rows of one video and concept, in the file's order.
"""

import json
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from pipeline.names import normalize_name
from pipeline.readers.annotations.annotation_file import REQUIRED_FIELDS, AnnotationRow
from pipeline.readers.annotations.pairs import open_judgments, parse_judgments
from pipeline.readers.annotations.verdicts import IRRELEVANT, RELEVANT, UNJUDGED
from pipeline.readers.tables import cell_types, editing, headers
from pipeline.readers.tables.layout import Layout
from pipeline.readers.tables.table_spec import TableSpec
from pipeline.storage import updates, uris

_ANNOTATION_FIELDS = (*REQUIRED_FIELDS, "start", "end", "duration")
_TIME_TOLERANCE_SECONDS = 0.006  # pages round times to two decimals


class FileRow(NamedTuple):
    position: int  # among the annotations that `annotation_file.count_rows` counts
    row_index: int  # among the table's nonempty rows, which it shares with the other concepts of its cell
    annotation: AnnotationRow


def has_same_interval(first: AnnotationRow, second: AnnotationRow) -> bool:
    """Return whether both are of an entire video, or of the same interval."""
    return all(
        a == b if a is None or b is None else math.isclose(a, b, rel_tol=1e-6, abs_tol=_TIME_TOLERANCE_SECONDS)
        for a, b in ((first.start, second.start), (first.end, second.end))
    )


def list_effective_annotations(pair_rows: Sequence[FileRow]) -> list[AnnotationRow]:
    """Return the annotations that no later row on the same interval replaces or withdraws."""
    latest = {(row.annotation.start, row.annotation.end): row for row in pair_rows}
    return [row.annotation for row in sorted(latest.values()) if row.annotation.value != UNJUDGED]


def compute_verdict(annotations: Sequence[AnnotationRow]) -> int:
    """Return the verdict on the entire video, given a pair's effective annotations. A wrong interval implies none."""
    values = [row.value for row in annotations if row.start is None or row.value == RELEVANT]
    return values[-1] if values else UNJUDGED


def is_replaced_by(old: AnnotationRow, new: AnnotationRow) -> bool:
    """Return whether `new` has the interval of `old`, or contradicts what `old` says of the entire video."""
    if has_same_interval(old, new):
        return True
    if new.start is None:
        return old.value == RELEVANT and new.value != RELEVANT
    return old.start is None and old.value == IRRELEVANT and new.value == RELEVANT


def _get_headers(layout: Layout) -> dict[str, str]:
    """Return each field's header. If the id column holds row numbers, ids are written to a column of file names."""
    header_by_field = {field: layout.get_header(field) for field in layout.columns}
    id_cells = layout.sample.get(layout.columns["id"][0]) if "id" in layout.columns else None
    if id_cells is not None and cell_types.holds_integers(id_cells) and "id" not in layout.mapped_fields:
        for index in layout.list_id_candidates():
            if index in layout.sample and cell_types.holds_video_files(layout.sample[index]):
                return header_by_field | {"id": layout.header[index]}
    return header_by_field


def _is_filled(cell: Any) -> bool:
    return cell is not None and bool(str(cell).strip())


def _is_replaceable(location: str) -> bool:
    """Return whether a file can be rewritten atomically, which needs a temporary file in a local file's directory."""
    path = uris.get_local_path(location)
    directory = os.path.dirname(os.path.realpath(path)) if path else None
    return directory is None or (os.access(directory, os.W_OK) and not updates.is_read_only(directory))


class AnnotationEditor:
    """Edits the `content` of a `reviewed` file in its format, columns and verdict words.

    A file that cannot be rewritten safely is only appended to, with `unjudged` rows for withdrawals.
    """

    def __init__(self, table: TableSpec, content: bytes) -> None:
        pairs = open_judgments(table, required=True)
        self._location = table.location
        self._content = content
        self._header_by_field = _get_headers(pairs.table.layout)
        self._column_map = {field: [header] for field, header in self._header_by_field.items()}
        self._words = pairs.choose_words()
        self._table = editing.parse_table(table.location, content, REQUIRED_FIELDS, self._column_map)
        self._is_changed = False
        self._concepts_by_row: dict[int, list[str]] = {}
        self.rows: list[FileRow] = []
        for batch in parse_judgments(pairs, with_row_index=True):
            for row_index, *fields in batch.select("row_index", "id", "concept", "value", "start", "end").iter_rows():
                annotation = AnnotationRow(*fields)
                self._concepts_by_row.setdefault(row_index, []).append(annotation.concept)
                if annotation.video_id is not None and annotation.concept is not None:
                    self.rows.append(FileRow(len(self.rows), row_index, annotation))
        self.row_count = len(self.rows)  # what `annotation_file.count_rows` gives after the edits so far
        self._cells = list(self._table.rows)  # by row index
        if len(self._cells) != len(self._concepts_by_row):
            records = zip(self._cells, self._table.read_fields(list(self._column_map), self._column_map), strict=True)
            self._cells = [cells for cells, record in records if any(map(_is_filled, record.values()))]
        self._can_edit_rows = len(self._cells) == len(self._concepts_by_row) and _is_replaceable(table.location)

    def _get_column(self, field: str) -> int:
        return self._table.ensure_column(field, self._column_map)

    def append_row(self, annotation: AnnotationRow) -> None:
        video_id, concept, value, start, end = annotation
        cells = {"id": video_id, "concept": concept, "verdict": self._words[value]}
        if start is not None and end is not None:
            times = {"start": start} | ({"duration": end - start} if "duration" in self._column_map else {"end": end})
            for field, seconds in times.items():
                is_in_milliseconds = headers.is_in_milliseconds(self._header_by_field.get(field, ""))
                cells[field] = repr(1000 * seconds if is_in_milliseconds else seconds)
        self._table.append_row(cells, self._column_map)
        self.row_count += 1
        self._is_changed = True

    def _remove_cells(self, cells: list[Any]) -> None:
        self._table.rows = [other for other in self._table.rows if other is not cells]

    def _remove_listed_concept(self, row: FileRow) -> None:
        """Remove the concept of `row` from a cell that lists several."""
        cells = self._cells[row.row_index]
        names = self._concepts_by_row[row.row_index]
        names.remove(row.annotation.concept)
        self.row_count -= 1
        old_cell = self._table.get_cell(cells, self._get_column("concept"))
        new_cell: Any = names
        if isinstance(old_cell, str):
            separator = ";" if ";" in old_cell and "|" not in old_cell else "|"
            new_cell = json.dumps(names, ensure_ascii=False) if old_cell.startswith("[") else separator.join(names)
        self._table.set_cell(cells, self._get_column("concept"), new_cell)

    def _withdraw_row(self, row: FileRow, keeps_row: bool) -> None:
        """Remove `row`. If other columns hold text of the user's, it stays, as unjudged."""
        cells = self._cells[row.row_index]
        columns = {self._get_column(field) for field in _ANNOTATION_FIELDS if field in self._column_map}
        if len(self._concepts_by_row[row.row_index]) > 1:
            self._remove_listed_concept(row)
        elif keeps_row or any(_is_filled(cell) for index, cell in enumerate(cells) if index not in columns):
            self._table.set_cell(cells, self._get_column("verdict"), self._words[UNJUDGED])
        else:
            self._remove_cells(cells)
            self.row_count -= 1

    def _update_row(self, row: FileRow, value: int) -> None:
        cells = self._cells[row.row_index]
        self._table.set_cell(cells, self._get_column("verdict"), self._words[value])
        if row.annotation.start is not None:  # of overlapping intervals, the last takes precedence
            self._remove_cells(cells)
            self._table.rows.append(cells)

    def set_verdict(self, new: AnnotationRow, pair_rows: Sequence[FileRow], keeps_rows: bool = False) -> None:
        """Write `new` in place of the rows that it replaces. A value of UNJUDGED only withdraws them."""
        if not self._can_edit_rows:
            replaced = [old for old in list_effective_annotations(pair_rows) if is_replaced_by(old, new)]
            for old in replaced:
                if new.value == UNJUDGED or not has_same_interval(old, new):
                    self.append_row(old._replace(value=UNJUDGED))
            if new.value != UNJUDGED:
                self.append_row(new)
            return
        same_rows = [row for row in pair_rows if has_same_interval(row.annotation, new)]
        reused_row = same_rows[-1] if same_rows and new.value != UNJUDGED else None
        if reused_row and len(self._concepts_by_row[reused_row.row_index]) > 1:
            reused_row = None
        for row in pair_rows:
            if row is not reused_row and row.annotation.value != UNJUDGED and is_replaced_by(row.annotation, new):
                self._withdraw_row(row, keeps_rows)
                self._is_changed = True
        if reused_row:
            self._update_row(reused_row, new.value)
            self._is_changed = True
        elif new.value != UNJUDGED:
            self.append_row(new)

    def _spell_out_unjudged(self) -> None:
        """Replace -1 by `unjudged` once no row is wrong, since -1 beside only 1 would be read as wrong."""
        column = self._get_column("verdict")
        words = [normalize_name(str(self._table.get_cell(cells, column))) for cells in self._table.rows]
        if self._words[IRRELEVANT] not in words:
            for cells, word in zip(self._table.rows, words, strict=True):
                if word == "-1":
                    self._table.set_cell(cells, column, "unjudged")

    def to_bytes(self) -> bytes:
        if not self._is_changed:
            return self._content
        if self._can_edit_rows and self._words[UNJUDGED] == "-1":
            self._spell_out_unjudged()
        return editing.serialize_table(self._location, self._table)
