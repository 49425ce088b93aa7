"""From held-out scores to probabilities, before and after the concepts compete."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pipeline.evaluation.average_precision import compute_ranked_ap
from pipeline.models.linear import CompetingClassifier, LinearClassifier
from pipeline.training import ridge
from pipeline.training.cotraining import noise_model
from pipeline.training.cotraining.competition import Competition
from pipeline.training.cotraining.zero_shot import ZeroShotPrior
from pipeline.training.loader import Batch, DataLoader

_MAX_COMPETITOR_PRIOR_LOGIT = 3.0


@dataclass(frozen=True)
class HeldOutScorer:
    """Held-out scores of videos. With `competition`, `heads` give log-odds; without, standardized scores."""

    heads: ridge.FoldHeads
    competition: Competition | None = None

    def score_videos(self, fold: int, batch: Batch) -> torch.Tensor:
        """Return (concepts, videos) scores."""
        scores = self.heads.score_segments(fold, batch.x)
        logits = self.competition.compete_segments(scores) if self.competition else scores.mul_(ridge.LOGIT_SCALE)
        return batch.pool_videos(logits).div_(ridge.LOGIT_SCALE)

    def score_pairs(self, fold: int, batch: Batch) -> torch.Tensor:
        """Return the (pairs,) scores of the batch's labeled pairs."""
        if self.competition:
            return batch.pool_pairs(self.competition.compete_entries(self.heads, fold, batch)) / ridge.LOGIT_SCALE
        return batch.pool_pairs(self.heads.score_entries(fold, batch) * ridge.LOGIT_SCALE) / ridge.LOGIT_SCALE


@dataclass(frozen=True)
class CalibratedScorer:
    scorer: HeldOutScorer
    slope: torch.Tensor  # (concepts,), as are the next five
    offset: torch.Tensor
    recall: torch.Tensor
    false_positive_rate: torch.Tensor
    prevalence: torch.Tensor
    agreement: np.ndarray  # AP of the held-out scores against the matches
    pair_scores: np.ndarray  # (pairs,)

    @classmethod
    def from_state(cls, scorer: HeldOutScorer, state: dict[str, Any]) -> CalibratedScorer:
        """Combine a scorer with the result of `calibrate_scores`."""
        device = scorer.heads.weight.device
        fields: dict[str, Any] = {
            name: value.to(device) if isinstance(value, torch.Tensor) else value for name, value in state.items()
        }
        return cls(scorer, **fields)

    def compute_logits(self, fold: int, batch: Batch) -> torch.Tensor:
        """Return (concepts, videos) held-out log-odds from the content alone."""
        return self.to_logits(self.scorer.score_videos(fold, batch))

    def to_logits(self, scores: torch.Tensor) -> torch.Tensor:
        return torch.addcmul(self.offset[:, None], scores, self.slope[:, None])

    def get_match_logits(self) -> np.ndarray:
        """Return the (concepts,) log-likelihood ratio of a match."""
        return (self.recall / self.false_positive_rate).log().cpu().numpy()

    def to_pair_logits(self, scores: np.ndarray, concept: np.ndarray) -> np.ndarray:
        return self.slope.cpu().numpy()[concept] * scores + self.offset.cpu().numpy()[concept]

    def export_classifier(self, loader: DataLoader) -> LinearClassifier:
        """Return the classifier that is fitted on all folds, for a saved model."""
        heads = self.scorer.heads
        weight = loader.restore_weights(heads.weight[ridge.ALL_FOLDS].cpu().numpy())
        bias = heads.bias[ridge.ALL_FOLDS].cpu().numpy()
        slope = self.slope.cpu().numpy()
        offset = self.offset.cpu().numpy()
        competition = self.scorer.competition
        if not competition:
            return LinearClassifier(weight * slope[:, None], bias * slope + offset)
        return CompetingClassifier(
            weight,
            bias,
            background=np.array(competition.background_logit, np.float32),
            competitors=competition.competitors.cpu().numpy(),
            outputs=np.arange(len(bias)),
            excludes=competition.excludes.cpu().numpy() > 0,
            slope=slope / np.float32(ridge.LOGIT_SCALE),
            offset=offset,
        )

    def export_name_weight(self, loader: DataLoader) -> np.ndarray | None:
        """Return the names' part of the weight of `export_classifier`, or None if no name votes."""
        name_weight = self.scorer.heads.name_weight
        if name_weight is None:
            return None
        scaled = name_weight if self.scorer.competition else name_weight * self.slope[:, None]
        return loader.restore_weights(scaled.cpu().numpy())


@dataclass(frozen=True)
class CalibrationEvidence:
    """The inputs of calibration other than the matches."""

    prior: ZeroShotPrior | None = None
    prior_weight: np.ndarray | None = None  # (concepts,) of one video's zero-shot probability
    annotation_weight: np.ndarray | None = None  # (concepts,)


