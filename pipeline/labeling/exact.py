"""Word matching: a concept matches a video whose text contains all the words of its name, or of a synonym."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numba
import numpy as np
import polars as pl

from pipeline.labeling.joined_words import list_joined_words, may_join_words, split_joined_words
from pipeline.labeling.languages import group_rows_by_language
from pipeline.labeling.settings import MatcherSettings
from pipeline.labeling.tokens import Tokens, tokenize_texts
from pipeline.labeling.words import (
    ENGLISH,
    STOP_WORDS,
    is_unspaced,
    split_camel_case,
    split_words,
    stem_word,
    strip_signs,
)
from pipeline.readers.concepts import Concept

_FIELD_WEIGHTS = {"title": 3.0, "tags": 1.5}  # of a mention; 1 in any other field
_QUALIFIER = re.compile(r"\s*[(\[]([^)\]]*)[)\]]| series$")
_MAX_CACHED_TOKENS = 2_000_000
# The stem ids of words that occur in no pattern.
_UNKNOWN_WORD = -1
_STOP_WORD = -2
# The kinds of pattern: words in any order; consecutive words; a phrase that vetoes a match; words that add to one.
_ANY_ORDER, _PHRASE, _EXCLUSION, _BONUS = range(4)


class _Pattern(NamedTuple):
    concept: int
    kind: int
    words: list[str]


def split_name(name: str) -> list[str]:
    """Return the words of a concept's name or synonym, without its qualifier."""
    base_name = _QUALIFIER.sub(" ", name).strip() or name
    return split_words(base_name if " " in base_name else split_camel_case(base_name))


def list_homonyms(concept: Concept, concepts: Sequence[Concept]) -> list[Concept]:
    """Return the other concepts whose names differ from that of `concept` only by their qualifiers."""
    if not _QUALIFIER.search(concept.name):
        return []
    words = split_name(concept.name)
    qualified = (other for other in concepts if other.name != concept.name and _QUALIFIER.search(other.name))
    return [other for other in qualified if split_name(other.name) == words]


def _list_stems(words: Iterable[str], language: str) -> set[str]:
    return {stem_word(strip_signs(word), name) for word in words for name in {language, ENGLISH}}


def list_concept_stems(concept: Concept, language: str) -> set[str]:
    """Return stems of which `list_token_stems` has one for some token of every text that matches `concept`."""
    words = ["".join(split_words(concept.name))]
    for phrase in map(split_name, (concept.name, *concept.synonyms)):
        words += ["".join(phrase), *([word for word in phrase if word not in STOP_WORDS] or phrase)]
    return _list_stems(words, language)


def list_token_stems(token: str, language: str) -> set[str]:
    """Return the stems by which `token` may match any concept."""
    words = split_words(token)
    if may_join_words(token):
        words += split_words(" ".join(list_joined_words(token)))
    return _list_stems(words, language)


def _build_patterns(concepts: Sequence[Concept]) -> list[_Pattern]:
    name_counts = Counter(tuple(split_name(concept.name)) for concept in concepts if _QUALIFIER.search(concept.name))
    patterns = []
    for index, concept in enumerate(concepts):
        name = split_name(concept.name)
        qualifier = split_words(" ".join(_QUALIFIER.findall(concept.name)))
        if qualifier and name_counts[tuple(name)] > 1:  # the name is ambiguous without the qualifier
            name = name + qualifier
            qualifier = []
        patterns += [_Pattern(index, _EXCLUSION, split_words(phrase)) for phrase in concept.exclude]
        for words in dict.fromkeys(map(tuple, [name, *map(split_name, concept.synonyms)])):
            is_phrase = set(words) <= STOP_WORDS or any(map(is_unspaced, words))
            patterns.append(_Pattern(index, _PHRASE if is_phrase else _ANY_ORDER, list(words)))
        patterns.append(_Pattern(index, _BONUS, qualifier))
    return [pattern for pattern in patterns if pattern.words]


