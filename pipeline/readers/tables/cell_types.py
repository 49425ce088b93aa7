"""Inferring a column's type from a sample of its non-empty cells."""

from collections.abc import Collection

import polars as pl

from pipeline.names import normalize_name
from pipeline.readers.timestamps import TIME_PATTERN

TEST_WORDS = ("test", "testing", "eval", "evaluation", "holdout")
TRAIN_WORDS = ("train", "training", "val", "valid", "validate", "validation", "dev")
_PLACEHOLDER = r"(?i)^[\[(<#\\]?(?:n[/.]?a\.?|nan|null|nil|none|unknown|undefined|missing|deleted|anonymous)[\])>]?$"
_PLACEHOLDER += r"|^(?:[-?.–—]+|-1|\\N)$"
_URL = r"^[a-z][a-z0-9]*://\S+$"
_FILE_NAME = r"\.[A-Za-z][A-Za-z0-9]{1,3}$"
_VIDEO_FILE_NAME = r"(?i)\.(?:mp4|m4v|mov|mkv|webm|avi|flv|wmv|mpe?g|m2?ts|ts|3gp|ogv|gif)$"
_ACCOUNT = r"^(?:UC[\w-]{22}|@[\w.-]+|\d+@N\d\d|(?i:user|channel|uploader)[ _-]?\d+)$|/(?:channel/|user/|@)[^/]+/?$"
_MIN_SOURCE_COUNT = 5
_BOOLEAN = r"(?i)^(?:true|false|yes|no)$"
_DATE = r"^\d{4}-\d\d-\d\d|\d\d:\d\d:\d\d"
_SEVERAL_WORDS = r"\p{L}{2}.*\s.*\p{L}{2}|[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]{4}"


def _compute_fraction(matches: pl.Series) -> float:
    return float(matches.sum()) / max(len(matches), 1)


def is_placeholder(cells: pl.Series) -> pl.Series:
    """Return a mask of the cells that stand for a missing value, such as `NA`, `null` or `[deleted]`."""
    return cells.str.contains(_PLACEHOLDER).fill_null(False)


def holds_video_files(cells: pl.Series) -> bool:
    return _compute_fraction(cells.str.contains(_VIDEO_FILE_NAME) & ~cells.str.contains("^https?://")) > 0.9


def holds_integers(cells: pl.Series) -> bool:
    return _compute_fraction(cells.str.contains(r"^\d+$")) == 1


def holds_numbers(cells: pl.Series) -> bool:
    """Return whether every cell is a non-negative number or a time such as 1:23.5."""
    return _compute_fraction(cells.str.to_lowercase().str.contains(TIME_PATTERN)) == 1


def holds_offsets(cells: pl.Series) -> bool:
    """Return whether most cells can be times within a video. Unix timestamps cannot."""
    return (
        _compute_fraction(cells.str.to_lowercase().str.contains(TIME_PATTERN) & ~cells.str.contains(r"^\d{10}")) >= 0.5
    )


def holds_urls(cells: pl.Series) -> bool:
    return _compute_fraction(cells.str.contains(_URL)) > 0.5


def holds_video_references(cells: pl.Series) -> bool:
    """Return whether the cells identify single videos, unlike the names of a few sites or data sets."""
    is_reference = cells.str.contains(rf"{_VIDEO_FILE_NAME}|://.+/.") | (
        cells.str.contains(r"^[\w-]{11}$") & cells.str.contains(r".[A-Z]")
    )
    if cells.n_unique() >= _MIN_SOURCE_COUNT:
        is_reference |= cells.str.contains(r"\d")
    return _compute_fraction(is_reference) > 0.5


def holds_accounts(cells: pl.Series) -> bool:
    """Return whether the cells have the form of channel ids, handles or user names."""
    return _compute_fraction(cells.str.contains(_ACCOUNT)) > 0.5


def holds_repeated_names(cells: pl.Series) -> bool:
    return 1 < cells.n_unique() <= len(cells) / 2 and holds_words(cells)


def holds_names(cells: pl.Series) -> bool:
    return _compute_fraction(cells.str.contains(_BOOLEAN)) < 1


def holds_words(cells: pl.Series) -> bool:
    """Return whether the cells hold words, and not numbers, flags, URLs or file paths."""
    is_path = cells.str.contains(_FILE_NAME) & ~cells.str.contains(r"\s")
    is_other = is_path | cells.str.contains(f"{_URL}|{_BOOLEAN}")
    return _compute_fraction(cells.str.contains(r"\p{L}") & ~is_other) > 0.5


def holds_prose(cells: pl.Series) -> bool:
    """Return whether the cells hold phrases that mostly differ, unlike the names of categories."""
    is_phrase = cells.str.contains(_SEVERAL_WORDS) & ~cells.str.contains(
        rf"{_DATE}|{_VIDEO_FILE_NAME}|^[\[{{]|^\w+ & \w+$"
    )
    return _compute_fraction(is_phrase) >= 0.5 and cells.n_unique() > len(cells) / 2


def holds_splits(cells: pl.Series) -> bool:
    return _compute_fraction(cells.str.to_lowercase().is_in([*TEST_WORDS, *TRAIN_WORDS])) == 1


def count_concept_names(cells: pl.Series, concept_names: Collection[str]) -> int:
    """Return the number of cells that are one of `concept_names`, or a list that starts with one."""
    known_names = set(map(normalize_name, concept_names))
    first_items = cells.str.extract(r"^[\['\" ]*([^|;,'\"\]]*)")
    return sum(
        normalize_name(cell) in known_names or normalize_name(item) in known_names
        for cell, item in zip(cells, first_items, strict=True)
    )