def _histogram_sample(loader: DataLoader, scorer: HeldOutScorer, prior: ZeroShotPrior | None) -> torch.Tensor:
    """Return histograms of the unlabeled pairs and, with a prior, of its positive and negative probability mass."""
    context = loader.context
    no_scores = torch.zeros(loader.data.concept_count, 0, device=context.device)
    histograms = noise_model.histogram_dense(no_scores, [no_scores] * (3 if prior else 1))
    for fold, batch in loader.iterate_dense_sample():
        scores = scorer.score_videos(fold, batch)
        pairs = loader.data.pairs[batch.pair_index]
        concept = context.to_device(pairs.concept)
        video = context.to_device(batch.pair_video)
        weights = [loader.compute_video_weights(batch.block).repeat(len(scores), 1)]
        weights[0][concept, video] = 0
        if prior:
            logits = prior.compute_logits(batch)
            if scorer.competition:
                # Where two competitors' names both fit well, the difference between them is not evidence.
                logits = logits.clamp(max=_MAX_COMPETITOR_PRIOR_LOGIT)
                logits = logits - scorer.competition.sum_competitors(logits.exp()).log1p_()
            video_weights = context.to_device(loader.data.compute_sampling_weights(batch.block.row_id))
            counts = logits.isfinite() * video_weights
            counts[concept, video] *= context.to_device(pairs.annotation == 0)
            probabilities = logits.sigmoid().nan_to_num_()
            weights += [counts * probabilities, counts * (1 - probabilities)]
        histograms += noise_model.histogram_dense(scores, weights)
    return context.all_reduce_sum(histograms).cpu() / loader.dense_fraction


def score_labeled_pairs(loader: DataLoader, scorer: HeldOutScorer) -> np.ndarray:
    """Return the (pairs,) held-out scores, in one pass. They are NaN where the head had no label to learn from."""
    pairs = loader.data.pairs
    pair_scores = np.zeros(len(pairs), np.float32)
    has_head = np.zeros(len(pairs), np.float32)
    is_trained = scorer.heads.weight.ne(0).any(dim=2).cpu().numpy()
    for fold, batch in loader.iterate_folds(labeled_only=True):
        pair_scores[batch.pair_index] = scorer.score_pairs(fold, batch).cpu().numpy()
        has_head[batch.pair_index] = is_trained[fold, pairs.concept[batch.pair_index]]
    pair_scores, has_head = loader.context.all_reduce_array(np.stack([pair_scores, has_head]))
    return np.where(has_head == 0, np.nan, pair_scores)


def _compute_agreement(matched: torch.Tensor, unmatched: torch.Tensor) -> np.ndarray:
    """Return the (concepts,) AP of the matches from score histograms, ranking each match in the middle of its bin."""
    hits = matched.flip(1).double()
    misses = unmatched.flip(1).double()
    return compute_ranked_ap(hits, misses, tied_hits=hits.minimum((hits + 1) / 2), tied_misses=misses / 2).numpy()


def calibrate_scores(loader: DataLoader, scorer: HeldOutScorer, evidence: CalibrationEvidence) -> dict[str, Any]:
    """Return the state of a `CalibratedScorer`, from one pass over the labeled videos and one over a sample."""
    data = loader.data
    pairs = data.pairs
    pair_scores = score_labeled_pairs(loader, scorer)
    has_head = np.isfinite(pair_scores).astype(np.float32)

    def histogram_pairs(weights: np.ndarray) -> torch.Tensor:
        scores, concept, weight = map(torch.from_numpy, (np.nan_to_num(pair_scores), pairs.concept, weights * has_head))
        return noise_model.histogram_pairs(scores, concept, weight, data.concept_count)

    unmatched, *prior_mass = _histogram_sample(loader, scorer, evidence.prior)
    uploader_weights = data.compute_uploader_weights(pairs.group)
    matched = histogram_pairs(uploader_weights * pairs.is_matched)
    unmatched = unmatched + histogram_pairs(uploader_weights * ~pairs.is_matched)
    annotation_weights = 0 if evidence.annotation_weight is None else evidence.annotation_weight[pairs.concept]
    positive, negative = (histogram_pairs(annotation_weights * (pairs.annotation == sign)) for sign in (1, -1))
    expected_positives = torch.from_numpy(data.sum_by_concept(pairs.annotation > 0)).float()
    if prior_mass and evidence.prior_weight is not None:
        prior_weight = torch.from_numpy(evidence.prior_weight).float()[:, None]
        positive = positive + prior_weight * prior_mass[0]
        negative = negative + prior_weight * prior_mass[1]
        prior_rate = prior_mass[0].sum(1) / (prior_mass[0] + prior_mass[1]).sum(1).clamp(min=1e-6)
        expected_positives += prior_rate * (matched + unmatched).sum(1) * (prior_weight[:, 0] > 0)
    histograms = noise_model.ScoreHistograms(matched, unmatched, positive, negative, expected_positives)
    state = loader.context.broadcast_from_rank_zero(noise_model.fit_noise_model, histograms)
    return state | {"agreement": _compute_agreement(matched, unmatched), "pair_scores": pair_scores}
