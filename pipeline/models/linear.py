"""The classifiers that training produces: one linear map, optionally followed by competition between concepts."""

from dataclasses import dataclass, replace

import numpy as np

from pipeline.storage.schema import stored_field

MAX_COMPETITOR_LOGIT = 60.0  # keeps the sum of the competitors' odds finite in float32


@dataclass(frozen=True)
class LinearClassifier:
    weight: np.ndarray = stored_field("weight")  # (concepts, feature_dim)
    bias: np.ndarray = stored_field("bias")  # (concepts,)

    def compute_logits(self, x: np.ndarray) -> np.ndarray:
        """Return (videos, outputs) calibrated log-odds from normalized features."""
        return self.convert_scores(x @ self.weight.T + self.bias)

    def convert_scores(self, scores: np.ndarray) -> np.ndarray:
        """Return the log-odds for the (videos, concepts) output of the linear map."""
        return scores

    def select_concepts(self, concepts: np.ndarray, gain: np.ndarray) -> LinearClassifier:
        """Return the classifier of `concepts` only, with their log-odds multiplied by `gain`."""
        return LinearClassifier(self.weight[concepts] * gain[:, None], self.bias[concepts] * gain)

    def compute_direction(self, concept: int) -> np.ndarray:
        """Return the approximate (feature_dim,) direction in which the log-odds of `concept` increase."""
        return self.weight[concept]


@dataclass(frozen=True)
class CompetingClassifier(LinearClassifier):
    """Computes `slope * (l - log(exp(background) + sum of the competitors' exp(l))) + offset` from linear scores l."""

    background: np.ndarray = stored_field("background")  # scalar: the log-odds of the background class
    competitors: np.ndarray = stored_field("competitors")  # (competitors,) the concepts that exclude any other
    outputs: np.ndarray = stored_field("outputs")  # (outputs,) the concepts whose log-odds are returned
    excludes: np.ndarray = stored_field("excludes")  # (outputs, competitors) bool
    slope: np.ndarray = stored_field("slope")  # (outputs,)
    offset: np.ndarray = stored_field("offset")  # (outputs,)

    def convert_scores(self, scores: np.ndarray) -> np.ndarray:
        competitor_odds = np.exp(scores[:, self.competitors].clip(-MAX_COMPETITOR_LOGIT, MAX_COMPETITOR_LOGIT))
        normalizer = np.log(np.exp(self.background) + competitor_odds @ self.excludes.T.astype(np.float32))
        return self.slope * (scores[:, self.outputs] - normalizer) + self.offset

    def select_concepts(self, concepts: np.ndarray, gain: np.ndarray) -> CompetingClassifier:
        return replace(
            self,
            outputs=self.outputs[concepts],
            excludes=self.excludes[concepts],
            slope=self.slope[concepts] * gain,
            offset=self.offset[concepts] * gain,
        )

    def compute_direction(self, concept: int) -> np.ndarray:
        competitor_weights = self.weight[self.competitors[self.excludes[concept]]]
        return self.weight[concept] - competitor_weights.sum(axis=0) / (len(competitor_weights) + 1)


def compute_logsumexp_of_others(scores: np.ndarray, background: float) -> np.ndarray:
    """Return, for each of the (videos, concepts) `scores`, the log-sum-exp of the other scores and `background`."""
    rows = np.arange(len(scores))
    top_columns = scores.argmax(axis=1)
    # The top score is handled separately: subtracting it from a sum that it dominates would leave only rounding error.
    others = scores.copy()
    others[rows, top_columns] = background
    shift = np.maximum(others.max(axis=1), background)
    weights = np.exp(others - shift[:, None])
    total = weights.sum(axis=1)
    without_top = shift[:, None] + np.log(np.maximum(total[:, None] - weights, 1e-30))
    result = np.logaddexp(without_top, scores[rows, top_columns][:, None])
    result[rows, top_columns] = shift + np.log(total)
    return result


@dataclass(frozen=True)
class SoftmaxClassifier(LinearClassifier):
    """The classifier of models saved in format 2, in which every concept competes with every other."""

    background: np.ndarray = stored_field("background")  # scalar: the score of the background class
    strength: np.ndarray = stored_field("strength")  # scalar, from 0 (independent concepts) to 1 (softmax)
    offset: np.ndarray = stored_field("offset")  # scalar
    outputs: np.ndarray = stored_field("picked")  # (outputs,) the concepts whose log-odds are returned
    gain: np.ndarray = stored_field("gain")  # (outputs,) multiplies the log-odds

    def convert_scores(self, scores: np.ndarray) -> np.ndarray:
        logits = scores - self.strength * compute_logsumexp_of_others(scores, float(self.background)) + self.offset
        return logits[:, self.outputs] * self.gain

    def select_concepts(self, concepts: np.ndarray, gain: np.ndarray) -> SoftmaxClassifier:
        return replace(self, outputs=self.outputs[concepts], gain=self.gain[concepts] * gain)

    def compute_direction(self, concept: int) -> np.ndarray:
        return self.weight[concept] - self.strength * self.weight.sum(axis=0) / (len(self.weight) + 1)
