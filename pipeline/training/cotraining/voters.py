"""The content's voters, their measured reliability, and their weighted vote."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from pipeline.training import ridge
from pipeline.training.cotraining.calibration import HeldOutScorer
from pipeline.training.cotraining.zero_shot import build_name_heads
from pipeline.training.data import LabelPairs, TrainingData, VideoBlock
from pipeline.training.loader import DataLoader
from pipeline.training.settings import CONCAT, TEXT

_SHRINKAGE_LABELS = 10.0  # at this many, a concept's estimate and the mean of all concepts have equal weight
PRIOR_SEPARATION = 1.5  # standard deviations between a voter's positives and its mean: the prior value
_MIN_SEPARATION = 0.15  # so that voters that are all at chance count as equally reliable
MIN_LABELS = 3  # of a concept, for any measurement on them
_SIGNIFICANCE = (
    2.0  # standard errors by which held-out positives must exceed the mean for a concept to count as learned
)
_PRECISION_EXPONENT = 6
_SHRINKAGE_ANNOTATIONS = 30  # with this many, a head has half the weight of an equally reliable name


@dataclass(frozen=True)
class Voter:
    name: str
    heads: ridge.FoldHeads
    prior_weight: float
    is_zero_shot: bool = False


def create_name_voters(loader: DataLoader, sample: VideoBlock, gram: torch.Tensor) -> list[Voter]:
    """The encoders that read text share a prior weight of 1, in proportion to the videos that they cover."""
    coverage = {name: sample.features[name].any(axis=1).mean() + 1e-6 for name in loader.data.content_prompts}
    return [
        Voter(name, build_name_heads(loader, gram, name), float(fraction / sum(coverage.values())), is_zero_shot=True)
        for name, fraction in coverage.items()
    ]


def create_head_voters(heads: dict[str, ridge.FoldHeads], total_weight: float) -> list[Voter]:
    """The concatenated head has as much prior weight as the content modalities' heads together."""
    names = [name for name in heads if name != TEXT]
    weights = {name: max(len(names) - 1, 1) if name == CONCAT else 1 for name in names}
    return [Voter(name, heads[name], total_weight * weight / sum(weights.values())) for name, weight in weights.items()]


def compute_mean_scores(loader: DataLoader, sample: VideoBlock, voters: list[Voter]) -> np.ndarray:
    """Return the (voters, concepts) scores of the mean video, which are above 0 only by pooling over segments."""

    def average_sample() -> np.ndarray:
        batches = list(loader.iterate_dense_sample(sample))
        sums = [sum(HeldOutScorer(voter.heads).score_videos(*item).sum(1) for item in batches) for voter in voters]
        return torch.stack(sums).cpu().numpy() / len(sample)  # type: ignore[arg-type]

    if not sample.segments:
        return np.zeros((len(voters), loader.data.concept_count), np.float32)
    return loader.context.broadcast_from_rank_zero(average_sample)


def score_voters(loader: DataLoader, voters: list[Voter], mean_scores: np.ndarray) -> np.ndarray:
    """Return (voters, pairs) held-out scores, in standard deviations above the mean video's. NaN abstains."""
    return ridge.score_pairs(loader, [voter.heads for voter in voters]) - mean_scores[:, loader.data.pairs.concept]


def average_scores(data: TrainingData, scores: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each concept's weighted mean of the (pairs,) `scores`, and its total weight. NaN scores are skipped."""
    weights = np.where(np.isnan(scores), 0, weights)
    counts = data.sum_by_concept(weights)
    return data.sum_by_concept(np.nan_to_num(scores) * weights) / counts.clip(1e-9), counts


def get_positive_weights(data: TrainingData) -> np.ndarray:
    """Return each pair's weight as a presumed positive."""
    return data.pairs.apply_annotations(data.compute_uploader_weights(data.pairs.group) * data.pairs.is_matched)


def estimate_reliability(data: TrainingData, scores: np.ndarray) -> np.ndarray:
    """Return (voters, concepts) in [0, 1]: the squared ratio of a voter's separation of the positives to the best's."""
    separations = []
    for voter_scores in scores:
        means, counts = average_scores(data, voter_scores, get_positive_weights(data))
        concept_weight = counts / (counts + _SHRINKAGE_LABELS)
        shared_mean = (means @ concept_weight + 0.5 * PRIOR_SEPARATION) / (concept_weight.sum() + 0.5)
        separations.append(shared_mean + concept_weight * (means - shared_mean))
    separation = np.clip(separations, _MIN_SEPARATION, None)
    return (separation / separation.max(0)) ** 2


def combine_voters(loader: DataLoader, gram: torch.Tensor, voters: list[Voter], weights: np.ndarray) -> ridge.FoldHeads:
    """Return the standardized sum of the voters' heads under (voters, concepts) `weights`."""
    columns = loader.columns[CONCAT]
    combined = gram.new_zeros(len(voters[0].heads.weight), loader.data.concept_count, columns.stop)
    name_weight = torch.zeros_like(combined[ridge.ALL_FOLDS])
    for voter, voter_weights in zip(voters, loader.context.to_device(weights.astype(np.float32)), strict=True):
        combined[..., voter.heads.columns].addcmul_(voter.heads.weight[-len(combined) :], voter_weights[:, None])
        if voter.is_zero_shot:
            name_weight[:, voter.heads.columns].addcmul_(voter.heads.weight[ridge.ALL_FOLDS], voter_weights[:, None])
    unscaled_norms = combined[ridge.ALL_FOLDS].norm(dim=1, keepdim=True).clamp(min=1e-20)
    heads = ridge.standardize_heads(gram, columns, combined)
    if not any(voter.is_zero_shot for voter in voters):
        return heads
    scales = heads.weight[ridge.ALL_FOLDS].norm(dim=1, keepdim=True) / unscaled_norms
    return replace(heads, name_weight=name_weight * scales)


def _sum_label_powers(data: TrainingData, labels: LabelPairs, exponent: int) -> np.ndarray:
    return np.bincount(labels.concept, labels.confidence**exponent, data.concept_count)


def estimate_label_quality(data: TrainingData, labels: LabelPairs) -> np.ndarray:
    """Return (concepts,) in [0, 1]. A head fitted to few or uncertain labels only adds noise to a good name."""
    expected_precision = _sum_label_powers(data, labels, 2) / (_sum_label_powers(data, labels, 1) + 1)
    annotation_counts = data.sum_by_concept(data.pairs.annotation != 0)
    annotation_quality = annotation_counts / (annotation_counts + _SHRINKAGE_ANNOTATIONS)
    return np.maximum(expected_precision**_PRECISION_EXPONENT, annotation_quality)


def find_learned_concepts(data: TrainingData, labels: LabelPairs, head_scores: np.ndarray) -> np.ndarray:
    """Return a (concepts,) mask: held-out labels confirm the head, or the name found enough videos to learn from."""
    means, counts = average_scores(data, head_scores, get_positive_weights(data))
    is_confirmed = means * counts**0.5 > _SIGNIFICANCE
    is_annotated = data.sum_by_concept(data.pairs.annotation != 0) > 0
    is_recovered = _sum_label_powers(data, labels[~labels.is_matched], 2) >= MIN_LABELS
    return is_annotated | is_confirmed | (is_recovered & (counts < 2 * MIN_LABELS))
