"""Recognizing the clips of one source video by their ids."""

import numpy as np
import polars as pl

VIDEO2DATASET_CLIP = r"^(.*\d{5})_\d{5}$"
_SEPARATOR = r"[\s._-]"
_YOUTUBE_ID = r"[0-9A-Za-z_-]{11}"
_TIME = r"\d+(?:[.:hm]\d+)*s?"
# Each captures the source's name. The first that matches applies.
_SOURCE_PATTERNS = (
    rf"\[({_YOUTUBE_ID}|\d{{8,}})\]",  # yt-dlp's `Title - 001 Chapter [id]`
    rf"(?i)^(.*?){_SEPARATOR}*(?:^|{_SEPARATOR}|\()(?:scene|shot|seg|segment|section|chunk|part|pt|clip|subclip|cut|split)"
    rf"{_SEPARATOR}?\d+(?:[\W_].*)?$",
    r"^(.+_g\d+)_c\d+$",  # UCF101's group and clip
)
_NUMBERED_ID = rf"^({_YOUTUBE_ID})(?:{_SEPARATOR}{_TIME})+$"
_INTERVAL = rf"^(?<source>.+?){_SEPARATOR}+(?<start>{_TIME})(?:[_-]|{_SEPARATOR}to{_SEPARATOR})(?<end>{_TIME})$"
_GENERIC_NAME = r"(?i)^(?:|v|vid|video|movie|clip|input|output|out|source|raw|original|train|test|val|\d{1,4})$"
_WORDS = r"^[A-Z]?[a-z]*(?:[_-]?[A-Z][a-z]{2,}|[_-][a-z]+)*[_-]?\d*$|^[A-Z_-]+\d*$"
_EXTENSION = r"(?i)\.(?:mp4|m4v|mov|mkv|webm|avi|flv|wmv|mpe?g|m2?ts|ts|3gp|ogv)$"


def _extract_interval_sources(names: pl.Series) -> pl.Series:
    """Return SOURCE for names SOURCE_START_END, if the numbers of all its names can be a video's intervals."""
    parts = names.str.extract_groups(_INTERVAL).struct.unnest()
    start, end = (
        pl.col(name).str.strip_suffix("s").str.replace_all(r"[:hm]", "").str.replace(r"^(\d+)\.(\d+)\.", "$1$2")
        for name in ("start", "end")
    )
    start, end = (time.str.replace(r"^(\d+)\.(\d+\.)", "$1$2").cast(pl.Float64, strict=False) for time in (start, end))
    parts = parts.with_columns(start=start, end=end)
    is_interval = (pl.col("start") < pl.col("end")) & pl.col("start").is_unique() & pl.col("end").is_unique()
    valid = parts.drop_nulls().group_by("source").agg(is_valid=is_interval.all()).filter("is_valid")["source"]
    return parts.select(pl.when(pl.col("source").is_in(valid.implode())).then("source")).to_series()


def _extract_sources(ids: pl.Series) -> pl.Series:
    """Return the name of the source for each id that shares it with another id, and null for the others."""
    path = pl.col("id").str.replace(_EXTENSION, "")
    name = pl.col("name")
    rows = ids.to_frame("id").with_columns(path=path, name=path.str.split("/").list.last())
    rows = rows.with_columns(directory=path.str.strip_suffix(name))
    bracketed_id, numbered_id = (name.str.extract(pattern) for pattern in (_SOURCE_PATTERNS[0], _NUMBERED_ID))
    source = pl.coalesce(
        pl.when(~bracketed_id.str.contains(_WORDS) | bracketed_id.str.contains(r"^\d+$")).then(bracketed_id),
        *(name.str.extract(pattern) for pattern in _SOURCE_PATTERNS[1:]),
        pl.when(~numbered_id.str.contains(_WORDS) & numbered_id.str.contains("[A-Za-z]")).then(numbered_id),
        _extract_interval_sources(rows["name"]),
        pl.when(pl.col("id") != pl.col("path")).then(name),  # IMG_0001.mp4 beside IMG_0001.MOV
    )
    # Clips may be sorted into directories by concept, so only a name that identifies no video needs its directory.
    # A bare `clip_001` usually numbers an entire data set.
    rows = rows.with_columns(source=source).with_columns(
        source=pl.when(~pl.col("source").str.contains(_GENERIC_NAME))
        .then("source")
        .when((pl.col("source") != "") | ((pl.col("directory") != "") & ~name.str.contains("(?i)^clip")))
        .then(pl.col("directory") + pl.col("source"))
    )
    sources = rows["source"].drop_nulls().unique().implode()
    source = pl.coalesce("source", pl.when(name.is_in(sources)).then(name), pl.when(path.is_in(sources)).then(path))
    return rows.select(source=source).select(pl.when(pl.col("source").is_duplicated()).then("source")).to_series()


def _find_sources(ids: pl.Series) -> tuple[pl.Series, np.ndarray]:
    """Return each id's source or null, and a mask of the clips of a source that has more than half of all ids."""
    if not ids.str.contains(r"[\d\]]").any() or not ids.str.contains(r"[\s._\[-]|/").any():
        return ids.clear(len(ids)), np.zeros(len(ids), bool)
    sources = _extract_sources(ids)
    is_dominant = pl.col("source").is_not_null() & (2 * pl.len().over("source") > len(ids))
    return sources, sources.to_frame("source").select(is_dominant).to_series().to_numpy()


def find_dominant_clips(ids: pl.Series) -> np.ndarray:
    """Return a mask of the clips of one source video, if they are more than half of `ids`."""
    return _find_sources(ids)[1] & ~ids.str.contains(VIDEO2DATASET_CLIP).to_numpy()


def get_source_ids(ids: pl.Series) -> pl.Series:
    """Return `ids`, with the clips of one source video under one name.

    The clips that `find_dominant_clips` selects keep their ids, since one fold cannot hold most of a data set.
    """
    sources, is_dominant = _find_sources(ids)
    name = pl.coalesce(
        pl.col("id").str.extract(VIDEO2DATASET_CLIP), pl.when(~pl.col("is_dominant")).then("source"), "id"
    )
    return pl.DataFrame({"id": ids, "source": sources, "is_dominant": is_dominant}).select(id=name).to_series()
