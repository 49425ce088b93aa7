"""Detection of the concepts whose name or title matches are contradicted by annotations."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from pipeline.training.cotraining import voters
from pipeline.training.cotraining.heads import HeadFitter, convert_matches
from pipeline.training.data import LabelPairs, TrainingData, VideoBlock
from pipeline.training.settings import CONCAT

_MIN_CONTRADICTING_ANNOTATIONS = 5


@dataclass(frozen=True)
class AnnotationCheck:
    pairs: LabelPairs  # with `is_matched` revised
    trusts_name: np.ndarray  # (concepts,) bool
    trusts_titles: np.ndarray  # (concepts,) bool
    is_promoted: np.ndarray  # (concepts,) bool: the pairs annotated as right serve as matches


def _find_contradictions(data: TrainingData, scores: np.ndarray, expected_scores: np.ndarray | float) -> np.ndarray:
    """Return a (concepts,) mask: the videos annotated as right score clearly under half of `expected_scores`."""
    means, counts = voters.average_scores(data, scores, data.pairs.annotation > 0)
    standard_error = counts.clip(1) ** -0.5
    return (counts >= _MIN_CONTRADICTING_ANNOTATIONS) & (means + standard_error < expected_scores / 2)


def apply_annotations(fitter: HeadFitter, sample: VideoBlock, name_voters: list[voters.Voter]) -> AnnotationCheck:
    """Discard a concept's name, or its matches, where the videos annotated as right score far below them."""
    data = fitter.loader.data
    pairs = data.pairs
    trusts_name = np.ones(data.concept_count, bool)
    trusts_titles = np.ones(data.concept_count, bool)
    if (data.sum_by_concept(pairs.annotation > 0) >= _MIN_CONTRADICTING_ANNOTATIONS).any():
        matches = dataclasses.replace(convert_matches(pairs), annotation=np.zeros_like(pairs.annotation))
        judges = [voters.Voter(CONCAT, fitter.fit_content_head("matches", matches, None), 1.0), *name_voters]
        mean_scores = voters.compute_mean_scores(fitter.loader, sample, judges)
        scores = fitter.passes.run_once("contradictions", voters.score_voters, fitter.loader, judges, mean_scores)
        match_scores, _ = voters.average_scores(data, scores[0], pairs.is_matched)
        trusts_titles = ~_find_contradictions(data, scores[0], match_scores)
        if name_voters:
            trusts_name = ~_find_contradictions(data, np.fmax.reduce(scores[1:]), voters.PRIOR_SEPARATION)
    is_matched = pairs.is_matched & trusts_titles[pairs.concept]
    is_promoted = data.sum_by_concept(is_matched) < voters.MIN_LABELS
    is_matched |= is_promoted[pairs.concept] & (pairs.annotation > 0)
    return AnnotationCheck(dataclasses.replace(pairs, is_matched=is_matched), trusts_name, trusts_titles, is_promoted)
