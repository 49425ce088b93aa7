"""Step 4 of the learner: ridge heads from soft labels."""

import dataclasses
import functools
from dataclasses import dataclass

import numpy as np
import torch

from pipeline.training import ridge
from pipeline.training.checkpointing import PassRunner
from pipeline.training.data import LabelPairs
from pipeline.training.loader import DataLoader
from pipeline.training.settings import CONCAT, TEXT, TrainSettings

_MIN_PENALTY_FRACTION = 0.1


def convert_matches(pairs: LabelPairs) -> LabelPairs:
    """Return soft labels, whose `confidence` is a probability, in which every match is certain."""
    return dataclasses.replace(pairs, confidence=pairs.is_matched.astype(np.float32))


@dataclass(frozen=True)
class HeadFitter:
    loader: DataLoader
    gram: torch.Tensor
    settings: TrainSettings
    tuned_penalty: float
    passes: PassRunner

    @functools.cached_property
    def head_names(self) -> list[str]:
        """The heads that vote, content first. A single content modality equals `CONCAT`, and is omitted."""
        columns = self.loader.columns
        has_one_head = self.settings.method == "online-well" or "modalities" in self.settings.without
        requested = self.settings.voters or ([CONCAT] if has_one_head else list(columns))
        if CONCAT in requested or requested == [TEXT]:
            return [CONCAT, *(name for name in columns if name in requested and columns[name] != columns[CONCAT])]
        return [name for name in columns if name in requested]

    def _compute_targets(self, labels: LabelPairs) -> np.ndarray:
        """Return weighted regression targets. That of a wrong pair is negative, in proportion to its probability.

        X'X is shared by all concepts, so an annotation's weight w is applied to its target, as w / (1 + (w - 1) * h).
        The leverage h is high in a small corpus, where a head already fits each single label.
        """
        data = self.loader.data
        leverage = 1 / (1 + data.video_count / sum(self.loader.content_normalizer.feature_dims.values()))
        weight = self.settings.hyperparameters.annotation_weight
        gain = weight / (1 + (weight - 1) * leverage)
        annotated = np.where(labels.annotation > 0, gain, (1 - gain) * labels.confidence)
        targets = np.where(labels.annotation == 0, labels.confidence, annotated)
        weights = data.compute_sampling_weights(labels.row_id) * data.compute_uploader_weights(labels.group)
        return (targets * weights).astype(np.float32)

    def compute_penalty(self, labels: LabelPairs) -> float:
        """Return the penalty that was tuned on the raw matches, lowered as far as `labels` have less noise."""
        data = self.loader.data
        probabilities = labels.apply_annotations(labels.confidence)
        true_matches = probabilities[labels.is_matched].sum()
        precision = true_matches / max(labels.is_matched.sum(), 1)
        # Labels that the names add are new information, unlike those that a head recovers for itself.
        recall = true_matches / max(probabilities.sum(), 1e-6) if data.content_prompts else 1.0
        # Under a budget the weighted moments are those of a larger corpus, though as noisy as the sample's.
        budget_factor = (data.represented_video_count / data.video_count) ** 0.5
        return self.tuned_penalty * max(float(precision * recall), _MIN_PENALTY_FRACTION) * budget_factor

    def accumulate_cross(self, step: str, labels: LabelPairs, attention: ridge.FoldHeads | None) -> torch.Tensor:
        """Return Y'X per fold, in one pass. `attention` assigns the label of a long video to its segments."""
        arguments = (self.loader.replace_pairs(labels), self._compute_targets(labels), attention)
        return self.passes.run_once(f"{step} heads", ridge.accumulate_cross, *arguments).to(self.gram.device)

    def solve_heads(self, cross: torch.Tensor, penalty: float) -> dict[str, ridge.FoldHeads]:
        heads = {}
        for name in self.head_names:
            norm = 1.0 if name == CONCAT else self.loader.normalizer.scalings[name].norm
            heads[name] = ridge.solve_heads(self.gram, cross, self.loader.columns[name], penalty * norm**2)
        return heads

    def fit_heads(self, step: str, labels: LabelPairs, attention: ridge.FoldHeads | None) -> dict[str, ridge.FoldHeads]:
        return self.solve_heads(self.accumulate_cross(step, labels, attention), self.compute_penalty(labels))

    def fit_content_head(self, step: str, labels: LabelPairs, attention: ridge.FoldHeads | None) -> ridge.FoldHeads:
        return self.fit_heads(step, labels, attention)[self.head_names[0]]
