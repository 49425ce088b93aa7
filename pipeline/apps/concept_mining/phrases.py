"""Mining of the phrases that many uploaders use, each with its alternative spellings."""

import itertools
from collections import defaultdict
from dataclasses import dataclass

import polars as pl

from pipeline.labeling.filler_words import is_boilerplate, is_filler
from pipeline.labeling.words import clean_texts, is_unspaced, split_words, stem_word

_MAX_PHRASE_WORDS = 3
# A word, or punctuation that ends a phrase.
_TOKEN = r"[\p{L}\p{M}\p{N}]+(?:['’]\p{L}+)?|\s[-–—]+\s|[^\p{L}\p{M}\p{N}\s'’-]"
_MIN_COLLOCATION_FRACTION = 0.3  # a phrase is dropped unless this fraction of its rarest part's uploaders use it
_SUBSUMPTION_FRACTION = 0.6  # a phrase is dropped if this fraction of its uploaders use it within a longer one


@dataclass(frozen=True)
class Phrase:
    spellings: list[str]  # the preferred one first
    uploaders: frozenset[int]

    @property
    def words(self) -> list[str]:
        return self.spellings[0].split()


def extract_ngrams(texts: pl.Series, groups: pl.Series, max_words: int) -> pl.DataFrame:
    """Return the distinct (text, group) of all n-grams of up to `max_words` words."""
    normalized = clean_texts(texts).str.normalize("NFKC").str.to_lowercase().str.replace_all("_", " ")
    tokens = (
        pl.DataFrame({"word": normalized.str.extract_all(_TOKEN), "group": groups}).with_row_index().explode("word")
    )
    tokens = tokens.with_columns(pl.when(pl.col("word").str.contains(r"^[\p{L}\p{N}]")).then("word"))
    ngrams = []
    for length in range(1, max_words + 1):
        text = pl.concat_str([pl.col("word").shift(-offset) for offset in range(length)], separator=" ")
        is_same_row = pl.col("index") == pl.col("index").shift(1 - length)
        ngrams.append(tokens.select(text=pl.when(is_same_row).then(text), group="group"))
    return pl.concat(ngrams).drop_nulls().unique()


def _is_candidate(text: str) -> bool:
    """Return whether `text` could be the name of a concept."""
    words = text.split()
    has_invalid_boundary = any(
        is_filler(word) or word.isdigit() or len(word) < (2 if is_unspaced(word) else 3)
        for word in (words[0], words[-1])
    )
    return not has_invalid_boundary and not any(map(is_boilerplate, words)) and any(map(str.isalpha, text))


def normalize_phrase(text: str) -> str:
    """Return a key that ignores inflections, accents and the spaces between words, which tags omit."""
    return stem_word("".join(split_words(text)))


def find_frequent_phrases(texts: pl.DataFrame, min_uploaders: int, max_phrases: int) -> list[Phrase]:
    """Return the phrases of `texts` (title, tags, group) in descending order of their number of uploaders."""
    title_ngrams = extract_ngrams(texts["title"], texts["group"], _MAX_PHRASE_WORDS)
    ngrams = pl.concat([title_ngrams, extract_ngrams(texts["tags"], texts["group"], 1)]).unique()
    counts = ngrams["text"].value_counts().filter(pl.col("count") >= min(min_uploaders, 2))
    counts = counts.sort("count", "text", descending=[True, False])
    keys = {text: normalize_phrase(text) for text in counts["text"].head(20 * max_phrases) if _is_candidate(text)}
    spellings: dict[str, list[str]] = defaultdict(list)
    for text, key in keys.items():
        spellings[key].append(text)
    key_table = pl.DataFrame(list(keys.items()), {"text": pl.String, "key": pl.String}, orient="row")
    uploaders = dict(ngrams.join(key_table, on="text").group_by("key").agg(pl.col("group").unique()).iter_rows())
    uploader_counts = {key: len(groups) for key, groups in uploaders.items()}
    dropped = set()
    for key, key_spellings in spellings.items():
        # Spellings with spaces come first: they are more readable, and the matcher also finds their words joined.
        key_spellings.sort(key=lambda text: " " not in text)
        words = key_spellings[0].split()
        spans = itertools.combinations(range(len(words) + 1), 2)
        parts = {normalize_phrase(" ".join(words[start:end])) for start, end in spans} - {key}
        parts &= uploader_counts.keys()
        if parts and uploader_counts[key] < _MIN_COLLOCATION_FRACTION * min(uploader_counts[part] for part in parts):
            dropped.add(key)
        else:
            dropped |= {part for part in parts if uploader_counts[key] >= _SUBSUMPTION_FRACTION * uploader_counts[part]}
    selected = [key for key in spellings if key not in dropped and uploader_counts[key] >= min_uploaders]
    selected.sort(key=lambda key: -uploader_counts[key])
    return [Phrase(spellings[key], frozenset(uploaders[key])) for key in selected[:max_phrases]]


def is_distinct_kind(phrase: Phrase, other: Phrase) -> bool:
    """Return whether the phrases end in one word, with different words before it, as "ice hockey" and "hockey"."""
    *modifiers, noun = map(stem_word, phrase.words)
    *other_modifiers, other_noun = map(stem_word, other.words)
    return noun == other_noun and modifiers != other_modifiers


def is_variant(phrase: Phrase, other: Phrase) -> bool:
    """Return whether the phrases overlap in their words and their uploaders, as "leaning tower" and "tower of pisa"."""
    text = phrase.spellings[0]
    other_text = other.spellings[0]
    is_tag_form = " " not in text and " " in other_text and other_text.replace(" ", "") in text
    if not is_tag_form and all(map(is_filler, set(text.split()) & set(other_text.split()))):
        return False
    jaccard_index = len(phrase.uploaders & other.uploaders) / len(phrase.uploaders | other.uploaders)
    return jaccard_index >= (0.3 if is_tag_form else 0.7)
