"""Seeded topic matching: a topic for each concept, fitted to the videos that name it, and a background topic.

A video that names a concept draws each word from that concept's topic or from the background, and expectation
maximization (EM) estimates the assignment. A video then matches the topics that explain enough of its words.
"""

import io
from collections.abc import Sequence

import numpy as np
import polars as pl

from pipeline.labeling.exact import WordMatcher
from pipeline.labeling.settings import MatcherSettings
from pipeline.labeling.tokens import tokenize_texts
from pipeline.labeling.words import STOP_WORDS, split_words, stem_word
from pipeline.readers.concepts import Concept

DEFAULT_THRESHOLD = 0.3  # the fraction of a video's words that a topic must explain if its concept is not named
_EM_ITERATIONS = 8
_MAX_TOPIC_WORDS = 30
_MIN_WORD_VIDEOS = 3
_MAX_FIELD_CHARACTERS = 600
_PROBABILITY = "chance"  # the stored name of the column P(word | topic)


def _extract_stems(texts: pl.DataFrame) -> pl.DataFrame:
    """Return row, word and the row's word count (`length`) for each distinct stem of each video."""
    fields = texts.select(pl.exclude("language").str.slice(0, _MAX_FIELD_CHARACTERS))
    tokens = tokenize_texts(pl.concat(fields.get_columns()))
    stems = [
        [stem_word(word) for word in split_words(token) if word not in STOP_WORDS and not word.isdigit()]
        for token in tokens.vocabulary
    ]
    rows = np.repeat(np.arange(len(tokens.offsets) - 1) % max(len(texts), 1), np.diff(tokens.offsets))
    words = pl.DataFrame({"row": rows, "word": pl.Series(stems, dtype=pl.List(pl.String)).gather(tokens.ids)})
    return words.explode("word").drop_nulls().unique(maintain_order=True).with_columns(length=pl.len().over("row"))


def _run_expectation_step(triples: pl.DataFrame) -> pl.DataFrame:
    """Update `responsibility`, P(topic | row, word), and `proportion`, P(topic | row), of (row, word, concept) rows."""
    topic_mass = pl.col("proportion") * pl.col(_PROBABILITY)
    background_mass = (1 - pl.col("total")).clip(0.1) * pl.col("background")
    triples = triples.with_columns(total=(pl.col("proportion") / pl.len().over("row", "concept")).sum().over("row"))
    triples = triples.with_columns(responsibility=topic_mass / (topic_mass.sum().over("row", "word") + background_mass))
    return triples.with_columns(
        proportion=pl.col("responsibility").sum().over("row", "concept") / (pl.col("length") + 1)
    )


def fit(concepts: Sequence[Concept], settings: MatcherSettings, texts: pl.DataFrame) -> bytes:
    """Return each topic's most probable words, with their probabilities in it and in the background, as Parquet."""
    words = _extract_stems(texts).with_columns(background=pl.len().over("word") / pl.len())
    seeds = WordMatcher(concepts)(texts).filter(pl.col("confidence") > 0).select("row", "concept")
    triples = words.join(seeds, on="row").filter(pl.len().over("concept", "word") >= _MIN_WORD_VIDEOS)
    triples = triples.with_columns(responsibility=1.0, proportion=0.3)
    expected_count = pl.col("responsibility").sum()
    probability = expected_count.over("concept", "word") / (expected_count.over("concept") + 10)
    for _ in range(_EM_ITERATIONS):
        triples = _run_expectation_step(triples.with_columns(probability.alias(_PROBABILITY)))
    topics = triples.unique(["concept", "word"]).filter(pl.col(_PROBABILITY) > 4 * pl.col("background"))
    topics = topics.with_columns(pl.col(_PROBABILITY).round(8)).sort(_PROBABILITY, "word", descending=True)
    topics = topics.group_by("concept", maintain_order=True).head(_MAX_TOPIC_WORDS)
    buffer = io.BytesIO()
    topics.select("concept", "word", _PROBABILITY, "background").write_parquet(buffer)
    return buffer.getvalue()


class TopicMatcher:
    def __init__(self, concepts: Sequence[Concept], settings: MatcherSettings, fitted: bytes) -> None:
        self._word_matcher = WordMatcher(concepts)
        self._topics = pl.read_parquet(fitted)
        self._threshold = settings.threshold or DEFAULT_THRESHOLD

    def __call__(self, texts: pl.DataFrame) -> pl.DataFrame:
        triples = _extract_stems(texts).join(self._topics, on="word").with_columns(proportion=0.05)
        for _ in range(_EM_ITERATIONS):
            triples = _run_expectation_step(triples)
        proportions = triples.group_by("row", "concept").agg(pl.col("proportion").first())
        exact_matches = self._word_matcher(texts)
        pairs = proportions.join(exact_matches, on=["row", "concept"], how="full", coalesce=True).fill_null(0)
        pairs = pairs.filter((pl.col("confidence") != 0) | (pl.col("proportion") >= self._threshold))
        confidence = pl.col("confidence") + pl.col("proportion").round(4)
        return pairs.select("row", "concept", confidence).cast(exact_matches.schema)


build_matcher = TopicMatcher
