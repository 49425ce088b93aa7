"""Reading CSV and TSV files."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import polars as pl

from pipeline.errors import InputError
from pipeline.readers.tables import headers, limits
from pipeline.readers.tables.text_files import read_lines

# The start of a cell that a spreadsheet would evaluate. An id such as -abc is harmless, and stays unescaped.
FORMULA_PATTERN = r"'*(?:[=@\t\r]|[+-][\w-]*[^\w-])"
MAX_LINES_ABOVE_HEADER = 30
_MAX_HEADER_CHARACTERS = 10_000  # of a line, that are searched for a header
_SEPARATORS = ",;\t|"
_QUOTED_TSV_CELL = re.compile(r'(?:^|\t) *"([^"]*+(?:""[^"]*+)*+)"')


class _RowError(csv.Error):
    """A malformed row, with a message for the user."""


def escape_formula(text: str) -> str:
    """Return `text` in a form that a spreadsheet displays and does not evaluate."""
    return f"'{text}" if re.match(FORMULA_PATTERN, text) else text


def read_records(
    lines: Iterable[str], separator: str, is_quoted: bool = True, is_strict: bool = True
) -> Iterator[tuple[list[str], int, int]]:
    """Yield each record's cells, its length in characters, and the number of lines consumed so far."""
    record_length = 0

    def count_characters() -> Iterator[str]:
        nonlocal record_length
        for line in lines:
            record_length += len(line)
            if record_length > limits.MAX_ROW_CHARACTERS:
                raise _RowError(f"a quotation mark is not closed, or the row is too long: {limits.ROW_LIMIT_MESSAGE}")
            yield line

    csv.field_size_limit(limits.MAX_ROW_CHARACTERS + 1)
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    reader = csv.reader(
        count_characters(), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=is_strict
    )
    for cells in reader:
        yield cells, record_length, reader.line_num
        record_length = 0


def split_line(line: str, separator: str) -> list[str]:
    return next(read_records([line[:_MAX_HEADER_CHARACTERS]], separator, is_strict=False))[0]


def read_head(location: str) -> list[str]:
    """Return the start of each line that may be the header."""
    return [line[:_MAX_HEADER_CHARACTERS] for line in itertools.islice(read_lines(location), MAX_LINES_ABOVE_HEADER)]


def match_header_line(
    lines: Sequence[str], required: Sequence[str], fields: Sequence[str], column_map: headers.ColumnMap
) -> tuple[int, str] | None:
    """Return the line index and the separator that give the most `fields`, including all of `required`."""
    best = None
    best_count = 0
    for (line_index, line), separator in itertools.product(enumerate(lines), _SEPARATORS):
        cells = split_line(line, separator)
        # Names ignore punctuation, so a line that is split at the wrong separator could pass as one name.
        if len(cells) == 1 and set(cells[0]) & set(_SEPARATORS):
            cells = [""]
        indices = headers.locate_columns(cells, fields, column_map)
        if set(required) <= indices.keys() and len(indices) > best_count:
            best = line_index, separator
            best_count = len(indices)
    return best


def find_header_line(
    lines: Sequence[str], required: Sequence[str], fields: Sequence[str], column_map: headers.ColumnMap
) -> tuple[int, str]:
    """Return the header's line index and separator. Without a known name, the header is the first non-empty line."""
    for required_fields in (required, ()):
        if header_line := match_header_line(lines, required_fields, fields, column_map):
            return header_line
    line_index = next((index for index, line in enumerate(lines) if line.strip()), None)
    if line_index is None:
        raise InputError(f"it needs a header with {' and '.join(required)}, but it is empty.")
    return line_index, max(_SEPARATORS, key=lines[line_index].count)


