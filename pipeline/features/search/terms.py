"""Scoring of a query's terms: a concept by its classifier, and free text by its embedding."""

from dataclasses import dataclass

import numpy as np

from pipeline.encoders.prompts import normalize_l2
from pipeline.models.model import Model
from pipeline.models.pooling import compute_peak_logits
from pipeline.models.timeline import Features, Timeline

_TEXT_THRESHOLD = 2.0  # the standardized cosine at which a text has even odds
_TEXT_LOGIT_SCALE = 1.7  # log-odds per standard deviation


@dataclass(frozen=True)
class TextTerm:
    """Scores a video by its cosine to the text, standardized over the corpus."""

    modality: str
    embedding: np.ndarray
    mean: float
    deviation: float

    @classmethod
    def fit(cls, modality: str, embedding: np.ndarray, sample_features: np.ndarray) -> TextTerm:
        cosines = normalize_l2(sample_features[sample_features.any(axis=1)]) @ embedding
        return cls(modality, embedding, float(cosines.mean()), max(float(cosines.std()), 0.01))

    def compute_logits(self, features: Features) -> np.ndarray:
        x = features[self.modality]
        standardized = (normalize_l2(x) @ self.embedding - self.mean) / self.deviation * x.any(axis=1)
        return _TEXT_LOGIT_SCALE * (standardized[:, None] - _TEXT_THRESHOLD)


@dataclass(frozen=True)
class TermScorer:
    model: Model
    terms: list[int | TextTerm]

    def _score_term(self, term: int | TextTerm, features: Features) -> np.ndarray:
        if isinstance(term, TextTerm):
            return term.compute_logits(features)
        return self.model.compute_concept_logits(features, np.array([term]))

    def compute_logits(self, features: Features) -> np.ndarray:
        """Return (rows, terms) log-odds."""
        return np.hstack([self._score_term(term, features) for term in self.terms])

    def score_segments(self, timeline: Timeline) -> np.ndarray:
        return self.model.pooling.score_segments(timeline, self.compute_logits)

    def score_videos(self, timeline: Timeline) -> np.ndarray:
        """A text may describe a single shot, so the peak segment has at least half the weight even in a short video."""
        logits = self.model.pooling.score_videos(timeline, self.compute_logits)
        for column, term in enumerate(self.terms):
            if isinstance(term, TextTerm) and timeline.is_segmented:
                weights = self.model.pooling.compute_segment_weights(timeline).clip(0.5)
                mean_logits = term.compute_logits(timeline.means)
                peak_logits = compute_peak_logits(timeline, term.compute_logits(timeline.features))
                logits[:, [column]] = mean_logits + weights * (peak_logits - mean_logits)
        return logits

    def compute_directions(self) -> np.ndarray:
        """Return the (terms, feature_dim) directions in normalized feature space in which the scores increase."""
        classifier = self.model.linear_classifier
        normalizer = self.model.branches[0].normalizer
        assert classifier
        directions = np.zeros((len(self.terms), classifier.weight.shape[1]), np.float32)
        for direction, term in zip(directions, self.terms, strict=True):
            if isinstance(term, TextTerm):
                embedding = normalize_l2(term.embedding / normalizer.scalings[term.modality].scale)
                mean_norm = np.linalg.norm(classifier.weight, axis=1).mean()
                direction[normalizer.columns[term.modality]] = embedding * mean_norm
            else:
                direction[:] = classifier.compute_direction(term)
        return directions
