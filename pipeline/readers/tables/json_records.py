"""Reading JSON Lines, or a JSON array of objects."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

import polars as pl

from pipeline.errors import InputError
from pipeline.readers.tables import limits
from pipeline.readers.tables.headers import to_snake_case
from pipeline.readers.tables.text_files import open_text, read_lines, remove_surrogates

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)
_CHUNK_CHARACTERS = 1 << 20
_MAX_FLATTENED_DEPTH = 2
_WHITESPACE = re.compile(r"\s*")
_ITEM_END = re.compile(r"\s*([,\]])")


def format_cell(value: Any) -> str | None:
    """Return a JSON value as a cell. The items of a list are joined by `|`."""
    if isinstance(value, list):
        return "|".join(filter(None, map(format_cell, value)))
    return None if value is None else remove_surrogates(str(value))


def _read_array_items(stream: TextIO, buffer: str) -> Iterator[tuple[str, Any, int]]:
    """Yield the items of an array one at a time. `buffer` holds the text read so far, after the opening bracket."""
    offset = 0
    item_number = 1
    while True:
        start = _WHITESPACE.match(buffer, offset).end()  # type: ignore[union-attr]
        if item_number == 1 and buffer.startswith("]", start):
            return
        try:
            item, end = _DECODER.raw_decode(buffer, start)
            delimiter = _ITEM_END.match(buffer, end)
            problem = "expected ',' or ']'"
        except json.JSONDecodeError as error:
            delimiter = None
            problem = error.msg
        if delimiter:
            yield f"item {item_number}", item, end - start
            offset = delimiter.end()
            item_number += 1
            if delimiter[1] == "]":
                break
            continue
        pending_length = len(buffer) - start
        if pending_length > limits.MAX_ROW_CHARACTERS:
            raise InputError(f"item {item_number} is not valid JSON, or is too long: {limits.ROW_LIMIT_MESSAGE}.")
        chunk = stream.read(min(max(pending_length, _CHUNK_CHARACTERS), limits.MAX_ROW_CHARACTERS + 1 - pending_length))
        if not chunk:
            raise InputError(f"item {item_number} is not valid JSON ({problem}).")
        buffer = buffer[start:] + chunk
        offset = 0
    if (buffer[offset:] + stream.read(_CHUNK_CHARACTERS)).strip():
        raise InputError("it is not valid JSON: there is more text after the array.")


def _read_values(location: str) -> Iterator[tuple[str, Any, int]]:
    """Yield each top-level value with its position for error messages and its length in characters."""
    with open_text(location) as stream:
        head = stream.read(_CHUNK_CHARACTERS).lstrip()
        if head.startswith("["):
            yield from _read_array_items(stream, head[1:])
            return
    for line_number, line in enumerate(read_lines(location), 1):
        if line.strip():
            try:
                value = _DECODER.decode(line)
            except ValueError:
                value = None
            yield f"line {line_number}", value, len(line)


def _flatten_record(record: dict[str, Any], depth: int) -> dict[str, Any]:
    """Return `record` with the members of nested objects under keys such as `author.id`."""
    if not depth or dict not in map(type, record.values()):
        return record
    flattened: dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, dict):
            flattened |= {f"{key}.{name}": member for name, member in _flatten_record(value, depth - 1).items()}
        else:
            flattened[key] = value
    return flattened


class JsonReader:
    """A reader whose header is the union of the records' keys, which takes one pass through the file."""

    def __init__(self, location: str) -> None:
        self._location = location
        self._index_by_key: dict[str, int] = {}
        self.header: list[str] = []
        index_by_name: dict[str, int] = {}
        for record, _ in self._read_records():
            if record.keys() <= self._index_by_key.keys():
                continue
            for key in record:
                self._index_by_key[key] = index_by_name.setdefault(to_snake_case(key), len(self.header))
                if len(index_by_name) > len(self.header):
                    self.header.append(format_cell(key) or "")
                limits.check_column_count(len(self._index_by_key))

    def _read_records(self) -> Iterator[tuple[dict[str, Any], int]]:
        for position, value, length in _read_values(self._location):
            if not isinstance(value, dict):
                raise InputError(
                    f"{position} is not a JSON object. A table is an array of objects, or has one per line."
                )
            yield _flatten_record(value, _MAX_FLATTENED_DEPTH), length

    def list_readable_columns(self) -> list[int]:
        return list(range(len(self.header)))

    def read_columns(self, indices: Sequence[int], max_rows: int) -> Iterator[pl.DataFrame]:
        requested = set(indices)
        index_by_key = {key: index for key, index in self._index_by_key.items() if index in requested}
        overhead_bytes = limits.CELL_OVERHEAD_BYTES * len(indices)

        def select_cells(record: dict[str, Any]) -> dict[int, str | None]:
            return {index_by_key[key]: format_cell(value) for key, value in record.items() if key in index_by_key}

        sized_rows = ((select_cells(record), length + overhead_bytes) for record, length in self._read_records())
        for rows in limits.batch_rows(sized_rows, max_rows):
            columns = [pl.Series(str(index), [row.get(index) for row in rows], pl.String) for index in indices]
            yield pl.DataFrame(columns)
