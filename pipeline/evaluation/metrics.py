"""Ranking metrics from a stream of scores, without holding anything of size videos x concepts.

The first pass over the scores keeps those of the judged pairs, and each video's top concepts. The second counts, for
each judged pair, the unjudged videos that score at least as high, which gives its exact rank.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from pipeline.evaluation.average_precision import compute_pair_ap
from pipeline.models.model import select_top_concepts
from pipeline.readers.annotations.pairs import IRRELEVANT, RELEVANT

TOP_K = 20  # concepts per video in YouTube-8M's metrics
_EPSILON = 1e-5


@dataclass(frozen=True)
class FirstPassResult:
    """The result of the first pass for a batch of videos."""

    pair_scores: np.ndarray  # (pairs,)
    top_pairs: pl.DataFrame  # concept, score and hit of each video's top concepts
    top_1_hit_count: float
    perr_sum: float  # precision at equal recall rate, summed over the videos


def run_first_pass(
    scores: np.ndarray,
    rows: np.ndarray,
    concepts: np.ndarray,
    is_relevant: np.ndarray,
    positive_counts: np.ndarray,
    k: int = TOP_K,
) -> FirstPassResult:
    """Summarize (videos, concepts) `scores`. `positive_counts` is (videos,), and the other arrays are (pairs,)."""
    video_count, concept_count = scores.shape
    top_concepts, top_scores = select_top_concepts(scores, max(k, int(positive_counts.max(initial=0))))
    relevant_cells = (rows * concept_count + concepts)[is_relevant]
    is_hit = np.isin(np.arange(video_count)[:, None] * concept_count + top_concepts, relevant_cells)
    is_counted = np.arange(is_hit.shape[1]) < positive_counts[:, None]
    perr_sum = ((is_hit & is_counted).sum(1) / positive_counts.clip(1)).sum()
    columns = {"concept": top_concepts.astype(np.int32), "score": top_scores, "hit": is_hit}
    top_pairs = pl.DataFrame({name: values[:, :k].ravel() for name, values in columns.items()})
    return FirstPassResult(scores[rows, concepts], top_pairs, int(is_hit[:, 0].sum()), perr_sum)


def count_unjudged_above(
    scores: np.ndarray, rows: np.ndarray, concepts: np.ndarray, judged_scores: np.ndarray, starts: np.ndarray
) -> np.ndarray:
    """Return, for every judged pair of the corpus, how many unjudged videos of this batch score at least as high.

    `scores` is (concepts, videos), and is overwritten. `rows` and `concepts` locate the batch's judged pairs.
    `judged_scores[starts[c]:starts[c + 1]]` belong to concept c.
    """
    scores[concepts, rows] = -np.inf
    counts = np.zeros(len(judged_scores), np.int32)
    for concept_scores, start, end in zip(scores, starts[:-1].tolist(), starts[1:].tolist(), strict=True):
        if start < end:
            concept_scores.sort()
            counts[start:end] = len(concept_scores) - concept_scores.searchsorted(judged_scores[start:end])
    return counts


def count_judged_above(pairs: pl.DataFrame) -> pl.DataFrame:
    """Add `relevant`, `irrelevant` and `pooled`: how many such pairs of the concept score at least as high."""
    value = pl.col("value")
    masks = {"relevant": value == RELEVANT, "irrelevant": value == IRRELEVANT, "pooled": value.is_not_null()}
    return (
        pairs.sort("concept", "score", descending=[False, True])
        .with_columns(mask.cum_sum().over("concept").alias(name) for name, mask in masks.items())
        .with_columns(pl.col(*masks).max().over("concept", "score").cast(pl.Float64))
    )


def list_hits(pairs: pl.DataFrame) -> pl.DataFrame:
    """Return the true pairs as `curves.build_measured_curves` takes them, from those of `compute_concept_metrics`."""
    hits = count_judged_above(pairs).filter(pl.col("value") == RELEVANT)
    example_count = pl.col("pooled") + pl.col("others")
    return hits.select(column="concept", logit="score", hit_count="relevant", example_count=example_count)


def compute_concept_metrics(pairs: pl.DataFrame) -> pl.DataFrame:
    """Return concept, positives, ap, inferred_ap, in_top_10 and in_top_100.

    `pairs` has concept, score, value (the judgment) and others (from `count_unjudged_above`).
    Tied videos all have the lowest rank among them, as in scikit-learn.
    """
    pairs = count_judged_above(pairs)
    rank = pl.col("pooled") + pl.col("others")
    relevant_above = pl.col("relevant") - 1
    judged_precision = (relevant_above + _EPSILON) / (relevant_above + pl.col("irrelevant") + 2 * _EPSILON)
    is_retrieved = pl.col("score") > -np.inf
    return (
        pairs.filter(pl.col("value") == RELEVANT)
        .group_by("concept", maintain_order=True)
        .agg(
            positives=pl.len(),
            ap=(is_retrieved * pl.col("relevant") / rank).mean(),
            inferred_ap=(is_retrieved * (1 + (pl.col("pooled") - 1) * judged_precision) / rank).mean(),
            **{f"in_top_{k}": (is_retrieved & (rank <= k)).sum() for k in (10, 100)},
        )
    )


def compute_youtube8m_metrics(top_pairs: pl.DataFrame, positive_counts: pl.DataFrame) -> dict[str, float]:
    """Return GAP and top-k mAP. Both rank only each video's top concepts, but divide by all positives."""
    top_pairs = top_pairs.sort("score", descending=True)
    by_concept = top_pairs.select("concept", "hit").partition_by("concept", as_dict=True)
    concept_aps = [
        compute_pair_ap(by_concept.get((concept,), top_pairs.clear()), count)
        for concept, count in positive_counts.select("concept", "positives").iter_rows()
    ]
    gap = compute_pair_ap(top_pairs, int(positive_counts["positives"].sum()))
    return {"gap": gap, "map_top_20": float(np.mean(concept_aps))}
