"""Embeds the concepts' prompts for each modality that has a text encoder, and caches the vectors in the output."""

import functools
from collections.abc import Callable

import numpy as np
import polars as pl

from pipeline.data.feature_store.store import FeatureStore
from pipeline.encoders import background, prompts
from pipeline.encoders.spec import EncoderSpec
from pipeline.labeling.words import split_camel_case
from pipeline.readers.concepts import Concept
from pipeline.stages.stage import Context
from pipeline.storage.artifact import Artifact, ManifestEntry, read_frame, write_frame
from pipeline.storage.hashing import hash_to_key
from pipeline.training.data import Prompts
from pipeline.training.settings import TEXT

TextEncoder = Callable[[list[str]], np.ndarray]
_MAX_IN_PROCESS_TEXTS = 2000


def _embed_sentences(model_name: str, texts: list[str]) -> np.ndarray:
    from pipeline.labeling.sentences import embed_titles

    return embed_titles(model_name, pl.Series(texts))


def find_text_encoders(context: Context, feature_store: FeatureStore) -> dict[str, TextEncoder]:
    """Return a text encoder for each modality in which the job's method uses the concepts' names."""
    job = context.job
    encoders: dict[str, TextEncoder] = {}
    for name, features in feature_store.features.items():
        if name in job.features and job.train.uses_names and "sampling" in features.artifact.metadata:
            spec = EncoderSpec.from_metadata(job.features[name], features.artifact.metadata)
            if spec.reads_text:
                encoders[name] = functools.partial(prompts.embed_texts, spec.settings)
        elif name == TEXT and job.train.uses_cotraining and job.text and job.text.encoder == "sentence":
            encoders[name] = functools.partial(_embed_sentences, job.text.embeddings)
    return encoders


def _get_text_tower_revision(context: Context, modality: str) -> int:
    settings = context.job.features.get(modality)
    return prompts.get_text_tower_revision(settings) if settings else 1


def open_prompt_cache(context: Context, modality: str) -> Artifact[ManifestEntry]:
    key_parts: list[object] = ["prompts", context.feature_store.features[modality].key]
    if (revision := _get_text_tower_revision(context, modality)) > 1:
        key_parts.append(revision)
    return context.output.open_artifact(f"fitted/{hash_to_key(*key_parts)}", ManifestEntry)


def _embed_cached(context: Context, modality: str, encoder: TextEncoder, texts: list[str]) -> dict[str, np.ndarray]:
    """Return vectors by text. The encoder is loaded only if some text is new."""
    cache = open_prompt_cache(context, modality)
    vectors = {}
    if cache.entries:
        frame = read_frame(cache.get_location("prompts"))
        vectors = dict(zip(frame["text"], frame["vector"].to_numpy(), strict=True))
    if new_texts := [text for text in dict.fromkeys(texts) if text not in vectors]:
        with context.timings.track_task("reading the names", len(new_texts), "texts"):
            in_process = len(new_texts) < _MAX_IN_PROCESS_TEXTS
            [new_vectors] = context.executor.map_on_device(encoder, [new_texts], in_process, cpus=16)
        vectors |= dict(zip(new_texts, new_vectors, strict=True))
        frame = pl.DataFrame({"text": list(vectors), "vector": np.stack(list(vectors.values()))})
        cache.put_entry("prompts", write_frame(cache.directory, "prompts", frame))
    return vectors


def _weight_prompts(concept: Concept, templates: tuple[str, ...]) -> dict[str, float]:
    name = concept.name if " " in concept.name else split_camel_case(concept.name)
    return prompts.build_prompts(name, concept.synonyms, concept.description, templates)


def build_prompts(context: Context, modality: str, encoder: TextEncoder, concepts: list[Concept]) -> Prompts:
    """Return the prompt vectors: of bare names for the text modality, and of names in templates for content."""
    probe_template = "{}" if modality == TEXT else background.TEMPLATE
    templates = (probe_template,) if modality == TEXT else prompts.select_templates(len(concepts))
    weighted_texts = [
        [_weight_prompts(concept, templates) for concept in concepts],
        [_weight_prompts(concept, (probe_template,)) for concept in concepts],
        [{probe_template.format(term): 1.0} for term in background.TERMS],
    ]
    texts = [text for rows in weighted_texts for weights in rows for text in weights]
    vectors = _embed_cached(context, modality, encoder, texts)

    def average_vectors(rows: list[dict[str, float]]) -> np.ndarray:
        sums = [sum(weight * vectors[text] for text, weight in row.items()) for row in rows]
        return prompts.normalize_l2(np.array(sums))

    return Prompts(*map(average_vectors, weighted_texts))
