"""Renaming a concept in a `reviewed` file."""

from pipeline.names import normalize_name
from pipeline.readers.annotations.pairs import open_judgments
from pipeline.readers.concepts import Concept, list_known_names
from pipeline.readers.tables import editing
from pipeline.readers.tables.table_spec import TableSpec


def rename_annotated_concept(table: TableSpec, content: bytes, concept: Concept, new_name: str) -> bytes:
    """Return the `content` of `table` with `new_name` in each cell that names only `concept`.

    A cell that lists several concepts is left as it is, and applies by the concept's former name.
    """
    layout = open_judgments(table).table.layout
    if "concept" not in layout.columns:  # JSON without records
        return content
    column_map = {field: [layout.get_header(field)] for field in layout.columns}
    editable = editing.parse_table(table.location, content, ["id", "concept"], column_map)
    column_index = editable.ensure_column("concept", column_map)
    old_names = set(map(normalize_name, list_known_names([concept])))
    rows = [
        row for row in editable.rows if normalize_name(str(editable.get_cell(row, column_index) or "")) in old_names
    ]
    for row in rows:
        editable.set_cell(row, column_index, new_name)
    return editing.serialize_table(table.location, editable) if rows else content
