"""Fitting boosted-CRF fusion to held-out classifier scores."""

import numpy as np
import torch
from scipy.special import expit

from pipeline.evaluation.average_precision import compute_average_precision
from pipeline.models.fusion import Fusion, compute_fusion_inputs
from pipeline.training.linalg import CrossValidation

_RELATED_CONCEPT_COUNT = 6
_BOOSTING_ROUNDS = 3
_STEP_SIZE = 0.5
_NEWTON_PENALTY = 4.0
_MIN_POSITIVES = 10
_MAX_CONCEPTS = 1000
_RIDGE_PENALTY = 3.0
_VALIDATION_FOLD_COUNT = 4
_CRITICAL_T = 2.35  # of a one-sided t-test at 5% over the validation folds


def compute_held_out_logits(x: np.ndarray, y: np.ndarray, folds: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Return cross-validated ridge scores, rescaled to the mean and standard deviation of `logits`."""
    x = x - x.mean(axis=0)
    if x.shape[1] > len(x):
        x = np.linalg.qr(x.T).R.T  # the same inner products in fewer columns
    validation = CrossValidation(torch.tensor(x, dtype=torch.float32))
    targets = torch.tensor((y - y.mean(axis=0)).T, dtype=torch.float32)
    scores = np.zeros_like(logits)
    for fold in np.unique(folds):
        is_held_out = torch.from_numpy(folds == fold)
        weights = validation.fit_without(is_held_out, targets[:, ~is_held_out], [_RIDGE_PENALTY])[0].numpy().T
        deviations = (x[folds != fold] @ weights).std(axis=0)
        scores[folds == fold] = x[folds == fold] @ weights / (deviations + 1e-9)
    return scores * logits.std(axis=0) + logits.mean(axis=0)


def compute_mutual_information(labels: np.ndarray, concepts: np.ndarray) -> np.ndarray:
    """Return the (len(concepts), all concepts) mutual information between the columns of `labels`."""
    both = labels[:, concepts].T @ labels / len(labels)
    a = labels[:, concepts].mean(axis=0)[:, None]
    b = labels.mean(axis=0)
    cells = [(both, a * b), (a - both, a * (1 - b)), (b - both, (1 - a) * b), (1 - a - b + both, (1 - a) * (1 - b))]
    return np.sum([joint * np.log((joint.clip(0) + 1e-9) / (product + 1e-9)) for joint, product in cells], axis=0)


def _fit_boosting(initial_logits: np.ndarray, y: np.ndarray, concepts: np.ndarray, related: np.ndarray) -> Fusion:
    """Take damped Newton steps on the logistic loss. Each is a weighted linear fit, where the paper uses SVMs."""
    logits = initial_logits.copy()
    steps = np.zeros((_BOOSTING_ROUNDS, len(concepts), 2 * related.shape[1] + 1), np.float32)
    for round_steps in steps:
        previous_logits = logits.copy()
        for index, concept in enumerate(concepts):
            inputs = compute_fusion_inputs(initial_logits, previous_logits, related[index : index + 1])[:, 0]
            inputs = np.column_stack([inputs, np.ones(len(y))])
            probability = expit(previous_logits[:, concept])
            hessian = (inputs.T * (probability * (1 - probability))) @ inputs + _NEWTON_PENALTY * np.eye(
                inputs.shape[1]
            )
            round_steps[index] = _STEP_SIZE * np.linalg.solve(hessian, inputs.T @ (y[:, concept] - probability))
            logits[:, concept] += inputs @ round_steps[index]
    return Fusion(concepts, related, weights=steps[..., :-1].copy(), biases=steps[..., -1].copy())


def fit_fusion(logits: np.ndarray, weights: np.ndarray, is_labeled: np.ndarray, folds: np.ndarray) -> Fusion | None:
    """Return the fusion of the concepts whose cross-validated AP it improves significantly, or None if there are none.

    The held-out `logits`, the examples' `weights` and `is_labeled` are (videos, concepts).
    """
    positive_counts = (weights > 0.5).sum(axis=0)
    concepts = np.sort(np.argsort(-positive_counts)[: min((positive_counts >= _MIN_POSITIVES).sum(), _MAX_CONCEPTS)])
    if not len(concepts) or logits.shape[1] < 2:
        return None
    information = compute_mutual_information(weights, concepts)
    information[np.arange(len(concepts)), concepts] = -np.inf
    related = np.argsort(-information, axis=1)[:, : min(_RELATED_CONCEPT_COUNT, logits.shape[1] - 1)]
    gains = np.zeros((_VALIDATION_FOLD_COUNT, len(concepts)))
    for fold in range(_VALIDATION_FOLD_COUNT):
        is_held_out = folds % _VALIDATION_FOLD_COUNT == fold
        fusion = _fit_boosting(logits[~is_held_out], weights[~is_held_out], concepts, related)
        labels = is_labeled[is_held_out][:, concepts]
        fused_ap = compute_average_precision(fusion.compute_logits(logits[is_held_out])[:, concepts], labels)
        gains[fold] = fused_ap - compute_average_precision(logits[is_held_out][:, concepts], labels)
    is_improved = gains.mean(axis=0) > _CRITICAL_T * gains.std(axis=0, ddof=1) / _VALIDATION_FOLD_COUNT**0.5
    return _fit_boosting(logits, weights, concepts[is_improved], related[is_improved]) if is_improved.any() else None
