"""Scoring the stored features with a model, in batches of bounded size."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from pipeline.data.catalog.rows import ROW_BITS, format_shard_name
from pipeline.data.feature_store.store import FeatureShard, FeatureStore, Split
from pipeline.models.model import Model, read_description
from pipeline.models.timeline import Timeline
from pipeline.runtime.executor import Executor
from pipeline.storage.timings import Timings

_SCORE_BATCH_SIZE = 1 << 24
_MAX_IN_PROCESS_PRODUCTS = 2e11  # this many multiplications take about as long as starting Ray's workers
_MIN_GPU_CONCEPTS = 1000  # with fewer, reading the features takes longer than the matrix product


@functools.lru_cache(1)
def _load_model(directory: str, weights_file: str, on_gpu: bool) -> Model:
    """`weights_file` has a checksum in its name, so a model that is rewritten in `directory` is loaded again."""
    if not on_gpu:
        return Model.load(directory)
    from pipeline.data.feature_store.gpu_scoring import move_to_gpu

    return move_to_gpu(Model.load(directory))


@dataclass(frozen=True)
class ShardScorer:
    """A picklable reference to a model, which each process loads once."""

    model_directory: str
    weights_file: str
    on_gpu: bool = False

    @property
    def model(self) -> Model:
        return _load_model(self.model_directory, self.weights_file, self.on_gpu)

    def read_batches(self, shards: list[FeatureShard]) -> Iterator[tuple[pl.DataFrame, Timeline]]:
        """Yield the results of `read_timeline`, in batches that are small enough to score at once."""
        segment_count = max(_SCORE_BATCH_SIZE // len(self.model.concepts), 256)
        for shard in shards:
            rows, timeline = shard.read_timeline()
            yield from ((rows[batch], timeline[batch]) for batch in timeline.split_batches(segment_count))

    def __call__(self, shards: list[FeatureShard]) -> Iterator[tuple[pl.DataFrame, np.ndarray]]:
        """Yield batches of rows and their logits, of shape (videos, concepts)."""
        return ((rows, self.model.score_videos(timeline)) for rows, timeline in self.read_batches(shards))


def create_scorer(model_directory: str, on_gpu: bool = False) -> ShardScorer:
    return ShardScorer(model_directory, read_description(model_directory)["weights"], on_gpu)


@dataclass(frozen=True)
class Scanner:
    """Runs passes over one model's scores of the feature store, on Ray if the pass is large."""

    feature_store: FeatureStore
    model_directory: str
    executor: Executor
    timings: Timings
    excluded_row_ids: Sequence[int] = ()

    def _exclude_videos(self, groups: list[list[FeatureShard]]) -> list[list[FeatureShard]]:
        """Return `groups` with the scanner's `excluded_row_ids` added to those of their shards."""
        row_ids = defaultdict(list)
        for row_id in self.excluded_row_ids:
            row_ids[format_shard_name(row_id >> ROW_BITS)].append(row_id)

        def exclude_rows(shard: FeatureShard) -> FeatureShard:
            return dataclasses.replace(shard, excluded_row_ids=(*shard.excluded_row_ids, *row_ids[shard.name]))

        return [list(map(exclude_rows, group)) for group in groups]

    def __call__[Result](
        self, split: Split, task_name: str, function: Callable[[ShardScorer, list[FeatureShard]], Result]
    ) -> Iterator[Result]:
        """Yield the result of `function` for each group of shards, in any order."""
        description = read_description(self.model_directory)
        concept_count = len(description["concepts"])
        store = self.feature_store.select_modalities(description["modalities"])
        shards = store.list_shards(split)
        value_count = sum(shard.segment_count for shard in shards) * sum(store.feature_dims.values())
        use_ray = value_count * max(concept_count, 200) > _MAX_IN_PROCESS_PRODUCTS
        prefers_gpu = use_ray and concept_count >= _MIN_GPU_CONCEPTS
        on_gpu = prefers_gpu and self.executor.acquire_capacity(needs_cpu=False, use_gpu=True).gpus > 0
        scorer = create_scorer(self.model_directory, on_gpu)

        def process_group(group: list[FeatureShard]) -> tuple[int, Result]:
            return sum(shard.video_count for shard in group), function(scorer, group)

        with self.timings.track_task(task_name, sum(shard.video_count for shard in shards)) as advance:
            groups = self._exclude_videos(store.group_shards(split, max(64e6, 4 * value_count / 64)))
            if on_gpu:
                results = self.executor.map_on_device(process_group, groups, in_process=False)
            else:
                results = self.executor.map_items(process_group, groups, use_ray)
            for video_count, result in results:
                advance(video_count)
                yield result
