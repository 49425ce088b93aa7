"""A Parquet table in which every column of numeric lists is a modality. A row is a video, or a segment of one."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import xxhash

from pipeline.errors import InputError, format_truncated_list
from pipeline.models.timeline import Samples
from pipeline.readers.features.feature_source import FeatureArrays, FeatureSource, FileScan, allocate_features
from pipeline.readers.metadata import open_metadata, read_metadata
from pipeline.readers.source import Listing, ReadContext, SourceContents
from pipeline.readers.tables.headers import ColumnMap, is_in_milliseconds, locate_columns
from pipeline.readers.tables.parquet import LIST_TYPES, cast_to_text, open_parquet
from pipeline.readers.tables.table_io import OpenTable
from pipeline.readers.tables.table_spec import TableSpec
from pipeline.readers.timestamps import parse_time_column
from pipeline.storage import files
from pipeline.storage.hashing import combine_hashes

PRESENCE_PREFIX = "has_"  # of the column that `export features` adds for each modality
_BATCH_ROWS = 4096
_KEY_FIELDS = ("id", "start", "end")
_MAPPING_NOTE = "The rows of the feature table are identified by `columns`:"  # stored, and compared by later runs
# As a modality, such a column would leak the labels to the classifier.
_LABEL_HEADER = re.compile(r"(?i)(.*[_ ])?(labels?|targets?|class(es)?|concepts?|categor(y|ies)|tags|truth|ids|y)")


def _is_numeric_list(data_type: pa.DataType) -> bool:
    checks = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean)
    return isinstance(data_type, LIST_TYPES) and any(check(data_type.value_type) for check in checks)


def _find_rejection_reason(file: Any, column: pa.Field) -> str | None:
    """Return why a column of numeric lists is not a modality, or None if it is one. Integers may be ids."""
    if column.name == "text" and f"{PRESENCE_PREFIX}text" in file.schema_arrow.names:
        return "it holds exported text features, which a job computes from the titles"
    if pa.types.is_floating(column.type.value_type):
        return None
    if _LABEL_HEADER.fullmatch(column.name):
        return "its name suggests labels or ids. Rename it if it holds features"
    lengths: set[int] = set()
    for batch in file.iter_batches(_BATCH_ROWS, columns=[column.name]):
        lengths.update(batch[column.name].value_lengths().unique().drop_null().to_pylist())
        lengths.discard(0)
        if len(lengths) > 1:
            return "its lists of integers differ in length"
    return "it holds one integer per row" if lengths == {1} else None


def _find_modalities(file: Any) -> tuple[list[str], list[str]]:
    """Return the columns that are modalities, and a note on each other column of numeric lists."""
    names = []
    notes = []
    for field in file.schema_arrow:
        if _is_numeric_list(field.type):
            reason = _find_rejection_reason(file, field)
        elif isinstance(field.type, LIST_TYPES) and _is_numeric_list(field.type.value_type):
            reason = "it holds lists of lists. Average or flatten them"
        else:
            continue
        if reason:
            notes.append(f"The column '{field.name}' is not used as a modality: {reason}.")
        else:
            names.append(field.name)
    return names, notes


def _flatten_column(column: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return all values of a list column as float32, and each row's length."""
    values = column.flatten().to_numpy(zero_copy_only=False)
    with np.errstate(over="ignore"):
        return values.astype(np.float32, copy=False), column.value_lengths().fill_null(0).to_numpy()


def _locate_key_columns(file: Any, column_map: ColumnMap) -> dict[str, str]:
    """Return the header of each of id, start and end that the file has."""
    names = [column.name for column in file.schema_arrow if not isinstance(column.type, LIST_TYPES)]
    return {name: names[index] for name, index in locate_columns(names, _KEY_FIELDS, column_map).items()}


