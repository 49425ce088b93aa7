"""A confidence interval for the precision of a finite set of videos, of which some are known and some were drawn.

The unknown is the number of right videos in the set. Each draw is uniform over the videos that were unknown at its
time, so it is right with the probability (right videos that were unknown) / (videos that were unknown). The product
over the draws is the likelihood. It is the hypergeometric one if all known videos preceded the first draw.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# The asymptotic cutoff for 95% is 0.147, at which a few draws can cover as little as 85% of the time.
_MIN_LIKELIHOOD_RATIO = 0.1
_GRID_SIZE = 401  # candidates for the number of right videos


class Observation(NamedTuple):
    is_random: bool  # False for a video that was annotated for another reason
    is_right: bool | None  # None for a random video that was skipped


@dataclass(frozen=True)
class PrecisionInterval:
    low: float
    high: float
    estimate: float  # the most likely precision if every skipped video is wrong


def _list_plausible_counts(video_count: int, is_random: np.ndarray, is_right: np.ndarray) -> tuple[int, int, int]:
    """Return the lowest plausible, the most likely and the highest plausible number of right videos."""
    unknown_count = video_count - len(is_right)
    totals = is_right.sum() + np.linspace(0, unknown_count, min(unknown_count + 1, _GRID_SIZE)).round()
    right_before = (is_right.cumsum() - is_right)[is_random]  # (draws,)
    probabilities = (totals[:, None] - right_before) / (video_count - np.flatnonzero(is_random))  # (totals, draws)
    log_likelihoods = np.log(np.where(is_right[is_random], probabilities, 1 - probabilities)).sum(axis=1)
    plausible = totals[log_likelihoods >= log_likelihoods.max() + np.log(_MIN_LIKELIHOOD_RATIO)]
    return int(plausible[0]), int(totals[log_likelihoods.argmax()]), int(plausible[-1])


def compute_precision_interval(video_count: int, observations: Sequence[Observation]) -> PrecisionInterval:
    """Return the 95% interval for `video_count` videos. `observations` are of distinct videos, in chronological order.

    A skipped video counts as wrong for the lower bound and as right for the upper one, so the interval holds whatever
    made the reviewer skip it.
    """
    is_random = np.array([observation.is_random for observation in observations], bool)
    is_right = np.array([observation.is_right is True for observation in observations], bool)
    is_skipped = np.array([observation.is_right is None for observation in observations], bool)
    low, estimate, high = _list_plausible_counts(video_count, is_random, is_right)
    if is_skipped.any():
        high = _list_plausible_counts(video_count, is_random, is_right | is_skipped)[-1]
    return PrecisionInterval(low / video_count, high / video_count, estimate / video_count)
