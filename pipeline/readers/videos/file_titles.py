"""Deriving a title from a video's file name."""

import re

_DOWNLOAD_ID = re.compile(r"\s*\[[\w-]+\]$", re.ASCII)  # yt-dlp's `Title [id]`
_YOUTUBE_ID = re.compile(r"(?<![^\W_])[\w-]{11}(?![^\W_])", re.ASCII)
_HASH = re.compile(r"(?<![^\W_])(?:[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}|(?=[a-f]*\d)[\da-f]{8,})(?![^\W_])", re.I)
_CAMEL_CASE_TOKEN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_WORD_BOUNDARY = re.compile(r"[_.]|(?<=[A-Za-z][a-z])(?=[A-Z]|\d)|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_VOWEL = re.compile(r"[aeiouy]", re.I)
# The words in the default file names of cameras, phones and scripts.
_GENERIC_WORD = re.compile(
    r"v|img|vid|videos?|mov|movie|mvi|clips?|dsc[fn]?|dji|gopr|g[hx]|pxl|mah|rec|recording|screen|capture|screencast"
    r"|whats|app|whatsapp|wa|at|am|pm|untitled|file|output|out|final|copy|new|test|train|val|sample|part|scene|shot"
    r"|segment|trim|videoplayback|download|te?mp"
)


def _is_youtube_id(text: str) -> bool:
    """Return whether eleven characters look random: their case changes often, and not only between syllables."""
    tokens = _CAMEL_CASE_TOKEN.findall(text)
    change_count = len(tokens) - len(re.findall(r"[^\W_]+", text))
    has_non_syllable = any(not token.isdigit() and (len(token) < 2 or not _VOWEL.search(token)) for token in tokens)
    return text not in (text.lower(), text.upper()) and change_count >= 3 and has_non_syllable


def _is_descriptive(title: str) -> bool:
    if title.lower() == "train":  # with a number, it would name a split
        return True
    words = [word for word in re.findall(r"[^\W\d_]+", title.lower()) if not _GENERIC_WORD.fullmatch(word)]
    return any(not word.isascii() or (len(word) >= 3 and _VOWEL.search(word)) for word in words)


def extract_title(video_id: str) -> str | None:
    """Return the words of the file's base name, or None for a name such as IMG_0042, a hash or a YouTube id."""
    name = _HASH.sub(" ", _DOWNLOAD_ID.sub("", video_id.rpartition("/")[2]))
    name = _YOUTUBE_ID.sub(lambda match: " " if _is_youtube_id(match[0]) else match[0], name)
    title = " ".join(_WORD_BOUNDARY.sub(" ", name).split())
    return title if _is_descriptive(title) else None
