"""The posterior probability of each pair, from the content's log-odds and the likelihood ratios of the text."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
import scipy.special
import torch

from pipeline.training import ridge
from pipeline.training.cotraining.calibration import CalibratedScorer
from pipeline.training.data import LabelPairs, VideoBlock
from pipeline.training.loader import Batch, DataLoader

_TITLE_LEVELS = (0.5, 1.0, 1.5, 2.0, 3.0, 4.0)  # boundaries, in standard deviations of the title voters' score
_CONFIDENCE_LEVELS = (1 / 3, 2 / 3)  # boundaries, in fractions of a concept's matches that are more confident
_EM_ITERATIONS = 3
_PSEUDO_COUNT = 5.0  # positives that are presumed to be distributed over the levels as the negatives are
_MAX_FITTING_PAIRS = 2_000_000
_MIN_PROBABILITY = 0.05  # an unmatched pair below this stays a negative, which keeps the labels sparse

type TitleVote = dict[str, np.ndarray]


def fit_level_logits(logits: np.ndarray, levels: np.ndarray, weights: np.ndarray, level_count: int) -> np.ndarray:
    """Return the log-likelihood ratio of each level of a discrete voter, by EM from the other evidence's `logits`.

    The ratios are near 0 for a voter that does not agree with that evidence, so an uninformative voter has no effect.
    """
    level_logits = np.zeros(level_count, np.float32)
    for _ in range(_EM_ITERATIONS):
        probabilities = scipy.special.expit(logits + level_logits[levels])
        negatives = np.bincount(levels, weights * (1 - probabilities), level_count)
        positives = np.bincount(levels, weights * probabilities, level_count)
        overall = (negatives + positives + 0.5) / (weights.sum() + 0.5 * level_count)
        positives, negatives = (counts + _PSEUDO_COUNT * overall for counts in (positives, negatives))
        level_logits = np.log(positives / positives.sum() / negatives * negatives.sum()).astype(np.float32)
    return level_logits


@dataclass(frozen=True)
class LabelModel:
    loader: DataLoader
    content: CalibratedScorer
    title_heads: list[ridge.FoldHeads]  # the title's meaning, and a head on the text modality
    content_weight: np.ndarray  # (concepts,) of the content's evidence for an unmatched pair: the names' part
    second_view_coverage: float  # the fraction of the videos that a second encoder that reads text covers

    def _get_unmatched_logit(self) -> torch.Tensor:
        return ((1 - self.content.recall) / (1 - self.content.false_positive_rate)).log()[:, None]

    def _score_titles(self, fold: int, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the title voters' (voters, concepts, videos) scores, and a (videos,) mask of those that have text."""
        x = batch.x[self.loader.context.to_device(batch.block.get_segments().first_rows)]
        has_text = x[:, self.title_heads[0].columns].ne(0).any(dim=1)
        return torch.stack([heads.score_segments(fold, x) for heads in self.title_heads]), has_text

    def _get_unlabeled_mask(self, batch: Batch) -> torch.Tensor:
        to_device = self.loader.context.to_device
        mask = torch.ones(self.loader.data.concept_count, len(batch.block), device=batch.x.device, dtype=torch.bool)
        mask[to_device(self.loader.data.pairs.concept[batch.pair_index]), to_device(batch.pair_video)] = False
        return mask

    def fit_title_voters(self, sample: VideoBlock) -> TitleVote:
        """Return the title voters' `weights` and their vote's `level_logits`, measured against the content."""
        parts = []
        for fold, batch in self.loader.iterate_dense_sample(sample[: _MAX_FITTING_PAIRS // len(self.content_weight)]):
            scores, has_text = self._score_titles(fold, batch)
            logits = self.content.compute_logits(fold, batch) + self._get_unmatched_logit()
            weights = self.loader.compute_video_weights(batch.block).expand_as(logits)
            parts.append(
                torch.cat([logits[None], weights[None], scores])[:, self._get_unlabeled_mask(batch) & has_text]
            )
        logits, weights, *voter_scores = torch.cat(parts, dim=1).cpu().numpy()
        positive_weights = weights * scipy.special.expit(logits)
        separations = np.array(
            [
                scores @ positive_weights / (positive_weights.sum() + 1) - scores @ weights / (weights.sum() + 1)
                for scores in voter_scores
            ]
        )
        voter_weights = separations.clip(1e-3) ** 2 / (separations.clip(1e-3) ** 2).sum()
        levels = np.digitize(voter_weights @ np.array(voter_scores), _TITLE_LEVELS)
        level_logits = fit_level_logits(logits, levels, weights, len(_TITLE_LEVELS) + 1)
        return {"weights": voter_weights.astype(np.float32), "level_logits": level_logits}

    def estimate_pair_probabilities(self, use_confidence: bool) -> np.ndarray:
        """Return the (pairs,) probabilities of the labeled pairs, before annotations override them."""
        pairs = self.loader.data.pairs
        match_logits = np.where(pairs.is_matched, self.content.get_match_logits()[pairs.concept], 0)
        logits = self.content.to_pair_logits(self.content.pair_scores, pairs.concept) + match_logits
        is_scored = ~np.isnan(logits)
        if use_confidence:
            table = pl.DataFrame({"confidence": pairs.confidence, "concept": pairs.concept})
            rank = (pl.col("confidence").rank("average", descending=True) - 0.5) / pl.len()
            ranks = table.select(rank.over("concept")).to_series().to_numpy()
            levels = np.digitize(ranks, _CONFIDENCE_LEVELS)
            weights = (is_scored & pairs.is_matched).astype(np.float32)
            logits += fit_level_logits(np.nan_to_num(logits), levels, weights, len(_CONFIDENCE_LEVELS) + 1)[levels]
        probabilities = scipy.special.expit(logits)
        # No head can score a concept whose labels are all in one fold, so such a pair gets the mean probability.
        default = max(0.5, float(probabilities[is_scored].mean())) if is_scored.any() else 1.0
        return np.nan_to_num(probabilities, nan=default).clip(1e-4).astype(np.float32)

    def _estimate_unmatched(self, fold: int, batch: Batch, title_vote: TitleVote | None) -> torch.Tensor:
        """Return (concepts, videos) probabilities, which are valid for the unlabeled pairs."""
        to_device = self.loader.context.to_device
        scores = self.content.scorer.score_videos(fold, batch)
        logits = self.content.to_logits(scores)
        text_logits = self._get_unmatched_logit().repeat(1, len(batch.block))
        if title_vote:
            title_scores, has_text = self._score_titles(fold, batch)
            vote = torch.tensordot(to_device(title_vote["weights"]), title_scores, dims=1)
            levels = torch.bucketize(vote, to_device(np.array(_TITLE_LEVELS, np.float32)))
            text_logits += to_device(title_vote["level_logits"])[levels] * has_text
        competition = self.content.scorer.competition
        if competition and not batch.video_bags:  # text that names a competitor explains the video away
            pairs = self.loader.data.pairs[batch.pair_index]
            match_logits = self.content.get_match_logits()[pairs.concept] * pairs.is_matched
            evidence = np.where(pairs.annotation == 0, match_logits, 10 * pairs.annotation).astype(np.float32)
            text_logits[to_device(pairs.concept), to_device(batch.pair_video)] = to_device(evidence)
            probabilities = logits.sigmoid()
            competitor_mass = competition.sum_competitors(probabilities)
            none_mass = (1 - probabilities - competitor_mass).clamp_(min=0.02)
            competitor_evidence = competition.sum_competitors(probabilities * text_logits.exp())
            text_logits -= ((none_mass + competitor_evidence) / (none_mass + competitor_mass)).log_()
        prior_logits = self.content.prevalence.logit()[:, None]
        logits = torch.lerp(prior_logits, logits, to_device(self.content_weight)[:, None])
        if competition and self.second_view_coverage:
            # Two encoders correct each other's errors, so the winner of their joint vote is a useful label even if
            # its calibrated probability is low. One encoder alone would only reinforce its own errors.
            logits = torch.maximum(logits, scores * ridge.LOGIT_SCALE + float(np.log(self.second_view_coverage)))
        return logits.add_(text_logits).sigmoid_()

    def recover_positives(self, title_vote: TitleVote | None) -> dict[str, Any]:
        """Return the fields of the unlabeled pairs that may be true, with their probability as `confidence`."""
        no_ids = np.empty(0, np.int64)
        parts = [(no_ids, no_ids, no_ids, np.empty(0, np.float32))]
        for fold, batch in self.loader.iterate_dense_sample():
            probabilities = self._estimate_unmatched(fold, batch, title_vote)
            indices = ((probabilities >= _MIN_PROBABILITY) & self._get_unlabeled_mask(batch)).nonzero().T
            concept, video = indices.cpu().numpy()
            values = probabilities[indices[0], indices[1]].cpu().numpy()
            parts.append((batch.block.row_id[video], batch.block.group[video], concept, values))
        gathered = [part for worker_parts in self.loader.context.all_gather(parts) for part in worker_parts]
        columns = map(np.concatenate, zip(*gathered, strict=True))
        return dict(zip(("row_id", "group", "concept", "confidence"), columns, strict=True))


def merge_soft_labels(pairs: LabelPairs, probabilities: np.ndarray, recovered: dict[str, Any] | None) -> LabelPairs:
    """Return the labeled and the recovered pairs together, each with its probability as `confidence`."""
    labeled = dataclasses.replace(pairs, confidence=probabilities)
    if not recovered:
        return labeled
    count = len(recovered["row_id"])
    recovered = recovered | {"annotation": np.zeros(count, np.int8), "is_matched": np.zeros(count, bool)}
    merged = LabelPairs(**{name: np.concatenate([values, recovered[name]]) for name, values in vars(labeled).items()})
    return merged[np.lexsort((merged.concept, merged.row_id))]
