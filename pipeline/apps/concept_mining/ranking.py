"""Ranking of frequent phrases as concepts. Candidates come from a sample, and are then counted in the entire corpus."""

import functools
from typing import Any

import numpy as np
import polars as pl

from pipeline.apps.concept_mining import filler
from pipeline.apps.concept_mining.phrases import Phrase, find_frequent_phrases, is_distinct_kind, is_variant
from pipeline.apps.concept_mining.picturable import predict_picturability
from pipeline.data.catalog.catalog import Catalog
from pipeline.data.catalog.rows import read_rows
from pipeline.data.feature_store.store import FeatureStore, read_shard_group
from pipeline.encoders.prompts import normalize_l2
from pipeline.errors import InputError
from pipeline.labeling.exact import WordMatcher
from pipeline.models.normalizer import Normalizer, Scaling
from pipeline.readers.concepts import Concept
from pipeline.readers.metadata import BASIC_TEXT_FIELDS
from pipeline.runtime.executor import Executor
from pipeline.storage.artifact import read_frame
from pipeline.storage.timings import Timings

_TEXT_SAMPLE_SIZE = 200_000
_FEATURE_SAMPLE_SIZE = 20_000
_MAX_IN_PROCESS_VIDEOS = 500_000
_SYNONYM_SIMILARITY = 0.93  # the cosine of two phrases
_MAX_SYNONYMS = 5
_PICTURABILITY_EXPONENT = 4

_get_matcher = functools.lru_cache(1)(WordMatcher)


