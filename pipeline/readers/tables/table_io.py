"""Reading CSV, TSV, JSON and Parquet tables as text fields, and writing tables."""

import contextlib
import dataclasses
import functools
import gzip
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import polars as pl

from pipeline.errors import InputError, format_truncated_list
from pipeline.readers.tables import delimited, headers
from pipeline.readers.tables.column_notes import format_column_notes
from pipeline.readers.tables.delimited import FORMULA_PATTERN
from pipeline.readers.tables.id_column import select_id_column
from pipeline.readers.tables.json_records import JsonReader
from pipeline.readers.tables.layout import TIME_FIELDS, Layout, build_layout
from pipeline.readers.tables.limits import MAX_BATCH_ROWS, check_cell_lengths
from pipeline.readers.tables.parquet import ParquetReader
from pipeline.readers.tables.table_spec import TableSpec, to_table_spec
from pipeline.readers.tables.text_files import get_format, is_gzipped
from pipeline.readers.timestamps import parse_time_cells
from pipeline.storage import files

_SAMPLE_ROWS = 1000
_SAMPLE_CELL_CHARACTERS = 1000
_MIN_CACHED_BYTES = 1 << 22  # a smaller file is opened again, in case it changed within the clock's resolution


class TableReader(Protocol):
    """The reader of one file format. It returns headers and cells, and does not interpret them."""

    header: list[str]

    def list_readable_columns(self) -> list[int]:
        """Return the indices of the columns that can be read as text."""

    def read_columns(self, indices: Sequence[int], max_rows: int) -> Iterator[pl.DataFrame]:
        """Yield batches of at most `max_rows` rows and about MAX_BATCH_BYTES, as strings.

        Each column is named by its index. A table without rows yields one empty batch.
        """


