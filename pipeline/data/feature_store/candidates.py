"""The (video, concept) pairs that score above a threshold, and their best moments."""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import polars as pl

from pipeline.data.catalog.rows import ROW_BITS, format_shard_name
from pipeline.data.feature_store.annotations import Annotations
from pipeline.data.feature_store.scoring import Scanner, ShardScorer, create_scorer
from pipeline.data.feature_store.store import FeatureShard
from pipeline.models import pooling
from pipeline.models.model import Model
from pipeline.models.timeline import Features, Timeline

PAIR_SCHEMA = {"place": pl.Int64, "concept": pl.Int32}
_SAMPLED_SHARD_COUNT = 4


def estimate_thresholds(scanner: Scanner, depth: int) -> np.ndarray:
    """Return, for each concept, a logit that about 3 * `depth` videos reach, estimated from a few shards."""
    scorer = create_scorer(scanner.model_directory)
    shards = scanner.feature_store.select_modalities(scorer.model.feature_dims).list_shards("all")
    batches = (next(scorer([shard]), None) for shard in shards[:: max(len(shards) // _SAMPLED_SHARD_COUNT, 1)])
    logits = np.concatenate([batch[1] for batch in batches if batch] or [np.zeros((0, len(scorer.model.concepts)))])
    rank = int(3 * depth * len(logits) / scanner.feature_store.catalog.count_videos()) + 2
    return np.partition(logits, -rank, axis=0)[-rank] if rank < len(logits) else np.full(logits.shape[1], -np.inf)


def _select_pairs(thresholds: np.ndarray, scorer: ShardScorer, shards: list[FeatureShard]) -> pl.DataFrame:
    frames = [pl.DataFrame(schema=PAIR_SCHEMA | {"logit": pl.Float32})]
    for videos, logits in scorer(shards):
        rows, concepts = np.nonzero(logits >= thresholds)
        pairs = {"place": videos["place"].gather(rows), "concept": concepts, "logit": logits[rows, concepts]}
        frames.append(pl.DataFrame(pairs).cast(frames[0].schema))
    return pl.concat(frames)


def find_pairs_above(scanner: Scanner, thresholds: np.ndarray) -> pl.DataFrame:
    """Return place, concept (an index into the model's) and logit, from one pass over all videos."""
    return pl.concat(scanner("all", "scoring", functools.partial(_select_pairs, thresholds.astype(np.float32))))


def find_best_moments(
    model: Model,
    video_ids: pl.Series,
    timeline: Timeline,
    video_indices: np.ndarray,
    concept_indices: np.ndarray,
    annotations: Annotations | None,
    threshold_logits: np.ndarray | float = 0.0,
) -> tuple[pl.DataFrame, Features]:
    """Return each pair's best moment, and the features of its best segment.

    The frame has the moment's start and end, the video's time range as `first` and `last`, and the video's logit.
    `annotations` affect which moment is the best, but not the logit.
    """
    concepts, columns = np.unique(concept_indices, return_inverse=True)
    video_logits = model.score_videos(timeline)[video_indices, concept_indices]
    first_rows = timeline.first_rows[video_indices]
    end_rows = first_rows + timeline.counts[video_indices]
    best_rows = first_rows
    best = pl.DataFrame({"start": timeline.times[first_rows, 0], "end": timeline.times[first_rows, 1]})
    if timeline.is_segmented:
        logits = model.score_segments(timeline) - threshold_logits
        if annotations:
            logits = annotations.apply_to_segments(video_ids, timeline, logits)
        logits = logits[:, concepts]
        moments = pooling.find_moments(timeline, logits).sort("logit").unique(["video", "column"], keep="last")
        pairs = pl.DataFrame({"video": video_indices, "column": columns})
        best = pairs.join(moments, on=["video", "column"], how="left", maintain_order="left").select("start", "end")
        ranges = zip(first_rows, end_rows, columns, strict=True)
        best_rows = np.array([first + logits[first:end, column].argmax() for first, end, column in ranges])
    best = best.with_columns(first=timeline.times[first_rows, 0], last=timeline.times[end_rows - 1, 1])
    best = best.select(pooling.round_seconds(pl.all()), logit=video_logits.astype(np.float32))
    return best, {name: vectors[best_rows] for name, vectors in timeline.features.items()}


def _attach_shard_moments(
    pairs: pl.DataFrame,
    describe_features: Callable[[Features], pl.DataFrame] | None,
    annotations: Annotations | None,
    threshold_logits: np.ndarray | float,
    scorer: ShardScorer,
    shards: list[FeatureShard],
) -> list[pl.DataFrame]:
    frames = []
    shard_names = set(map(format_shard_name, np.unique(pairs["place"].to_numpy() >> ROW_BITS)))
    for rows, timeline in scorer.read_batches([shard for shard in shards if shard.name in shard_names]):
        batch = pairs.join(rows.select("place").with_row_index("video"), on="place")
        if len(batch):
            videos, video_indices = np.unique(batch["video"].to_numpy(), return_inverse=True)
            concepts = batch["concept"].to_numpy()
            video_ids = rows["id"].gather(videos)
            moments, features = find_best_moments(
                scorer.model, video_ids, timeline[videos], video_indices, concepts, annotations, threshold_logits
            )
            frame = batch.drop("video").hstack(moments)
            frames.append(frame.hstack(describe_features(features)) if describe_features else frame)
    return frames


def attach_moments(
    scanner: Scanner,
    pairs: pl.DataFrame,
    describe_features: Callable[[Features], pl.DataFrame] | None = None,
    annotations: Annotations | None = None,
    threshold_logits: np.ndarray | float = 0.0,
) -> Iterator[pl.DataFrame]:
    """Yield the pairs whose video has features, with the columns of `find_best_moments` and `describe_features`."""
    function = functools.partial(_attach_shard_moments, pairs, describe_features, annotations, threshold_logits)
    for frames in scanner("all", "moments", function):
        yield from frames
