"""A paired test of whether one model ranks the same videos clearly worse than another."""

from dataclasses import dataclass

import numpy as np

from pipeline.evaluation.average_precision import compute_ranked_ap
from pipeline.evaluation.chance import compute_chance_ap

MAX_P_VALUE = 0.01  # one-sided
MIN_RELATIVE_DROP = 0.05  # of the current model's mAP
MIN_ABSOLUTE_DROP = 0.01
_MAX_COLLAPSED_FRACTION = 1 / 3  # of the current model's margin over chance
_BLOCK_COUNT = 20  # of the jackknife


@dataclass(frozen=True)
class Comparison:
    current_map: float
    new_map: float
    chance_map: float  # of random scores against the new model's targets
    p_value: float  # of the null hypothesis that the new model is at least as good
    video_count: int
    concept_count: int

    @property
    def has_large_drop(self) -> bool:
        return self.current_map - self.new_map >= max(MIN_ABSOLUTE_DROP, MIN_RELATIVE_DROP * self.current_map)

    @property
    def is_clearly_worse(self) -> bool:
        return self.has_large_drop and self.p_value <= MAX_P_VALUE

    @property
    def has_collapsed(self) -> bool:
        """Whether the new model is clearly worse, and close to chance."""
        current_margin = self.current_map - self.chance_map
        return self.is_clearly_worse and self.new_map - self.chance_map <= _MAX_COLLAPSED_FRACTION * current_margin

    @property
    def is_clearly_better(self) -> bool:
        return self.p_value >= 1 - MAX_P_VALUE


def _compute_jackknife_ap(scores: np.ndarray, is_positive: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """Return the AP without each block in turn, and last that of all items. It is NaN where no positive remains."""
    # Negatives matter only through the positives that they outrank, so each level ends at a positive's score.
    thresholds = np.unique(-scores[is_positive])
    cells = blocks * (len(thresholds) + 1) + thresholds.searchsorted(-scores)
    shape = (_BLOCK_COUNT + 1, len(thresholds) + 1)  # the last block is empty
    hits, misses = (
        np.bincount(cells[mask], minlength=shape[0] * shape[1]).reshape(shape).astype(float)
        for mask in (is_positive, ~is_positive)
    )
    with np.errstate(invalid="ignore"):
        return compute_ranked_ap(hits.sum(0) - hits, misses.sum(0) - misses)


def _compute_p_value(differences: np.ndarray) -> float:
    """Return the one-sided p-value of the last of `differences`, of which the others are the jackknife's replicates."""
    from scipy.special import stdtr

    replicates = differences[:-1]
    standard_error = np.sqrt((len(replicates) - 1) * replicates.var())
    return float(stdtr(len(replicates) - 1, differences[-1] / max(standard_error, 1e-9)))


def compare_rankings(
    current_scores: np.ndarray,
    new_scores: np.ndarray,
    targets: np.ndarray,
    groups: np.ndarray,
    max_current_ap: np.ndarray | None = None,
    new_targets: np.ndarray | None = None,
) -> Comparison | None:
    """Return both models' mAP with a delete-a-block jackknife test, or None if no concept can be measured.

    The scores and `targets` are (videos, concepts). A target is 1, 0, or NaN for a pair that is left out. Videos with
    the same value in `groups` are deleted together, unless there are fewer groups than blocks. `max_current_ap` caps
    the current model's AP of each concept, for targets that it was trained on. With `new_targets`, the new model is
    measured against those instead.
    """
    group_indices = np.unique(groups, return_inverse=True)[1]
    if group_indices.max(initial=0) + 1 < _BLOCK_COUNT:
        group_indices = np.arange(len(groups))
    blocks = group_indices % _BLOCK_COUNT
    ap_pairs = []
    chance_levels = []
    new_targets = targets if new_targets is None else new_targets
    for column in range(targets.shape[1]):
        is_judged = ~np.isnan(targets[:, column])
        judged_blocks = blocks[is_judged]
        masks = (targets[is_judged, column] == 1, new_targets[is_judged, column] == 1)
        if any(len(np.unique(judged_blocks[mask])) < 2 or mask.all() for mask in masks):
            continue  # its variance cannot be estimated
        current_ap = _compute_jackknife_ap(current_scores[is_judged, column], masks[0], judged_blocks)
        new_ap = _compute_jackknife_ap(new_scores[is_judged, column], masks[1], judged_blocks)
        chance_levels.append(compute_chance_ap(masks[1].sum(), len(judged_blocks)))
        if max_current_ap is not None:
            current_ap -= max(current_ap[-1] - max_current_ap[column], 0)
        ap_pairs.append((current_ap, new_ap))
    if not ap_pairs:
        return None
    current_map, new_map = np.mean(ap_pairs, axis=0)
    p_value = _compute_p_value((new_map - current_map)[[*np.unique(blocks), -1]])
    chance_map = float(np.mean(chance_levels))
    return Comparison(float(current_map[-1]), float(new_map[-1]), chance_map, p_value, len(targets), len(ap_pairs))
