"""The inputs and the result of training."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from pipeline.models.linear import LinearClassifier
from pipeline.models.normalizer import Normalizer
from pipeline.models.pooling import Pooling
from pipeline.models.timeline import Segments, concatenate_ranges
from pipeline.storage.hashing import combine_hashes, hash_to_uniform
from pipeline.training.settings import TEXT


@dataclass(frozen=True)
class VideoBlock:
    """A batch of training videos, each a bag of one or more segments."""

    row_id: np.ndarray  # (videos,) int64, unique in the corpus
    id_hash: np.ndarray  # (videos,) int64 >= 0
    group: np.ndarray  # (videos,) int64 >= 0, a hash of the uploader, or id_hash where there is none
    features: dict[str, np.ndarray]  # (segments, feature_dim) raw; zeros where the video lacks the modality
    segments: Segments | None = None  # None if every video is one segment

    def __len__(self) -> int:
        return len(self.row_id)

    @property
    def segment_count(self) -> int:
        return len(self.segments.times) if self.segments else len(self)

    def get_segments(self) -> Segments:
        return self.segments or Segments(np.ones(len(self), int), np.full((len(self), 2), np.nan, np.float32))

    def __getitem__(self, videos: np.ndarray | slice) -> VideoBlock:
        rows = videos
        segments = None
        if self.segments:
            rows = self.segments.get_rows(np.arange(len(self))[videos])
            segments = Segments(self.segments.counts[videos], self.segments.times[rows])
        features = {name: values[rows] for name, values in self.features.items()}
        return VideoBlock(self.row_id[videos], self.id_hash[videos], self.group[videos], features, segments)

    @classmethod
    def create_empty(cls, feature_dims: dict[str, int]) -> VideoBlock:
        no_ids = np.empty(0, np.int64)
        return cls(no_ids, no_ids, no_ids, {name: np.empty((0, dim), np.float32) for name, dim in feature_dims.items()})

    @classmethod
    def concatenate_blocks(cls, blocks: list[VideoBlock]) -> VideoBlock:
        if len(blocks) == 1:
            return blocks[0]
        segments = None
        if any(block.segments for block in blocks):
            parts = [block.get_segments() for block in blocks]
            counts = np.concatenate([part.counts for part in parts])
            segments = Segments(counts, np.concatenate([part.times for part in parts]))
        return cls(
            row_id=np.concatenate([block.row_id for block in blocks]),
            id_hash=np.concatenate([block.id_hash for block in blocks]),
            group=np.concatenate([block.group for block in blocks]),
            features={name: np.concatenate([block.features[name] for block in blocks]) for name in blocks[0].features},
            segments=segments,
        )

    def average_segments(self) -> dict[str, np.ndarray]:
        """Return the (videos, feature_dim) mean features."""
        if not self.segments:
            return self.features
        return {name: self.segments.average_by_video(values) for name, values in self.features.items()}


# Given a pass number, this worker's videos: the same ones in every pass, in blocks whose order depends on the number.
BlockSource = Callable[[int], Iterator[VideoBlock]]


@dataclass(frozen=True)
class LabelPairs:
    """The labeled (video, concept) pairs of the whole corpus, sorted by `row_id`. Every array is (pairs,)."""

    row_id: np.ndarray  # int64
    group: np.ndarray  # int64, the video's
    concept: np.ndarray  # int64
    confidence: np.ndarray  # float32 > 0, on any scale: v0 in the paper
    annotation: np.ndarray  # int8: 1 or -1 if the pair is annotated as right or wrong, else 0
    is_matched: np.ndarray  # bool: the pair is a pseudo label, and not only annotated

    def __len__(self) -> int:
        return len(self.row_id)

    def __getitem__(self, index: np.ndarray) -> LabelPairs:
        return LabelPairs(**{name: values[index] for name, values in vars(self).items()})

    def find_pairs(self, row_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each pair of these videos, its video's index in `row_ids` and its own index."""
        starts = np.searchsorted(self.row_id, row_ids)
        counts = np.searchsorted(self.row_id, row_ids, side="right") - starts
        return np.repeat(np.arange(len(row_ids)), counts), concatenate_ranges(starts, counts)

    def compute_rank_fractions(self, values: np.ndarray, seed: int = 0) -> np.ndarray:
        """Return, for each pair, the fraction of its concept's pairs with a greater value.

        Ties break by a hash of the uploader, and so do not depend on the order of the shards.
        """
        tie_breaker = hash_to_uniform(combine_hashes(self.group, self.concept), f"rank {seed}")
        order = np.lexsort((tie_breaker, -values, self.concept))
        counts = np.bincount(self.concept)
        ranks = np.empty(len(self))
        ranks[order] = np.arange(len(self)) - np.repeat(np.cumsum(counts) - counts, counts)
        return ranks / counts[self.concept]

    def apply_annotations(self, weights: np.ndarray) -> np.ndarray:
        """Return `weights` with 1 for the pairs annotated as right, and 0 for those annotated as wrong."""
        return np.where(self.annotation == 0, weights, self.annotation > 0).astype(np.float32)


