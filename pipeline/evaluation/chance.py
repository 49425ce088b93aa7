"""Chance levels: the expected value of each ranking metric when the scores are random."""

import numpy as np

from pipeline.evaluation.metrics import TOP_K


def _compute_harmonic_number(count: float) -> float:
    """Return the sum of 1/i for i from 1 to `count`, by its asymptotic series. The error is below 1e-4 from 2 on."""
    if count <= 1:
        return count
    return float(np.log(count) + np.euler_gamma + 1 / (2 * count) - 1 / (12 * count**2) + 1 / (120 * count**4))


def compute_chance_ap(positive_counts: np.ndarray, item_count: int, depth: float | None = None) -> np.ndarray:
    """Return the expected AP of a random ranking of `item_count` items, of which the first `depth` are retrieved.

    A positive at rank r has an expected precision of (1 + (r - 1) * p) / r, where p is the fraction of the other items
    that are positive. With few positives the result is therefore well above the prevalence.
    """
    depth = item_count if depth is None else depth
    other_prevalence = (positive_counts - 1) / max(item_count - 1, 1)
    harmonic_number = _compute_harmonic_number(depth)
    return (harmonic_number + other_prevalence * (depth - harmonic_number)) / item_count


def compute_ranking_chance(positive_counts: np.ndarray, video_count: int, concept_count: int) -> dict[str, float]:
    """Return the chance level by metric name. `positive_counts` omits the concepts without positives."""
    pair_count = video_count * concept_count
    prevalence = positive_counts.mean() / video_count
    pair_prevalence = min(positive_counts.sum() / pair_count, 1)
    top_count = video_count * min(TOP_K, concept_count)
    levels = {
        "map": compute_chance_ap(positive_counts, video_count).mean(),
        "precision_at_10": prevalence,
        "precision_at_100": prevalence,
        "gap": compute_chance_ap(np.array(pair_prevalence * pair_count), pair_count, top_count),
        "map_top_20": compute_chance_ap(positive_counts, video_count, top_count / concept_count).mean(),
        "hit_at_1": pair_prevalence,
        "perr": pair_prevalence,
    }
    return {name: float(value) for name, value in levels.items()}
