"""Formatting the notes on which columns of a table are used, and which are ignored."""

import json
from collections.abc import Collection

from pipeline.errors import format_truncated_list
from pipeline.readers.tables import cell_types, headers
from pipeline.readers.tables.layout import CLASS_HEADER, TEXT_FIELDS, TIME_FIELDS, Layout

_MAX_LISTED_COLUMNS = 50
_MAX_HEADER_CHARACTERS = 80
_TIME_WORDS = ("start", "begin", "onset", "stop", "endframe", "endtime", "timestamp", "segment", "interval")


def _guess_field(layout: Layout, index: int, fields: Collection[str], prose_columns: list[int]) -> str | None:
    """Return the field that an ignored column may hold, if that could change the result."""
    header = layout.header[index]
    cells = layout.sample.get(index)
    relevant_fields = [
        name for name in (*TEXT_FIELDS, "uploader", "source_video", "split", *TIME_FIELDS) if name in fields
    ]
    for name in relevant_fields:
        if name != "duration" and headers.find_named_columns([header], name):
            return name
    if "id" in fields and headers.find_named_columns([header], "id"):
        return "id"
    if "start" in fields and any(word in headers.normalize_header(header) for word in _TIME_WORDS):
        return "end" if "end" in header.casefold() or "stop" in header.casefold() else "start"
    if cells is None or not len(cells):
        return None
    if "id" in fields and cell_types.holds_video_files(cells):
        return "id"
    if "split" in fields and cell_types.holds_splits(cells):
        return "split"
    if "title" in fields and index in prose_columns:
        return "description" if "title" in layout.columns else "title"
    lacks_uploader = "uploader" in fields and "uploader" not in layout.columns
    if lacks_uploader and cell_types.holds_repeated_names(cells) and not CLASS_HEADER.search(header.casefold()):
        return "uploader"
    return None


def format_column_notes(table_name: str, layout: Layout, fields: Collection[str]) -> list[str]:
    names = [header.strip()[:_MAX_HEADER_CHARACTERS] for header in layout.header]
    used = sorted(
        (index, field) for field, indices in layout.columns.items() if field[0] != headers.WILDCARD for index in indices
    )
    uses = [f"'{names[index]}'" + ("" if names[index] == field else f" as {field}") for index, field in used]
    ignored = [index for index in layout.list_unused_columns() if names[index] or len(layout.sample.get(index, ()))]
    summary = f"{table_name}: used the columns {', '.join(uses)}"
    if ignored:
        summary += f"; ignored {format_truncated_list((names[index] for index in ignored), _MAX_LISTED_COLUMNS)}"
    notes = [f"{summary}."]

    prose_columns = layout.list_prose_columns() if "title" in fields else []
    guesses = [(names[index], _guess_field(layout, index, fields, prose_columns)) for index in ignored]
    if guesses := [(name, field) for name, field in guesses if field]:
        listed = ", ".join(f"'{name}' ({field})" for name, field in guesses[:_MAX_LISTED_COLUMNS])
        name, field = guesses[0]
        notes.append(
            f"{table_name}: ignored columns that could change the result: {listed}. "
            f"To use one, map it, as in `columns: {{{field}: {json.dumps(name, ensure_ascii=False)}}}`."
        )
    return notes
