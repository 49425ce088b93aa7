"""Ridge heads from statistics that one pass accumulates, each fitted without the fold that it scores."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from pipeline.training.linalg import matmul_transposed, solve_ridge
from pipeline.training.loader import FOLD_COUNT, Batch, DataLoader

ALL_FOLDS = -1  # the index of the head that is fitted on every fold
LOGIT_SCALE = 2.0  # nominal log-odds per standard deviation of a score, for pooling segments before calibration
_ENTRY_BATCH_SIZE = 256  # small enough to stay in the CPU's cache
_EASY_FRACTION = 0.3


@dataclass(frozen=True)
class FoldHeads:
    """Linear classifiers: one without each fold, then one on all folds."""

    columns: slice
    weight: torch.Tensor  # (FOLD_COUNT + 1, concepts, feature_dim)
    bias: torch.Tensor  # (FOLD_COUNT + 1, concepts)
    name_weight: torch.Tensor | None = None  # of a vote: the zero-shot voters' part of `weight[ALL_FOLDS]`

    def score_segments(self, fold: int, x: torch.Tensor, concepts: torch.Tensor | slice = slice(None)) -> torch.Tensor:
        """Return (concepts, segments) scores."""
        scores = matmul_transposed(self.weight[fold][concepts], x[:, self.columns])
        return scores.add_(self.bias[fold][concepts, None])

    def score_entries(self, fold: int, batch: Batch) -> torch.Tensor:
        """Return the (entries,) scores of the batch's labeled pairs."""
        x = batch.x[:, self.columns]
        weight = self.weight[fold]
        chunks = zip(
            batch.entry_row.split(_ENTRY_BATCH_SIZE), batch.entry_concept.split(_ENTRY_BATCH_SIZE), strict=True
        )
        scores = torch.cat([(x[row] * weight[concept]).sum(1) for row, concept in chunks])
        return scores + self.bias[fold][batch.entry_concept]

    def rescale_scores(self, slope: torch.Tensor, offset: torch.Tensor) -> FoldHeads:
        """Return the heads whose scores are `slope * score + offset`, per concept."""
        name_weight = None if self.name_weight is None else self.name_weight * slope[:, None]
        return FoldHeads(self.columns, self.weight * slope[:, None], self.bias * slope + offset, name_weight)


def accumulate_gram(loader: DataLoader) -> torch.Tensor:
    """Return the weighted X'X of each fold, in one pass. X ends in a column of ones."""
    size = loader.feature_dim + 1
    gram = torch.zeros(FOLD_COUNT, size, size, device=loader.context.device)
    for fold, batch in loader.iterate_folds():
        transposed = torch.nn.functional.pad(batch.x, (0, 1), value=1.0).T.contiguous()
        weights = batch.expand_videos(loader.compute_video_weights(batch.block))
        gram[fold] += matmul_transposed(transposed, transposed * weights)
    return loader.context.all_reduce_sum(gram)


def spread_targets(batch: Batch, targets: torch.Tensor, entry_logits: torch.Tensor | None) -> torch.Tensor:
    """Return (entries,) targets: each pair's, divided among its video's segments by their log-odds."""
    if not batch.pair_bags or batch.span_logits is None:
        return targets
    logits = batch.span_logits if entry_logits is None else batch.span_logits + entry_logits
    return targets[batch.pair_bags.index] * batch.pair_bags.compute_responsibilities(logits)


def accumulate_cross(loader: DataLoader, targets: np.ndarray, attention: FoldHeads | None = None) -> torch.Tensor:
    """Return Y'X of each fold from a target per pair, in one pass. `attention` locates the concepts in segments."""
    context = loader.context
    concept_count = loader.data.concept_count
    cross = torch.zeros(FOLD_COUNT, concept_count, loader.feature_dim + 1, device=context.device)
    for fold, batch in loader.iterate_folds(labeled_only=True):
        logits = LOGIT_SCALE * attention.score_entries(fold, batch) if attention and batch.pair_bags else None
        values = spread_targets(batch, context.to_device(targets[batch.pair_index]), logits)
        indices = torch.stack([batch.entry_concept, batch.entry_row])
        y = torch.sparse_coo_tensor(indices, values, (concept_count, len(batch.x)), check_invariants=False)
        cross[fold].addmm_(y, torch.nn.functional.pad(batch.x, (0, 1), value=1.0))
    return context.all_reduce_sum(cross)


