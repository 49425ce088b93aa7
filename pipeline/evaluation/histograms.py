"""Per-concept histograms of log-odds, which stand in for a videos x concepts array of scores."""

import numpy as np

from pipeline.models.model import compute_probabilities

_MAX_ABS_LOGIT = 14.0  # the outermost bins also hold the log-odds beyond this
_BIN_WIDTH = 0.25
_COLUMN_BLOCK_SIZE = 64  # so that a block and its histograms fit in the CPU cache
BIN_EDGES = np.arange(-_MAX_ABS_LOGIT, _MAX_ABS_LOGIT + _BIN_WIDTH, _BIN_WIDTH)
BIN_LOGITS = BIN_EDGES[:-1] + _BIN_WIDTH / 2
BIN_SCORES = compute_probabilities(BIN_LOGITS)
BIN_COUNT = len(BIN_LOGITS)


def count_logits(logits: np.ndarray, columns: np.ndarray, concept_count: int) -> np.ndarray:
    """Return (concepts, bins) counts of `logits`. `columns` has their concepts, and broadcasts against them."""
    bins = ((logits + _MAX_ABS_LOGIT) / _BIN_WIDTH).clip(0, BIN_COUNT - 1).astype(np.intp)
    bins += columns * BIN_COUNT
    return np.bincount(bins.ravel(), minlength=concept_count * BIN_COUNT).reshape(concept_count, BIN_COUNT)


def count_columns(logits: np.ndarray) -> np.ndarray:
    """Return the (concepts, bins) counts of (videos, concepts) `logits`."""
    blocks = np.split(logits, range(_COLUMN_BLOCK_SIZE, logits.shape[1], _COLUMN_BLOCK_SIZE), axis=1)
    return np.concatenate([count_logits(block, np.arange(block.shape[1]), block.shape[1]) for block in blocks])


def sum_above(values: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Return the (concepts, logits) sums of the (concepts, bins) `values` above each logit, linear within a bin."""
    positions = ((logits + _MAX_ABS_LOGIT) / _BIN_WIDTH).clip(0, BIN_COUNT)
    bins = positions.astype(np.intp).clip(max=BIN_COUNT - 1)
    return values[:, ::-1].cumsum(axis=1)[:, ::-1][:, bins] - (positions - bins) * values[:, bins]
