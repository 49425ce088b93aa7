"""Average precision (AP) of a ranking that fits in memory. `metrics` has the streamed form, for an entire corpus."""

from typing import Any

import numpy as np
import polars as pl


def compute_ranked_ap(
    hits: Any, misses: Any, positive_counts: Any = None, *, tied_hits: Any = None, tied_misses: Any = None
) -> Any:
    """Return the (...,) AP of rankings, from NumPy arrays or PyTorch tensors of floats.

    `hits` and `misses` are (..., levels): the weights of the relevant and the other items at each score, highest first.
    A level may hold one item or a bin of tied items. `tied_hits` and `tied_misses` are how much of its level ranks at
    or above a hit: by default all of it, as in scikit-learn.
    `positive_counts` includes the relevant items that were not retrieved. The AP is NaN where there are no positives.
    """
    hits_above = hits.cumsum(-1)
    misses_above = misses.cumsum(-1)
    if tied_hits is not None:
        hits_above += tied_hits - hits
    if tied_misses is not None:
        misses_above += tied_misses - misses
    precision = hits_above / (hits_above + misses_above).clip(1e-9)
    return (precision * hits).sum(-1) / (hits.sum(-1) if positive_counts is None else positive_counts)


def compute_average_precision(scores: np.ndarray, is_relevant: np.ndarray) -> np.ndarray:
    """Return the (concepts,) AP of (videos, concepts) arrays; 0 where no video is relevant, as in scikit-learn."""
    result = np.zeros(scores.shape[1])
    for concept in np.flatnonzero(is_relevant.any(axis=0)):
        _, levels, counts = np.unique(-scores[:, concept], return_inverse=True, return_counts=True)
        hits = np.bincount(levels, is_relevant[:, concept])
        result[concept] = compute_ranked_ap(hits, counts - hits)
    return result


def compute_pair_ap(pairs: pl.DataFrame, positive_count: int | None = None) -> float:
    """Return the AP of the `hit` column of `pairs`, which are in rank order."""
    hits = pairs["hit"].to_numpy().astype(np.float64)
    return float(compute_ranked_ap(hits, 1 - hits, positive_count))
