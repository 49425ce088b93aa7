"""The labeled training videos that are nearest to a video, by the cosine of the model's normalized features."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from pipeline.data.catalog.rows import ROW_BITS
from pipeline.data.feature_store.store import FeatureShard, FeatureStore
from pipeline.encoders.prompts import normalize_l2
from pipeline.models.normalizer import Normalizer
from pipeline.models.timeline import Features
from pipeline.stages.index import MIN_SEGMENT_COUNT
from pipeline.storage.artifact import read_columns

if TYPE_CHECKING:
    from pipeline.features.search.index import SearchIndex

_SAMPLE_SEGMENT_COUNT = 10_000


@dataclass(frozen=True)
class NeighborFinder:
    """Uses the search index. Without one, it holds all the examples, or of a large corpus those in its first shards."""

    store: FeatureStore
    normalizer: Normalizer
    example_ids: pl.Series
    index: SearchIndex | None

    @functools.cached_property
    def _training_shards(self) -> list[FeatureShard]:
        entries = self.store.catalog.shards
        shards = self.store.list_shards("all")
        return [shard for shard in shards if entries[shard.name].test_count < entries[shard.name].active_count]

    @functools.cached_property
    def _scanned_shards(self) -> list[FeatureShard]:
        counts = np.array([shard.segment_count for shard in self._training_shards], int)
        if counts.sum() < MIN_SEGMENT_COUNT:
            return self._training_shards
        return self._training_shards[: np.searchsorted(counts.cumsum() - counts, _SAMPLE_SEGMENT_COUNT)]

    @property
    def is_partial(self) -> bool:
        """Whether some examples are not compared, because the corpus is large and has no index."""
        return not self.index and len(self._scanned_shards) < len(self._training_shards)

    @functools.cached_property
    def _examples(self) -> tuple[pl.DataFrame, np.ndarray]:
        """The id and title of the examples in the scanned shards, and their normalized features."""
        tables = [pl.DataFrame(schema={"id": pl.String, "title": pl.String})]
        vectors = [np.empty((0, sum(self.normalizer.feature_dims.values())), np.float32)]
        for shard in self._scanned_shards:
            rows, features = shard.read_features()
            is_example = rows["id"].is_in(self.example_ids.implode()).to_numpy()
            rows = rows.filter(is_example)
            titles = read_columns(self.store.catalog.texts.get_location(shard.name), ["title"])
            tables.append(rows.select("id").hstack(titles[rows["place"].to_numpy() % (1 << ROW_BITS)]))
            vectors.append(self.normalizer({name: values[is_example] for name, values in features.items()}))
        return pl.concat(tables), np.concatenate(vectors)

    def find_neighbors(self, video_id: str, features: Features, count: int) -> pl.DataFrame:
        """Return id, title and similarity of the `count` examples nearest to one video, which is itself excluded."""
        query = normalize_l2(self.normalizer(features)[0])
        if self.index:
            videos, timeline = self.index.find_candidates_among(query, self.example_ids, count + 1)
            vectors = self.normalizer(timeline.means)
        else:
            videos, vectors = self._examples
        cosines = vectors @ query / np.sqrt(np.einsum("ij,ij->i", vectors, vectors)).clip(1e-20)
        videos = videos.with_columns(similarity=cosines.clip(-1, 1)).filter(pl.col("id") != video_id)
        return videos.sort("similarity", "id", descending=[True, False]).head(count)