def _read_segments(file: Any, location: str, column_map: ColumnMap) -> pl.DataFrame | None:
    """Return id, start, end, offset and the id's first_offset, sorted by video and time. None if rows are videos."""
    headers = _locate_key_columns(file, column_map)
    if len(headers) < len(_KEY_FIELDS):
        return None
    rows = pl.DataFrame(file.read(list(headers.values()))).rename({header: name for name, header in headers.items()})
    rows = rows.with_columns(id=cast_to_text(rows["id"]).str.strip_chars()).with_row_index("offset")
    if not rows["id"].is_duplicated().any():
        return None
    for name in ("start", "end"):
        times = rows[name].cast(pl.Float64, strict=False) / 1000 if is_in_milliseconds(headers[name]) else rows[name]
        rows = rows.with_columns(parse_time_column(times, location).cast(pl.Float32))
    invalid = rows.filter(~(pl.col("end") > pl.col("start")).fill_null(False))
    for video_id, start, end in invalid.select(_KEY_FIELDS).iter_rows():
        raise InputError(f"{location}: a segment of '{video_id}' starts at {start} and ends at {end}.")
    rows = rows.cast({"offset": pl.Int64}).with_columns(first_offset=pl.col("offset").min().over("id"))
    return rows.sort("first_offset", "start", "end")


def scan_file(location: str, column_map: ColumnMap | None = None) -> FileScan:
    column_map = column_map or {}
    file = open_parquet(location)
    modalities, notes = _find_modalities(file)
    id_column = _locate_key_columns(file, column_map).get("id")
    if not id_column or not modalities:
        names = format_truncated_list(file.schema_arrow.names, 10)
        message = f"{location} needs an id column and a column of lists of numbers, but has {names}."
        raise InputError(" ".join([message, *notes]))
    id_batches = [pl.Series(dtype=pl.String)]
    row_hashes: list[int] = []
    feature_dims: dict[tuple[str, int], None] = {}
    for batch in file.iter_batches(_BATCH_ROWS, columns=[id_column, *modalities]):
        id_batches.append(cast_to_text(pl.Series(batch[id_column])).str.strip_chars())
        seeds = [0] * len(batch)
        for name in modalities:
            values, lengths = _flatten_column(batch[name])
            feature_dims |= dict.fromkeys((name, int(length)) for length in np.unique(lengths))
            spans = zip(np.cumsum(lengths).tolist(), lengths.tolist(), seeds, strict=True)
            seeds = [xxhash.xxh3_64_intdigest(values[end - length : end].data, seed) for end, length, seed in spans]
        row_hashes += seeds
    if (ids := pl.concat(id_batches)).null_count():
        raise InputError(f"{location}: row {ids.is_null().arg_true()[0] + 1} has no id.")
    fingerprints = np.array(row_hashes, np.uint64)
    if (segments := _read_segments(file, location, column_map)) is None:
        return FileScan(ids, fingerprints, list(feature_dims), notes=notes)
    video_starts = np.flatnonzero(segments["id"].is_first_distinct())
    milliseconds = (segments.select("start", "end").to_numpy().T * 1000).astype(np.int64)
    fingerprints = np.add.reduceat(
        combine_hashes(fingerprints[segments["offset"].to_numpy()], *milliseconds), video_starts
    )
    offsets = segments["first_offset"].to_numpy()[video_starts]
    return FileScan(segments["id"].gather(video_starts), fingerprints, list(feature_dims), notes=notes, offsets=offsets)


def _read_batches(file: Any, columns: list[str], offsets: np.ndarray) -> Iterator[tuple[int, Any]]:
    """Yield the batches of the row groups that contain any of `offsets`, each with the offset of its first row."""
    end = 0
    for group in range(file.num_row_groups):
        start = end
        end += file.metadata.row_group(group).num_rows
        if ((start <= offsets) & (offsets < end)).any():
            for batch in file.iter_batches(_BATCH_ROWS, [group], columns):
                if start > offsets.max():
                    return
                yield start, batch
                start += len(batch)


def read_features(location: str, offsets: np.ndarray, out: FeatureArrays, rows: np.ndarray) -> None:
    file = open_parquet(location)
    columns = [field.name for field in file.schema_arrow if field.name in out and _is_numeric_list(field.type)]
    for start, batch in _read_batches(file, columns, offsets):
        indices = np.flatnonzero((start <= offsets) & (offsets < start + len(batch)))
        for name in columns:
            values, lengths = _flatten_column(batch[name].take(offsets[indices] - start))
            feature_dim = out[name].shape[1]
            is_valid = lengths == feature_dim
            if lengths[~is_valid].any():  # an integer column that is ragged in this file but not in another
                values = values[np.repeat(is_valid, lengths)]
            out[name][rows[indices[is_valid]]] = values.reshape(-1, feature_dim)


