"""Inference for boosted-CRF fusion: each round updates a concept's log-odds from those of its related concepts."""

from dataclasses import dataclass

import numpy as np

from pipeline.storage.schema import stored_field


def compute_fusion_inputs(initial_logits: np.ndarray, logits: np.ndarray, related: np.ndarray) -> np.ndarray:
    """Return the (videos, fused, 2 * related) probabilities of the related concepts: initial, then current."""
    return np.concatenate([(1 + np.tanh(values[:, related] / 2)) / 2 for values in (initial_logits, logits)], axis=2)


@dataclass(frozen=True)
class Fusion:
    concepts: np.ndarray = stored_field("concepts")  # (fused,) the concepts that fusion is predicted to improve
    related: np.ndarray = stored_field("related")  # (fused, related)
    weights: np.ndarray = stored_field("weights")  # (rounds, fused, 2 * related)
    biases: np.ndarray = stored_field("biases")  # (rounds, fused)

    def compute_logits(self, initial_logits: np.ndarray) -> np.ndarray:
        """Return the fused (videos, concepts) log-odds from those of the independent classifiers."""
        logits = initial_logits.copy()
        for weights, biases in zip(self.weights, self.biases, strict=True):
            inputs = compute_fusion_inputs(initial_logits, logits, self.related)
            logits[:, self.concepts] += np.einsum("vcr,cr->vc", inputs, weights) + biases
        return logits
