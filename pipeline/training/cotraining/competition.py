"""Which concepts exclude each other, and the log-odds of concepts that compete."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse
import torch

from pipeline.models.linear import MAX_COMPETITOR_LOGIT
from pipeline.training import ridge
from pipeline.training.cotraining.zero_shot import compute_name_similarities
from pipeline.training.data import TrainingData
from pipeline.training.linalg import matmul_transposed
from pipeline.training.loader import Batch

_MAX_INFERRED_COMPETITORS = 256  # the most frequent concepts; rarer ones explain few videos away
_MAX_COMPETITORS = 2048  # with those that a `group` adds
_SYNONYM_CORRELATION = 0.9  # of two concepts' scores
_SYNONYM_SIMILARITY = 0.92  # of two names; siblings such as forehand and backhand reach 0.89
_OVERLAP_PSEUDO_COUNT = 2  # so that a few common videos are not evidence
_PROTOTYPE_COUNT = 20  # a concept's best videos, on which a broad category is tested
_CATEGORY_OVERLAP = 0.3
_MIN_CO_MATCHES = 3  # observed or expected, for titles to be evidence about a pair of concepts


@dataclass(frozen=True)
class Competition:
    competitors: torch.Tensor  # (competitors,) concepts
    excludes: torch.Tensor  # (concepts, competitors) 1 where the two cannot be in one segment, else 0
    background_logit: float

    def _compute_odds(self, competitor_logits: torch.Tensor) -> torch.Tensor:
        return competitor_logits.clamp(-MAX_COMPETITOR_LOGIT, MAX_COMPETITOR_LOGIT).exp()

    def _compute_normalizer(self, competitor_odds: torch.Tensor) -> torch.Tensor:
        return competitor_odds.add_(float(np.exp(self.background_logit))).log_()

    def sum_competitors(self, values: torch.Tensor) -> torch.Tensor:
        """Return, for (concepts, rows) `values`, each concept's sum over those that it excludes."""
        return self.excludes @ values[self.competitors]

    def compete_segments(self, logits: torch.Tensor) -> torch.Tensor:
        """Return (concepts, segments) log-odds as `CompetingLinear` does, before its slope and offset."""
        return logits - self._compute_normalizer(self.excludes @ self._compute_odds(logits[self.competitors]))

    def compete_entries(self, heads: ridge.FoldHeads, fold: int, batch: Batch) -> torch.Tensor:
        """Return the same for the batch's labeled entries alone."""
        odds = self._compute_odds(heads.score_segments(fold, batch.x, self.competitors)).T
        competitor_odds = (odds[batch.entry_row] * self.excludes[batch.entry_concept]).sum(1)
        return heads.score_entries(fold, batch) - self._compute_normalizer(competitor_odds)


def _count_co_matches(data: TrainingData, competitors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (concepts, competitors) counts of the videos that are labeled with both, and each concept's own count."""
    pairs = data.pairs[np.where(data.pairs.annotation == 0, data.pairs.is_matched, data.pairs.annotation > 0)]
    videos = np.unique(pairs.row_id, return_inverse=True)[1]
    shape = (data.concept_count, int(videos.max(initial=0)) + 1)
    labels = scipy.sparse.csr_array((np.ones(len(pairs), np.float32), (pairs.concept, videos)), shape)
    return (labels @ labels[competitors].T).toarray(), labels.sum(1)


def _infer_exclusions(
    data: TrainingData,
    competitors: np.ndarray,
    scores: torch.Tensor,
    probabilities: torch.Tensor,
    overlap_threshold: float,
) -> np.ndarray:
    """Return a (concepts, competitors) mask. Concepts exclude each other unless content or titles show overlap."""
    standardized = torch.nn.functional.normalize(scores - scores.mean(1, keepdim=True))
    correlation = matmul_transposed(standardized, standardized[competitors]).numpy()
    accepted = (probabilities >= 0.5).float()
    accepted_counts = accepted.sum(1).numpy()
    smaller_counts = np.minimum.outer(accepted_counts, accepted_counts[competitors])
    containment = matmul_transposed(accepted, accepted[competitors]).numpy() / (smaller_counts + _OVERLAP_PSEUDO_COUNT)
    overlaps = (containment > overlap_threshold) | (correlation > _SYNONYM_CORRELATION)

    co_matches, match_counts = _count_co_matches(data, competitors)
    match_products = np.outer(match_counts, match_counts[competitors])
    if prompts := next(iter(data.content_prompts.values()), None):
        # Similar concepts that the encoder cannot separate differ from synonyms in never sharing a title.
        positives = probabilities.mean(1).numpy() * data.video_count
        expected = match_products / np.maximum.outer(positives, positives[competitors]).clip(
            match_counts.max(initial=1)
        )
        similarity = compute_name_similarities(prompts, prompts.concepts, prompts.concepts[competitors])
        overlaps &= (expected < 2 * _MIN_CO_MATCHES) | (co_matches > expected / 2) | (similarity > _SYNONYM_SIMILARITY)
    overlaps |= co_matches >= np.maximum(match_products / data.represented_video_count, _MIN_CO_MATCHES)
    return ~overlaps


def _find_category_overlaps(
    scores: torch.Tensor, probabilities: torch.Tensor, categories: np.ndarray, competitors: np.ndarray
) -> np.ndarray:
    """Return a (concepts, competitors) mask of the broad categories and the concepts that lie in them, even in part."""
    best_videos = scores.topk(min(_PROTOTYPE_COUNT, scores.shape[1])).indices
    contains = probabilities[categories][:, best_videos].mean(2).numpy() > _CATEGORY_OVERLAP  # (categories, concepts)
    overlaps = np.zeros((len(scores), len(competitors)), bool)
    overlaps[categories] = contains[:, competitors]
    overlaps[:, np.isin(competitors, categories)] |= contains[np.isin(categories, competitors)].T
    return overlaps


def find_exclusions(
    data: TrainingData,
    scores: torch.Tensor,
    probabilities: torch.Tensor,
    categories: np.ndarray,
    overlap_threshold: float,
) -> dict[str, np.ndarray]:
    """Return `competitors`, and the (concepts, competitors) masks `inferred` from the data and `declared` by groups.

    `scores` and `probabilities` are (concepts, videos) on the CPU, of a sample and without competition.
    """
    groups = np.full(data.concept_count, -1) if data.concept_groups is None else data.concept_groups
    by_frequency = np.argsort(-probabilities.sum(1).numpy(), kind="stable")
    is_competitor = (np.arange(data.concept_count) < _MAX_INFERRED_COMPETITORS) | (groups[by_frequency] >= 0)
    competitors = np.sort(by_frequency[is_competitor][:_MAX_COMPETITORS])
    is_other = np.arange(data.concept_count)[:, None] != competitors
    both_grouped = np.outer(groups >= 0, groups[competitors] >= 0)
    inferred = _infer_exclusions(data, competitors, scores, probabilities, overlap_threshold)
    inferred &= ~_find_category_overlaps(scores, probabilities, categories, competitors)
    declared = both_grouped & (groups[:, None] == groups[competitors])
    return {
        "competitors": competitors,
        "inferred": inferred & ~both_grouped & is_other,
        "declared": declared & is_other,
    }
