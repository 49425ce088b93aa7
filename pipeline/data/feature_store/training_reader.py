"""The training videos: from the aligned shards to Arrow batches in a reader, and on to blocks in a trainer."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa

from pipeline.data.feature_store.store import FeatureShard, read_shard_group
from pipeline.models.pooling import LONG_VIDEO_SECONDS, SHORT_VIDEO_SECONDS, Pooling, smooth_logits
from pipeline.models.timeline import Segments, Timeline
from pipeline.storage.hashing import hash_to_uniform
from pipeline.training.data import VideoBlock

_ID_COLUMNS = ("row_id", "id_hash", "group")
_FEATURE_PREFIX = "features."
_MIN_GROUPS_PER_WORKER = 4  # fewer would divide unevenly, so each worker then takes some rows of every group


def is_in_training_fraction(id_hashes: np.ndarray, fraction: float) -> np.ndarray:
    """Return a mask of the videos that `train.share` keeps."""
    return hash_to_uniform(id_hashes, "training") < fraction


def _create_block(rows: pl.DataFrame, features: dict[str, np.ndarray], segments: Segments | None = None) -> VideoBlock:
    row_id, id_hash, group = (rows[name].to_numpy() for name in ("place", "id_hash", "group"))
    return VideoBlock(row_id, id_hash, group, features, segments)


def _create_bags(rows: pl.DataFrame, timeline: Timeline) -> VideoBlock:
    """Return each long video as a bag of segments, smoothed as a model smooths scores, and each short one's mean."""
    is_long = (timeline.video_durations > (SHORT_VIDEO_SECONDS + LONG_VIDEO_SECONDS) / 2) & (timeline.counts > 1)
    short = _create_block(rows.filter(~is_long), {name: values[~is_long] for name, values in timeline.means.items()})
    if not is_long.any():
        return short
    long = timeline[np.flatnonzero(is_long)]
    window_seconds = float(Pooling.from_weight().window_seconds)
    features = {name: smooth_logits(long, values, window_seconds) for name, values in long.features.items()}
    bags = _create_block(rows.filter(is_long), features, Segments(long.counts, long.times))
    return VideoBlock.concatenate_blocks([short, bags])


def _encode_block(block: VideoBlock) -> pa.RecordBatch:
    """Return a row per video, without copying. Its times and each modality are lists of a vector per segment."""
    segments = block.get_segments()
    offsets = np.concatenate([[0], np.cumsum(segments.counts)])
    vectors = {"times": segments.times} | {_FEATURE_PREFIX + name: values for name, values in block.features.items()}
    columns = {
        name: pa.LargeListArray.from_arrays(offsets, pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1]))
        for name, values in vectors.items()
    }
    return pa.record_batch({name: getattr(block, name) for name in _ID_COLUMNS} | columns)


def _decode_block(batch: pa.RecordBatch) -> VideoBlock:
    """Return read-only views of the result of `_encode_block`."""

    def get_vectors(column: str) -> np.ndarray:
        vectors = batch[column].flatten()
        return vectors.flatten().to_numpy().reshape(len(vectors), vectors.type.list_size)

    columns = [column for column in batch.column_names if column.startswith(_FEATURE_PREFIX)]
    features = {column.removeprefix(_FEATURE_PREFIX): get_vectors(column) for column in columns}
    counts = np.diff(batch["times"].offsets.to_numpy())
    segments = Segments(counts, get_vectors("times")) if (counts > 1).any() else None
    row_id, id_hash, group = (batch[name].to_numpy() for name in _ID_COLUMNS)
    return VideoBlock(row_id, id_hash, group, features, segments)


def _read_batch(
    shards: list[FeatureShard], fraction: float, use_segments: bool, remainder: int, divisor: int
) -> pa.RecordBatch:
    """Return the zipped modalities of the videos in `shards` whose `id_hash` has this `remainder`."""
    if use_segments:
        block = VideoBlock.concatenate_blocks([_create_bags(*shard.read_timeline()) for shard in shards])
    else:
        block = _create_block(*read_shard_group(shards))
    mask = is_in_training_fraction(block.id_hash, fraction) & (block.id_hash % divisor == remainder)
    return _encode_block(block if mask.all() else block[mask])


def _shuffle_items[Item](items: list[Item], seed: int, pass_number: int) -> list[Item]:
    return [items[index] for index in np.random.default_rng([seed, pass_number]).permutation(len(items))]


@dataclass(frozen=True)
class ShardReader:
    groups: list[list[FeatureShard]]
    fraction: float  # `train.share`
    seed: int
    use_segments: bool

    def plan_reads(self, rank: int, world_size: int, pass_number: int | None) -> list[Callable[[], pa.RecordBatch]]:
        """Return a worker's reads, shuffled for `pass_number`. Each row goes to one rank, the same in every pass."""
        if len(self.groups) >= _MIN_GROUPS_PER_WORKER * world_size:
            groups, row_partition = self.groups[rank::world_size], (0, 1)
        else:
            groups, row_partition = self.groups, (rank, world_size)
        if pass_number is not None:
            groups = _shuffle_items(groups, self.seed, pass_number)
        arguments = (self.fraction, self.use_segments, *row_partition)
        return [functools.partial(_read_batch, shards, *arguments) for shards in groups]


@dataclass
class ShardDataLoader:
    """A `BlockSource` over the results of a worker's reads."""

    read_batches: Callable[[int | None], Iterator[pa.RecordBatch]]
    seed: int
    use_cache: bool  # whether to read once, and keep the blocks in memory between passes

    def _read_blocks(self, pass_number: int | None) -> Iterator[VideoBlock]:
        return map(_decode_block, filter(len, self.read_batches(pass_number)))

    @functools.cached_property
    def _cache(self) -> list[VideoBlock]:
        return list(self._read_blocks(None))

    def __call__(self, pass_number: int) -> Iterator[VideoBlock]:
        if self.use_cache:
            return iter(_shuffle_items(self._cache, self.seed, pass_number))
        return self._read_blocks(pass_number)
