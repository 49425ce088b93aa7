"""Applying a change of the concepts to a concepts file, in that file's format."""

import dataclasses
import gzip
import json
import operator
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.errors import InputError
from pipeline.names import normalize_name
from pipeline.readers import concepts as concept_files
from pipeline.readers.concepts import COLUMNS, LIST_COMMENT, Concept, read_concepts, split_phrases
from pipeline.readers.tables import editing, table_io
from pipeline.readers.tables.json_records import format_cell
from pipeline.readers.tables.table_spec import TableSpec
from pipeline.readers.tables.text_files import is_gzipped
from pipeline.storage import files

PHRASE_COLUMNS = ("synonyms", "exclude", "former_names")

_get_fields = operator.attrgetter("name", "description", "group", *PHRASE_COLUMNS)  # an edit may shift `indices`

type Cells = dict[str, Any]  # by a column in COLUMNS


@dataclass(frozen=True)
class ConceptChange:
    """A change of `concepts`, which are all those of a file."""

    concepts: Sequence[Concept]
    replaced: Mapping[int, Concept | None]  # by index in `concepts`; None removes the concept
    added: Concept | None = None

    @property
    def needs_columns(self) -> bool:
        """Whether a plain list of names cannot hold the result."""
        return any(new and new != Concept(new.name, indices=new.indices) for new in self.replaced.values())

    def list_new_concepts(self) -> list[Concept]:
        concepts = [self.replaced.get(index, concept) for index, concept in enumerate(self.concepts)]
        return [concept for concept in (*concepts, self.added) if concept]


def _update_phrases(cell: Any, column: str, kept: Sequence[str], added: list[str], as_list: bool) -> Any:
    """Return `cell` with only the phrases in `kept`, and then `added`. It keeps its type and its separator."""
    text = format_cell(cell) or ""
    old_phrases = split_phrases(text, column)
    phrases = [phrase for phrase in old_phrases if phrase in kept] + added
    if tuple(phrases) == old_phrases:
        return cell
    if isinstance(cell, list) or (as_list and not text):
        return phrases
    separator = re.search(r" *[|;,] *", text) if column != "former_names" else None
    return (separator[0] if separator else "|").join(phrases)


def _update_concept_rows(rows: list[Cells], old: Concept, new: Concept, list_columns: set[str]) -> list[Cells]:
    """Return the changed cells of each of a concept's rows. Additions go to the first row."""
    updates = []
    for index, row in enumerate(rows):
        cells: Cells = {"concept": new.name} if new.name != old.name else {}
        for column in ("description", "group"):
            if getattr(new, column) != getattr(old, column) and (index == 0 or row.get(column)):
                cells[column] = getattr(new, column) if index == 0 else ""
        for column in PHRASE_COLUMNS:
            phrases = getattr(new, column)
            added = [phrase for phrase in phrases if phrase not in getattr(old, column) and index == 0]
            cell = _update_phrases(row.get(column), column, phrases, added, column in list_columns)
            if cell is not row.get(column):
                cells[column] = cell
        updates.append(cells)
    return updates


def update_cells(rows: list[Cells], change: ConceptChange, prefers_lists: bool = False) -> dict[int, Cells | None]:
    """Return the changed cells by row index. None removes the row, and the index `len(rows)` appends one."""
    row_indices = defaultdict(list)
    for index, row in enumerate(rows):
        row_indices[normalize_name(format_cell(row.get("concept")) or "")].append(index)
    list_columns = {
        name for name in PHRASE_COLUMNS if prefers_lists or any(type(row.get(name)) is list for row in rows)
    }
    updates: dict[int, Cells | None] = {}
    for concept_index, new in change.replaced.items():
        old = change.concepts[concept_index]
        indices = row_indices[normalize_name(old.name)]
        if new is None:
            updates |= dict.fromkeys(indices)
        else:
            row_updates = _update_concept_rows([rows[index] for index in indices], old, new, list_columns)
            updates |= {index: cells for index, cells in zip(indices, row_updates, strict=True) if cells}
    if change.added:
        [updates[len(rows)]] = _update_concept_rows([{}], Concept(""), change.added, list_columns)
    return updates


def _is_expected(read_result: Callable[[], list[Concept]], change: ConceptChange) -> bool:
    try:
        return list(map(_get_fields, read_result())) == list(map(_get_fields, change.list_new_concepts()))
    except InputError:
        return False


