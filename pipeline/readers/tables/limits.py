"""The limits that bound the memory needed to read a table."""

from collections.abc import Iterable, Iterator

import polars as pl

from pipeline.errors import InputError

MAX_ROW_CHARACTERS = 1 << 24
ROW_LIMIT_MESSAGE = f"the limit is {MAX_ROW_CHARACTERS:,} characters per row"
MAX_COLUMN_COUNT = 10_000
_MAX_CELL_CHARACTERS = {"id": 4096, "concept": 100_000}  # such cells stay in memory, and appear in messages
MAX_BATCH_ROWS = 50_000
MAX_BATCH_BYTES = 1 << 24
CELL_OVERHEAD_BYTES = 16
# A compressed file may expand to the larger of a fixed allowance and a multiple of its size.
_ALLOWED_BYTES = 128_000_000
_MAX_EXPANSION_RATIO = 100
_ALLOWED_ROWS = 2_000_000  # beyond these, one row per compressed byte


def check_expansion(location: str, compressed_bytes: int, expanded_bytes: int, row_count: int) -> None:
    """Raise InputError if `compressed_bytes` of a file have expanded beyond the limits."""
    if expanded_bytes > max(_ALLOWED_BYTES, _MAX_EXPANSION_RATIO * compressed_bytes):
        raise InputError(
            f"{location} exceeds the limit for compressed tables: it expands to over {_ALLOWED_BYTES // 10**6} MB and "
            f"over {_MAX_EXPANSION_RATIO} times its size. Remove its repeated text, or save it as uncompressed CSV."
        )
    if row_count > max(_ALLOWED_ROWS, compressed_bytes):
        raise InputError(
            f"{location} exceeds the limit for compressed tables: it has over {_ALLOWED_ROWS:,} rows and over one "
            "row per byte. Remove its repeated rows, or save it as uncompressed CSV."
        )


def check_cell_lengths(batch: pl.DataFrame) -> None:
    for field, limit in _MAX_CELL_CHARACTERS.items():
        if field in batch and len(cells := batch[field].filter(batch[field].str.len_chars() > limit)):
            raise InputError(f"the {field} '{cells[0][:40]}...' is too long: the limit is {limit:,} characters.")


def check_column_count(column_count: int) -> None:
    if column_count > MAX_COLUMN_COUNT:
        raise InputError(f"it has too many columns: the limit is {MAX_COLUMN_COUNT:,}.")


def batch_rows[Row](sized_rows: Iterable[tuple[Row, int]], max_rows: int) -> Iterator[list[Row]]:
    """Yield lists of at most `max_rows` rows and about MAX_BATCH_BYTES from (row, bytes). The last may be empty."""
    rows = []
    batch_bytes = 0
    for row, row_bytes in sized_rows:
        rows.append(row)
        batch_bytes += row_bytes
        if batch_bytes >= MAX_BATCH_BYTES or len(rows) == max_rows:
            yield rows
            rows = []
            batch_bytes = 0
    yield rows
