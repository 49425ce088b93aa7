"""A worker's videos as normalized batches on its device, with their labels."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from pipeline.models.normalizer import Normalizer
from pipeline.runtime.prefetch import prefetch_items
from pipeline.storage.hashing import hash_to_uniform
from pipeline.training.data import BlockSource, LabelPairs, TrainingData, VideoBlock
from pipeline.training.distributed import DistributedContext
from pipeline.training.normalization import DeviceNormalizer
from pipeline.training.segments import Bags, compute_span_logits
from pipeline.training.settings import CONCAT, TEXT

FOLD_COUNT = 5
_MAX_BATCH_SEGMENTS = 4096
_MAX_DENSE_SCORES = 1 << 22  # in a batch that is scored for every concept
_SHUFFLE_BUFFER_VALUES = 1 << 27  # half a gigabyte of features
# Unlabeled pairs are scored in a sample of the videos, of this many multiplications or of the minimum size.
_MAX_DENSE_PRODUCTS = 5e10
_MIN_DENSE_SEGMENTS = 10_000
_MAX_SAMPLE_VIDEOS = 8192
_MAX_SAMPLE_SEGMENTS = 40_000


def assign_folds(group: np.ndarray, seed: int) -> np.ndarray:
    """Return each video's fold. An uploader's videos are in the same one, since they are often near-duplicates."""
    return (group // (1 + seed % 997)) % FOLD_COUNT


@dataclass(frozen=True)
class Batch:
    """A block of videos. Each of their labeled pairs has an entry for each segment of its video."""

    block: VideoBlock
    x: torch.Tensor  # (segments, feature_dim): every modality, normalized, text last
    pair_index: np.ndarray  # (pairs,) into the loader's pairs
    pair_video: np.ndarray  # (pairs,) into the block
    entry_row: torch.Tensor  # (entries,) into x
    entry_concept: torch.Tensor  # (entries,)
    # These three are None if every video is one segment, and so every pair one entry.
    video_bags: Bags | None = None
    pair_bags: Bags | None = None
    span_logits: torch.Tensor | None = None  # (entries,)

    def pool_videos(self, logits: torch.Tensor) -> torch.Tensor:
        """Return (concepts, videos) log-odds from (concepts, segments)."""
        return self.video_bags.pool_logits(logits) if self.video_bags else logits

    def pool_pairs(self, logits: torch.Tensor) -> torch.Tensor:
        """Return (pairs,) log-odds from (entries,)."""
        return self.pair_bags.pool_logits(logits) if self.pair_bags else logits

    def expand_videos(self, values: torch.Tensor) -> torch.Tensor:
        """Return (segments,) values from (videos,)."""
        return values[self.video_bags.index] if self.video_bags else values


@dataclass(frozen=True)
class DataLoader:
    data: TrainingData
    source: BlockSource
    context: DistributedContext
    normalizer: Normalizer
    local_video_count: int
    bases: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # orthonormal rows; see `reduce_dimension`

    @property
    def content_normalizer(self) -> Normalizer:
        return self.normalizer.select_modalities(name for name in self.data.feature_dims if name != TEXT)

    @functools.cached_property
    def columns(self) -> dict[str, slice]:
        """The columns of `Batch.x` that each head reads."""
        columns = {}
        end = 0
        for name, raw_dim in self.data.feature_dims.items():
            feature_dim = len(self.bases[name]) if name in self.bases else raw_dim
            columns[name] = slice(end, end + feature_dim)
            end += feature_dim
        return {CONCAT: slice(0, columns[TEXT].start if TEXT in columns else end)} | columns

    @property
    def feature_dim(self) -> int:
        return max(columns.stop for columns in self.columns.values())

    @property
    def dense_fraction(self) -> float:
        """The fraction of the videos whose unlabeled pairs are scored."""
        segment_budget = max(_MAX_DENSE_PRODUCTS / self.data.concept_count / self.feature_dim, _MIN_DENSE_SEGMENTS)
        return min(segment_budget / (self.data.segment_count or self.data.video_count), 1.0)

    def replace_pairs(self, pairs: LabelPairs) -> DataLoader:
        return dataclasses.replace(self, data=self.data.replace_pairs(pairs))

    def reduce_dimension(self, sample: VideoBlock) -> DataLoader:
        """Return a loader with the same inner products in fewer columns, where the corpus spans only a subspace.

        Ridge regression gives the same classifiers from these, at a cost that no longer grows with the dimension cubed.
        """

        def compute_bases() -> dict[str, np.ndarray]:
            bases = {}
            for name, scaling in self.normalizer.scalings.items():
                vectors = scaling(sample.features[name])
                if prompts := self.data.prompts.get(name):
                    vectors = np.vstack([vectors, prompts.concepts, prompts.background.mean(0)], dtype=np.float32)
                if len(vectors) < vectors.shape[1]:
                    bases[name] = np.linalg.qr(vectors.T).Q.T
            return bases

        if len(sample) < self.data.video_count:
            return self
        return dataclasses.replace(self, bases=self.context.broadcast_from_rank_zero(compute_bases))

    def project_directions(self, name: str, directions: np.ndarray) -> np.ndarray:
        """Return directions in a modality's normalized space as directions in its columns."""
        return directions @ self.bases[name].T if name in self.bases else directions

    def restore_weights(self, weight: np.ndarray) -> np.ndarray:
        """Return weights on the content's columns as weights on the normalized features."""
        parts = {name: weight[:, self.columns[name]] for name in self.content_normalizer.feature_dims}
        return np.hstack([part @ self.bases[name] if name in self.bases else part for name, part in parts.items()])

    @functools.cached_property
    def _device_normalizer(self) -> DeviceNormalizer:
        return DeviceNormalizer(self.normalizer, self.context)

    def _normalize_features(self, block: VideoBlock) -> torch.Tensor:
        x = self._device_normalizer(block.features)
        if not self.bases:
            return x
        parts = {name: x[:, columns] for name, columns in self.normalizer.columns.items()}
        parts |= {name: parts[name] @ self.context.to_device(basis).T for name, basis in self.bases.items()}
        return torch.hstack(list(parts.values()))

    def create_batch(self, block: VideoBlock) -> Batch:
        to_device = self.context.to_device
        x = self._normalize_features(block)
        video, index = self.data.pairs.find_pairs(block.row_id)
        concept = self.data.pairs.concept[index]
        segments = block.segments
        if not segments or block.segment_count == len(block):
            return Batch(block, x, index, video, to_device(video), to_device(concept))
        log_fraction = np.log(segments.segment_durations / segments.video_durations[segments.video_indices]).astype(
            np.float32
        )
        row = segments.get_rows(video)
        pair = np.repeat(np.arange(len(index)), segments.counts[video])
        span_logits = np.zeros(len(row), np.float32)
        if self.data.spans is not None and len(self.data.spans):
            row_id = block.row_id[video[pair]]
            span_logits = compute_span_logits(self.data.spans, row_id, concept[pair], segments.times[row])
        return Batch(
            block,
            x,
            index,
            video,
            to_device(row),
            to_device(concept[pair]),
            Bags(to_device(segments.video_indices), to_device(log_fraction), len(block)),
            Bags(to_device(pair), to_device(log_fraction[row]), len(index)),
            to_device(span_logits),
        )

    def compute_video_weights(self, block: VideoBlock) -> torch.Tensor:
        """Return (videos,) sample weights that correct for a budget and for prolific uploaders."""
        weights = self.data.compute_sampling_weights(block.row_id) * self.data.compute_uploader_weights(block.group)
        return self.context.to_device(weights)

    def _split_folds(self, block: VideoBlock, mask: np.ndarray, batch_size: int) -> Iterator[tuple[int, VideoBlock]]:
        folds = np.where(mask, assign_folds(block.group, self.data.seed), -1)
        counts = block.get_segments().counts
        for fold in range(FOLD_COUNT):
            videos = np.flatnonzero(folds == fold)
            batch_number = (np.cumsum(counts[videos]) - counts[videos]) // batch_size
            for batch_videos in np.split(videos, np.flatnonzero(np.diff(batch_number)) + 1) if len(videos) else ():
                yield fold, block[batch_videos]

    def _create_batches(self, blocks: Iterator[tuple[int, VideoBlock]]) -> Iterator[tuple[int, Batch]]:
        return ((fold, self.create_batch(block)) for fold, block in prefetch_items(blocks))

    def _iterate_buffers(self, pass_number: int, segment_count: int) -> Iterator[VideoBlock]:
        pending: list[VideoBlock] = []
        for block in self.source(pass_number):
            pending.append(block)
            if sum(block.segment_count for block in pending) >= segment_count:
                buffer = VideoBlock.concatenate_blocks(pending)
                pending = []
                yield buffer
        if pending:
            yield VideoBlock.concatenate_blocks(pending)

    def _iterate_unordered(self) -> Iterable[VideoBlock]:
        return self._iterate_buffers(0, _MAX_BATCH_SEGMENTS * FOLD_COUNT // 2)

    def iterate_folds(self, labeled_only: bool = False) -> Iterator[tuple[int, Batch]]:
        """Yield each video once, in batches that each belong to one fold, with the fold's index."""

        def split_blocks() -> Iterator[tuple[int, VideoBlock]]:
            for block in self._iterate_unordered():
                mask = np.full(len(block), not labeled_only)
                mask[self.data.pairs.find_pairs(block.row_id)[0]] = True
                yield from self._split_folds(block, mask, _MAX_BATCH_SEGMENTS)

        return self._create_batches(split_blocks())

    def iterate_dense_sample(self, sample: VideoBlock | None = None) -> Iterator[tuple[int, Batch]]:
        """As `iterate_folds`, for `dense_fraction` of the videos or for all of `sample`, in smaller batches."""
        batch_size = min(max(_MAX_DENSE_SCORES // self.data.concept_count, 256), _MAX_BATCH_SEGMENTS)
        fraction = self.dense_fraction if sample is None else 1.0

        def split_blocks() -> Iterator[tuple[int, VideoBlock]]:
            for block in self._iterate_unordered() if sample is None else [sample]:
                yield from self._split_folds(block, hash_to_uniform(block.id_hash, "dense") < fraction, batch_size)

        return self._create_batches(split_blocks())

    def iterate_steps(self, epoch: int, batch_size: int) -> Iterator[Batch]:
        """Yield an epoch's shuffled batches. Every worker takes the same number of steps."""
        return map(self.create_batch, prefetch_items(self._shuffle_videos(epoch, batch_size)))

    def _shuffle_videos(self, epoch: int, batch_size: int) -> Iterator[VideoBlock]:
        step_count = -(-self.data.video_count // batch_size)
        sizes = np.diff(np.linspace(0, self.local_video_count, step_count + 1).round().astype(int))
        buffers = self._iterate_buffers(epoch + 1, _SHUFFLE_BUFFER_VALUES // sum(self.data.feature_dims.values()))
        buffer = VideoBlock.create_empty(self.data.feature_dims)
        order = np.empty(0, int)
        for size in sizes:
            parts = [buffer[order[:size]]]
            order = order[size:]
            while missing := size - sum(map(len, parts)):
                buffer = next(buffers)
                order = np.argsort(hash_to_uniform(buffer.id_hash, f"shuffle {self.data.seed} {epoch}"))
                parts.append(buffer[order[:missing]])
                order = order[missing:]
            yield VideoBlock.concatenate_blocks(parts)
        next(buffers, None)  # exhausts the source, which ends its pass


def draw_sample(data: TrainingData, source: BlockSource, context: DistributedContext) -> tuple[VideoBlock, int]:
    """Return a bounded sample, equal on every worker and for any number of workers, and this worker's video count."""
    fraction = min(_MAX_SAMPLE_VIDEOS / data.video_count, _MAX_SAMPLE_SEGMENTS / (data.segment_count or 1))
    parts = [VideoBlock.create_empty(data.feature_dims)]
    local_video_count = 0
    for block in source(0):
        parts.append(block[hash_to_uniform(block.id_hash, "sample") < fraction])
        local_video_count += len(block)
    sample = VideoBlock.concatenate_blocks(context.all_gather(VideoBlock.concatenate_blocks(parts)))
    return sample[np.argsort(sample.id_hash, kind="stable")], local_video_count
