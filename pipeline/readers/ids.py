"""Matching the ids in a table to the source's videos."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from pipeline.readers.videos.discovery import VIDEO_EXTENSION_PATTERN
from pipeline.storage import files
from pipeline.storage.hashing import hash_strings, hash_to_uniform
from pipeline.storage.hub.client import get_dataset_root, is_hub_uri

_MAX_EXTRA_DIRECTORIES = 32
_MAX_CACHED_IDS = 20_000  # for more, a scan of a million ids is as fast as the cache
_MAX_CHECKED_DIRECTORIES = 16  # each check is a request to the storage
# A clip that is named after its source video and its times in it, as in ID_000017_000027 or ID_30.
_CLIP_NAMES = (
    r"^(?<source>.+)_(?<start>\d+(?:\.\d+)?)[_-](?<end>\d+(?:\.\d+)?)$",
    r"^(?<source>.+)_(?<start>\d+(?:\.\d+)?)(?<end>)$",
)
_NAMES_IN_URLS = (r"^https?://[^?#]*/([^/?#]+)\.\w{2,4}(?:[?#].*)?$", r"^https?://.*[?&]v=([\w-]{11})(?:$|[&#])")
_YOUTUBE_CLIP = r"(?:^|/)([\w-]{11})_\d+_\d+$"


def _normalize_id(ids: pl.Expr) -> pl.Expr:
    return ids.str.normalize("NFC").str.replace_all("\\", "/", literal=True).str.strip_prefix("./").str.strip_chars()


def _get_base_name(ids: pl.Expr) -> pl.Expr:
    return ids.str.extract(r"([^/]*)$")


def get_stem(path: str) -> str:
    """Return the part of an id or a path that every id that `resolve_ids` matches to it contains, aliases aside."""
    return pl.select(_get_base_name(_normalize_id(pl.lit(path)).str.replace(VIDEO_EXTENSION_PATTERN, ""))).item()


def _select_source_directories(directories: list[str], source_location: str | Sequence[str]) -> list[str]:
    """Return those of a table's `directories` that can be the source's directory.

    If any ends like the source's path, only those can. Otherwise all can, except for the source's siblings.
    """
    locations = [source_location] if isinstance(source_location, str) else source_location
    roots = [files.find_root(location) for location in locations if location]
    root_paths = [f"/{files.resolve_filesystem(root)[1].strip('/')}" for root in roots]
    suffixes = {directory: "/" + directory.lstrip("./") for directory in directories}
    matching = [
        directory for directory, suffix in suffixes.items() if any(path.endswith(suffix) for path in root_paths)
    ]
    root_names = set(map(files.get_name, roots))
    matching = matching or [directory for directory in directories if files.get_name(directory) in root_names]
    if matching or len(directories) > _MAX_CHECKED_DIRECTORIES:
        return matching or directories

    roots = [root for root in roots if not is_hub_uri(root) or root.rstrip("/") != get_dataset_root(root)]

    def is_sibling(name: str) -> bool:
        return bool(name.strip(".")) and any(
            files.is_directory(files.join(files.get_parent(root), name)) for root in roots
        )

    return [directory for directory in directories if not is_sibling(files.get_name(directory))]


def _resolve_longer_paths(paths: pl.Series, known: pl.DataFrame, source_location: str | Sequence[str]) -> pl.DataFrame:
    """Return `row` and `index` for the `paths` that are a known id below one or more further directories."""
    pending = pl.DataFrame({"path": paths, "form": paths}).with_row_index("row")
    matches = [pending.clear().join(known, on="form")]
    for _ in range(_MAX_EXTRA_DIRECTORIES):
        pending = pending.with_columns(pl.col("form").str.extract(r"^[^/]*/(.*)$")).drop_nulls("form")
        if pending.is_empty():
            break
        matches.append(pending.join(known, on="form"))
        pending = pending.join(known, on="form", how="anti")
    directory = pl.col("path").str.strip_suffix(pl.col("form")).str.strip_suffix("/")
    rows = pl.concat(matches).with_columns(directory=directory)
    if len(rows):
        source_directories = _select_source_directories(rows["directory"].unique().to_list(), source_location)
        rows = rows.filter(pl.col("directory").is_in(pl.Series(source_directories, dtype=pl.String).implode()))
    return rows.filter(pl.col("directory").n_unique().over("index") == 1).select("row", "index")


def resolve_ids(
    ids: pl.Series, known: pl.Series, aliases: pl.DataFrame | None = None, source_location: str | Sequence[str] = ()
) -> pl.Series:
    """Return the index in `known` of each of `ids`, or null.

    An id without an exact match may include the file's extension, be the id in yt-dlp's `Title [id]` or in a
    clip's `ID_START_END`, have more or fewer directories, or be one of `aliases` (id, youtube_id). Such a match must
    be unique. `source_location` distinguishes the source's directory from the others in a table.
    """
    known_rows = pl.DataFrame({"id": known}).with_row_index("index")
    queries = pl.DataFrame({"id": ids})
    # A left join hashes its right side, which is slow for a few ids in a large corpus.
    is_few = len(ids) < len(known) // 10
    exact_rows = known_rows.filter(pl.col("id").is_in(ids.implode())) if is_few else known_rows
    indices = queries.join(exact_rows, on="id", how="left", maintain_order="left")["index"]
    normalized = _normalize_id(pl.col("id"))
    stem = normalized.str.replace(VIDEO_EXTENSION_PATTERN, "")

    def index_by_form(rows: pl.DataFrame, form: pl.Expr) -> pl.DataFrame:
        return rows.select("index", form=form).drop_nulls().unique("form", keep="none")

    known_forms = [normalized, normalized.str.extract(r"\[([^\[\]]+)\]$"), _get_base_name(normalized)]
    known_forms += [normalized.str.extract(pattern) for pattern in (_YOUTUBE_CLIP, *_NAMES_IN_URLS)]
    attempts = [(known_rows, normalized, normalized), *((known_rows, form, stem) for form in known_forms)]
    if aliases is not None:
        attempts.insert(0, (known_rows.join(aliases, on="id"), pl.col("youtube_id"), pl.col("id")))
    for rows, known_form, query_form in attempts:
        if not len(missing := indices.is_null().arg_true()):
            return indices
        forms = queries[missing].select(form=query_form)
        matches = forms.join(index_by_form(rows, known_form), on="form", how="left", maintain_order="left")
        indices = indices.scatter(missing, matches["index"])
    missing = indices.is_null().arg_true()
    paths = queries[missing].select(stem).to_series()
    if not paths.str.contains("/", literal=True).any():
        return indices
    matches = _resolve_longer_paths(paths, index_by_form(known_rows, normalized), source_location).sort("row")
    return indices.scatter(missing.gather(matches["row"]), matches["index"]) if len(matches) else indices


@dataclass
class CachingIdResolver:
    """Gives the results of `resolve_ids`, and scans `known` only for new ids. It suits a short file that is reread."""

    known: pl.Series
    aliases: pl.DataFrame | None
    source_location: str | Sequence[str]
    _exact_indices: dict[str, int | None] = field(default_factory=dict)
    _last_inexact: tuple[list[str], list[int | None]] = ([], [])  # these ids' matches may depend on each other

    def resolve_ids(self, ids: pl.Series) -> pl.Series:
        if len(ids) > _MAX_CACHED_IDS:
            return resolve_ids(ids, self.known, self.aliases, self.source_location)
        id_list = ids.to_list()
        if new_ids := list(set(id_list) - self._exact_indices.keys()):
            rows = self.known.is_in(pl.Series(new_ids, dtype=pl.String).implode()).arg_true()
            self._exact_indices |= dict.fromkeys(new_ids) | dict(zip(self.known.gather(rows), rows, strict=True))
        indices = pl.Series("index", [self._exact_indices[video_id] for video_id in id_list], pl.get_index_type())
        if not len(missing := indices.is_null().arg_true()):
            return indices
        inexact_ids = ids.gather(missing)
        if (cached := self._last_inexact)[0] != inexact_ids.to_list():
            matches = resolve_ids(inexact_ids, self.known, self.aliases, self.source_location)
            cached = self._last_inexact = inexact_ids.to_list(), matches.to_list()
        return indices.scatter(missing, pl.Series(cached[1], dtype=indices.dtype))


@dataclass(frozen=True)
class VideoIndex:
    """The ids of a source's videos, which are loaded only if a table cannot be read without them."""

    load_ids: Callable[[], pl.Series]
    source_location: str | Sequence[str] = ()

    @functools.cached_property
    def _ids(self) -> pl.Series:
        return self.load_ids()

    @functools.cached_property
    def _clips(self) -> pl.DataFrame:
        """clip_id, source, start and end, for each way to read an id as a clip's name. The end may be null."""
        ids = self._ids.filter(self._ids.str.contains(r"_[\d.-]*\d$")).to_frame("clip_id")
        name = _get_base_name(pl.col("clip_id"))
        clips = pl.concat(
            ids.with_columns(parts=name.str.extract_groups(pattern)).unnest("parts") for pattern in _CLIP_NAMES
        )
        clips = clips.drop_nulls("source").with_columns(pl.col("start", "end").cast(pl.Float64, strict=False).floor())
        return clips.unique(["source", "start", "end"], keep="none")

    @property
    def has_clips(self) -> bool:
        return not self._clips.is_empty()

    def resolve_ids(self, ids: pl.Series) -> pl.Series:
        return resolve_ids(ids, self._ids, source_location=self.source_location)

    def find_clip_ids(self, sources: pl.Series, start: pl.Series, end: pl.Series) -> pl.Series:
        """Return the id of the clip that each source video and interval name, and null for a row that names none.

        If there are other clips of the source video but not this one, the result is an id that matches no video.
        """
        rows = pl.DataFrame({"source": sources, "start": start.floor(), "end": end.floor()})
        clip_ids = sources.clear(len(sources))
        with_end = self._clips.drop_nulls("end")
        without_end = self._clips.filter(pl.col("end").is_null())
        for clips, keys in ((with_end, ["source", "start", "end"]), (without_end, ["source", "start"])):
            clip_ids = clip_ids.fill_null(rows.join(clips, on=keys, how="left", maintain_order="left")["clip_id"])
        is_source = pl.col("source").is_in(self._clips["source"].implode()) & ~pl.col("source").is_in(
            self._ids.implode()
        )
        absent_id = pl.format("{}_{}", "source", pl.col("start").cast(pl.Int64, strict=False))
        return rows.select(pl.when(is_source).then(pl.lit(clip_ids).fill_null(absent_id))).to_series()


def select_within_limit(ids: pl.Series, limit: int | None) -> np.ndarray:
    """Return a mask of the `limit` ids that are selected. A larger limit selects a superset."""
    if limit is None or limit >= len(ids):
        return np.ones(len(ids), bool)
    draws = hash_to_uniform(hash_strings(ids.to_list()), "limit")
    return draws <= np.partition(draws, limit - 1)[limit - 1]