@dataclass(frozen=True)
class Prompts:
    """Unit vectors of texts in one encoder's space."""

    concepts: np.ndarray  # (concepts, feature_dim), from the name's templates, the synonyms and the description
    probes: np.ndarray  # (concepts, feature_dim), the same under the generic prompts' template
    background: np.ndarray  # (terms, feature_dim), the generic prompts in the order of `background.TERMS`


@dataclass(frozen=True)
class TrainingData:
    video_count: int  # over all workers
    concept_count: int  # each has a pair, unless a content encoder reads the names
    pairs: LabelPairs
    feature_dims: dict[str, int]  # every modality, text last
    seed: int
    prompts: dict[str, Prompts] = field(default_factory=dict)  # of the modalities whose encoder reads text
    # The corpus's videos per training video, for those with a pseudo label and for the others. A budget sets these.
    sampling_ratios: tuple[float, ...] = (1.0, 1.0)
    uploader_sizes: np.ndarray = field(default_factory=lambda: np.empty((2, 0), np.int64))  # groups, sorted; counts
    concept_groups: np.ndarray | None = None  # (concepts,) equal for mutually exclusive concepts; -1 for no group
    segment_count: int | None = None  # approximate, over all workers; None if every video is one segment
    # Columns place, concept, start, end and mark, which is 1 or -1 for an annotation and 0 for a chapter or subtitle.
    spans: pl.DataFrame | None = None

    @property
    def content_prompts(self) -> dict[str, Prompts]:
        return {name: prompts for name, prompts in self.prompts.items() if name != TEXT}

    @functools.cached_property
    def represented_video_count(self) -> float:
        """The size of the corpus that the training videos represent, in units of labeled videos."""
        labeled_count = len(np.unique(self.pairs.row_id))
        return labeled_count + (self.video_count - labeled_count) * self.sampling_ratios[1] / self.sampling_ratios[0]

    def compute_sampling_weights(self, row_ids: np.ndarray) -> np.ndarray:
        """Return inverse-probability weights of shape (videos,), in which a labeled video counts 1."""
        weights = np.full(len(row_ids), self.sampling_ratios[1] / self.sampling_ratios[0], np.float32)
        if self.sampling_ratios[0] != self.sampling_ratios[1]:
            weights[self.pairs.find_pairs(row_ids)[0]] = 1
        return weights

    def compute_uploader_weights(self, groups: np.ndarray) -> np.ndarray:
        """Return (videos,) weights under which an uploader's n videos count as √n: their errors are correlated."""
        known_groups, sizes = self.uploader_sizes
        if not len(sizes):
            return np.ones(len(groups), np.float32)
        index = np.searchsorted(known_groups, groups).clip(max=len(sizes) - 1)
        return np.where(known_groups[index] == groups, sizes[index] ** -0.5, 1).astype(np.float32)

    def sum_by_concept(self, values: np.ndarray) -> np.ndarray:
        """Return the (concepts,) sums of one value per pair."""
        return np.bincount(self.pairs.concept, values, self.concept_count)

    def replace_pairs(self, pairs: LabelPairs) -> TrainingData:
        return dataclasses.replace(self, pairs=pairs)


def count_uploader_sizes(groups: np.ndarray) -> np.ndarray:
    """Return `TrainingData.uploader_sizes` from every training video's group. Single videos are omitted."""
    unique_groups, sizes = np.unique(groups, return_counts=True)
    return np.stack([unique_groups, sizes])[:, sizes > 1]


@dataclass(frozen=True)
class Selection:
    """The result of example selection for each labeled pair."""

    weight: np.ndarray  # float32 in [0, 1]
    history: np.ndarray  # uint8, bit k set if the pair was kept at stage k; the last stage is final
    stage_count: int
    score: np.ndarray  # float32, the combined vote that ranks a concept's examples
    easiness: np.ndarray  # float32, the score of a classifier on the most confident 30% (section 5.1)
    votes: dict[str, np.ndarray]  # per voter, float32 in [0, 1], NaN where it abstains

    @property
    def is_kept(self) -> np.ndarray:
        return (self.history >> (self.stage_count - 1) & 1).astype(bool)


@dataclass(frozen=True)
class TrainingResult:
    normalizer: Normalizer
    classifier: LinearClassifier
    selection: Selection
    curve: list[dict[str, float]]  # a point per epoch or round: epoch, stage, kept (fraction of pairs), perhaps loss
    concept_stats: dict[str, np.ndarray]  # each (concepts,), for the model's manifest
    fitted_values: dict[str, Any]  # the hyperparameters that training selected, as JSON
    pooling: Pooling = field(default_factory=Pooling.from_weight)
    zero_shot_classifier: LinearClassifier | None = None  # from the names alone
    update_state: dict[str, Any] = field(default_factory=dict)  # by file name, the state that an update starts from
    name_weight: np.ndarray | None = None  # the part of `classifier.weight` that the concepts' names contribute
