"""The published methods, as selection rules over the one loop in `self_paced`. See docs/training.md."""

from dataclasses import dataclass
from typing import Literal

STAGE_COUNT = 7  # p goes from 0.3 to 0.6 in steps of 0.05


@dataclass(frozen=True)
class SelectionRule:
    # When positives are weighted: at every step, between stages with the model fixed, or never.
    pacing: Literal["online", "alternating", "none"]
    # Their weights until then: the matcher's confidence, 1 for the most confident and 0 for the rest, or 1 for all.
    start: Literal["confidence", "seeds", "equal"] = "confidence"
    co_training: bool = False  # a head per modality votes, not only the concatenated one
    binary: bool = False  # weights are 0 or 1 regardless of `train.weights`
    keep_end: float | None = None  # overrides `train.keep_end`
    is_permanent: bool = False  # an example stays once it is selected
    hard_negatives: bool = False  # only a tenth of the negatives and those that the model scores highly


SELECTION_RULES = {
    "mmco": SelectionRule("online", co_training=True),
    "online-well": SelectionRule("online"),
    "well": SelectionRule("alternating"),
    "batch": SelectionRule("none", "equal"),
    "spl": SelectionRule("alternating", "equal", binary=True, keep_end=1.0),
    "hnm": SelectionRule("none", "equal", hard_negatives=True),
    "baby": SelectionRule("alternating", "seeds", binary=True, is_permanent=True),
}
