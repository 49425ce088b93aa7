"""Normalization, the modalities' weights and the ridge penalty, chosen on held-out pseudo labels of a sample."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from pipeline.evaluation.average_precision import compute_ranked_ap
from pipeline.models.normalizer import Normalizer, Scaling
from pipeline.training.data import TrainingData, VideoBlock
from pipeline.training.distributed import DistributedContext
from pipeline.training.linalg import CrossValidation, matmul_transposed
from pipeline.training.loader import FOLD_COUNT, assign_folds
from pipeline.training.normalization import DeviceNormalizer
from pipeline.training.settings import TEXT

DEFAULT_PENALTY = 4.0  # for inputs of unit length
_PENALTIES = (DEFAULT_PENALTY, 1.0, 16.0, 0.25, 64.0)
_SCALINGS = ((1.0, False), (1.0, True), (0.5, False), (0.5, True))  # power, and whether columns are standardized
_MAX_CONCEPTS = 256
_MAX_FEATURE_DIM = 2048  # wider features are tuned on this many videos, which bounds the cost


def _compute_targets(data: TrainingData) -> np.ndarray:
    """Return each pair's target. A model chose the annotated pairs, so they would reward overfitting."""
    pairs = data.pairs
    is_unannotated = pairs.annotation == 0
    is_used = is_unannotated if 4 * is_unannotated.sum() >= (pairs.annotation > 0).sum() else pairs.annotation >= 0
    return data.compute_uploader_weights(pairs.group) * is_used


class _Evaluator:
    """Cross-validated ridge regression on the sample."""

    def __init__(self, sample: VideoBlock, data: TrainingData, context: DistributedContext) -> None:
        self._features = sample.average_segments()
        self._context = context
        targets = _compute_targets(data)
        video, index = data.pairs.find_pairs(sample.row_id)
        video = video[targets[index] > 0]
        index = index[targets[index] > 0]
        concept = data.pairs.concept[index]
        counts = np.bincount(concept, minlength=data.concept_count)
        usable = np.flatnonzero((counts >= 3) & (counts < len(sample)))
        usable = usable[np.argsort(-counts[usable], kind="stable")[:_MAX_CONCEPTS]]
        # The concepts that are left out share a last row, which is dropped.
        target_row = np.full(data.concept_count, len(usable))
        target_row[usable] = np.arange(len(usable))
        y = np.zeros((len(usable) + 1, len(sample)), np.float32)
        y[target_row[concept], video] = targets[index]
        self.y = context.to_device(y[:-1])
        folds = assign_folds(sample.group, data.seed)
        self._fold_masks = [context.to_device(folds == fold) for fold in range(FOLD_COUNT)]

    def __call__(self, normalizer: Normalizer, penalties: Sequence[float]) -> list[torch.Tensor]:
        """Return, per penalty, each concept's held-out AP."""
        x = DeviceNormalizer(normalizer, self._context)(self._features)
        if x.shape[1] > len(x):  # the same inner products in fewer columns
            x = torch.linalg.cholesky(
                matmul_transposed(x, x).double() + 1e-3 * torch.eye(len(x), device=x.device)
            ).float()
        validation = CrossValidation(x)
        scores = x.new_zeros(len(penalties), *self.y.shape)
        for held_out in self._fold_masks:
            y = self.y[:, ~held_out]
            for index, weight in enumerate(validation.fit_without(held_out, y - y.mean(1, keepdim=True), penalties)):
                scores[index][:, held_out] = matmul_transposed(weight, x[held_out])
        hits = (self.y > 0).float().expand_as(scores).gather(2, scores.argsort(dim=2, descending=True, stable=True))
        return list(compute_ranked_ap(hits, 1 - hits).cpu())


def _is_clearly_better(candidate: torch.Tensor, default: torch.Tensor) -> bool:
    """Return whether the mean gain over concepts exceeds its standard error."""
    gain = candidate - default
    standard_error = float(gain.std()) / len(gain) ** 0.5 if len(gain) > 1 else 0.02
    return float(gain.mean()) > standard_error


def _select_best[Option](options: Sequence[Option], results: Sequence[torch.Tensor]) -> tuple[Option, torch.Tensor]:
    """Return the best option and its result. The first is the default, which only a clearly better one replaces."""
    better = [index for index, result in enumerate(results) if _is_clearly_better(result, results[0])]
    best = max(better, key=lambda index: float(results[index].mean()), default=0)
    return options[best], results[best]


def _create_normalizer(scalings: dict[str, Scaling], gains: dict[str, float]) -> Normalizer:
    """Return a normalizer whose content modalities have a total norm of 1, in proportion to `gains`. Text has 1."""
    norm = sum(gain**2 for gain in gains.values()) ** 0.5
    norms = {name: gains[name] / norm if name in gains else 1.0 for name in scalings}
    return Normalizer({name: dataclasses.replace(scalings[name], norm=norms[name]) for name in scalings})


def _search_gains(
    gains: dict[str, float],
    tunable: list[str],
    result: torch.Tensor,
    evaluate_gains: Callable[[dict[str, float]], torch.Tensor],
) -> dict[str, float]:
    """Return the gains after lowering, then raising, each `tunable` one in turn for as long as that clearly helps."""
    for name, factor in itertools.product(tunable, (0.6, 1 / 0.6)):
        for _ in range(4):
            candidate = gains | {name: gains[name] * factor}
            candidate_result = evaluate_gains(candidate)
            if not _is_clearly_better(candidate_result, result):
                break
            gains = candidate
            result = candidate_result
    return gains


def fit_preprocessor(
    sample: VideoBlock, data: TrainingData, context: DistributedContext, search: bool
) -> dict[str, Any]:
    """Return the ridge `penalty`, and the `scalings` of a normalizer. Without `search`, both are the defaults."""
    scalings = {name: Scaling.fit(sample.features[name]) for name in data.feature_dims}
    gains = {name: feature_dim**0.25 for name, feature_dim in data.feature_dims.items() if name != TEXT}
    is_wide = sum(data.feature_dims[name] for name in gains) > _MAX_FEATURE_DIM
    evaluator = _Evaluator(sample[:_MAX_FEATURE_DIM] if is_wide else sample, data, context)

    def evaluate_gains(gains: dict[str, float], penalties: Sequence[float]) -> list[torch.Tensor]:
        return evaluator(_create_normalizer(scalings, gains).select_modalities(gains), penalties)

    penalty = DEFAULT_PENALTY
    if search and len(evaluator.y):
        # Modalities with prompts are not tuned: names and videos are comparable only in the encoder's original space,
        # and a few titles, which favor any modality that recognizes their scenes, cannot measure its zero-shot value.
        tunable = [name for name in gains if name not in data.prompts]
        for name in tunable:
            options = [Scaling.fit(sample.features[name], *choice) for choice in _SCALINGS]
            results = [evaluator(Normalizer({name: option}), [DEFAULT_PENALTY])[0] for option in options]
            scalings[name], _ = _select_best(options, results)
        penalty, result = _select_best(_PENALTIES, evaluate_gains(gains, _PENALTIES))
        if len(gains) > 1:
            gains = _search_gains(gains, tunable, result, lambda candidate: evaluate_gains(candidate, [penalty])[0])
    return {"penalty": penalty, "scalings": _create_normalizer(scalings, gains).to_dict()}
