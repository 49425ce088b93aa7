"""The noise model and the calibrator, fitted to histograms of held-out scores.

A video with score z shows the concept with probability t = sigmoid(slope * z + offset). The matcher labels a true
video with probability `recall` and any other with `false_positive_rate`. Those four parameters maximize the likelihood
of the matches, the annotations and the zero-shot probabilities, under a prior whose mean all concepts share, so that a
concept with few labels is shrunk to that mean.
"""

from dataclasses import dataclass

import numpy as np
import scipy.optimize
import torch
from scipy.special import expit

_BIN_COUNT = 96
_BIN_SCALE = 2.0  # bins are uniform in asinh(z / _BIN_SCALE)
_BIN_LOW = -2.4  # z = -11
_BIN_HIGH = 3.6  # z = 37
# Normal priors of: log slope; log-odds at the typical positive's score; logit recall; and the logit of the false
# positive rate as a fraction of the match rate.
_PRIOR_MEAN = (0.5, 0.0, 1.0, -1.0)
_SHARED_DEVIATION = (1.0, 3.0, 1.0, 2.0)
_CONCEPT_DEVIATION = (0.3, 2.0, 1.0, 1.0)
_PRIOR_MATCHES = 5.0  # that are presumed to score one standard deviation above the mean
_INFORMATIVE_SEPARATION = 0.4  # standard deviations


def _get_bins(scores: torch.Tensor) -> torch.Tensor:
    scaled = torch.asinh(scores / _BIN_SCALE).sub_(_BIN_LOW).mul_(_BIN_COUNT / (_BIN_HIGH - _BIN_LOW))
    return scaled.clamp_(0, _BIN_COUNT - 1).long()


def _get_bin_centers() -> torch.Tensor:
    positions = (torch.arange(_BIN_COUNT, dtype=torch.float64) + 0.5) * (_BIN_HIGH - _BIN_LOW) / _BIN_COUNT
    return _BIN_SCALE * torch.sinh(_BIN_LOW + positions)


def histogram_dense(scores: torch.Tensor, weights: list[torch.Tensor]) -> torch.Tensor:
    """Return (len(weights), concepts, bins) sums of each (concepts, videos) weight tensor by its score's bin."""
    bins = _get_bins(scores)
    return torch.stack([scores.new_zeros(len(scores), _BIN_COUNT).scatter_add_(1, bins, weight) for weight in weights])


def histogram_pairs(
    scores: torch.Tensor, concept: torch.Tensor, weight: torch.Tensor, concept_count: int
) -> torch.Tensor:
    """Return (concepts, bins) sums of the pairs' weights."""
    cells = concept * _BIN_COUNT + _get_bins(scores)
    return torch.bincount(cells, weight.float(), concept_count * _BIN_COUNT).view(concept_count, _BIN_COUNT).float()


@dataclass(frozen=True)
class ScoreHistograms:
    """Each is (concepts, bins), on the CPU."""

    matched: torch.Tensor
    unmatched: torch.Tensor
    positive: torch.Tensor  # direct evidence that the concept is present: annotations and zero-shot probabilities
    negative: torch.Tensor
    expected_positives: torch.Tensor  # (concepts,) by that evidence


def _find_typical_scores(histograms: ScoreHistograms) -> torch.Tensor:
    """Return (concepts, 1) scores with even prior odds. They exceed every video's if no positive is expected."""
    expected = torch.maximum(histograms.matched.sum(1), histograms.expected_positives)[:, None]
    counts_above = (histograms.matched + histograms.unmatched).flip(1).cumsum(1).flip(1)
    bins = (counts_above >= (0.6 * expected).clamp(min=1e-3)).sum(1, keepdim=True) - 1
    return _get_bin_centers()[bins.clamp(min=0)] + (2 - expected).clamp(min=0)


def _compute_slope_factors(histograms: ScoreHistograms) -> np.ndarray:
    """Return (concepts,) factors on the prior slope, which are below 1 where matches score like any other video.

    With a steep slope, such matches could only be explained by calling every video true, or none.
    """
    scores = _get_bin_centers().numpy()
    matched = histograms.matched.numpy()
    counts = matched + histograms.unmatched.numpy()
    weights = counts / counts.sum(1, keepdims=True).clip(1e-9)
    centered = scores - (weights @ scores)[:, None]
    deviation = np.sqrt((weights * centered**2).sum(1)).clip(1e-3)
    separation = ((matched * centered).sum(1) / deviation + _PRIOR_MATCHES) / (matched.sum(1) + _PRIOR_MATCHES)
    separation -= (matched.sum(1) + _PRIOR_MATCHES) ** -0.5  # one standard error
    return (separation / _INFORMATIVE_SEPARATION).clip(0.05, 1)


