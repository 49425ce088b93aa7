"""Hierarchical Platt scaling: the probability that a pair is true, from its log-odds and a few judged pairs.

Each concept has its own offset and slope. Their Gaussian prior is centered on the mean over all concepts, so a concept
with few judged pairs borrows from the others. The mean has the same prior, centered on unchanged log-odds.
"""

import numpy as np

from pipeline.evaluation.histograms import BIN_LOGITS
from pipeline.models.model import compute_probabilities

_IDENTITY = np.array([0.0, 1.0])  # offset and slope
_PRIOR_PRECISION = 1 / np.array([1.0, 0.3]) ** 2  # inverse variances of the offset and the slope
_DESIGN = np.stack([np.ones_like(BIN_LOGITS), BIN_LOGITS])  # (2, bins)
_MAX_ITERATIONS = 100
_MAX_STEP_HALVINGS = 20
_TOLERANCE = 1e-3


def _compute_losses(
    parameters: np.ndarray, prior_mean: np.ndarray, hit_counts: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """Return the (concepts,) negative log-posterior of the (concepts, 2) `parameters`."""
    logits = parameters @ _DESIGN
    penalties = (parameters - prior_mean) ** 2 @ _PRIOR_PRECISION / 2
    return (counts * np.logaddexp(0, logits) - hit_counts * logits).sum(axis=1) + penalties


def _take_newton_step(
    parameters: np.ndarray, prior_mean: np.ndarray, hit_counts: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """Return the parameters after one Newton step, which is halved for each concept whose loss it would increase."""
    probabilities = compute_probabilities(parameters @ _DESIGN)
    gradients = (counts * probabilities - hit_counts) @ _DESIGN.T + (parameters - prior_mean) * _PRIOR_PRECISION
    variances = counts * probabilities * (1 - probabilities)
    hessians = np.tensordot(variances, _DESIGN[:, None] * _DESIGN, (1, 2)) + np.diag(_PRIOR_PRECISION)
    steps = np.linalg.solve(hessians, gradients[..., None])[..., 0]
    losses = _compute_losses(parameters, prior_mean, hit_counts, counts)
    rows = np.flatnonzero(np.abs(steps).max(axis=1) > _TOLERANCE)
    for _ in range(_MAX_STEP_HALVINGS):
        new_losses = _compute_losses(parameters[rows] - steps[rows], prior_mean, hit_counts[rows], counts[rows])
        rows = rows[new_losses > losses[rows]]
        steps[rows] /= 2
    return parameters - steps


def estimate_probabilities(hit_counts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the (concepts, bins) probability of being true, from the histograms of the true and of all pairs."""
    prior_mean = _IDENTITY
    parameters = np.tile(_IDENTITY, (len(counts), 1))
    for _ in range(_MAX_ITERATIONS):
        previous = parameters
        parameters = _take_newton_step(parameters, prior_mean, hit_counts, counts)
        prior_mean = (parameters.sum(axis=0) + _IDENTITY) / (len(parameters) + 1)
        if np.abs(parameters - previous).max(initial=0) < _TOLERANCE:
            break
    return compute_probabilities(parameters @ _DESIGN)
