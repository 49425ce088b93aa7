"""Zero-shot evidence from a concept's name: a linear voter, and a probability that the concept is present."""

from dataclasses import dataclass

import numpy as np
import torch

from pipeline.encoders import background
from pipeline.encoders.prompts import normalize_l2
from pipeline.training import ridge
from pipeline.training.data import Prompts
from pipeline.training.linalg import matmul_transposed
from pipeline.training.loader import FOLD_COUNT, Batch, DataLoader
from pipeline.training.settings import TEXT, Hyperparameters

_MIN_CATEGORY_SIMILARITY = 0.5  # of a name to a broad category, after centering on the generic prompts


def build_name_heads(loader: DataLoader, gram: torch.Tensor, modality: str) -> ridge.FoldHeads:
    """Return the standardized cosine to each name, minus the mean cosine to the generic prompts."""
    prompts = loader.data.prompts[modality]
    directions = loader.project_directions(modality, prompts.concepts - prompts.background.mean(0))
    weight = loader.context.to_device(directions.astype(np.float32))
    columns = loader.columns[modality]
    mean, covariance = ridge.compute_mean_covariance(gram.sum(0), columns)
    deviations = ridge.compute_deviations(weight, covariance)
    # Titles share one scale, so that a name that resembles no title scores low for all.
    weight = weight / (deviations.mean() if modality == TEXT else deviations[:, None])
    return ridge.FoldHeads(columns, weight.expand(FOLD_COUNT + 1, -1, -1), (-weight @ mean).expand(FOLD_COUNT + 1, -1))


def compute_name_similarities(prompts: Prompts, concepts: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the cosines between two sets of text vectors, after centering on the generic prompts."""
    center = prompts.background.mean(0)
    return normalize_l2(concepts - center) @ normalize_l2(others - center).T


def _find_category_members(prompts: Prompts) -> np.ndarray:
    """Return a (concepts, terms) mask of the generic prompts that imply each concept, if it is a broad category."""
    similarities = compute_name_similarities(prompts, prompts.probes, prompts.background)
    members = np.zeros(similarities.shape, bool)
    for index, category in enumerate(background.CATEGORIES):
        is_category = (similarities.argmax(1) == index) & (similarities[:, index] > _MIN_CATEGORY_SIMILARITY)
        members[is_category] = np.isin(background.TERMS, background.list_members(category))
    return members


@dataclass(frozen=True)
class ZeroShotPrior:
    """Compares a video's cosine to a name with its cosines to the generic prompts.

    It uses no statistic of the corpus and no other concept, so it can predict that a concept is absent.
    """

    loader: DataLoader
    hyperparameters: Hyperparameters
    directions: dict[str, torch.Tensor]  # per modality, the concepts' probes and then the generic prompts
    categories: torch.Tensor  # the concepts that are broad categories
    members: torch.Tensor  # (categories, terms) 1 for the generic prompts that imply each

    @classmethod
    def from_loader(cls, loader: DataLoader, hyperparameters: Hyperparameters) -> ZeroShotPrior | None:
        """Return None if no content encoder reads text."""
        prompts = loader.data.content_prompts
        if not prompts:
            return None
        to_device = loader.context.to_device
        directions = {
            name: to_device(np.vstack([vectors.probes, vectors.background], dtype=np.float32))
            for name, vectors in prompts.items()
        }
        members = _find_category_members(next(iter(prompts.values())))
        categories = np.flatnonzero(members.any(1))
        return cls(loader, hyperparameters, directions, to_device(categories), to_device(members[categories]).float())

    def compute_logits(self, batch: Batch) -> torch.Tensor:
        """Return (concepts, videos) log-odds; NaN for a video that lacks every modality whose encoder reads text."""
        concept_count = self.loader.data.concept_count

        def standardize_scores(scores: torch.Tensor) -> torch.Tensor:
            generic = scores[concept_count:]
            return (scores - generic.mean(0)) / generic.std(0)

        features = {name: self.loader.context.to_device(batch.block.features[name]) for name in self.directions}
        per_encoder = [standardize_scores(matmul_transposed(self.directions[name], x)) for name, x in features.items()]
        logit_scale = self.hyperparameters.zero_shot_logit_scale
        scores = standardize_scores(torch.stack(per_encoder).nansum(0)) * logit_scale
        logits = scores[:concept_count] - logit_scale * self.hyperparameters.zero_shot_threshold
        # A category's own name is vague, so its members' odds are divided by those of all other generic prompts.
        generic_odds = scores[concept_count:].exp()
        support = scores[self.categories].exp() + self.members @ generic_odds
        logits[self.categories] = (support / ((1 - self.members) @ generic_odds)).log() + 1
        return batch.pool_videos(logits)