def check_result(location: str, read_result: Callable[[], list[Concept]], change: ConceptChange) -> None:
    """Raise InputError unless `read_result`, which parses the edited content, returns the intended concepts."""
    if not _is_expected(read_result, change):
        raise InputError(
            f"{location} would not be read as intended after this change, so it was left as it is. "
            "Make the change in the file, and check that the job's `columns` does not disable the column."
        )


def _read_content(table: TableSpec, content: bytes) -> list[Concept]:
    """Return the concepts that `table` would have with `content`."""
    with tempfile.TemporaryDirectory() as directory:
        path = os.path.join(directory, files.get_name(table.location))
        Path(path).write_bytes(content)
        return read_concepts(dataclasses.replace(table, location=path))


def _edit_table(
    editable: editing.EditableTable, column_map: Mapping[str, Sequence[str]], change: ConceptChange
) -> None:
    rows = editable.read_fields(COLUMNS, column_map)
    for index, cells in sorted(update_cells(rows, change).items(), reverse=True):
        if cells is None:
            del editable.rows[index]
        elif index == len(rows):
            editable.append_row(cells, column_map)
        else:
            for column, cell in cells.items():
                editable.set_cell(editable.rows[index], editable.ensure_column(column, column_map), cell)


class _PlainList:
    """The lines of a list of names, which may have comments, numbers and bullets."""

    def __init__(self, location: str, content: bytes) -> None:
        self._location = location
        content = gzip.decompress(content) if is_gzipped(location) else content
        self._encoding = json.detect_encoding(content[:4])
        self._lines = re.findall(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", content.decode(self._encoding))
        self._newline = "\r\n" if self._lines[0].endswith("\r\n") else "\n"
        self._names: dict[int, str] = {}  # by line index
        entries = list(
            zip(concept_files.read_list_lines(location), concept_files.read_list_names(location), strict=True)
        )
        for index, line in reversed(list(enumerate(self._lines))):
            if entries and entries[-1][0] == line.strip().rstrip(",;").strip() and not LIST_COMMENT.match(line.strip()):
                self._names[index] = entries.pop()[1]

    def edit_lines(self, change: ConceptChange) -> bytes:
        """Return the list with the changes of its names. It cannot hold other changes."""
        indices = sorted(self._names)
        lines = list(self._lines)
        for index, cells in update_cells([{"concept": self._names[index]} for index in indices], change).items():
            if cells is None:
                lines[indices[index]] = ""
            elif index == len(indices):
                lines.append(self._newline * (not lines[-1].endswith(("\r", "\n"))) + cells["concept"] + self._newline)
            elif "concept" in cells:
                lines[indices[index]] = lines[indices[index]].replace(self._names[indices[index]], cells["concept"])
        content = "".join(lines).encode(self._encoding)
        return gzip.compress(content) if is_gzipped(self._location) else content

    def convert_to_table(self) -> editing.EditableTable:
        """Return the list as a table. A comment, or a line that has more than a name, becomes the name's `note`."""
        header = ["concept", "synonyms", "exclude"]
        table = editing.create_delimited_table(self._location, header, self._encoding, self._newline)
        notes = []
        for index, line in enumerate(map(str.strip, self._lines)):
            if index in self._names:
                notes += [line] * (line.strip('",; ') != self._names[index])
                table.append_row({"concept": self._names[index]} | ({"note": " ".join(notes)} if notes else {}))
                notes = []
            elif line.startswith("#") and line.strip("# "):
                notes.append(line.lstrip("# "))
        if notes:
            table.append_row({"note": " ".join(notes)})
        return table


def edit_concept_file(table: TableSpec, content: bytes, change: ConceptChange) -> bytes:
    """Return the `content` of `table` after `change`. A plain list becomes a table if it needs another column."""
    location = table.location
    if concept_files.has_header(table):
        layout = table_io.open_table(table, COLUMNS[:1], COLUMNS[1:]).layout
        column_map = {**table.column_map, **{column: [layout.get_header(column)] for column in layout.columns}}
        editable = editing.parse_table(location, content, ["concept"], column_map, COLUMNS)
    else:
        plain_list = _PlainList(location, content)
        if not change.needs_columns:
            list_content = plain_list.edit_lines(change)
            if _is_expected(lambda: _read_content(table, list_content), change):
                return list_content
        column_map = {}
        editable = plain_list.convert_to_table()
    _edit_table(editable, column_map, change)
    new_content = editing.serialize_table(location, editable)
    check_result(location, lambda: _read_content(table, new_content), change)
    return new_content
