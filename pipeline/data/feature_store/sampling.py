"""Bounded samples of the feature store, for the learners that need all their data in one process's memory."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from pipeline.data.catalog.rows import gather_rows
from pipeline.data.feature_store.store import FeatureStore
from pipeline.storage.hashing import hash_to_uniform


def sample_videos(videos: pl.DataFrame, size: int, examples: pl.DataFrame | None = None) -> pl.DataFrame:
    """Return at most `size` videos by row id. Up to half are reserved for `examples`, round-robin by concept."""
    if len(videos) <= size:
        return videos
    videos = videos.with_columns(order=hash_to_uniform(videos["id_hash"].to_numpy(), "sample"))
    if examples is not None:
        ranks = examples.join(videos, on="place").select("place", rank=pl.col("order").rank("ordinal").over("concept"))
        reserved = ranks.group_by("place").min().sort("rank", "place").head(size // 2)["place"]
        videos = videos.with_columns(pl.col("order") - pl.col("place").is_in(reserved.implode()).cast(pl.Float64))
    return videos.sort("order").head(size).drop("order").sort("place")


@dataclass(frozen=True)
class VideoSubset:
    """Videos and their examples, without features, so that it is cheap to send to a worker."""

    videos: pl.DataFrame  # place, id_hash and group
    examples: pl.DataFrame  # row (an index into `videos`), concept and weight
    locations: dict[str, dict[str, str]]  # by modality and shard

    @classmethod
    def from_store(cls, store: FeatureStore, videos: pl.DataFrame, examples: pl.DataFrame | None = None) -> VideoSubset:
        """`examples` has place, concept and weight. Those of other videos are dropped."""
        if examples is None:
            examples = pl.DataFrame(schema={"place": pl.Int64, "concept": pl.Int32, "weight": pl.Float32})
        examples = examples.join(videos.select("place").with_row_index("row"), on="place")
        locations = {name: modality.artifact.get_locations() for name, modality in store.features.items()}
        return cls(videos, examples.select("row", "concept", "weight"), locations)

    def read_features(self) -> dict[str, np.ndarray]:
        row_ids = self.videos["place"]
        return {name: gather_rows(shards, row_ids, [name])[name].to_numpy() for name, shards in self.locations.items()}

    def build_weight_matrix(self, concepts: np.ndarray, fill_value: float = 0.0) -> np.ndarray:
        """Return the examples' weights as (videos, concepts), with `fill_value` elsewhere. `concepts` is ascending."""
        matrix = np.full((len(self.videos), len(concepts)), fill_value, np.float32)
        examples = self.examples.filter(pl.col("concept").is_in(concepts.tolist()))
        columns = concepts.searchsorted(examples["concept"].to_numpy())
        matrix[examples["row"].to_numpy(), columns] = examples["weight"].to_numpy()
        return matrix
