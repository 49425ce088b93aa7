"""Editing a user's table in its original format. The unmodified rows of a CSV file are preserved byte for byte."""

import abc
import csv
import gzip
import io
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from pipeline.readers.tables import delimited
from pipeline.readers.tables.headers import ColumnMap, locate_columns
from pipeline.readers.tables.text_files import get_format, get_suffix, is_gzipped


@dataclass
class EditableTable(abc.ABC):
    header: list[str]
    rows: list[list[Any]] = field(default_factory=list)  # a row may be shorter than the header

    def ensure_column(self, name: str, column_map: ColumnMap | None = None) -> int:
        """Return the index of the column for the field `name`, after appending one if there is none."""
        index = locate_columns(self.header, [name], column_map).get(name, len(self.header))
        if index == len(self.header):
            self.header.append(name)
        return index

    def get_cell(self, row: list[Any], column_index: int) -> Any:
        return row[column_index] if column_index < len(row) else None

    def set_cell(self, row: list[Any], column_index: int, cell: Any) -> None:
        row.extend([None] * (column_index + 1 - len(row)))
        row[column_index] = cell

    def read_fields(self, fields: Sequence[str], column_map: ColumnMap) -> list[dict[str, Any]]:
        """Return each row's cells by field, for those of `fields` that have a column."""
        indices = locate_columns(self.header, fields, column_map)
        return [{name: self.get_cell(row, index) for name, index in indices.items()} for row in self.rows]

    def append_row(self, cells: dict[str, Any], column_map: ColumnMap | None = None) -> None:
        """Append a row with `cells`, which maps fields to text."""
        self.rows.append([None] * len(self.header))
        for name, text in cells.items():
            self.set_cell(self.rows[-1], self.ensure_column(name, column_map), text)

    def to_records(self) -> list[dict[str, Any]]:
        return [
            {name: cell for name, cell in zip(self.header, row, strict=False) if cell is not None} for row in self.rows
        ]

    @abc.abstractmethod
    def to_bytes(self) -> bytes: ...


@dataclass
class _DelimitedTable(EditableTable):
    separator: str = ","
    encoding: str = "utf-8"
    preamble: str = ""  # the lines above the header
    original_text: dict[tuple, str] = field(default_factory=dict)  # of each row, by its cells
    newline: str = "\n"
    is_quoted: bool = True  # False for a TSV file in which quotation marks are literal

    def get_cell(self, row: list[Any], column_index: int) -> Any:
        cell = super().get_cell(row, column_index)
        return cell[1:] if cell and cell[0] == "'" and re.match(delimited.FORMULA_PATTERN, cell[1:]) else cell

    def set_cell(self, row: list[Any], column_index: int, cell: Any) -> None:
        super().set_cell(row, column_index, delimited.escape_formula(cell))

    def to_bytes(self) -> bytes:
        newline = self.newline
        has_new_columns = tuple(self.header) not in self.original_text
        stream = io.StringIO(newline="")
        stream.write(self.preamble)
        writer = csv.writer(stream, delimiter=self.separator, lineterminator=newline)
        for row in (self.header, *self.rows):
            text = self.original_text.get(tuple(row))
            padding = [""] * (len(self.header) - len(row)) if row and (has_new_columns or text is None) else []
            if text is None and self.is_quoted:
                writer.writerow(row + padding)
            elif text is None:
                stream.write(self.separator.join(cell or "" for cell in row + padding) + newline)
            else:
                cells = text.rstrip("\r\n")
                stream.write(cells + self.separator * len(padding) + (text[len(cells) :] or newline))
        return stream.getvalue().encode(self.encoding)


@dataclass
class _JsonTable(EditableTable):
    is_array: bool = False
    indent: str | None = " "  # of an array's items; None for an array on one line
    encoding: str = "utf-8"
    newline: str = "\n"
    # By the id of a parsed row: that row, and its record, which has the order of its keys and its nulls.
    originals: dict[int, tuple[list[Any], dict[str, Any]]] = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        pairs = zip(self.rows, self.to_records(), strict=True)
        records = [self.originals.get(id(row), (row, {}))[1] | record for row, record in pairs]
        values: list[Any] = [records] if self.is_array else records
        lines = (
            json.dumps(value, indent=self.indent if self.is_array else None, ensure_ascii=False) for value in values
        )
        return "".join(line + "\n" for line in lines).replace("\n", self.newline).encode(self.encoding)


