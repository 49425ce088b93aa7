"""Multiple-instance learning: pooling of segment scores, and the assignment of a video's label to its segments."""

from dataclasses import dataclass

import numpy as np
import polars as pl
import torch

_CUE_LOGIT = 4.0  # what a chapter or subtitle that names the concept adds to its segments
_ANNOTATION_LOGIT = 30.0


@dataclass(frozen=True)
class Bags:
    """The assignment of the entries of a tensor's last dimension to bags."""

    index: torch.Tensor  # (entries,) each entry's bag
    log_fraction: torch.Tensor  # (entries,) of its bag's duration
    count: int

    def _reduce_bags(self, values: torch.Tensor, reduction: str) -> torch.Tensor:
        result = values.new_zeros(*values.shape[:-1], self.count)
        return result.scatter_reduce_(-1, self.index.expand_as(values), values, reduction, include_self=False)

    def _compute_logsumexp(self, logits: torch.Tensor) -> torch.Tensor:
        maximum = self._reduce_bags(logits, "amax")
        return maximum + self._reduce_bags((logits - maximum[..., self.index]).exp_(), "sum").log_()

    def pool_logits(self, logits: torch.Tensor) -> torch.Tensor:
        """Return each bag's log-odds, as `Pooling.best` does for a saved model."""
        return (self._reduce_bags(logits, "amax") + self._compute_logsumexp(logits + self.log_fraction)) / 2

    def compute_responsibilities(self, logits: torch.Tensor) -> torch.Tensor:
        """Return the softmax within each bag, weighted by duration."""
        logits = logits + self.log_fraction
        return (logits - self._compute_logsumexp(logits)[..., self.index]).exp_()


def compute_span_logits(spans: pl.DataFrame, row_id: np.ndarray, concept: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return the log-odds that `spans` add to each (video, concept, segment) entry that they cover."""
    entries = pl.DataFrame({"place": row_id, "concept": concept, "low": times[:, 0], "high": times[:, 1]})
    overlap = pl.min_horizontal("high", "end") - pl.max_horizontal("low", "start")
    shorter = pl.min_horizontal(pl.col("high") - pl.col("low"), pl.col("end") - pl.col("start"))
    covered = entries.with_row_index("entry").join(spans, on=["place", "concept"]).filter(overlap >= shorter / 2)
    logit = pl.when(pl.col("mark") == 0).then(_CUE_LOGIT).otherwise(_ANNOTATION_LOGIT * pl.col("mark"))
    covered = covered.select("entry", logit=logit).unique()
    return np.bincount(covered["entry"], covered["logit"], len(row_id)).astype(np.float32)
