"""From a shard of the catalog to its videos, and from the encoded videos to the shard's feature files."""

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
import xxhash

from pipeline.data.catalog.rows import read_rows
from pipeline.data.catalog.samples import create_sample_rows
from pipeline.data.catalog.sharded_artifact import ShardEntry, ShardTask, ShardWriteResult
from pipeline.features.extraction.operators import VideoRecord
from pipeline.models.timeline import Samples
from pipeline.readers.videos.discovery import pair_with_audio
from pipeline.storage import files
from pipeline.storage.hashing import combine_hashes


def list_chunk_videos(chunk: dict[str, Any], root: str) -> list[VideoRecord]:
    """Return the videos of one row from `tables.create_chunks`. The catalog's paths are relative to `root`."""
    catalog_rows = read_rows(chunk["shard"]["catalog_path"]).select("path", "size", "mtime", "sound")
    modalities = np.array([output["modality"] for output in chunk["shard"]["outputs"]])
    row_masks = np.array(chunk["row_masks"])  # (modalities, rows)
    rows = np.flatnonzero(row_masks.any(axis=0))[chunk["start"] : chunk["stop"]].tolist()
    videos = []
    for index, row in enumerate(rows, chunk["start"]):
        path, size, mtime, audio_path = catalog_rows.row(row)
        location, audio = pair_with_audio(files.join(root, path), audio_path)
        requested = modalities[row_masks[:, row]].tolist()
        videos.append(VideoRecord(location, requested, row=row, index=index, stat=(size, mtime), audio_location=audio))
    return videos


def _write_modality(task: ShardTask, modality: str, feature_dim: int, videos: list[VideoRecord]) -> ShardWriteResult:
    samples = Samples.concatenate_videos([video.get_samples(modality, feature_dim) for video in videos])
    table = create_sample_rows(modality, samples)
    # The same input can give other values, as a repaired file does, so the digest covers the values too.
    value_hashes = [xxhash.xxh3_64_intdigest(vector.tobytes()) for vector in table[modality].to_numpy()]
    table = table.with_columns(
        status=pl.Series([video.failure for video in videos], dtype=pl.String).fill_null(table["status"]),
        reason=pl.Series([video.reason for video in videos], dtype=pl.String).fill_null(table["reason"]),
        thumbnail=pl.Series([video.thumbnails.get(modality) for video in videos], dtype=pl.Binary),
        digest=combine_hashes(task.input_hashes, np.array(value_hashes, np.uint64)),
    )
    precisions = frozenset(video.precisions[modality] for video in videos if modality in video.precisions)
    return replace(task.write(table), precisions=precisions)


def write_shard(
    shard: dict[str, Any], videos: list[VideoRecord], feature_dims: dict[str, int]
) -> list[ShardWriteResult]:
    """Write each modality's file of a `tables.SHARD_TYPE`, given all its encoded `videos` in order."""
    catalog_rows = read_rows(shard["catalog_path"])
    results = []
    for output in shard["outputs"]:
        modality = output["modality"]
        requested = [video for video in videos if modality in video.modalities]
        rows = np.array([video.row for video in requested])
        inputs = catalog_rows["input"].to_numpy()[rows]
        entry = ShardEntry(input_key=output["input_key"], revision=output["revision"])
        task = ShardTask(output["directory"], shard["name"], catalog_rows, output["previous_path"], rows, inputs, entry)
        results.append(_write_modality(task, modality, feature_dims[modality], requested))
    return results
