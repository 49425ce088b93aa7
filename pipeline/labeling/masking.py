"""Removal of the words that produced a video's pseudo labels from its text."""

import functools
from collections.abc import Sequence

import polars as pl

from pipeline.labeling.exact import split_name
from pipeline.labeling.words import clean_texts, split_words, stem_word, strip_signs
from pipeline.readers.concepts import Concept


@functools.lru_cache(1 << 16)
def _collect_stems(concept: Concept) -> frozenset[str]:
    spellings = [split_words(concept.name), *(split_name(name) for name in (concept.name, *concept.synonyms))]
    return frozenset(stem_word(strip_signs(word)) for words in spellings for word in (*words, "".join(words)))


def mask_concept_words(
    texts: pl.DataFrame, labels: list[list[int]], concepts: Sequence[Concept], max_words: int
) -> list[str]:
    """Return the first `max_words` words of each row's fields, without the words of the concepts in its `labels`."""
    joined = texts.select(pl.concat_str(pl.all().str.slice(0, 30 * max_words), separator=" ", ignore_nulls=True))
    masked_texts = []
    for text, row_labels in zip(clean_texts(joined.to_series()).str.slice(0, 10 * max_words), labels, strict=True):
        stems = frozenset().union(*(_collect_stems(concepts[concept]) for concept in row_labels))
        words = [word for word in split_words(text) if not stems or stem_word(strip_signs(word)) not in stems]
        masked_texts.append(" ".join(words[:max_words]))
    return masked_texts
