"""Metrics of the labeling and the selection of training examples (the paper's Figure 3 and Table 2)."""

import polars as pl

from pipeline.evaluation.average_precision import compute_pair_ap
from pipeline.evaluation.measurement import MIN_LABEL_COUNT

_EASINESS_BANDS = {"easy": (0.0, 0.3), "normal": (0.3, 0.7), "hard": (0.7, 1.0)}  # quantiles within a concept


def compute_precision_recall(
    hit_count: float, selected_count: float, true_count: float, prefix: str
) -> dict[str, float]:
    return {f"{prefix}precision": hit_count / max(selected_count, 1), f"{prefix}recall": hit_count / max(true_count, 1)}


def _compute_mean_ap(examples: pl.DataFrame) -> float:
    """Return the mean AP of the examples, ranked by score, over the concepts that have a hit."""
    by_concept = examples.sort("score", descending=True).select("concept", "hit").partition_by("concept")
    concept_aps = [compute_pair_ap(pairs) for pairs in by_concept if pairs["hit"].any()]
    return sum(concept_aps) / max(len(concept_aps), 1)


def _measure_subset(examples: pl.DataFrame, is_selected: pl.Expr, true_count: float, prefix: str) -> dict[str, float]:
    counts = examples.select(hits=(is_selected & pl.col("hit")).sum(), selected=is_selected.sum())
    return compute_precision_recall(counts["hits"].item(), counts["selected"].item(), true_count, prefix)


def compute_selection_metrics(examples: pl.DataFrame, true_count: int) -> dict[str, float]:
    """`examples` has concept, score, easiness, kept and hit. `true_count` includes the pairs that were not matched."""
    metrics = _measure_subset(examples, pl.col("kept"), true_count, "selection_")
    metrics["selection_map"] = _compute_mean_ap(examples)
    quantile = (pl.col("easiness").rank("ordinal", descending=True).over("concept") - 0.5) / pl.len().over("concept")
    for name, (low, high) in _EASINESS_BANDS.items():
        band = examples.filter(quantile.is_between(low, high, closed="left"))
        if len(band) >= MIN_LABEL_COUNT:
            metrics |= _measure_subset(band, pl.col("kept"), int(band["hit"].sum()), f"{name}_")
            metrics[f"{name}_map"] = _compute_mean_ap(band)
    return metrics


def compute_selection_curve(examples: pl.DataFrame, true_count: int, stage_count: int) -> list[dict[str, float]]:
    """Return the precision and recall of the selected examples at each stage of training."""
    return [
        {"stage": stage} | _measure_subset(examples, (pl.col("history") & (1 << stage)) > 0, true_count, "")
        for stage in range(stage_count)
    ]
