"""Finds the videos that gain or lose a pseudo label through an edit of a concept, in a sample of the corpus."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import polars as pl

from pipeline.data.catalog.catalog import Catalog
from pipeline.labeling import exact
from pipeline.labeling.languages import group_rows_by_language
from pipeline.labeling.settings import MatcherSettings
from pipeline.labeling.tokens import tokenize_texts
from pipeline.readers.concepts import Concept
from pipeline.readers.metadata import BASIC_TEXT_FIELDS, EXTRA_TEXT_FIELDS
from pipeline.stages.labels.matched import match_texts
from pipeline.storage.artifact import read_frame

_MAX_SAMPLE_VIDEOS = 100_000
_MAX_SAMPLE_BYTES = 30_000_000
_TEXT_FIELDS = (*BASIC_TEXT_FIELDS, *EXTRA_TEXT_FIELDS)


def _read_sample(catalog: Catalog) -> tuple[pl.DataFrame, int]:
    """Return place and the texts of the training videos of some shards, and those shards' number of videos."""
    parts = []
    video_count = 0
    byte_count = 0.0
    shards = list(catalog.active_shards)
    for index in np.random.default_rng(0).permutation(len(shards)):
        texts = read_frame(catalog.texts.get_location(shards[index])).select(*_TEXT_FIELDS, "language")
        rows = catalog.get_shard_rows(shards[index])
        parts.append(texts.with_columns(rows["place"]).filter(rows["live"] & ~rows["test"]))
        video_count += catalog.shards[shards[index]].active_count
        byte_count += parts[-1].estimated_size()
        if video_count >= _MAX_SAMPLE_VIDEOS or byte_count >= _MAX_SAMPLE_BYTES:
            break
    return pl.concat(parts).sort("place").rechunk(), video_count


class MatchSample:
    """The texts of a sample of the training videos, indexed so that a concept is matched on few of them."""

    def __init__(self, catalog: Catalog, settings: MatcherSettings) -> None:
        self._settings = settings
        self._texts, video_count = _read_sample(catalog)
        self.scale = catalog.count_videos() / video_count  # from a count in the sample to one in the corpus
        row_count = len(self._texts)
        tokens = tokenize_texts(pl.concat(self._texts[name] for name in _TEXT_FIELDS))
        self._token_ids = tokens.ids
        self._vocabulary_size = len(tokens.vocabulary)
        self._token_rows = np.repeat(
            np.tile(np.arange(row_count, dtype=np.int32), len(_TEXT_FIELDS)), np.diff(tokens.offsets)
        )
        self._token_ids_by_stem = defaultdict[str, list[int]](list)
        rows_by_language = group_rows_by_language(tokens, row_count, self._texts["language"])
        self._languages = list(rows_by_language)
        for language, rows in rows_by_language.items():
            for token_id in np.flatnonzero(np.bincount(tokens.ids[np.isin(self._token_rows, rows)])).tolist():
                for stem in exact.list_token_stems(tokens.vocabulary[token_id], language):
                    self._token_ids_by_stem[stem].append(token_id)

    def _select_candidates(self, concept: Concept) -> pl.DataFrame:
        """Return the texts that have a word of the concept's name or synonyms."""
        is_relevant = np.zeros(self._vocabulary_size, bool)
        for language in self._languages:
            for stem in exact.list_concept_stems(concept, language):
                is_relevant[self._token_ids_by_stem.get(stem, [])] = True
        return self._texts[np.unique(self._token_rows[is_relevant[self._token_ids]])]

    def find_matches(self, concept: Concept, all_concepts: Sequence[Concept]) -> set[int]:
        """Return the row ids of the sampled videos that match `concept`, which is one of `all_concepts`."""
        texts = self._select_candidates(concept)
        if texts.is_empty():
            return set()
        matcher = exact.WordMatcher([concept, *exact.list_homonyms(concept, all_concepts)])
        return set(texts["place"].gather(match_texts(matcher, texts, self._settings).filter(concept=0)["row"]))
