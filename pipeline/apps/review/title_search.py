"""Finds videos by the words of their title and id, or by a file name, a path or a URL."""

import re
import urllib.parse
from dataclasses import dataclass

import numpy as np
import polars as pl

from pipeline.readers.ids import get_stem
from pipeline.readers.urls.url_list import get_public_url
from pipeline.readers.videos.discovery import VIDEO_EXTENSION_PATTERN

_BLOCK_ROWS = 64
_BATCH_BLOCKS = 256
_MAX_NAME_CANDIDATES = 30_000  # rows that _NAME_PATTERN is tried on; more contain only a name as short as `1`
_URL_PATTERN = r"^[A-Za-z][\w+.-]*://\S"
# What may surround a name in an id or a URL: directories and an extension, `Title [NAME]`, `v=NAME` or NAME_START_END.
_NAME_PATTERN = r"(?:^|[/\[=]){name}(?:\]?$|\]?\.\w{{2,4}}(?:$|[?#])|[&#]|_\d+_\d+$)"


@dataclass(frozen=True)
class TitleMatches:
    row_ids: pl.Series  # the videos that the query identifies, and then those that contain its words
    is_complete: bool  # False if the search stopped at its limit
    is_reference: bool  # whether the query is an id, a file name, a path or a URL


def _fold_case(texts: pl.Series) -> pl.Series:
    indices = (texts.str.len_bytes() != texts.str.len_chars()).arg_true()  # normalization is slow, and keeps ASCII
    folded = texts.gather(indices).str.normalize("NFKC").str.to_lowercase().str.replace_many(["ς", "’"], ["σ", "'"])
    return texts.str.to_lowercase().scatter(indices, folded)


def _fold_text(text: str) -> str:
    return _fold_case(pl.Series([text])).item()


def _get_path(reference: str) -> str:
    """Return the path of a file or a URL. For a YouTube page, return the video id."""
    if not re.match(_URL_PATTERN, reference):
        return reference.replace("\\", "/")
    address, _, options = reference.partition("#")[0].partition("?")
    return urllib.parse.parse_qs(options).get("v", [urllib.parse.unquote(address).rstrip("/")])[0]


class _SubstringIndex:
    """Holds the rows' `text` joined in blocks too. A search of few long strings is faster than of many short ones."""

    def __init__(self, rows: pl.DataFrame) -> None:
        self._rows = rows.rechunk()
        blocks = self._rows.group_by((pl.int_range(pl.len()) // _BLOCK_ROWS).alias("block"), maintain_order=True)
        self._blocks = blocks.agg(pl.col("text").str.join(" "))
        self._sample = self._rows["text"].gather_every(len(rows) // 1000 + 1)

    def find_rows(self, words: list[str], limit: int) -> pl.DataFrame:
        """Return, in their order, the first `limit` rows whose text contains every word."""
        rarest_first = sorted(set(words), key=lambda word: self._sample.str.contains(word, literal=True).sum())
        conditions = [pl.col("text").str.contains(word, literal=True) for word in rarest_first]
        matches = self._rows.clear()
        blocks = self._blocks
        for condition in conditions:
            blocks = blocks.filter(condition)
        for batch in blocks.iter_slices(_BATCH_BLOCKS):
            indices = (batch["block"].to_numpy()[:, None] * _BLOCK_ROWS + np.arange(_BLOCK_ROWS)).ravel()
            rows = self._rows[indices[indices < len(self._rows)]]
            for condition in conditions:
                rows = rows.filter(condition)
            matches = pl.concat([matches, rows])
            if len(matches) >= limit:
                break
        return matches.head(limit)


class TitleSearcher:
    def __init__(self, videos: pl.DataFrame, aliases: pl.DataFrame | None) -> None:
        """`videos` has place, id, title and url. `aliases` has id and youtube_id."""
        self._videos = videos.select("place", "id", "url")
        self._aliases = aliases
        folded_ids = _fold_case(videos["id"])
        texts = folded_ids + " " + _fold_case(videos["title"]).fill_null("")
        self._texts = _SubstringIndex(videos.select("place", folded_id=folded_ids, text=texts))
        self._urls = _SubstringIndex(videos.select("place", text="url").drop_nulls())

    def _find_exact(self, reference: str) -> pl.Series:
        """Return the row ids of the videos whose id, URL or alias is `reference`."""
        alias_ids = [] if self._aliases is None else self._aliases.filter(youtube_id=reference)["id"].to_list()
        is_match = pl.any_horizontal(
            pl.col("url") == reference, *(pl.col("id") == id for id in [reference, *alias_ids])
        )
        return self._videos.filter(is_match)["place"]

    def _find_by_path(self, path: str) -> pl.Series:
        """Return the videos whose id is the longest suffix of `path`, or else those that have its file name."""
        name = get_stem(path)
        parts = re.sub(VIDEO_EXTENSION_PATTERN, "", path).split("/")
        suffixes = ["/".join(parts[index:]) for index in range(len(parts))]
        if len(rows := self._videos.filter(pl.col("id").is_in(suffixes))):
            return rows.filter(pl.col("id").str.len_bytes() == pl.col("id").str.len_bytes().max())["place"]
        is_named = pl.col("id").str.ends_with(f"/{name}") | pl.col("id").str.ends_with(f"[{name}]")
        if len(rows := self._videos.filter(is_named)) or not name:
            return rows["place"]
        for index, column, form in (
            (self._texts, "folded_id", _fold_text(name)),
            (self._urls, "text", urllib.parse.quote(name)),
        ):
            rows = index.find_rows([form], _MAX_NAME_CANDIDATES)
            if len(rows := rows.filter(pl.col(column).str.contains(_NAME_PATTERN.format(name=pl.escape_regex(form))))):
                return rows["place"]
        return self._find_exact(name)

    def find_videos(self, text: str, limit: int) -> TitleMatches:
        """Return up to `limit` matches. Their order depends only on the corpus, so offsets into it are stable."""
        reference = text.strip().strip("\"'") or text
        path = _get_path(reference)
        is_url = re.match(_URL_PATTERN, reference) is not None
        is_file = is_url or re.search(VIDEO_EXTENSION_PATTERN, path) is not None
        identified = self._find_exact(get_public_url(reference) if is_url else text.strip())
        if identified.is_empty() and (is_file or "/" in path):
            identified = self._find_by_path(path)
        row_ids = self._texts.find_rows(_fold_text(text).split(), limit + 1)["place"]
        row_ids = pl.concat([identified, row_ids]).unique(maintain_order=True)
        return TitleMatches(row_ids.head(limit), len(row_ids) <= limit, is_reference=is_file or len(identified) > 0)