class NegativeLogPosterior:
    """The objective and its gradient, over a (4, 1 + concepts) array: the shared values, then each concept's own."""

    def __init__(self, histograms: ScoreHistograms) -> None:
        self.matched, unmatched, self.positive, self.negative = (
            counts.numpy()
            for counts in (histograms.matched, histograms.unmatched, histograms.positive, histograms.negative)
        )
        match_count = self.matched.sum(1)
        self.unmatched = unmatched * (match_count > 0)[:, None]  # without a match, recall is 0 and uninformative
        self.match_rate = (match_count + 0.5) / (match_count + unmatched.sum(1) + 1)
        self.scores = _get_bin_centers().numpy() - _find_typical_scores(histograms).numpy()
        self.slope_factors = _compute_slope_factors(histograms)[:, None]
        # Preconditioning, which evens out the curvature between frequent concepts, rare ones and the shared values.
        evidence_count = match_count + self.positive.sum(1)
        concept_steps = np.outer(_CONCEPT_DEVIATION, 0.3 / np.sqrt(1 + evidence_count / 30))
        self.steps = np.column_stack([np.full(4, 3 / np.sqrt(9 + evidence_count.sum())), concept_steps])
        self.deviations = np.column_stack([_SHARED_DEVIATION, np.outer(_CONCEPT_DEVIATION, np.ones_like(match_count))])

    def get_parameters(self, variables: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return slope, log-odds at the typical score, recall, and the false positive rate over the match rate."""
        shifts = variables.reshape(4, -1) * self.steps
        raw = (np.array(_PRIOR_MEAN)[:, None] + shifts[:, :1] + shifts[:, 1:])[..., None]
        slope = self.slope_factors * np.exp(raw[0].clip(-5, 5))
        return slope, raw[1], expit(raw[2].clip(-15, 15)), expit(raw[3].clip(min=-20))

    def __call__(self, variables: np.ndarray) -> tuple[float, np.ndarray]:
        slope, typical_logit, recall, false_fraction = self.get_parameters(variables)
        false_positive_rate = false_fraction * self.match_rate[:, None]
        logits = slope * self.scores + typical_logit
        probability = expit(logits)
        match_probability = false_positive_rate + (recall - false_positive_rate) * probability
        standardized = variables.reshape(4, -1) * self.steps / self.deviations
        loss = np.square(standardized).sum() / 2
        loss -= (self.matched * np.log(match_probability) + self.unmatched * np.log1p(-match_probability)).sum()
        loss += ((self.positive + self.negative) * np.logaddexp(0, logits) - self.positive * logits).sum()

        match_gradient = self.unmatched / (1 - match_probability) - self.matched / match_probability
        logit_gradient = match_gradient * (recall - false_positive_rate) * probability * (1 - probability)
        logit_gradient += (self.positive + self.negative) * probability - self.positive
        per_bin = [
            logit_gradient * slope * self.scores,
            logit_gradient,
            match_gradient * probability * recall * (1 - recall),
            match_gradient * (1 - probability) * false_positive_rate * (1 - false_fraction),
        ]
        per_concept = np.array([gradient.sum(1) for gradient in per_bin])
        gradient = np.column_stack([per_concept.sum(1), per_concept]) + standardized / self.deviations
        return float(loss), (gradient * self.steps).ravel()


def fit_noise_model(histograms: ScoreHistograms) -> dict[str, torch.Tensor]:
    """Return slope, offset, recall, false_positive_rate and prevalence, each of shape (concepts,)."""
    objective = NegativeLogPosterior(histograms)
    start = np.zeros(objective.steps.size)
    solution = scipy.optimize.minimize(objective, start, jac=True, method="L-BFGS-B", options={"maxiter": 100})
    slope, typical_logit, recall, false_fraction = objective.get_parameters(solution.x)
    false_positive_rate = false_fraction[:, 0] * objective.match_rate
    counts = (histograms.matched + histograms.unmatched).numpy()
    positive_counts = (counts * expit(slope * objective.scores + typical_logit)).sum(1)
    parameters = {
        "slope": slope[:, 0],
        "offset": (typical_logit - slope * _find_typical_scores(histograms).numpy())[:, 0],
        "recall": np.maximum(recall[:, 0] * objective.matched.any(1), false_positive_rate),
        "false_positive_rate": false_positive_rate,
        "prevalence": (positive_counts + 0.1) / (counts.sum(1) + 0.2),
    }
    return {name: torch.from_numpy(values).float() for name, values in parameters.items()}
