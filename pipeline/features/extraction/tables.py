"""The Arrow schemas of the extraction dataset, and their conversion from and to Python objects."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.data.catalog.sharded_artifact import ShardEntry, ShardTask, ShardWriteResult
from pipeline.features.extraction.operators import VideoRecord
from pipeline.storage.schema import dump_record, load_record

# What a worker needs to write one shard. Every row of that shard carries it.
SHARD_TYPE = pa.struct(
    {
        "name": pa.string(),
        "catalog_path": pa.string(),
        "video_count": pa.int32(),  # that are to be extracted
        "outputs": pa.list_(
            pa.struct(
                {
                    "modality": pa.string(),
                    "directory": pa.string(),
                    "previous_path": pa.string(),  # the file that holds the other rows, if there is one
                    "input_key": pa.string(),
                    "revision": pa.int32(),
                }
            )
        ),
    }
)
# The dataset's input: the videos from `start` to `stop` of those that a shard has to extract.
_CHUNK_SCHEMA = pa.schema(
    {"shard": SHARD_TYPE, "start": pa.int32(), "stop": pa.int32(), "row_masks": pa.list_(pa.list_(pa.bool_()))}
)
_VIDEO_SCHEMA = pa.schema(
    {
        "row": pa.int32(),
        "index": pa.int32(),
        "part": pa.int32(),
        "part_count": pa.int32(),
        "modalities": pa.list_(pa.string()),
        "failure": pa.string(),
        "reason": pa.string(),
        "thumbnails": pa.map_(pa.string(), pa.binary()),
        "precisions": pa.map_(pa.string(), pa.string()),
    }
)
_ENTRY_TYPE = pa.struct(
    {name: pa.string() if isinstance(value, str) else pa.uint64() for name, value in dump_record(ShardEntry()).items()}
)
_WRITE_RESULT_TYPE = pa.struct(
    {
        "directory": pa.string(),
        "shard": pa.string(),
        "entry": _ENTRY_TYPE,
        "row_count": pa.int32(),
        "failed_count": pa.int32(),
        "precisions": pa.list_(pa.string()),
    }
)
# The dataset's output, which is all that the driver receives: one row per encoded batch.
_PROGRESS_SCHEMA = pa.schema({"video_count": pa.int32(), "results": pa.list_(_WRITE_RESULT_TYPE)})


def create_chunks(tasks: dict[str, ShardTask], catalog_path: str, max_chunk_size: int) -> Iterator[pa.Table]:
    """Yield one-row tables that together describe the `tasks` of one shard, which are keyed by modality."""
    row_count = 1 + max(int(task.row_indices[-1]) for task in tasks.values())
    row_masks = np.array([np.bincount(task.row_indices, minlength=row_count) > 0 for task in tasks.values()])
    video_count = int(row_masks.any(axis=0).sum())
    outputs = [
        (modality, task.directory, task.previous_location, task.entry.input_key, task.entry.revision)
        for modality, task in tasks.items()
    ]
    shard = (next(iter(tasks.values())).shard, catalog_path, video_count, outputs)
    for indices in np.array_split(np.arange(video_count), -(-video_count // max_chunk_size)):
        chunk = {"shard": shard, "start": indices[0], "stop": indices[-1] + 1, "row_masks": row_masks.tolist()}
        yield pa.Table.from_pylist([chunk], _CHUNK_SCHEMA)


def _pack_arrays(arrays: list[np.ndarray | None], dtype: Any) -> pa.Array:
    """Return a column of (shape, flat data), since the arrays differ in shape."""
    shapes = pa.array([None if array is None else array.shape for array in arrays], pa.list_(pa.int32()))
    flat_arrays = [np.empty(0, dtype) if array is None else array.ravel() for array in arrays]
    offsets = np.cumsum([0, *map(len, flat_arrays)])
    data = pa.LargeListArray.from_arrays(offsets, np.concatenate(flat_arrays, dtype=dtype))
    return pa.StructArray.from_arrays([shapes, data], ["shape", "data"])


def _unpack_arrays(column: pa.ChunkedArray) -> Iterator[np.ndarray | None]:
    """Yield a read-only view of each row's array."""
    for chunk in column.chunks:
        for shape, data in zip(chunk.field("shape").to_pylist(), chunk.field("data"), strict=True):
            yield None if shape is None else data.values.to_numpy().reshape(shape)


def convert_videos_to_table(videos: list[VideoRecord], value_dtypes: dict[str, Any]) -> pa.Table:
    """Return one row per video, with `MODALITY.values` and `MODALITY.times` for each key of `value_dtypes`."""
    table = pa.Table.from_pylist([vars(video) for video in videos], _VIDEO_SCHEMA)
    for modality, dtype in value_dtypes.items():
        values = _pack_arrays([video.values.get(modality) for video in videos], dtype)
        times = _pack_arrays([video.times.get(modality) for video in videos], np.float64)
        table = table.append_column(f"{modality}.values", values).append_column(f"{modality}.times", times)
    return table


def convert_table_to_videos(table: pa.Table) -> list[VideoRecord]:
    videos = [VideoRecord("", **row) for row in table.select(_VIDEO_SCHEMA.names).to_pylist(maps_as_pydicts="strict")]
    for name in table.column_names:
        modality, separator, attribute = name.rpartition(".")
        if separator:
            for video, array in zip(videos, _unpack_arrays(table[name]), strict=True):
                if array is not None:
                    getattr(video, attribute)[modality] = array
    return videos


def convert_progress_to_table(video_count: int, results: list[ShardWriteResult]) -> pa.Table:
    rows = [
        vars(result) | {"entry": dump_record(result.entry), "precisions": sorted(result.precisions)}
        for result in results
    ]
    return pa.Table.from_pylist([{"video_count": video_count, "results": rows}], _PROGRESS_SCHEMA)


def convert_table_to_progress(table: pa.Table) -> tuple[int, list[ShardWriteResult]]:
    results = []
    for row in table["results"].combine_chunks().flatten().to_pylist():
        row |= {"entry": load_record(ShardEntry, row["entry"]), "precisions": frozenset(row["precisions"])}
        results.append(ShardWriteResult(**row))
    return sum(table["video_count"].to_pylist()), results