def _flatten_lists(lists: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Return values and offsets, such that list i is `values[offsets[i]:offsets[i + 1]]`."""
    offsets = np.concatenate([[0], np.cumsum([len(items) for items in lists])]).astype(np.int64)
    return np.array([item for items in lists for item in items], np.int32), offsets


def _is_past_form(word: str) -> bool:
    return word.endswith("ed") and not word.endswith("eed")


class _Lexicon:
    """The patterns as integer stem ids, for the texts of one language."""

    def __init__(self, patterns: list[_Pattern], concept_count: int, language: str) -> None:
        self._language = language
        self._stem_ids: dict[str, int] = {}
        self._english_stem_ids: dict[str, int] = {}  # titles in any language contain English words
        self._compound_stem_ids: dict[str, list[int]] = {}  # "#playingcello" and "playstation" join a name's words
        pattern_stems = []
        for pattern in patterns:
            skips_stop_words = pattern.kind in (_ANY_ORDER, _BONUS)
            words = [word for word in pattern.words if not skips_stop_words or word not in STOP_WORDS] or pattern.words
            pattern_stems.append([self._register_word(word, is_alone=len(pattern.words) == 1) for word in words])
            if pattern.kind == _ANY_ORDER and len(pattern.words) > 1 and not pattern.words[0].isdigit():
                self._compound_stem_ids.setdefault(stem_word("".join(pattern.words), language), pattern_stems[-1])
        # An inverted index lists each pattern under the one of its stems that occurs in the fewest patterns.
        stem_counts = Counter(stem_id for stem_ids in pattern_stems for stem_id in stem_ids)
        postings: list[list[int]] = [[] for _ in self._stem_ids]
        for index, stem_ids in enumerate(pattern_stems):
            postings[min(stem_ids, key=stem_counts.__getitem__)].append(index)
        self._expansions: dict[tuple[int, ...], int] = {}  # the index of each distinct result of `_expand_token`
        self._get_expansion_index = functools.cache(self._register_expansion)
        self._tables = (
            *_flatten_lists(pattern_stems),
            *_flatten_lists(postings),
            np.array([pattern.concept for pattern in patterns], np.int32),
            np.array([pattern.kind for pattern in patterns], np.int32),
            np.array([stem in STOP_WORDS for stem in self._stem_ids], np.bool_),
            concept_count,
        )

    def _register_word(self, word: str, is_alone: bool) -> int:
        """Return the stem id of a pattern's word."""
        # No English name is a lone past form, so a name like "Lied" is a foreign word, and must not match "lie".
        is_literal = is_alone and _is_past_form(word) and self._language == ENGLISH
        stem = f"={word}" if is_literal else stem_word(word, self._language)
        stem_id = self._stem_ids.setdefault(stem, len(self._stem_ids))
        if self._language != ENGLISH and not _is_past_form(word):
            self._english_stem_ids.setdefault(stem_word(word), stem_id)
        return stem_id

    def _is_known(self, text: str) -> bool:
        """Return whether `text` is a word of a pattern, or joins a pattern's words."""
        stems = (stem_word(word, self._language) for word in split_words(text))
        return all(stem in self._stem_ids or stem in self._compound_stem_ids for stem in stems)

    def _expand_token(self, token: str) -> list[int]:
        """Return the stem ids of the words in `token`."""
        if may_join_words(token):
            token = split_joined_words(token, self._is_known)
        expansion = []
        for word in split_words(token):
            stem = stem_word(word, self._language)
            if word[-1] in "+#" and stem not in self._stem_ids and stem not in self._compound_stem_ids:
                word = strip_signs(word)
                stem = stem_word(word, self._language)
            stem_ids = [self._stem_ids[stem]] if stem in self._stem_ids else []
            stem_ids += self._compound_stem_ids.get(stem, ())
            if _is_past_form(word):
                if f"={word}" in self._stem_ids:
                    stem_ids.append(self._stem_ids[f"={word}"])
            elif not stem_ids and self._english_stem_ids and stem_word(word) in self._english_stem_ids:
                stem_ids.append(self._english_stem_ids[stem_word(word)])
            expansion += stem_ids or [_STOP_WORD if word in STOP_WORDS else _UNKNOWN_WORD]
        return expansion

    def _register_expansion(self, token: str) -> int:
        return self._expansions.setdefault(tuple(self._expand_token(token)), len(self._expansions))

    def match_rows(self, tokens: Tokens, fields: list[str], rows: np.ndarray) -> pl.DataFrame:
        """Return the matches of the videos in `rows`. Only the tokens of those videos are stemmed."""
        if self._get_expansion_index.cache_info().currsize > _MAX_CACHED_TOKENS:
            self._get_expansion_index.cache_clear()
        is_used = _find_used_tokens(tokens.ids, tokens.offsets, len(fields), rows, len(tokens.vocabulary))
        used_tokens = itertools.compress(tokens.vocabulary, is_used.tolist())
        expansion_indices = np.zeros(len(is_used), np.int32)
        expansion_indices[is_used] = np.fromiter(map(self._get_expansion_index, used_tokens), np.int32)
        expansions = (expansion_indices, *_flatten_lists(list(self._expansions)))
        weights = np.array([_FIELD_WEIGHTS.get(field, 1.0) for field in fields])
        row, concept, mentions = _count_mentions(tokens.ids, tokens.offsets, rows, weights, *expansions, *self._tables)
        confidence = np.where(mentions > 0, np.log1p(np.abs(mentions)), -np.inf).astype(np.float32)
        return pl.DataFrame({"row": row, "concept": concept, "confidence": confidence})


class WordMatcher:
    def __init__(self, concepts: Sequence[Concept]) -> None:
        self._get_lexicon = functools.cache(functools.partial(_Lexicon, _build_patterns(concepts), len(concepts)))

    def __call__(self, texts: pl.DataFrame) -> pl.DataFrame:
        """Return row, concept and confidence of each match. `texts` has a column per field, and optionally `language`.

        An excluded concept has a confidence of minus infinity, so that it stays excluded when matches are summed.
        """
        fields = texts.drop("language", strict=False)
        tokens = tokenize_texts(pl.concat(fields.get_columns()))
        languages = group_rows_by_language(tokens, len(texts), texts.get_column("language", default=None))
        return pl.concat(
            self._get_lexicon(language).match_rows(tokens, fields.columns, rows) for language, rows in languages.items()
        )


def build_matcher(concepts: Sequence[Concept], settings: MatcherSettings, fitted: bytes | None) -> WordMatcher:
    return WordMatcher(concepts)


@numba.njit(cache=True, nogil=True)
def _find_used_tokens(
    token_ids: np.ndarray, offsets: np.ndarray, field_count: int, rows: np.ndarray, vocabulary_size: int
) -> np.ndarray:
    """Return a (vocabulary_size,) mask of the tokens that occur in the videos of `rows`."""
    is_used = np.zeros(vocabulary_size, np.bool_)
    video_count = (len(offsets) - 1) // field_count
    for field in range(field_count):
        for text in rows + field * video_count:
            for position in range(offsets[text], offsets[text + 1]):
                is_used[token_ids[position]] = True
    return is_used


@numba.njit(cache=True, nogil=True, inline="always")
def _starts_phrase(
    stems: np.ndarray, index: int, length: int, phrase: np.ndarray, is_stop_word: np.ndarray, skips_stop_words: bool
) -> bool:
    """Return whether `stems[index:length]` starts with `phrase`."""
    for stem_id in phrase:
        if skips_stop_words:
            while index < length and (stems[index] == _STOP_WORD or (stems[index] >= 0 and is_stop_word[stems[index]])):
                index += 1
        if index >= length or stems[index] != stem_id:
            return False
        index += 1
    return True


@numba.njit(cache=True, nogil=True)
def _count_mentions(
    token_ids: np.ndarray,
    text_offsets: np.ndarray,
    selected_rows: np.ndarray,
    field_weights: np.ndarray,
    expansion_indices: np.ndarray,
    expansion_stems: np.ndarray,
    expansion_offsets: np.ndarray,
    pattern_stems: np.ndarray,
    pattern_offsets: np.ndarray,
    postings: np.ndarray,
    posting_offsets: np.ndarray,
    pattern_concepts: np.ndarray,
    pattern_kinds: np.ndarray,
    is_stop_word: np.ndarray,
    concept_count: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return row, concept and weighted mentions: the mean of the counts of a pattern's rarest word and its phrase."""
    field_count = len(field_weights)
    video_count = (len(text_offsets) - 1) // field_count
    capacity = 1 + field_count
    for field in range(field_count):
        max_size = 0
        for text in selected_rows + field * video_count:
            size = 0
            for position in range(text_offsets[text], text_offsets[text + 1]):
                expansion = expansion_indices[token_ids[position]]
                size += expansion_offsets[expansion + 1] - expansion_offsets[expansion]
            max_size = max(max_size, size)
        capacity += max_size
    # These buffers describe the current video.
    stems = np.empty(capacity, np.int32)
    stem_weights = np.empty(capacity)
    stem_counts = np.zeros(len(is_stop_word))
    unique_stems = np.empty(len(is_stop_word) + 1, np.int32)
    mentions = np.zeros(concept_count)
    bonus = np.zeros(concept_count)
    hit_concepts = np.empty(len(pattern_kinds) + 1, np.int32)
    # The slices are empty lists whose type Numba can infer.
    result_rows = [0][:0]
    result_concepts = [0][:0]
    result_mentions = [0.0][:0]
    for video in selected_rows:
        length = unique_count = hit_count = 0
        for field in range(field_count):
            text = field * video_count + video
            for position in range(text_offsets[text], text_offsets[text + 1]):
                expansion = expansion_indices[token_ids[position]]
                for index in range(expansion_offsets[expansion], expansion_offsets[expansion + 1]):
                    stem_id = expansion_stems[index]
                    stems[length] = stem_id
                    stem_weights[length] = field_weights[field]
                    length += 1
                    if stem_id >= 0:
                        unique_stems[unique_count] = stem_id
                        unique_count += stem_counts[stem_id] == 0
                        stem_counts[stem_id] += field_weights[field]
            stems[length] = _UNKNOWN_WORD  # a phrase must not span two fields
            length += 1
        for unique_index in range(unique_count):
            stem_id = unique_stems[unique_index]
            for index in range(posting_offsets[stem_id], posting_offsets[stem_id + 1]):
                pattern = postings[index]
                start = pattern_offsets[pattern]
                end = pattern_offsets[pattern + 1]
                min_count = np.inf
                for word in range(start, end):
                    min_count = min(min_count, stem_counts[pattern_stems[word]])
                if min_count == 0:
                    continue
                kind = pattern_kinds[pattern]
                concept = pattern_concepts[pattern]
                phrase_count = min_count
                if end - start > 1:
                    phrase_count = 0.0
                    for position in range(length):
                        if stems[position] == pattern_stems[start]:
                            phrase = pattern_stems[start:end]
                            is_match = _starts_phrase(stems, position, length, phrase, is_stop_word, kind == _ANY_ORDER)
                            phrase_count += stem_weights[position] * is_match
                hit_concepts[hit_count] = concept
                hit_count += 1
                if kind == _BONUS:
                    bonus[concept] += min_count
                elif kind == _EXCLUSION:
                    mentions[concept] -= np.inf if phrase_count > 0 else 0.0
                else:
                    mentions[concept] += phrase_count + (min_count if kind == _ANY_ORDER else phrase_count)
        for index in range(hit_count):
            concept = hit_concepts[index]
            if mentions[concept] != 0:
                result_rows.append(video)
                result_concepts.append(concept)
                result_mentions.append((mentions[concept] + bonus[concept]) / 2)
            mentions[concept] = bonus[concept] = 0.0
        for index in range(unique_count):
            stem_counts[unique_stems[index]] = 0.0
    return np.array(result_rows, np.int64), np.array(result_concepts, np.int32), np.array(result_mentions)
