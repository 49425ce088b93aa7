"""Selection of a stemmer for each video, from its declared language or else from the stop words in its text."""

import numba
import numpy as np
import polars as pl

from pipeline.labeling.tokens import Tokens
from pipeline.labeling.words import ENGLISH

# By ISO 639-1 code. `stem_word` recognizes Russian, Greek and other languages that have a distinct script.
_STEMMERS = {
    "ca": "catalan",
    "cs": "czech",
    "da": "danish",
    "de": "german",
    "eo": "esperanto",
    "es": "spanish",
    "et": "estonian",
    "eu": "basque",
    "fa": "persian",
    "fi": "finnish",
    "fr": "french",
    "ga": "irish",
    "hu": "hungarian",
    "id": "indonesian",
    "it": "italian",
    "lt": "lithuanian",
    "ne": "nepali",
    "nl": "dutch",
    "no": "norwegian",
    "nb": "norwegian",
    "nn": "norwegian",
    "pl": "polish",
    "pt": "portuguese",
    "ro": "romanian",
    "sr": "serbian",
    "hr": "serbian",
    "bs": "serbian",
    "st": "sesotho",
    "sv": "swedish",
    "tr": "turkish",
    "yi": "yiddish",
}
# Frequent words, except those that also occur in English titles, such as "die" and "los". The first wins a tie.
MARKER_WORDS = {
    ENGLISH: "the and of to with for is you my how this that on from your it at are what",
    "spanish": "el del que y en una para por como cómo mi es más las de la un su lo",
    "french": "le les des du et une pour dans sur avec est je au aux ce qui pas de la un en mon",
    "german": "der das und ist ich mit ein eine einen für von zu zum zur im auf nicht wir wie dem aus mein meine",
    "portuguese": "não uma com para por como que em dos da de meu minha você mais",
    "italian": "il di che della delle gli una non è nel sono alla la un del",
    "dutch": "het een ik voor niet naar zijn op mijn de en",
    "swedish": "och att är jag på för ett inte",
    "polish": "się nie jest jak czy dla że",
    "turkish": "bir için ile bu nasıl çok",
    "indonesian": "yang untuk dengan ini dari tidak di",
}
_LANGUAGES = list(MARKER_WORDS)
_MAX_INSPECTED_TOKENS = 30  # of each field


def _build_marker_masks() -> dict[str, int]:
    """Return, for each capitalization of a marker word, the bit mask of the languages that contain it."""
    masks: dict[str, int] = {}
    for bit, markers in enumerate(MARKER_WORDS.values()):
        for word in markers.split():
            for spelling in (word, word.upper(), word.title()):
                masks[spelling] = masks.get(spelling, 0) | 1 << bit
    return masks


_MARKER_MASKS = _build_marker_masks()


@numba.njit(cache=True, nogil=True)
def _detect_languages(
    ids: np.ndarray, offsets: np.ndarray, masks: np.ndarray, video_count: int, language_count: int
) -> np.ndarray:
    """Return, for each video, the language with the most marker words in the first field that has any."""
    detected = np.zeros(video_count, np.int64)
    counts = np.zeros(language_count, np.int64)
    for video in range(video_count):
        for text in range(video, len(offsets) - 1, video_count):
            end = min(offsets[text + 1], offsets[text] + _MAX_INSPECTED_TOKENS)
            field_mask = 0
            for position in range(offsets[text], end):
                field_mask |= masks[ids[position]]
            if field_mask > 1:
                counts[:] = 0
                for position in range(offsets[text], end):
                    for language in range(language_count):
                        counts[language] += (masks[ids[position]] >> language) & 1
                detected[video] = counts.argmax()
            if field_mask:
                break
    return detected


def _get_stemmer_name(declared: str) -> str | None:
    """Return None if the language must be detected. That includes English, which sites declare by default."""
    name = declared.lower().replace("_", "-").partition("-")[0]
    return name if name in _STEMMERS.values() else _STEMMERS.get(name)


def group_rows_by_language(tokens: Tokens, video_count: int, declared: pl.Series | None) -> dict[str, np.ndarray]:
    """Return the rows of English and of each other language that occurs. `tokens` are ordered by field, then video."""
    masks = np.array([_MARKER_MASKS.get(token, 0) for token in tokens.vocabulary], np.int16)
    detected = _detect_languages(tokens.ids, tokens.offsets, masks, video_count, len(_LANGUAGES))
    languages = list(_LANGUAGES)
    if declared is not None:
        for code in declared.drop_nulls().unique():
            language = _get_stemmer_name(code)
            if language is None:
                continue
            if language not in languages:
                languages.append(language)
            detected[declared.eq_missing(code).to_numpy()] = languages.index(language)
    return {languages[index]: np.flatnonzero(detected == index) for index in np.union1d(detected, [0])}