def _merge_segment_rows(rows: pl.DataFrame) -> pl.DataFrame:
    """Return one row per id, with the first value of each column."""
    return rows.group_by("id", maintain_order=True).agg(pl.all().drop_nulls().first())


@dataclasses.dataclass(frozen=True)
class FeatureTable(FeatureSource):
    column_map: ColumnMap = dataclasses.field(default_factory=dict)
    infers_split: bool = True
    file_description = "Parquet files"
    suffixes = (".parquet", ".pq")
    read_features = staticmethod(read_features)

    def scan_file(self, location: str) -> FileScan:
        return scan_file(location, self.column_map)

    def identify_videos(
        self, listing: Listing, known: SourceContents, limit: int | None, context: ReadContext
    ) -> SourceContents:
        """Scan every file again if `columns` has changed for id, start or end. A stored note records the mapping."""
        mapped_fields = [name for name in _KEY_FIELDS if name in self.column_map]
        entries = [f"{name} from {format_truncated_list(self.column_map[name]) or 'none'}" for name in mapped_fields]
        mapping_notes = [f"{_MAPPING_NOTE} {', '.join(entries)}."] if entries else []
        if mapping_notes != [note for note in known.notes if note.startswith(_MAPPING_NOTE)]:
            known = dataclasses.replace(known, rows=known.rows.with_columns(mtime=pl.lit(None, pl.Int64)))
        contents = super().identify_videos(listing, known, limit, context)
        return dataclasses.replace(contents, notes=list(dict.fromkeys([*contents.notes, *mapping_notes])))

    def read_samples(self, location: str, offsets: np.ndarray, feature_dims: dict[str, int]) -> dict[str, Samples]:
        segments = _read_segments(open_parquet(location), location, self.column_map)
        if segments is None:
            return {}
        requested = pl.DataFrame({"first_offset": offsets}).with_row_index("video_index")
        segments = requested.join(segments, on="first_offset", maintain_order="left_right")
        features = allocate_features(len(segments), feature_dims)
        read_features(location, segments["offset"].to_numpy(), features, np.arange(len(segments)))
        video_indices = segments["video_index"].to_numpy()
        times = segments.select("start", "end").to_numpy()
        samples = {}
        for name, vectors in features.items():
            is_present = vectors.any(axis=1)
            counts = np.bincount(video_indices[is_present], minlength=len(offsets))
            samples[name] = Samples(counts, times[is_present], vectors[is_present])
        return samples

    def _open_metadata(self, location: str) -> OpenTable:
        id_column = _locate_key_columns(open_parquet(location), self.column_map)["id"]
        column_map = {**self.column_map, "id": [id_column]}
        return open_metadata(TableSpec(location, column_map, infers_text=False, infers_split=self.infers_split))

    def format_notes(self, listing: Listing) -> list[str]:
        """Return the notes on the columns of the first file."""
        if listing.is_empty:
            return []
        location = files.join(listing.root, next(iter(listing.files)))
        file = open_parquet(location)
        table = self._open_metadata(location)
        layout = table.layout
        if _read_segments(file, location, self.column_map) is not None:
            key_columns = _locate_key_columns(file, self.column_map)
            layout.columns |= {name: [layout.header.index(header)] for name, header in key_columns.items()}
        layout.columns["features"] = list(map(layout.header.index, _find_modalities(file)[0]))
        return table.format_notes()

    def read_metadata(self, listing: Listing) -> Iterator[pl.DataFrame]:
        for path in listing.files:
            location = files.join(listing.root, path)
            batches = read_metadata(self._open_metadata(location))
            if _read_segments(open_parquet(location), location, self.column_map) is None:
                yield from batches
            else:
                yield _merge_segment_rows(pl.concat(map(_merge_segment_rows, batches)))