def _sample_shards(catalog: Catalog, video_count: int) -> list[str]:
    """Return evenly spaced shards that contain about `video_count` videos in total."""
    return list(catalog.active_shards)[:: 1 + catalog.count_videos() // (video_count + 1)]


def _read_active_texts(rows: str | pl.DataFrame, text_location: str) -> pl.DataFrame:
    catalog_rows = read_rows(rows).select("place", "group", "live")
    return catalog_rows.hstack(read_frame(text_location).select(*BASIC_TEXT_FIELDS, "language")).filter("live")


def _count_matches(concepts: tuple[Concept, ...], shard: tuple[str | pl.DataFrame, str]) -> tuple[int, pl.DataFrame]:
    """Return the shard's video count and, by concept and group, the count of matching `videos` and one row id."""
    texts = _read_active_texts(*shard)
    matches = _get_matcher(concepts)(texts.select(*BASIC_TEXT_FIELDS, "language"))
    matches = matches.select("concept").hstack(texts.select("place", "group")[matches["row"]])
    return len(texts), matches.group_by("concept", "group").agg(pl.col("place").min(), videos=pl.len())


def _rate_phrases(
    phrases: list[Phrase], texts: pl.DataFrame, executor: Executor
) -> tuple[list[Phrase], np.ndarray, np.ndarray]:
    """Return the phrases that do not only add filler to another, with their picturability and their embeddings."""
    names = [phrase.spellings[0] for phrase in phrases]
    [filler_probabilities] = executor.map_on_device(filler.predict_filler_probabilities, [names], in_process=True)
    phrases = filler.remove_padded_phrases(phrases, filler_probabilities)
    names = [phrase.spellings[0] for phrase in phrases]
    [(picturability, vectors)] = executor.map_on_device(predict_picturability, [names], in_process=True)
    picturability = picturability * [filler.compute_filler_penalty(phrase, filler_probabilities) for phrase in phrases]
    by_name = dict(zip(names, picturability.tolist(), strict=True))
    inferred = filler.infer_picturability_from_context(texts, by_name, filler_probabilities)
    return phrases, np.maximum(picturability, [inferred.get(name, 0) for name in names]), vectors


def _merge_synonyms(
    phrases: list[Phrase], picturability: np.ndarray, vectors: np.ndarray, max_concepts: int
) -> list[tuple[Concept, float]]:
    """Return the top concepts and their picturability. A translation or variant of a better phrase is its synonym."""

    def is_synonym(index: int, other: int) -> bool:
        is_similar = vectors[other] @ vectors[index] >= _SYNONYM_SIMILARITY
        pair = phrases[index], phrases[other]
        return (is_similar and not is_distinct_kind(*pair)) or is_variant(*pair)

    scores = np.array([len(phrase.uploaders) for phrase in phrases]) * picturability**_PICTURABILITY_EXPONENT
    spellings: dict[int, list[str]] = {}
    for index in np.argsort(-scores, kind="stable").tolist():
        representative = next((other for other in spellings if is_synonym(index, other)), index)
        if representative in spellings or len(spellings) < max_concepts:
            spellings.setdefault(representative, []).extend(phrases[index].spellings)
    return [
        (Concept(name, tuple(synonyms[:_MAX_SYNONYMS])), float(picturability[index]))
        for index, (name, *synonyms) in spellings.items()
    ]


def _compute_coherence(corpus: FeatureStore, matches: pl.DataFrame, concept_count: int) -> np.ndarray:
    """Return the (concepts,) mean cosine between different uploaders' videos: 0 at random, and NaN for too few."""
    sampled_names = _sample_shards(corpus.catalog, _FEATURE_SAMPLE_SIZE)
    rows, features = read_shard_group([shard for shard in corpus.list_shards("all") if shard.name in sampled_names])
    scalings = {name: Scaling.fit(values[:4000], 0.5, standardize=True) for name, values in features.items()}
    x = normalize_l2(Normalizer(scalings)(features))
    sums = np.zeros((concept_count, x.shape[1]))
    counts = np.zeros(concept_count)
    for (concept,), videos in matches.join(rows.select("place").with_row_index(), on="place").group_by("concept"):
        sums[concept] = x[videos["index"].to_numpy()].sum(axis=0)
        counts[concept] = len(videos)
    return np.where(counts >= 3, (np.square(sums).sum(axis=1) - counts) / (counts * (counts - 1)).clip(1), np.nan)


def suggest_concepts(corpus: FeatureStore, top: int, executor: Executor, timings: Timings) -> list[dict[str, Any]]:
    """Return the `top` suggestions. `corpus` must contain only complete modalities, and may have none."""
    catalog = corpus.catalog
    shards = {
        shard: (catalog.get_row_source(shard), catalog.texts.get_location(shard)) for shard in catalog.active_shards
    }
    sample = pl.concat(
        _read_active_texts(*shards[shard]).select("title", "tags", "group")
        for shard in _sample_shards(catalog, _TEXT_SAMPLE_SIZE)
    )
    phrases = find_frequent_phrases(sample, 3 if len(sample) >= 200 else 2, max_phrases=max(600, 10 * top))
    if not phrases:
        raise InputError("No phrase is in the titles or tags of several uploaders. Set `metadata`, or add videos.")
    phrases, probabilities, vectors = _rate_phrases(phrases, sample, executor)
    concepts, picturability = zip(*_merge_synonyms(phrases, probabilities, vectors, 2 * top + 20), strict=True)
    shard_matches = []
    with timings.track_task("counting", catalog.count_videos()) as advance:
        count_matches = functools.partial(_count_matches, concepts)
        use_ray = catalog.count_videos() > _MAX_IN_PROCESS_VIDEOS
        for video_count, matches in executor.map_items(count_matches, list(shards.values()), use_ray):
            shard_matches.append(matches)
            advance(video_count)
    matches = pl.concat(shard_matches).group_by("concept", "group").agg(pl.col("place").min(), pl.col("videos").sum())
    video_counts = np.bincount(matches["concept"], matches["videos"], len(concepts))
    uploader_counts = np.bincount(matches["concept"], minlength=len(concepts))
    scores = uploader_counts * np.array(picturability) ** _PICTURABILITY_EXPONENT
    coherence = (
        _compute_coherence(corpus, matches, len(concepts)) if corpus.features else np.full(len(concepts), np.nan)
    )
    if not np.isnan(coherence).all():
        scores *= np.nan_to_num(coherence, nan=np.nanmedian(coherence) / 2).clip(0) + 0.1 * abs(np.nanmedian(coherence))
    return [
        {
            "concept": concepts[index].name,
            "videos": int(video_counts[index]),
            "uploaders": int(uploader_counts[index]),
            "synonyms": list(concepts[index].synonyms),
            "picturable": round(picturability[index], 2),
            "coherence": None if np.isnan(coherence[index]) else round(float(coherence[index]), 3),
        }
        for index in np.argsort(-scores, kind="stable")[:top]
    ]
