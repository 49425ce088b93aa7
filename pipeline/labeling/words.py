"""Text cleaning, word splitting and stemming."""

import functools
import html
import os
import re
import unicodedata

import polars as pl
import Stemmer

STOP_WORDS = frozenset(
    re.findall(
        r"\w+",
        """a an and are as at be by for from how i in into is it its my of on or s that the this to was who with you
        your de del der des di du el la le les""",
    )
)
# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul: no spaces between words, or none before a particle.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_VOWEL_SIGNS = "\u0590-\u05c7\u0610-\u065f\u0900-\u0963\u0966-\u0dff"  # vowel signs, which \w does not match
_LETTER = rf"(?![{_UNSPACED}])(?:[^\W_]|[{_VOWEL_SIGNS}])"
# The signs of C++, C#, A+ and C#7 belong to the word. Those of cat+dog and #cat#dog are separators.
_SIGNS = rf"\+\++|[+#](?!{_LETTER})|(?<=\b[a-z])#(?=\d)"
_WORD = re.compile(rf"[{_UNSPACED}]|(?:{_LETTER})+(?:(?=[+#])(?:{_SIGNS}))?")
_IS_UNSPACED = re.compile(f"[{_UNSPACED}]")
_ACCENTS = re.compile("[\u0300-\u036f](?<!и\u0306)")  # й is a distinct letter, on which stemming depends
_PLAIN_LETTERS = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "æ": "ae", "œ": "oe", "ı": "i", "♯": "#"})
# After a lowercase word, or before a capitalized word that follows capitals or digits; not in `IPhone` or `DVDs`.
_CAMEL_CASE_BOUNDARY = re.compile(
    r"(?<=[A-Za-z][a-z])(?=[A-Z0-9])|(?<=[A-Za-z0-9][A-Z0-9])(?=[A-Z](?:[a-rt-z]|s[a-z]))"
)
# A line break or a tab that an export wrote as two characters. In `a\\tennis`, the backslash is a separator itself.
_ESCAPED_WHITESPACE = r"(?:\\r)?\\n|\\[rt]([^a-z\\]|$)"
_NUMERALS = {"ii": "2", "iii": "3", "iv": "4", "vii": "7", "viii": "8", "ix": "9", "xii": "12", "xiii": "13"}
_INFLECTION = re.compile(r"(ings?|ie[sd]|e[sd]?|s|y)$")
_MARKUP = r"<[a-zA-Z/!][^<>]*>"
_URL = r"(?:https?://|www\.)[!-~]+|(?-u:\b)[a-z0-9.-]+\.(?:com|org|net|ly|be|gl|tv|me|io)/[!-~]*"
ENGLISH = "english"
# Each script's range of code points, and its stemmers, the first of which is the default.
_SCRIPTS = (
    ("\u0370", "\u03ff", ("greek",)),
    ("\u0400", "\u04ff", ("russian", "serbian")),
    ("\u0530", "\u058f", ("armenian",)),
    ("\u0590", "\u05ff", (ENGLISH, "yiddish")),
    ("\u0600", "\u06ff", ("arabic", "persian")),
    ("\u0900", "\u097f", ("hindi", "nepali")),
    ("\u0b80", "\u0bff", ("tamil",)),
)
# These stemmers drop a final vowel, which would conflate "cara" and "caro" with "car".
_ROMANCE_LANGUAGES = ("spanish", "portuguese", "italian", "french", "catalan", "romanian")
_MIN_ROMANCE_STEM_LENGTH = 4


def clean_texts(texts: pl.Series) -> pl.Series:
    """Return `texts` without HTML, web addresses and escaped line breaks."""
    texts = texts.fill_null("")
    with_backslash = texts.str.contains("\\", literal=True).arg_true()
    if len(with_backslash):
        texts = texts.scatter(with_backslash, texts.gather(with_backslash).str.replace_all(_ESCAPED_WHITESPACE, " $1"))
    with_entity = texts.str.contains(r"&#?\w+;").arg_true()
    if len(with_entity):
        texts = texts.scatter(with_entity, [html.unescape(text) for text in texts.gather(with_entity)])
    # The literal search is many times faster than the pattern, and most texts contain neither.
    with_markup = texts.str.contains(r"<|/|www\.").arg_true()
    if len(with_markup):
        texts = texts.scatter(with_markup, texts.gather(with_markup).str.replace_all(f"{_MARKUP}|{_URL}", " "))
    return texts


def split_camel_case(name: str) -> str:
    """`playingCello` becomes `playing Cello`, and `tyingATie` becomes `tying A Tie`; `iPhone` stays."""
    return _CAMEL_CASE_BOUNDARY.sub(" ", name)


def split_words(text: str) -> list[str]:
    """Return lowercase words without accents. In a script without spaces, each character is a word."""
    if text.isascii() and text.isalnum():
        return [text.lower()]
    if "#" in text:
        text = re.sub(r"#\w+", lambda tag: split_camel_case(tag[0]), text)
    unaccented = _ACCENTS.sub("", unicodedata.normalize("NFKD", text.replace("™", " ")).casefold())
    return _WORD.findall(unicodedata.normalize("NFC", unaccented).translate(_PLAIN_LETTERS))


def strip_signs(word: str) -> str:
    """Return `disney` for `disney+`. A single letter keeps its signs, so `c++` is unchanged."""
    stripped = word.rstrip("+#")
    return word if len(stripped) == 1 and stripped.isalpha() else stripped


def is_unspaced(word: str) -> bool:
    return bool(_IS_UNSPACED.match(word))


@functools.cache
def _get_stemmer(language: str) -> Stemmer.Stemmer:
    """Fall back to English for the languages that older versions of Snowball lack."""
    return Stemmer.Stemmer(language if language in Stemmer.algorithms() else ENGLISH, 0)


def _resolve_language(word: str, language: str) -> str:
    """Return `language`, unless `word` is in the script of another language."""
    if not word.isascii():
        for first, last, languages in _SCRIPTS:
            if first <= word[0] <= last:
                return language if language in languages else languages[0]
    return language


@functools.lru_cache(1 << 19)
def stem_word(word: str, language: str = ENGLISH) -> str:
    """Return the stem that all inflections of `word` have in a text in `language`.

    Snowball also drops derivational endings, which conflates `animal` and `animation`. English ones are restored.
    """
    if word in _NUMERALS:
        return _NUMERALS[word]
    language = _resolve_language(word, language)
    stem = _get_stemmer(language).stemWord(word)
    if language in _ROMANCE_LANGUAGES and len(stem) < _MIN_ROMANCE_STEM_LENGTH:
        return word
    if language != ENGLISH:
        return stem or word
    ending = _INFLECTION.sub("", word[len(os.path.commonprefix([stem, word])) :])
    return stem if len(ending) < 2 else f"{stem}-{ending}"
