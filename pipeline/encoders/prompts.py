"""Prompts from a concept's name, synonyms and description, and their embeddings in an encoder's feature space."""

from collections.abc import Sequence

import numpy as np

from pipeline.encoders.settings import TRANSFORMERS_LOADER, EncoderSettings

# Together these suit objects, topics and actions. A job with many concepts uses only the first ones.
_TEMPLATES = ("a {} video", "a video about {}", "a photo of a person {}.", "a video of someone {}.")
_PROMPTS_PER_JOB = 1000
_MAX_SYNONYMS = 8


def select_templates(concept_count: int) -> tuple[str, ...]:
    return _TEMPLATES[: max(_PROMPTS_PER_JOB // concept_count, 1)]


def build_prompts(name: str, synonyms: Sequence[str], description: str, templates: Sequence[str]) -> dict[str, float]:
    """Return each prompt's weight. The name, the description, and all the synonyms each total at most 1."""
    weights = {template.format(name): 1 / len(templates) for template in templates}
    for synonym in synonyms[:_MAX_SYNONYMS]:
        weights.setdefault(synonym, 1 / max(len(synonyms[:_MAX_SYNONYMS]), 2))
    if description:
        weights.setdefault(description, 1.0)
    return weights


def normalize_l2(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-20)


def get_text_tower_revision(settings: EncoderSettings) -> int:
    """Return the revision of the code that embeds this encoder's prompts. Vectors of an earlier one are stale."""
    is_custom_siglip = settings.encoder == "siglip2" and bool(settings.weights)
    return 2 if settings.traits.loader == TRANSFORMERS_LOADER or is_custom_siglip else 1


def embed_texts(settings: EncoderSettings, texts: list[str]) -> np.ndarray:
    """Return unit vectors of shape (len(texts), feature_dim)."""
    from pipeline.encoders.encoder import load_text_tower

    return normalize_l2(load_text_tower(settings)(texts).numpy())
