"""Embedding matching: a concept matches a video whose text is semantically similar, even if the name is absent.

The log-odds are a weighted sum of the similarity of a word of the title to the concept's name, that of the entire text
to the concept's prototype, that of the text to the nearest of all concepts, and a prior for the concept.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl
import safetensors.numpy
import torch

from pipeline.encoders.prompts import normalize_l2
from pipeline.labeling.exact import WordMatcher
from pipeline.labeling.sentences import embed_sentences
from pipeline.labeling.settings import MatcherSettings
from pipeline.labeling.words import STOP_WORDS, clean_texts, split_camel_case, split_words
from pipeline.readers.concepts import Concept

DEFAULT_THRESHOLD = 0.1
# Rounded coefficients of a logistic regression on YouTube titles and YouTube-8M's labels; see docs/benchmarks.md.
_WORD_WEIGHT = 12.0
_EXACT_MATCH_WEIGHT = 0.4
_TEXT_WEIGHT = 7.4
_COMPETITOR_WEIGHT = 3.2
_FREQUENCY_WEIGHT = 0.9
_GENERALITY_WEIGHT = 0.4
_CENTROID_WEIGHT = 7.7
_BIAS = -5.5
_MIN_WORD_SIMILARITY = 0.8  # a lower cosine between a word and a name is ignored
_MIN_TEXT_SIMILARITY = 0.35  # required of the text if it has no similar word
_NEIGHBOR_COUNT = 20
_EXAMPLE_WEIGHT = 0.5  # in a prototype, of a text that contains the name; that of the name is 1
_MAX_EFFECTIVE_EXAMPLES = 20  # more examples share the same total weight
_MAX_FITTING_TEXTS = 4000
# Shrinks the mean of the names to that of the texts: the mean of a few names is their topic, not a common offset.
_CENTROID_PSEUDO_COUNT = 100
_MATCH_BATCH_SIZE = 2048
_CENTROID = "centre"  # the stored name of the mean text vector


def _join_fields(texts: pl.DataFrame) -> list[str]:
    joined = texts.select(pl.concat_str(pl.exclude("language").str.slice(0, 1000), separator=". ", ignore_nulls=True))
    return clean_texts(joined.to_series()).str.slice(0, 400).to_list()


def _compute_generality(vectors: np.ndarray) -> np.ndarray:
    """Return each concept's log in-degree in the nearest-neighbor graph, which is high for one like "video game"."""
    count = min(_NEIGHBOR_COUNT + 1, len(vectors))
    batches = np.array_split(vectors, 1 + len(vectors) // 1024)
    neighbors = np.concatenate([np.argpartition(-batch @ vectors.T, count - 1)[:, :count] for batch in batches])
    return np.log(np.bincount(neighbors.ravel(), minlength=len(vectors)).clip(1) * (_NEIGHBOR_COUNT + 1) / count)


def _compute_prototypes(name_vectors: np.ndarray, text_vectors: np.ndarray, matches: pl.DataFrame) -> np.ndarray:
    """Return the normalized, weighted sum of each concept's name and the texts that contain it."""
    sums = np.zeros_like(name_vectors)
    np.add.at(sums, matches["concept"].to_numpy(), text_vectors[matches["row"].to_numpy()])
    counts = np.bincount(matches["concept"], minlength=len(name_vectors))
    weights = _EXAMPLE_WEIGHT * _MAX_EFFECTIVE_EXAMPLES / counts.clip(_MAX_EFFECTIVE_EXAMPLES)
    return normalize_l2(name_vectors + weights[:, None] * sums)


def fit(concepts: Sequence[Concept], settings: MatcherSettings, texts: pl.DataFrame) -> bytes:
    """Return the concepts' vectors and their prior log-odds in this corpus, as safetensors."""
    names = [concept.name if " " in concept.name else split_camel_case(concept.name) for concept in concepts]
    vectors = embed_sentences(settings.model, names)
    step = 1 + len(texts) // _MAX_FITTING_TEXTS
    text_vectors = embed_sentences(settings.model, _join_fields(texts[::step]) or [""])
    centroid = text_vectors.mean(axis=0)
    matches = WordMatcher(concepts)(texts).filter(pl.col("confidence") > 0)
    sample_matches = matches.filter(pl.col("row") % step == 0).with_columns(pl.col("row") // step)
    mean_name = (vectors.sum(axis=0) + _CENTROID_PSEUDO_COUNT * centroid) / (len(vectors) + _CENTROID_PSEUDO_COUNT)
    centered_names = normalize_l2(vectors - mean_name)
    match_rate = np.bincount(matches["concept"], minlength=len(vectors)) / max(len(texts), 1)
    prior = _BIAS + _FREQUENCY_WEIGHT * np.log1p(2000 * match_rate.clip(max=0.01))
    tensors = {
        "vectors": vectors,
        _CENTROID: centroid,
        "names": centered_names,
        "prototypes": _compute_prototypes(centered_names, normalize_l2(text_vectors - centroid), sample_matches),
        "prior": prior + _GENERALITY_WEIGHT * _compute_generality(vectors) - _CENTROID_WEIGHT * vectors @ centroid,
    }
    return safetensors.numpy.save({name: array.astype(np.float32) for name, array in tensors.items()})


class EmbeddingMatcher:
    def __init__(self, concepts: Sequence[Concept], settings: MatcherSettings, fitted: bytes) -> None:
        self._word_matcher = WordMatcher(concepts)
        self._model_name = settings.model
        self._tensors = safetensors.numpy.load(fitted)
        self._threshold = settings.threshold or DEFAULT_THRESHOLD
        self._word_cache: dict[str, tuple[np.ndarray, np.ndarray]] = {}  # by word: similar concepts, and margins

    def _compute_word_margins(self, texts: pl.DataFrame) -> np.ndarray:
        """Return (videos, concepts) margins of the most similar word over `_MIN_WORD_SIMILARITY`, or 0."""
        word_sets = [set(split_words(text)[:30]) - STOP_WORDS for text in _join_fields(texts.select(texts.columns[:2]))]
        new_words = sorted(set().union(*word_sets) - self._word_cache.keys())
        similarities = embed_sentences(self._model_name, new_words) @ self._tensors["vectors"].T
        for word, margins in zip(new_words, similarities - _MIN_WORD_SIMILARITY, strict=True):
            self._word_cache[word] = np.flatnonzero(margins > 0), margins[margins > 0]
        result = np.zeros((len(texts), len(self._tensors["prior"])), np.float32)
        for row, words in enumerate(word_sets):
            for concepts, margins in map(self._word_cache.__getitem__, words):
                result[row, concepts] = np.maximum(result[row, concepts], margins)
        return result

    def _match_batch(self, texts: pl.DataFrame) -> pl.DataFrame:
        exact_matches = self._word_matcher(texts)
        exact_rows = exact_matches["row"].to_numpy()
        exact_concepts = exact_matches["concept"].to_numpy()
        exact_cells = (exact_rows, exact_concepts)
        word_margins = self._compute_word_margins(texts)
        word_margins[exact_cells] = np.where(exact_matches["confidence"] > 0, 1 - _MIN_WORD_SIMILARITY, -np.inf)
        joined_texts = _join_fields(texts)
        vectors = embed_sentences(self._model_name, joined_texts)
        centered = normalize_l2(vectors - self._tensors[_CENTROID])
        similarity = centered @ self._tensors["prototypes"].T
        # A text that contains the name may be part of the prototype, so it is compared with the name instead.
        similarity[exact_cells] = (centered[exact_rows] * self._tensors["names"][exact_concepts]).sum(axis=1)
        logits = self._tensors["prior"] + _WORD_WEIGHT * word_margins + _TEXT_WEIGHT * similarity
        logits -= _COMPETITOR_WEIGHT * (vectors @ self._tensors["vectors"].T).max(axis=1, keepdims=True)
        logits[exact_cells] += _EXACT_MATCH_WEIGHT
        has_text = np.array([bool(text.strip()) for text in joined_texts])
        probabilities = torch.from_numpy(logits).sigmoid().numpy() * has_text[:, None]
        is_similar = (word_margins > 0) | (similarity > _MIN_TEXT_SIMILARITY)
        rows, concepts = np.nonzero((probabilities >= self._threshold) & is_similar)
        matches = pl.DataFrame({"row": rows, "concept": concepts, "confidence": probabilities[rows, concepts]})
        return pl.concat([matches.cast(exact_matches.schema), exact_matches.filter(pl.col("confidence") < 0)])

    def __call__(self, texts: pl.DataFrame) -> pl.DataFrame:
        return pl.concat(
            self._match_batch(texts.slice(start, _MATCH_BATCH_SIZE)).with_columns(pl.col("row") + start)
            for start in range(0, len(texts), _MATCH_BATCH_SIZE)
        )


build_matcher = EmbeddingMatcher
