"""Selection of the videos to extract under a `budget`, from their labels and before any is decoded."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from pipeline.storage.hashing import hash_strings, hash_to_uniform

# The budget's fraction for each stratum, until it is exhausted: labeled training, unlabeled training, and test videos.
_STRATUM_FRACTIONS = {0: 0.55, 1: 0.33, 2: 0.12}


@dataclass(frozen=True)
class Budget:
    video_count: int
    match_labels: Callable[[Iterator[pl.DataFrame]], pl.DataFrame]  # from batches of id and text to id and concept
    selection: tuple[pl.Series, list[float]] | None = None  # as from `select_within_budget`, if it was made earlier


def _rank_videos(pairs: pl.DataFrame) -> pl.DataFrame:
    """Return id and rank, in round-robin order over the concepts, and within a concept over the uploaders."""
    pairs = pairs.sort("random").with_columns(rank=pl.int_range(pl.len()).over("concept", "group"))
    pairs = pairs.sort("rank", "random")
    return pairs.select("id", rank=pl.int_range(pl.len()).over("concept")).group_by("id").min()


def select_within_budget(videos: pl.DataFrame, pairs: pl.DataFrame, budget: int) -> tuple[pl.Series, list[float]]:
    """Return the selected ids, and the inverse sampling probabilities of labeled and of unlabeled training videos.

    `videos` has id, group and test. A larger budget selects a superset of a smaller one.
    """
    videos = videos.with_columns(random=hash_to_uniform(hash_strings(videos["id"].to_list()), "limit"))
    training_pairs = pairs.unique().sort("concept").join(videos.filter(~pl.col("test")), on="id")
    videos = videos.join(_rank_videos(training_pairs), on="id", how="left")
    stratum = pl.when("test").then(2).when(pl.col("rank").is_null()).then(1).otherwise(0)
    videos = videos.with_columns(stratum=stratum).sort("rank", "random")
    position = (pl.int_range(pl.len()).over("stratum") + 0.5) / pl.col("stratum").replace_strict(_STRATUM_FRACTIONS)
    selected = videos.with_columns(position=position).sort("position", "stratum").head(budget)
    total_counts, selected_counts = (np.bincount(rows["stratum"], minlength=3)[:2] for rows in (videos, selected))
    return selected["id"], (total_counts.clip(1) / selected_counts.clip(1)).tolist()
