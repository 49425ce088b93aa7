"""The job key `columns`, which maps webly's fields to the headers of a user's table."""

from typing import Any

from pipeline.errors import format_suggestion
from pipeline.readers.tables.headers import ColumnMap
from pipeline.readers.tables.layout import TEXT_FIELDS

_METADATA_FIELDS = ("id", *TEXT_FIELDS, "uploader", "source_video", "split", "language", "url", "start", "end")
_CONCEPT_FIELDS = ("concept", "synonyms", "exclude", "index", "description", "group", "former_names")
_PAIR_FIELDS = ("id", "concept", "verdict", "confidence", "rank", "start", "end")
FIELDS_BY_TABLE = {
    "metadata": _METADATA_FIELDS,
    "table": _METADATA_FIELDS,
    "urls": _METADATA_FIELDS[:-2],
    "splits": ("id", "split", "start", "end"),
    "youtube_ids": ("id", "youtube_id"),
    "concepts": _CONCEPT_FIELDS,
    "vocabulary": _CONCEPT_FIELDS,
    "labels": _PAIR_FIELDS,
    "truth": (*_PAIR_FIELDS, "duration"),
    "reviewed": (*_PAIR_FIELDS, "duration"),
}
_ALL_FIELDS = tuple(dict.fromkeys(name for fields in FIELDS_BY_TABLE.values() for name in fields))


def _parse_headers(field: Any, value: Any, known_fields: tuple[str, ...]) -> list[str]:
    if field not in known_fields:
        hint = format_suggestion(str(field), known_fields) or f" The fields are {', '.join(known_fields)}."
        if value in known_fields:
            hint = f" The field comes first, as in {{{value}: {field}}}."
        raise ValueError(f"unknown field '{field}'.{hint}")
    if value is False:
        return []
    names = value if isinstance(value, list) else [value]
    if any(isinstance(name, bool) or not isinstance(name, str | int) or name == "" for name in names):
        raise ValueError(f"{field} takes a header or false, not {value!r}.")
    if len(names) > 1 and field not in TEXT_FIELDS:
        raise ValueError(f"{field} takes one header. To map it for one table, write {{metadata: {{{field}: HEADER}}}}.")
    return list(map(str, names))


def parse_columns(columns: Any) -> dict[str, Any]:
    """Return `columns` with a list of headers for each field, and a nested mapping for each table-specific section."""
    if not isinstance(columns, dict):
        raise ValueError("expected FIELD: HEADER entries, such as {title: videoTitle}.")
    parsed: dict[str, Any] = {}
    for name, value in columns.items():
        if name in FIELDS_BY_TABLE and isinstance(value, dict):
            entries = {field: headers for field, headers in value.items() if headers is not None}
            parsed[name] = {
                field: _parse_headers(field, headers, FIELDS_BY_TABLE[name]) for field, headers in entries.items()
            }
        elif value is not None:
            parsed[name] = _parse_headers(name, value, _ALL_FIELDS)
    return parsed


def select_column_map(columns: dict[str, Any], setting: str) -> ColumnMap:
    """Return the entries of the parsed `columns` that apply to the table under the job key `setting`."""
    return {field: columns[field] for field in FIELDS_BY_TABLE[setting] if field in columns} | columns.get(setting, {})
