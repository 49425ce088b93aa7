"""The two operators of the extraction dataset: chunks of shards to frames, and frames to feature files."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.data.catalog.sharded_artifact import ShardWriteResult
from pipeline.encoders.spec import EncoderSpec
from pipeline.features.extraction import fragments, tables
from pipeline.features.extraction.operators import VideoDecoder, VideoEncoder, VideoRecord, join_parts
from pipeline.features.extraction.shards import list_chunk_videos, write_shard
from pipeline.media.sampling import Pictures
from pipeline.runtime.datasets import MAX_BLOCK_BYTES
from pipeline.storage import files


def _batch_by_bytes(parts: Iterable[VideoRecord]) -> Iterator[list[VideoRecord]]:
    """Yield lists that each fill one block. Ray takes milliseconds to add a table to a block, however small it is."""
    batch = []
    byte_count = 0
    for part in parts:
        batch.append(part)
        byte_count += sum(values.nbytes for values in part.values.values())
        if byte_count > MAX_BLOCK_BYTES:
            yield batch
            batch = []
            byte_count = 0
    if batch:
        yield batch


class DecodeActor:
    """Reads each chunk's rows of the catalog, and yields a row for each part of its videos."""

    def __init__(self, specs: dict[str, EncoderSpec], decoder: str, timeout: float, root: str) -> None:
        self._decoder = VideoDecoder(specs, decoder, timeout)
        self._root = root
        self._value_dtypes = {
            modality: np.uint8 if isinstance(spec.sampling, Pictures) else np.float32
            for modality, spec in specs.items()
        }

    def __call__(self, chunks: pa.Table) -> Iterator[pa.Table]:
        for index, chunk in enumerate(chunks.to_pylist()):
            videos = list_chunk_videos(chunk, self._root)
            for parts in _batch_by_bytes(part for video in videos for part in self._decoder.decode_parts(video)):
                table = tables.convert_videos_to_table(parts, self._value_dtypes)
                yield table.append_column("shard", chunks["shard"].take([index] * len(parts)))


class EncodeActor:
    """Encodes a batch of videos, and writes each shard that the batch completes."""

    def __init__(
        self, specs: dict[str, EncoderSpec], thread_count: int, fragment_directory: str, attempt_id: str
    ) -> None:
        import torch

        torch.set_num_threads(thread_count)
        self._encoder = VideoEncoder(specs)
        self._feature_dims = {modality: spec.feature_dim for modality, spec in specs.items()}
        self._fragment_directory = fragment_directory
        self._attempt_id = attempt_id
        # An error here would look like a lost worker. The first batch raises it again, and Ray passes that on.
        with contextlib.suppress(Exception):
            self._encoder.load_networks()

    def _store_videos(self, shard: dict[str, Any], videos: list[VideoRecord]) -> list[ShardWriteResult]:
        directory = files.join(self._fragment_directory, f"{self._attempt_id}-{shard['name']}")
        parts = fragments.add_fragment(directory, videos, shard["video_count"], self._feature_dims)
        if not parts:
            return []
        results = write_shard(shard, list(join_parts(parts)), self._feature_dims)
        fragments.delete_fragments(directory)
        return results

    def __call__(self, batch: pa.Table) -> pa.Table:
        videos = self._encoder.encode_videos(tables.convert_table_to_videos(batch))
        results = []
        for shard, rows in itertools.groupby(zip(batch["shard"].to_pylist(), videos, strict=True), lambda row: row[0]):
            for run in fragments.split_consecutive(video for _, video in rows):
                results += self._store_videos(shard, run)
        return tables.convert_progress_to_table(sum(video.is_last_part for video in videos), results)
