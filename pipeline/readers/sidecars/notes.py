"""Formatting the notes on which sidecar fields are used, and which files and fields are ignored."""

import functools
import json
from collections.abc import Iterable

from pipeline.errors import format_truncated_list
from pipeline.readers.tables.headers import ColumnMap, normalize_header

_MAX_LISTED_KEYS = 30
_MAX_LISTED_OTHER_KEYS = 8
_MAX_LISTED_FILES = 5
_format_list = functools.partial(format_truncated_list, quote="")


def format_file_notes(errors: dict[str, str]) -> list[str]:
    """Return the note on the files in `errors`, which maps a path to the reason."""
    listed = [f"'{path}' ({reason})" for path, reason in sorted(errors.items())]
    return [f"Sidecar files that cannot be read: {_format_list(listed, _MAX_LISTED_FILES)}."] if errors else []


def format_usage_notes(usages: Iterable[str], required_map: ColumnMap) -> list[str]:
    """Return the notes for the distinct values of `sidecar_usage`. Each key in `required_map` is expected in one."""
    used: set[tuple[str, str]] = set()
    ignored: dict[str, str] = {}
    encodings: dict[str, str] = {}
    for usage in map(json.loads, usages):
        used.update(usage["used"].items())
        ignored |= {key: max(content, ignored.get(key, "")) for key, content in usage["ignored"].items()}
        encodings |= usage["encodings"]
    used_keys = {key for key, _ in used}
    ignored = {key: content for key, content in sorted(ignored.items()) if key not in used_keys or content}

    uses = [f"'{key}'" + ("" if key == field else f" as {field}") for key, field in sorted(used)]
    summary = f"Sidecar files: used {_format_list(uses, _MAX_LISTED_KEYS) or 'no field'}"
    if other_keys := [key for key, content in ignored.items() if not content]:
        summary += f"; ignored {format_truncated_list(other_keys, _MAX_LISTED_OTHER_KEYS)}"
    notes = [f"{summary}."] if used or ignored else []
    if significant := [f"'{key}' ({content})" for key, content in ignored.items() if content]:
        notes.append(
            f"Sidecar files: ignored fields that could change the result: {_format_list(significant, _MAX_LISTED_KEYS)}"
            ". To use a key, map it, as in `columns: {description: KEY}`."
        )
    normalized_keys = set(map(normalize_header, used_keys))
    mapped_keys = [key for keys in required_map.values() for key in keys]
    if absent := [key for key in mapped_keys if not normalize_header(key).endswith(tuple(normalized_keys))]:
        notes.append(f"No sidecar file has a value for {format_truncated_list(absent)}, which `columns` names.")
    if encodings:
        listed = [f"'{name}' (read as {encoding})" for name, encoding in sorted(encodings.items())]
        notes.append(
            f"Sidecar files that are not UTF-8: {_format_list(listed, _MAX_LISTED_FILES)}. "
            "If an encoding is wrong, save the file as UTF-8."
        )
    return notes