def compute_mean_covariance(gram: torch.Tensor, columns: slice) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the mean and the covariance of `columns`, from one X'X."""
    count = gram[-1, -1].clamp(min=1e-6)
    mean = gram[-1, columns] / count
    return mean, gram[columns, columns] / count - torch.outer(mean, mean)


def compute_deviations(weight: torch.Tensor, covariance: torch.Tensor) -> torch.Tensor:
    """Return the (concepts,) standard deviations of the scores that `weight` gives."""
    return (matmul_transposed(weight, covariance) * weight).sum(1).clamp(min=1e-24).sqrt()


def standardize_heads(gram: torch.Tensor, columns: slice, weight: torch.Tensor) -> FoldHeads:
    """Scale `weight` in place so that its scores have variance 1, and return heads whose scores have mean 0."""
    mean, covariance = compute_mean_covariance(gram.sum(0), columns)
    for fold_weight in weight:
        fold_weight /= compute_deviations(fold_weight, covariance)[:, None]
    return FoldHeads(columns, weight, -weight @ mean)


def solve_heads(gram: torch.Tensor, cross: torch.Tensor, columns: slice, penalty: float) -> FoldHeads:
    """Return the standardized ridge heads on `columns`, from X'X and Y'X per fold. A single fold gives one head."""
    held_out_count = len(gram) if len(gram) > 1 else 0

    def sum_training_folds(per_fold: torch.Tensor) -> Iterator[torch.Tensor]:
        total = per_fold.sum(0)
        yield from (total - held_out for held_out in per_fold[:held_out_count])
        yield total

    weight = cross.new_empty(held_out_count + 1, cross.shape[1], columns.stop - columns.start)
    rounding_error = 1e-4 * cross[:, :, -1].sum(0).abs()[:, None]
    for fold, (xx, xy) in enumerate(zip(sum_training_folds(gram), sum_training_folds(cross), strict=True)):
        mean, covariance = compute_mean_covariance(xx, columns)
        centered = xy[:, columns] - xy[:, -1:] * mean
        centered *= xy[:, -1:].abs() > rounding_error  # zero for a concept whose labels are all held out
        weight[fold] = solve_ridge(covariance * xx[-1, -1], centered, penalty)
    return standardize_heads(gram, columns, weight)


def score_pairs(loader: DataLoader, heads: list[FoldHeads]) -> np.ndarray:
    """Return (heads, pairs) held-out scores in one pass; NaN where a head abstains.

    A head abstains if the video lacks its modality, or if it had no label of the concept to learn from.
    """
    scores = np.zeros((len(heads), len(loader.data.pairs)), np.float32)
    is_trained = [head.weight.ne(0).any(dim=2) for head in heads]
    for fold, batch in loader.iterate_folds(labeled_only=True):
        for head_scores, head, trained in zip(scores, heads, is_trained, strict=True):
            votes = batch.x[:, head.columns].ne(0).any(dim=1)[batch.entry_row] & trained[fold][batch.entry_concept]
            logits = (LOGIT_SCALE * head.score_entries(fold, batch)).masked_fill_(~votes, torch.nan)
            head_scores[batch.pair_index] = batch.pool_pairs(logits).cpu().numpy() / LOGIT_SCALE
    return loader.context.all_reduce_array(scores)


def accumulate_easy_cross(loader: DataLoader) -> torch.Tensor:
    """Return Y'X of the most confident labels, whose head scores easiness (section 5.1 of the paper)."""
    pairs = loader.data.pairs
    is_easy = pairs.compute_rank_fractions(pairs.confidence, loader.data.seed) < _EASY_FRACTION
    return accumulate_cross(loader, is_easy.astype(np.float32))


def score_easiness(loader: DataLoader, gram: torch.Tensor, columns: slice, penalty: float) -> np.ndarray:
    """Return each pair's held-out score under the head of the most confident labels."""
    heads = solve_heads(gram, accumulate_easy_cross(loader), columns, penalty)
    return np.nan_to_num(score_pairs(loader, [heads])[0])