@contextlib.contextmanager
def _name_file_in_errors(location: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise error if location in str(error) else InputError(f"{location}: {error}") from None
    except RecursionError:
        raise InputError(f"{location}: a JSON value is nested too deeply.") from None


@functools.lru_cache(16)
def _create_text_reader(location: str, header_line: tuple[int, str] | None, stat: files.Stat | None) -> TableReader:
    """Return a cached reader, since creating one may take a pass through the file. `stat` is part of the key."""
    return delimited.DelimitedReader(location, *header_line) if header_line else JsonReader(location)


def open_reader(table: TableSpec, required: Sequence[str], fields: Sequence[str]) -> TableReader:
    """Return the reader for the table's format. The fields serve to find the header of a delimited file."""
    location = table.location
    with _name_file_in_errors(location):
        if get_format(location) == "parquet":
            return ParquetReader(location)
        header_line = None
        if get_format(location) == "csv":
            header_line = delimited.find_header_line(delimited.read_head(location), required, fields, table.column_map)
        stat = files.stat(location)
        is_cached = stat is not None and stat.size >= _MIN_CACHED_BYTES
        return (_create_text_reader if is_cached else _create_text_reader.__wrapped__)(location, header_line, stat)


def _read_trimmed(reader: TableReader, indices: Sequence[int], max_rows: int) -> Iterator[pl.DataFrame]:
    """Yield batches of trimmed cells, with null for an empty cell."""
    trimmed = pl.all().str.strip_chars()
    for batch in reader.read_columns(indices, max_rows):
        yield batch.select(pl.when(trimmed != "").then(trimmed))


def _read_sample(reader: TableReader) -> dict[int, pl.Series]:
    if not (indices := reader.list_readable_columns()):
        return {}
    batch = next(_read_trimmed(reader, indices, _SAMPLE_ROWS)).select(pl.all().str.slice(0, _SAMPLE_CELL_CHARACTERS))
    return {int(column.name): column.drop_nulls() for column in batch}


@dataclass(frozen=True)
class OpenTable:
    """A table whose columns are chosen."""

    spec: TableSpec
    reader: TableReader
    layout: Layout
    fields: Sequence[str]  # as requested

    @property
    def has_captions(self) -> bool:
        """Whether the title is read from a column with another name, of which a video may have several rows."""
        return "title" in self.layout.columns and "title" not in self.layout.get_header("title").casefold()

    def _select_fields(self, batch: pl.DataFrame, columns: dict[str, list[int]]) -> pl.DataFrame:
        fields = {}
        for name, indices in columns.items():
            cells = [pl.col(str(index)) for index in indices]
            joined = pl.concat_str(cells, separator="\n", ignore_nulls=True).replace("", None)
            fields[name] = joined if len(cells) > 1 else cells[0]
        batch = batch.select(**fields)
        check_cell_lengths(batch)
        for name in columns.keys() & TIME_FIELDS:
            if headers.is_in_milliseconds(self.layout.header[columns[name][0]]):
                seconds = batch[name].cast(pl.Float64, strict=False) / 1000
                batch = batch.with_columns(seconds.cast(pl.String).fill_null(batch[name]))
        return batch.filter(pl.any_horizontal(pl.all().is_not_null()))

    def _find_clip_times(self) -> dict[str, list[int]]:
        """Return the columns of the start and the end, if the videos are clips that are named by those times."""
        video_index = self.spec.video_index
        if video_index is None or "id" not in self.layout.columns:
            return {}
        indices = headers.locate_columns(self.layout.header, ["start", "end"], self.spec.column_map)
        if "start" not in indices or not video_index.has_clips:
            return {}
        return {name: [index] for name, index in indices.items() if index in self.layout.sample}

    def _name_clips(self, batch: pl.DataFrame) -> pl.DataFrame:
        """Return `batch` with a clip's id for each row that gives its source video and its times in that video."""
        assert self.spec.video_index
        nulls = batch["id"].clear(len(batch))
        start, end = (parse_time_cells(batch.get_column(name, default=nulls)) for name in ("start", "end"))
        clip_ids = self.spec.video_index.find_clip_ids(batch["id"], start, end)
        is_clip = pl.lit(clip_ids.is_not_null())
        times = [pl.when(~is_clip).then(name).alias(name) for name in TIME_FIELDS if name in batch]
        if "source_video" in self.fields and "source_video" not in batch:
            batch = batch.with_columns(source_video=pl.when(is_clip).then("id"))
        return batch.with_columns(*times, id=clip_ids.fill_null(batch["id"]))

    def format_notes(self) -> list[str]:
        """Return the notes on the used and the ignored columns."""
        if not self.layout.header:
            return []
        layout = dataclasses.replace(self.layout, columns=self._find_clip_times() | self.layout.columns)
        return format_column_notes(files.get_name(self.spec.location), layout, self.fields)

    def read_batches(self) -> Iterator[pl.DataFrame]:
        """Yield the table's fields as trimmed text, with null for an empty cell. Empty rows are left out."""
        if not self.layout.header:  # JSON without records
            yield pl.DataFrame(schema=dict.fromkeys(self.fields, pl.String))
            return
        with _name_file_in_errors(self.spec.location):
            clip_times = self._find_clip_times()
            columns = self.layout.columns | (clip_times | self.layout.columns)
            indices = sorted({index for field_indices in columns.values() for index in field_indices})
            for raw_batch in _read_trimmed(self.reader, indices, MAX_BATCH_ROWS):
                batch = self._select_fields(raw_batch, columns)
                if clip_times:
                    batch = self._name_clips(batch).drop(clip_times.keys() - self.layout.columns.keys())
                yield batch


def open_table(table: TableSpec | str, required: Sequence[str], optional: Sequence[str] = ()) -> OpenTable:
    """Choose the table's column for each field. Raises InputError if one of `required` has none."""
    table = to_table_spec(table)
    fields = [*required, *optional]
    reader = open_reader(table, required, fields)

    def select_id(layout: Layout, candidates: list[int]) -> int:
        batches = _read_trimmed(reader, candidates, MAX_BATCH_ROWS)
        return select_id_column(layout, candidates, batches, table.video_index)

    with _name_file_in_errors(table.location):
        layout = build_layout(table, reader.header, _read_sample(reader), fields, select_id)
        layout.columns = {name: layout.columns[name] for name in (*fields, *layout.columns) if name in layout.columns}
        if reader.header and (missing := [name for name in required if name not in layout.columns]):
            raise InputError(
                f"it needs a header with {' and '.join(required)}, but its columns are "
                f"{format_truncated_list((name[:80] for name in reader.header), 10)}. "
                f"Map another name with `columns: {{{missing[0]}: HEADER}}`."
            )
    return OpenTable(table, reader, layout, fields if reader.header else required)


def read_table(table: TableSpec | str, required: Sequence[str], optional: Sequence[str] = ()) -> pl.DataFrame:
    return pl.concat(open_table(table, required, optional).read_batches())


def _format_csv(batch: pl.DataFrame, with_header: bool) -> str:
    """Return `batch` as CSV, with formulas escaped and arrays as `[1,2]`."""
    batch = batch.with_columns(pl.col(pl.String).str.replace(f"^({FORMULA_PATTERN})", "'$1"))
    array_names = [name for name, dtype in batch.schema.items() if isinstance(dtype, pl.Array)]
    batch = batch.with_columns(
        pl.format("[{}]", pl.col(name).cast(pl.List(pl.String)).list.join(",")).alias(name) for name in array_names
    )
    return batch.write_csv(include_header=with_header)


def write_table(location: str, batches: Iterable[pl.DataFrame], parquet_metadata: dict[str, str] | None = None) -> int:
    """Write CSV, JSON Lines or Parquet according to the suffix of `location`, and return the number of rows."""
    import pyarrow.parquet

    file_format = get_format(location)
    row_count = 0
    writer = None
    with files.open_atomic(location) as stream, contextlib.ExitStack() as stack:
        for batch_index, batch in enumerate(batches):
            row_count += len(batch)
            if file_format == "parquet":
                table = batch.to_arrow(compat_level=pl.CompatLevel.oldest()).replace_schema_metadata(parquet_metadata)
                writer = writer or stack.enter_context(pyarrow.parquet.ParquetWriter(stream, table.schema))
                writer.write_table(table)
                continue
            text = batch.write_ndjson() if file_format == "json" else _format_csv(batch, with_header=batch_index == 0)
            stream.write(gzip.compress(text.encode(), 6) if is_gzipped(location) else text.encode())
    return row_count