def is_quoted_tsv(lines: Iterator[str]) -> bool:
    """Return whether quotation marks delimit cells. `lines` start at the header, and may be read to the end.

    Spreadsheets and pandas quote TSV like CSV. Scripts and databases only join cells with tabs, so a title may start
    with a literal quotation mark. The dialect can only be inferred from the rows.
    """
    header = next(lines)
    if _QUOTED_TSV_CELL.search(header):
        return True
    column_count = header.count("\t") + 1
    has_doubled_quotes = needs_quotes = merges_rows = False
    for line in lines:
        if '"' not in line:
            continue
        parsed_lines, raw_lines = itertools.tee(itertools.chain([line], lines))
        try:
            cells, _, line_count = next(read_records(parsed_lines, "\t"))
        except csv.Error:
            return False
        record_lines = list(itertools.islice(raw_lines, line_count))
        quoted_cells = _QUOTED_TSV_CELL.findall("".join(record_lines))
        has_doubled_quotes |= any('""' in cell for cell in quoted_cells)
        needs_quotes |= line.startswith('"') or any(re.search(r"[\t\r\n,;]", cell) for cell in quoted_cells)
        merges_rows |= _are_unquoted_rows(record_lines, len(cells), column_count)
    return has_doubled_quotes or (needs_quotes and not merges_rows)


def _are_unquoted_rows(lines: list[str], cell_count: int, column_count: int) -> bool:
    """Return whether `lines` fit `column_count` better unquoted than as one quoted record of `cell_count` cells."""
    unquoted_counts = [line.count("\t") + 1 for line in lines if line.strip()]
    if len(unquoted_counts) == 1:
        return unquoted_counts[0] == column_count != cell_count
    if not all(2 <= count <= column_count for count in unquoted_counts):
        return False
    return column_count in unquoted_counts[1:] or cell_count != column_count


class DelimitedReader:
    def __init__(self, location: str, header_line_index: int, separator: str) -> None:
        self._location = location
        self._header_line_index = header_line_index
        self._separator = separator
        self._is_quoted = separator != "\t" or is_quoted_tsv(self._read_lines())
        self.header, _ = next(self._read_rows())

    def _read_lines(self) -> Iterator[str]:
        return itertools.islice(read_lines(self._location), self._header_line_index, None)

    def _read_rows(self) -> Iterator[tuple[list[str], int]]:
        """Yield the header and then each row, padded to the header's length, with an estimate of its bytes."""
        records = read_records(self._read_lines(), self._separator, self._is_quoted)
        valid_line_count = 0
        try:
            header, _, valid_line_count = next(records)
            limits.check_column_count(len(header))
            yield header, 0
            overhead_bytes = limits.CELL_OVERHEAD_BYTES * len(header)
            for row, length, line_count in records:
                if row and row != header:  # concatenated files repeat the header
                    yield row if len(row) == len(header) else self._pad_row(row, len(header)), length + overhead_bytes
                valid_line_count = line_count
        except csv.Error as error:
            is_explained = isinstance(error, _RowError)
            cause = error if is_explained else f"a quotation mark is not closed or not doubled ({error})"
            raise InputError(f"line {self._header_line_index + valid_line_count + 1}: {cause}.") from None

    def _pad_row(self, row: list[str], column_count: int) -> list[str]:
        if len(row) > limits.MAX_COLUMN_COUNT or "".join(row[column_count:]).strip():
            raise _RowError(
                f"{len(row)} cells under a header of {column_count}; quote text that holds '{self._separator}'"
            )
        return row[:column_count] + [""] * (column_count - len(row))

    def list_readable_columns(self) -> list[int]:
        return list(range(len(self.header)))

    def read_columns(self, indices: Sequence[int], max_rows: int) -> Iterator[pl.DataFrame]:
        for rows in limits.batch_rows(itertools.islice(self._read_rows(), 1, None), max_rows):
            columns = [pl.Series(str(index), [row[index] for row in rows], pl.String) for index in indices]
            yield pl.DataFrame(columns).select(pl.all().str.replace(f"^'({FORMULA_PATTERN})", "$1"))