@dataclass
class _ParquetTable(EditableTable):
    schema: dict[str, pl.DataType] = field(default_factory=dict)  # of the file

    def _build_column(self, name: str, cells: list[Any]) -> pl.Series:
        """Return a column of its type in the file, unless it has gained text. It is then cast to text."""
        dtype = self.schema.get(name)
        has_new_text = any(isinstance(cell, str) for cell in cells) and dtype not in (pl.String, pl.Categorical)
        return pl.Series(name, cells, None if has_new_text or dtype == pl.Null else dtype, strict=False)

    def to_bytes(self) -> bytes:
        records = self.to_records()
        stream = io.BytesIO()
        columns = [self._build_column(name, [record.get(name) for record in records]) for name in self.header]
        pl.DataFrame(columns).write_parquet(stream)
        return stream.getvalue()


def _get_default_separator(location: str) -> str:
    return "\t" if get_suffix(location) == "tsv" else ","


def create_delimited_table(
    location: str, header: list[str], encoding: str = "utf-8", newline: str = "\n"
) -> EditableTable:
    return _DelimitedTable(list(header), [], _get_default_separator(location), encoding, newline=newline)


def _parse_delimited(
    location: str, content: bytes, required: list[str], fields: Sequence[str], column_map: ColumnMap
) -> EditableTable:
    encoding = json.detect_encoding(content[:4])
    lines = io.StringIO(content.decode(encoding), newline="").readlines()
    head = lines[: delimited.MAX_LINES_ABOVE_HEADER]
    header_index, separator = delimited.find_header_line(head, required, fields, column_map)
    body = lines[header_index:]
    separator = separator if separator in body[0] else _get_default_separator(location)
    is_quoted = separator != "\t" or delimited.is_quoted_tsv(iter(body))
    rows = []
    original_text = {}
    start = 0
    for row, _, end in delimited.read_records(body, separator, is_quoted, is_strict=False):
        rows.append(row)
        original_text[tuple(row)] = "".join(body[start:end])
        start = end
    preamble = "".join(lines[:header_index])
    newline = body[0][len(body[0].rstrip("\r\n")) :] or "\n"
    return _DelimitedTable(rows[0], rows[1:], separator, encoding, preamble, original_text, newline, is_quoted)


def _parse_json(content: bytes, required: list[str]) -> EditableTable:
    encoding = json.detect_encoding(content[:4])
    text = content.decode(encoding).strip()
    is_array = text.startswith("[")
    records = json.loads(text) if is_array else [json.loads(line) for line in text.split("\n") if line.strip()]
    header = list({name: None for record in records for name in record}) or list(required)
    rows = [[record.get(name) for name in header] for record in records]
    originals = {id(row): (row, record) for row, record in zip(rows, records, strict=True)}
    indent = re.match(r"\[\r?\n([ \t]*)", text)
    newline = "\r\n" if "\r\n" in text else "\n"
    return _JsonTable(header, rows, is_array, indent[1] if indent else None, encoding, newline, originals)


def parse_table(
    location: str, content: bytes, required: list[str], column_map: ColumnMap, fields: Sequence[str] = ()
) -> EditableTable:
    """Parse `content` in the format of `location`. Empty content gives a table with the `required` columns.

    The header of a delimited file is the line that has the most `fields`.
    """
    content = gzip.decompress(content) if is_gzipped(location) else content
    if get_format(location) == "parquet":
        frame = pl.read_parquet(content) if content else pl.DataFrame(schema=required)
        return _ParquetTable(frame.columns, list(map(list, frame.rows())), dict(frame.schema))
    if get_format(location) == "json":
        return _parse_json(content, required)
    if not content.strip():
        return create_delimited_table(location, required)
    return _parse_delimited(location, content, required[:2], fields or required[:2], column_map)


def serialize_table(location: str, table: EditableTable) -> bytes:
    return gzip.compress(table.to_bytes()) if is_gzipped(location) else table.to_bytes()
