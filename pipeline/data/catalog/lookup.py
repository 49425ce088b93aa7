"""Finding one video by an id or a path that a user typed."""

import unicodedata

import polars as pl

from pipeline.data.catalog.catalog import Catalog
from pipeline.errors import InputError, format_suggestion
from pipeline.readers import ids

_MAX_SUGGESTION_CANDIDATES = 2000  # difflib compares about 50,000 strings per second


def _resolve_inexact_id(catalog: Catalog, videos: pl.DataFrame, video: str, stem: str) -> pl.DataFrame:
    """Return the row that `ids.resolve_ids` selects, or none. Only an alias or an id that contains `stem` can match."""
    is_candidate = pl.col("id").str.contains_any([unicodedata.normalize(form, stem) for form in ("NFC", "NFD")])
    aliases = catalog.alias_rows
    if aliases is not None:
        is_candidate |= pl.col("id").is_in(aliases.filter(youtube_id=video)["id"].implode())
    candidates = videos.filter(is_candidate)
    return candidates[ids.resolve_ids(pl.Series([video]), candidates["id"], aliases, catalog.location).drop_nulls()]


def _suggest_id(known_ids: pl.Series, stem: str) -> str:
    """Return a suggestion. In a large corpus, it considers the ids that contain half of `stem`, as one typo leaves."""
    containing = known_ids.filter(known_ids.str.contains(stem, literal=True))
    if len(containing):
        return f" Did you mean '{containing[containing.str.len_chars().arg_min() or 0]}'?"
    if len(known_ids) > _MAX_SUGGESTION_CANDIDATES:
        halves = [stem[: len(stem) // 2], stem[len(stem) // 2 :]]
        matches = [known_ids.filter(known_ids.str.contains(half, literal=True)) for half in halves]
        known_ids = pl.concat(sorted(matches, key=len)).head(_MAX_SUGGESTION_CANDIDATES)
    return format_suggestion(stem, known_ids)


def find_row_id(catalog: Catalog, video: str) -> int:
    """Return the row id of the active video with this id, file name or path. Raise InputError if there is none."""
    videos = catalog.retained_ids
    matches = videos.filter(id=video)
    stem = ids.get_stem(video)
    if matches.is_empty() and stem:
        matches = _resolve_inexact_id(catalog, videos, video, stem)
    if matches.is_empty():
        hint = _suggest_id(videos.filter("live")["id"], stem) if stem else ""
        raise InputError(f"The job has no video '{video}'.{hint}")
    if not matches["live"][0]:
        raise InputError(f"The video '{video}' has no score, because the job's `limit` or `budget` excludes it.")
    return matches["place"][0]
