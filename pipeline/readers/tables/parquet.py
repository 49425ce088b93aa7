"""Reading Parquet files."""

from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl
import pyarrow as pa

from pipeline.errors import InputError
from pipeline.readers.tables.limits import MAX_BATCH_BYTES, check_column_count, check_expansion
from pipeline.storage import files

# The footer does not give the decoded size of dictionary-encoded text, so rows are decoded in small steps.
_MAX_STEP_ROWS = 1024
LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def open_parquet(location: str) -> Any:
    import pyarrow.parquet

    try:
        return pyarrow.parquet.ParquetFile(files.open_file(location), buffer_size=1 << 22, pre_buffer=False)
    except FileNotFoundError:
        raise InputError(f"There is no file {location}.") from None
    except pa.ArrowInvalid:
        raise InputError(f"{location} is not a Parquet file, or is truncated.") from None


def cast_to_text(column: pl.Series) -> pl.Series:
    """Return `column` as strings. The items of a list are joined by `|`."""
    if isinstance(column.dtype, pl.List | pl.Array):
        return column.cast(pl.List(pl.String)).list.join("|")
    return column.cast(pl.String)


def _is_string(data_type: pa.DataType) -> bool:
    if pa.types.is_dictionary(data_type):
        return _is_string(data_type.value_type)
    return data_type in (pa.string(), pa.large_string(), pa.string_view())


def _is_readable(data_type: pa.DataType) -> bool:
    if isinstance(data_type, LIST_TYPES):
        return _is_string(data_type.value_type)
    if pa.types.is_dictionary(data_type):
        return _is_readable(data_type.value_type)
    is_number = pa.types.is_integer(data_type) or pa.types.is_floating(data_type) or pa.types.is_decimal(data_type)
    return is_number or _is_string(data_type) or pa.types.is_boolean(data_type) or pa.types.is_null(data_type)


class ParquetReader:
    def __init__(self, location: str) -> None:
        self._location = location
        self._file = open_parquet(location)
        self._file_bytes = (files.stat(location) or files.Stat(0, 0)).size
        self._schema = self._file.schema_arrow
        self.header: list[str] = self._schema.names
        check_column_count(len(self.header))

    def list_readable_columns(self) -> list[int]:
        return [index for index, field in enumerate(self._schema) if _is_readable(field.type)]

    def _check_footer(self, names: list[str]) -> None:
        metadata = self._file.metadata
        leaves = [
            index
            for index in range(metadata.num_columns)
            if metadata.schema.column(index).path.partition(".")[0] in names
        ]
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        encoded_bytes = sum(group.column(index).total_uncompressed_size for group in groups for index in leaves)
        check_expansion(self._location, self._file_bytes, encoded_bytes, metadata.num_rows)

    def read_columns(self, indices: Sequence[int], max_rows: int) -> Iterator[pl.DataFrame]:
        names = [self.header[index] for index in indices]

        def build_batch(steps: list[pa.RecordBatch]) -> pl.DataFrame:
            if not steps:
                return pl.DataFrame(schema=dict.fromkeys(map(str, indices), pl.String))
            table = pa.Table.from_batches(steps)
            return pl.DataFrame([cast_to_text(pl.Series(str(index), table[self.header[index]])) for index in indices])

        self._check_footer(names)
        first_row = next(self._file.iter_batches(1, columns=names), None)
        row_bytes = first_row.get_total_buffer_size() if first_row else 0
        step_rows = min(max_rows, _MAX_STEP_ROWS, 1 + MAX_BATCH_BYTES // (1 + row_bytes))
        steps = []
        batch_bytes = 0
        total_bytes = 0
        for step in self._file.iter_batches(step_rows, columns=names, use_threads=False):
            steps.append(step)
            step_bytes = _compute_decoded_bytes(step)
            batch_bytes += step_bytes
            total_bytes += step_bytes
            check_expansion(self._location, self._file_bytes, total_bytes, 0)
            if batch_bytes >= MAX_BATCH_BYTES or (len(steps) + 1) * step_rows > max_rows:
                yield build_batch(steps)
                steps = []
                batch_bytes = 0
        yield build_batch(steps)


def _compute_decoded_bytes(batch: pa.RecordBatch) -> int:
    """Return the size of `batch` once its categorical columns are plain strings."""
    import pyarrow.compute

    byte_count = 0
    for column in batch.columns:
        if pa.types.is_dictionary(column.type) and _is_string(column.type):
            lengths = pyarrow.compute.binary_length(column.dictionary).take(column.indices)
            byte_count += lengths.sum().as_py() or 0
        else:
            byte_count += column.nbytes
    return byte_count
