"""Suggests synonyms and exclusions for a concept."""

import copy
import functools
from collections import Counter, defaultdict
from collections.abc import Iterable

import polars as pl

from pipeline.labeling.filler_words import is_filler
from pipeline.labeling.words import split_words, stem_word
from pipeline.readers.concepts import Concept

_TITLE_SAMPLE_SIZE = 30_000
_MIN_UPLOADERS = 3
_MAX_SUGGESTIONS = 4


@functools.lru_cache(1 << 16)
def _extract_keywords(title: str | None) -> dict[str, str]:
    """Return the content words of `title` by their stems."""
    return {
        stem_word(word): word
        for word in split_words(title or "")
        if len(word) > 2 and word.isalpha() and not is_filler(word)
    }


def _collect_terms(concepts: Iterable[Concept]) -> set[str]:
    phrases = (phrase for concept in concepts for phrase in (concept.name, *concept.synonyms, *concept.exclude))
    return {term for phrase in phrases for term in _extract_keywords(phrase)}


class _TermCounts:
    """The stemmed keywords in the titles of a set of examples."""

    def __init__(self, examples: pl.DataFrame) -> None:
        self.example_count = len(examples)
        self.counts = Counter[str]()
        self.spellings: dict[str, str] = {}
        self._uploaders = defaultdict[str, set[int]](set)
        self._titles = defaultdict[str, set[frozenset[str]]](set)
        for title, uploader in examples.select("title", "group").iter_rows():
            keywords = _extract_keywords(title)
            self.counts.update(keywords.keys())
            self.spellings |= keywords
            for term in keywords:
                self._uploaders[term].add(uploader)
                self._titles[term].add(frozenset(keywords))

    def list_common_terms(self) -> list[str]:
        """Return the terms that occur in several distinct titles of several uploaders, most frequent first."""
        terms = (term for term, _ in self.counts.most_common())
        return [term for term in terms if min(len(self._uploaders[term]), len(self._titles[term])) >= _MIN_UPLOADERS]


class PhraseSuggester:
    def __init__(self, titles: pl.Series, concepts: Iterable[Concept]) -> None:
        self._stride = 1 + len(titles) // _TITLE_SAMPLE_SIZE
        self._sample_counts = Counter(term for title in titles[:: self._stride] for term in _extract_keywords(title))
        self._used_terms = _collect_terms(concepts)

    def replace_concepts(self, concepts: Iterable[Concept]) -> PhraseSuggester:
        """Return a suggester for the same titles and other concepts."""
        suggester = copy.copy(self)
        suggester._used_terms = _collect_terms(concepts)
        return suggester

    def suggest_phrases(self, examples: pl.DataFrame, positive_count: int) -> dict[str, list[str]]:
        """Return `synonyms` and `exclude` for a concept with `positive_count` predicted positives in the corpus.

        The predictions alone would suggest the words of any concept that the model confuses with this one. So a
        synonym also has to occur in the title of a trusted example, and an exclusion in none.
        """
        verdict = pl.col("verdict")
        is_positive = (verdict > 0) | ((verdict == 0) & (pl.col("logit") >= 0))
        is_rejected = (verdict < 0) | ((verdict == 0) & (pl.col("weight") < 0.2))
        trusted = _TermCounts(examples.filter((verdict > 0) | ((verdict == 0) & pl.col("kept"))))
        rejected = _TermCounts(examples.filter(is_rejected))
        positives = _TermCounts(examples.filter(is_positive))
        unmatched_positives = _TermCounts(examples.filter(is_positive, ~pl.col("matched").fill_null(False)))
        false_matches = _TermCounts(examples.filter(is_rejected, "matched"))
        scale = max(positive_count / max(positives.example_count, 1), 1)
        synonyms = [
            unmatched_positives.spellings[term]
            for term in unmatched_positives.list_common_terms()
            if term not in self._used_terms and trusted.counts[term] and not rejected.counts[term]
            if positives.counts[term] * scale >= 0.7 * self._sample_counts[term] * self._stride
        ]
        exclusions = [
            false_matches.spellings[term]
            for term in false_matches.list_common_terms()
            if term not in self._used_terms and not trusted.counts[term] and not positives.counts[term]
            if trusted.example_count >= _MIN_UPLOADERS
            if false_matches.counts[term] >= 0.2 * false_matches.example_count
        ]
        return {"synonyms": synonyms[:_MAX_SUGGESTIONS], "exclude": exclusions[:_MAX_SUGGESTIONS]}
